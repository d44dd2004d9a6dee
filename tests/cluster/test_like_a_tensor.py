"""A sharded tensor does what a plain one does, in host memory and on (simulated) GPUs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpumuster as gm
from gpumuster_core import limits
from gpumuster_core.rows.create import creating
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.serialization.arrays import Spec, dtype_name
from gpumuster_core.wire.frames import Frame, Kind
from support.values import DTYPES, bits, counting, random_bits

DEVICES = ["cpu", "cuda"]
SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
on_both = pytest.mark.parametrize("device", DEVICES)


def numbers(draw, length, shape):
    values = [draw(st.integers(-length, length - 1)) for _ in range(int(np.prod(shape)))]
    return torch.tensor(values, dtype=torch.int64).view(shape)


@st.composite
def items(draw, length):
    """One item of an index: as a user might give it, and as torch takes it."""
    kind = draw(st.sampled_from(["slice", "mask", *["int", "range", "numbers", "numbers"] * bool(length)]))
    if kind == "slice":
        ends = st.none() | st.integers(-length - 2, length + 2)
        return (slice(draw(ends), draw(ends), draw(st.none() | st.integers(1, 3))),) * 2
    if kind == "int":
        number = draw(st.integers(-length, length - 1))
        return draw(st.sampled_from([int, np.int16, torch.tensor]))(number), number
    if kind == "range":
        chosen = range(draw(st.integers(-length, length - 1)), -1, -1)
        return chosen, torch.tensor(chosen, dtype=torch.int64)
    if kind == "mask":
        plain = torch.tensor([draw(st.booleans()) for _ in range(length)], dtype=torch.bool)
        return draw(st.sampled_from([plain, plain.numpy()])), plain
    plain = numbers(draw, length, draw(st.sampled_from([(0,), (1,), (2,), (2,), (5,), (2, 1), (2, 2)])))
    forms = [plain, plain.tolist(), plain.int(), plain.numpy().astype(">i2"), (plain % length).numpy().astype("u8")]
    return draw(st.sampled_from(forms)), plain


@st.composite
def indices(draw, shape):
    if len(shape) > 1 and draw(st.integers(0, 9)) == 0:
        return (random_bits(shape[:2], torch.bool, draw(st.integers(0, 99))),) * 2
    pairs = [draw(items(length)) for length in shape[: draw(st.integers(1, len(shape)))]]
    if len(pairs) == 1 and draw(st.booleans()):
        return pairs[0]
    for extra in draw(st.lists(st.sampled_from([None, ...]), max_size=2, unique=True)):
        pairs.insert(draw(st.integers(0, len(pairs))), (extra, extra))
    return tuple(zip(*pairs, strict=True))


@on_both
@pytest.mark.filterwarnings("ignore:A list that holds lists")
@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_random_reads_and_writes_equal_those_on_a_plain_tensor(group, device, data):
    lengths = data.draw(st.lists(st.integers(0, 4), min_size=4, max_size=4))
    shape = (sum(lengths), *data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 3]), max_size=2)))
    dtype = data.draw(st.sampled_from(DTYPES))
    with creating(group._link, "table", Spec(shape, dtype_name(dtype)), device, lengths):
        pass
    table, integers = group.tensor("table"), SAME_SIZE[dtype.itemsize]  # torch cannot index every dtype.
    try:
        table[:] = plain = random_bits(shape, dtype)
        plain = plain.view(integers)
        for seed in range(1, 9):
            ours, theirs = data.draw(indices(shape))
            try:
                expected = plain[theirs]
            except IndexError:
                with pytest.raises(IndexError):
                    table[ours]
                continue
            assert bits(table[ours].view(integers)) == bits(expected)
            values = random_bits(expected.shape[data.draw(st.integers(0, expected.ndim)) :], dtype, seed)
            table[ours] = values
            places = counting(*shape)[theirs].flatten()
            for place, value in zip(places, values.view(integers).expand(expected.shape).flatten(), strict=True):
                plain.view(-1)[place] = value  # One by one, so that the last of repeated places wins.
            assert bits(table[:].view(integers)) == bits(plain)
    finally:
        gm.drop(table)


@on_both
def test_additions_equal_torchs_in_every_dtype_that_has_them(group, device):
    rows, generator = torch.tensor([8, 0, 8, -1, 4, 8]), torch.Generator().manual_seed(0)
    for dtype in (dtype for dtype in DTYPES if "float8" not in str(dtype)):
        start, values = (torch.randint(9, (length, 2), generator=generator) for length in (9, 6))
        table = group.put(str(dtype), start.to(dtype), device=device).index_add_(rows, values.to(dtype))
        assert bits(table[:]) == bits(start.index_add(0, rows % 9, values).to(dtype))
    assert group.zeros("scaled", 3, torch.float64).index_add_([1, 1], 0.1, alpha=-2)[:].tolist() == [0, -0.4, 0]


def test_python_numbers_are_written_with_all_their_digits(group):
    table = group.zeros("table", (2, 2), torch.float64)
    table[0], table[1, 1] = [0.1, 0.2], 0.3
    assert table[:].tolist() == [[0.1, 0.2], [0, 0.3]]


@on_both
def test_every_concurrent_addition_counts(group, device):
    table = group.zeros("table", (8, 3), torch.int64, device=device)

    def add(*_):
        for _ in range(50):
            table.index_add_([0, 7, 7], counting(3, 3))

    run = group.submit(add)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, range(2)))
    run.result()
    assert table[[0, 7]].tolist() == [[0, 300, 600], [2700, 3300, 3900]]


def test_writers_of_different_columns_do_not_undo_each_other(group):
    table = group.zeros("table", (4, 4), torch.int64)

    def write():
        for step in range(1, 51):
            table[:, gm.here().rank] = step
            assert table[:, gm.here().rank].tolist() == [step] * 4

    group.run(write)


@pytest.mark.parametrize(("device", "index"), [("cpu", np.s_[:]), ("cuda", np.s_[:]), ("cpu", np.s_[:, 0:])], ids=str)
def test_a_gather_never_returns_a_half_written_row(group, device, index):
    table, stop = group.zeros("table", (4, 1 << 17), torch.int32, device=device), threading.Event()

    def write():
        for value in range(1, 10**9):
            table[index] = value
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        writing, seen = pool.submit(write), set()
        try:
            while len(seen) < 150 and not writing.done():
                rows = table[[0, 3, 1]]
                assert torch.equal(rows, rows[:, :1].expand_as(rows))
                seen.add(int(rows[0, 0]))
        finally:
            stop.set()
        writing.result()


def test_a_writer_that_stops_half_way_changes_nothing_and_blocks_nobody(group):
    table = group.put("table", counting(4, 1000))
    frame = Frame(Kind.WRITE, bytes(8 + 8000), (), table._table.entry.generation).to_bytes()
    connection = group._link.connect(group._link.nodes[0])
    connection.stream.sendall(frame[:-100])
    table[1] = 7
    connection.close()
    assert torch.equal(table[:2], torch.stack([counting(1000), torch.full((1000,), 7)]))


@on_both
def test_a_bad_write_is_refused_whole(group, device):
    table = group.put("table", counting(8, 2), device=device)
    for index, values, error, said in [
        ([0, 7, 8], 1, IndexError, "Index 8"),
        ([0, 1], torch.ones(2, 3), gm.MismatchError, r"\(2, 3\).*\(2, 2\)"),
        (torch.tensor([0.0]), 1, IndexError, "integers"),
        (([0], 2), 1, IndexError, "index 2 is out of bounds"),
        ((0, 0, 0), 1, IndexError, "has 2 dimensions"),
        (torch.ones(7, dtype=torch.bool), 1, IndexError, "each of the 8 rows"),
        ([0], "a", gm.InvalidError, "str"),
        ([0], torch.ones(2) * 1j, gm.MismatchError, "complex"),
    ]:
        with pytest.raises(error, match=said):
            table[index] = values
    with pytest.raises(gm.MismatchError, match="float32"):
        table.index_add_([0], torch.ones(1, 2) / 2)
    assert torch.equal(table[:], counting(8, 2))


def test_large_writes_and_one_column_of_a_large_tensor(group):
    whole = counting(200_000, 16)
    table = group.zeros("table", whole.shape, torch.int64)
    rows = torch.randperm(200_000, generator=torch.Generator().manual_seed(0))
    table[rows] = whole[rows]
    assert torch.equal(column := table[:, 3], whole[:, 3])
    assert column.untyped_storage().nbytes() == 8 * 200_000


def test_gather_fills_out_and_has_a_form_that_returns_a_future(group):
    table, out = group.put("table", counting(8, 2)), torch.zeros(2, 2, dtype=torch.int64)
    assert table.gather([7, 0], out=out) is out
    assert out.tolist() == [[14, 15], [0, 1]]
    assert table.gather([1, 6], out=out.T).tolist() == [[2, 3], [12, 13]]
    with pytest.raises(gm.MismatchError, match=r"out must be \(1, 2\)"):
        table.gather([0], out=out)
    rows = torch.tensor([5, 2])
    future = table.gather_future(rows)
    rows.zero_()
    assert future.result().tolist() == [[10, 11], [4, 5]]
    assert isinstance(table.gather_future([8]).exception(), IndexError)
    assert torch.equal(asyncio.run(asyncio.wait_for(table.gather_future([7, 0]), 60)), table[[7, 0]])


def test_a_row_that_is_asked_for_many_times_crosses_the_network_once(group):
    whole = counting(8, 512)
    table, rows = group.put("table", whole), torch.tensor([7, 0, -2, 7, 6] * 2000)

    def rows_sent():
        return sum(group._link.ask(node, CountServed()).rows for node in group._link.nodes)

    before = rows_sent()
    assert torch.equal(table[rows], whole[rows])
    assert 0 < rows_sent() - before <= 3


def test_the_limit_is_on_the_result_and_not_on_the_table(group, monkeypatch):
    table = group.zeros("table", (100_000, 64))
    monkeypatch.setattr(limits, "RESULT_BYTES", 10 << 20)
    table[:], table[:, [1, 3]] = 1, torch.tensor([2, 3])
    assert table[:, :4].unique(dim=0).tolist() == [[1, 2, 1, 3]]
    with pytest.raises(gm.LimitError):
        table[np.arange(100_000), 1:]


def test_alpha_scales_before_the_values_are_narrowed(group):
    assert group.zeros("table", 1, torch.float16).index_add_([0], torch.tensor([1e5]), alpha=1e-3)[0] == 100


def test_autograd_notices_that_out_was_filled_again(group):
    table, out = group.put("table", torch.tensor([1.0, 5.0])), torch.zeros(1)
    loss = table.gather([0], out=out) * torch.ones(1, requires_grad=True)
    table.gather([1], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_over_the_limit_is_refused(group):
    table = group.zeros("table", (4, 1 << 20), torch.uint8)
    with pytest.raises(gm.LimitError, match="limited to 16 GiB"):
        table[[0] * (limits.RESULT_BYTES // (1 << 20) + 1)]


@on_both
def test_a_tensor_that_does_not_fit_is_refused_with_the_numbers(group, device):
    with pytest.raises(gm.CapacityError, match=r"needs \d.0 TiB on .* has room for"):
        group.zeros("huge", (1 << 30, 1 << 10), device=device)
    assert group.zeros("huge", (4, 1), device=device)[[3]].tolist() == [[0]]


@on_both
def test_dropping_frees_the_memory_and_old_handles_raise_even_if_the_name_is_used_again(group, device):
    old = group.zeros("table", (1024, 1 << 17), device=device)
    assert old[[0, 1023]].sum() == 0
    pids = [rank.pid for rank in group.ranks]

    def held():
        return (
            psutil.virtual_memory().shared
            if device == "cpu"
            else sum(psutil.Process(p).memory_info().rss for p in pids)
        )

    before = held()
    gm.drop(old)
    assert before - held() > 0.9 * old.nbytes
    group.put("table", counting(8), device=device)
    for use in (lambda: old[[0]], lambda: old[[1023]], lambda: old[[]], lambda: old.index_add_([0], 1)):
        with pytest.raises(gm.NotFoundError, match="dropped"):
            use()


def test_rows_are_written_and_added_to_over_rest(group, http):
    table, path = group.put("table", counting(8, 2)), "/v1/groups/shared/tensors/table"
    assert http.post(f"{path}/write", json={"rows": [7, 0, 7], "values": [[1], [2], [3]]}).status_code == 204
    assert http.post(f"{path}/add", json={"rows": [0, 0], "values": [10, 20]}).status_code == 204
    for body in ({"rows": [0, 8], "values": 0}, {"rows": [0], "values": [1, 2, 3]}, {"rows": [0], "values": 0.5}):
        assert http.post(f"{path}/write", json=body).status_code == 422
    assert table[[0, 7]].tolist() == [[22, 42], [3, 3]]


@on_both
def test_a_comparison_reads_the_rows_wherever_they_are(group, device):
    whole = counting(9, 2) % 5
    table = group.put("table", whole, device=device)
    assert torch.equal(table >= whole.flip(0), whole >= whole.flip(0))
    assert group.run(lambda: table[table == 1].tolist()) == [[1] * 4] * 4
    assert torch.equal(group.put("again", table)[:], whole)


def test_a_write_may_take_its_values_from_the_shard_that_it_changes(group):
    whole = counting(64, 1 << 14)  # A shard is several pieces of a write.
    table = group.put("table", whole)

    def shift():
        if gm.here().rank == 1:
            table[17:32] = table.local[:-1]
            table.index_add_(range(17, 32), table.local[:-1])

    group.run(shift)
    whole[17:32] = whole[16:31].clone()
    whole[17:32] += whole[16:31].clone()
    assert torch.equal(table[:], whole)
