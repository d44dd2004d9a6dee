"""The compiled path and the Python path give the same bytes, also with one at each end."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumuster_core.coordination import names
from gpumuster_core.errors import BadIndexError, NotFoundError
from gpumuster_core.rows import segment
from gpumuster_core.rows.client.python_path import PythonPath
from gpumuster_core.rows.protocol import CHUNK_BYTES
from gpumuster_core.serialization.arrays import DTYPES, raw
from unit.made_up import repeatable

INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000, "float64": 0x7FF << 52}
HALVES = {"complex64": "float32", "complex128": "float64"}


def any_bits(random, shape, dtype):
    """Infinities, NaNs and subnormal numbers are among them."""
    size = math.prod(shape) * DTYPES[dtype].itemsize
    return random.integers(2 if dtype == "bool" else 256, size=size, dtype=np.uint8).view(DTYPES[dtype]).reshape(shape)


def with_one_nan(values, dtype):
    """Which NaN a sum gives is left to the processor."""
    dtype = HALVES.get(dtype, dtype)
    if dtype not in INFINITIES:
        return raw(values).tobytes()
    bits = raw(values).view(f"u{DTYPES[dtype].itemsize}")
    largest = np.iinfo(bits.dtype).max
    return np.where(bits & (largest >> 1) > INFINITIES[dtype], largest, bits).tobytes()


def carry_out(table, dtype, steps, seed):
    """What each step's gather has given, and at the end all rows."""
    random, (length, *row_shape), seen = np.random.default_rng(seed), table.entry.spec.shape, []
    for step, count in steps:
        rows = random.integers(-length, length, count)
        values = any_bits(random, (count, *row_shape), dtype)
        if step == "set one row":
            table.write(rows, np.broadcast_to(values[:1], values.shape))
        elif step == "set strided":
            table.write(rows[::-1], values[::-1])
        elif step == "patch":
            columns = random.integers(math.prod(row_shape), size=count)
            table.write(rows, any_bits(random, (count,), dtype), columns=columns)
        else:
            table.write(rows, values, add=step == "add" and not dtype.startswith("float8"))
        seen.append(with_one_nan(table.gather(random.integers(-length, length, count)), dtype))
    return [*seen, with_one_nan(table.gather(np.arange(length)), dtype)]


@pytest.mark.parametrize("dtype", DTYPES)
@settings(repeatable, max_examples=6)
@given(
    length=st.sampled_from([1, 3, 50, 3000]),
    row_shape=st.sampled_from([(), (3,), (2, 67)]),
    steps=st.lists(
        st.tuples(st.sampled_from(["set", "set one row", "set strided", "patch"]), st.integers(1, 200)), max_size=3
    ),
    added=st.integers(1, 400),
    seed=st.integers(0, 1000),
)
def test_all_four_pairs_of_ends_agree(all_ends, dtype, length, row_shape, steps, added, seed):
    start, seen = any_bits(np.random.default_rng(seed + 1), (length, *row_shape), dtype), {}
    for pair, ends in all_ends.items():
        table = ends.put(start)
        seen[pair] = carry_out(table, dtype, [("add", added), *steps], seed)
        names.remove(ends.link, table.entry)
    assert [pair for pair in seen if seen[pair] != seen["python", "python"]] == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_is_added_and_rounded_alike(all_ends, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype]).reshape(256, 256)
    near = np.arange(1 << 16) + np.random.default_rng(0).integers(-3000, 3000, 1 << 16)  # Close sizes make ties.
    terms, sums = near.astype(np.uint16).view(every.dtype).reshape(256, 256), []
    for path in ("compiled", "python"):
        table = all_ends[path, path].put(every)
        table.write(np.arange(256), terms, add=True)
        sums.append(with_one_nan(table.gather(np.arange(256)), dtype))
    assert sums[0] == sums[1] != with_one_nan(every, dtype)


def test_16_bit_sums_that_take_several_requests_are_rounded_alike(all_ends):
    random, sums = np.random.default_rng(0), set()
    rows, terms = random.integers(8, size=3000), random.random((3000, 512)).astype(np.float16)
    for ends in all_ends.values():
        table = ends.zeros((8, 512), "float16")
        table.write(rows, terms, add=True)
        sums.add(table.gather(np.arange(8)).tobytes())
    assert len(sums) == 1


def test_unaligned_row_numbers_and_large_strided_values_are_right(ends):
    table, values = ends.zeros((8, 1 << 18), "int64"), np.arange(8 << 19).reshape(8, -1)[:, ::2]
    rows = np.frombuffer(b"\0" + np.arange(8)[::-1].tobytes(), np.int64, offset=1)
    table.write(rows.copy(), values)
    table.write(rows[:1], values[:1].copy(), add=True)
    values[0] *= 2
    assert np.array_equal(table.gather(rows), values)
    names.remove(ends.link, table.entry)


@pytest.mark.parametrize(("length", "width", "count"), [(400_000, 1, 300_000), (999, 250, 5000), (8, CHUNK_BYTES, 11)])
def test_batches_of_many_chunks_and_rows_larger_than_one_are_right(ends, length, width, count):
    random = np.random.default_rng(0)
    model = np.arange(length * width, dtype=np.int64).reshape(length, width)
    table, rows = ends.put(model), random.integers(-length, length, count)
    values = random.integers(1000, size=(count, width))
    assert np.array_equal(table.gather(rows), model[rows])
    table.write(rows, values)
    table.write(rows, values, add=True)
    model[rows] = values
    np.add.at(model, rows, values)
    assert np.array_equal(table.gather(np.arange(length)), model)
    names.remove(ends.link, table.entry)


@pytest.mark.parametrize("bad", [8, -9, 2**63 - 1, -(2**63)])
def test_a_bad_row_is_named_and_nothing_is_written(ends, bad):
    table, rows = ends.put(np.arange(8)), np.array([0, 7, bad])
    for use in (lambda: table.gather(rows), lambda: table.write(rows, np.full(3, 99))):
        with pytest.raises(BadIndexError, match=f"Index {bad} is out of range"):
            use()
    assert table.gather(np.arange(8)).tolist() == list(range(8))


@pytest.mark.parametrize("rows", [[0], [7], [0, 7]], ids=["own node", "other node", "both"])
def test_a_dropped_tensor_says_so(ends, rows):
    table, rows = ends.put(np.arange(8)), np.array(rows)
    table.gather(rows)
    names.remove(ends.link, table.entry)
    for use in (lambda: table.gather(rows), lambda: table.write(rows, rows)):
        with pytest.raises(NotFoundError, match="dropped"):
            use()


def test_the_compiled_client_needs_no_help_from_python(compiled, monkeypatch):
    table, rows = compiled.put(np.arange(16).reshape(8, 2)), np.array([7, -8, 3, 4])
    for method in ("gather", "write"):
        monkeypatch.delattr(PythonPath, method)
    table.write(rows, np.broadcast_to(100, (4, 2)), add=True)
    assert table.gather(rows[::-1]).tolist() == [[108, 109], [106, 107], [100, 101], [114, 115]]


@pytest.mark.parametrize(("client", "served"), [("python", 2), ("compiled", 0)])
def test_where_fences_are_needed_only_the_compiled_path_reads_shared_memory(all_ends, monkeypatch, client, served):
    ends = all_ends[client, "compiled"]
    table, before = ends.put(np.arange(8)), ends.rows_served_at_home()
    monkeypatch.setattr(segment, "NEEDS_FENCES", True)
    assert table.gather(np.array([1, 4])).tolist() == [1, 4]
    assert ends.rows_served_at_home() - before == served
