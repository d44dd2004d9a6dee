"""The versions in a segment's header, on both paths and in one process."""

import os

import numpy as np
import pytest

from gpumuster_core.compiled import core
from gpumuster_core.rows import segment
from gpumuster_core.rows.segment import OwnedSegment, Segment
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire.frames import Kind

SPEC = Spec((3000, 2), "int64")
ROWS = np.array([5, 6, 2999])


def cells(values):
    return np.array(values, np.int64).view("V16").ravel()


@pytest.fixture
def owned():
    made = OwnedSegment(7, SPEC)
    yield made
    made.drop()


@pytest.mark.parametrize("path", ["compiled", "python"])
@pytest.mark.parametrize("change", ["set", "add", "patch"])
def test_a_write_moves_the_versions_of_its_own_parts_and_no_others(owned, monkeypatch, path, change):
    if path == "python":
        monkeypatch.setattr(segment, "core", None)
    if change == "patch":
        owned.change(np.array([10, 13, 11]), np.ones(3, np.int64).view("V8"), add=False)
    else:
        owned.change(np.array([5, 6, 5]), cells([[1, 1]] * 3), add=change == "add")
    assert np.flatnonzero(owned._part_versions).tolist() == [5, 6]
    assert (owned._header[1], (owned._part_versions & 1).any()) == (2, False)


def test_an_owner_that_has_no_fences_keeps_all_readers_out_of_its_memory(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(segment, "core", None)
        patch.setattr(segment, "NEEDS_FENCES", True)
        owned, out = OwnedSegment(7, SPEC), cells([[0, 0]] * 3)
        owned.change(ROWS, cells([[1, 2], [3, 4], [5, 6]]), add=False)
        assert owned.take(ROWS, out)
    assert out.view(np.int64).tolist() == [1, 2, 3, 4, 5, 6]
    reader = Segment(owned.descriptor, 7, SPEC, writable=False)
    assert reader.try_take(ROWS, out).tolist() == [0, 1, 2]
    assert not core.take(reader.compiled, ROWS, out)
    owned.drop()


@pytest.mark.parametrize("bad", [3000, -1, 2**60])
def test_the_compiled_code_checks_row_numbers_by_itself(owned, bad):
    rows, values = np.array([0, bad]), cells([[1, 1]] * 2)
    assert not core.take(owned.compiled, rows, values.copy())
    assert not core.change(owned.compiled, Kind.WRITE, rows.tobytes(), values)
    assert not owned.cells.view(np.int64).any()


def test_the_compiled_code_refuses_buffers_of_the_wrong_size_and_read_only_segments(owned):
    reader, two = Segment(owned.descriptor, 7, SPEC, writable=False), cells([[1, 1]] * 2)
    for function, *arguments in [
        (core.take, owned.compiled, ROWS, two),
        (core.change, owned.compiled, Kind.WRITE, ROWS.tobytes(), two),
        (core.change, owned.compiled, Kind.GATHER, ROWS[:2].tobytes(), two),
        (core.change, reader.compiled, Kind.WRITE, ROWS[:2].tobytes(), two),
        (core.set_served, core.new_segments(), reader.compiled, True),
        (core.new_segment, bytearray(64), two, 7, 16, 8, "int64"),
    ]:
        with pytest.raises(ValueError):
            function(*arguments)


def test_a_large_segment_is_mapped_so_that_it_can_have_huge_pages_and_a_drop_frees_them():
    spec = Spec((5, 3 << 20), "uint8")
    owned = OwnedSegment(7, spec, gradually=True)
    descriptor = os.dup(owned.descriptor)
    reader = Segment(descriptor, 7, spec, writable=False, populate=False)
    assert [mapped._memory.ctypes.data % (2 << 20) for mapped in (owned, reader)] == [0, 0]
    owned.reserve(1, 3)
    assert 6 << 20 <= os.fstat(descriptor).st_blocks * 512 < 7 << 20
    owned.reserve(0, 1)
    owned.drop()
    assert os.fstat(descriptor).st_blocks * 512 <= 2 << 20  # The header stays, and may share a huge page.
    os.close(descriptor)
