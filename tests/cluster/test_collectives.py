"""Every collective on four ranks across two nodes, against plain NumPy and torch."""

import numpy as np
import pytest
import torch

import gpumuster as gm
from support.reductions import FLOATS, check_min_and_max
from support.values import DTYPES, bits, counting, random_bits

REDUCE = {"sum": np.sum, "avg": np.mean, "min": np.min, "max": np.max, "product": np.prod}


def mixed(rows=6):
    """No rank has the least or the greatest value in every cell."""
    values = torch.randperm(8 * rows, generator=torch.Generator().manual_seed(rows)) - 20
    return list(values.view(4, rows, 2).double())


def uneven(dtype=torch.int64):
    return [random_bits((rows, 3), dtype, seed) for seed, rows in enumerate((5, 0, 9, 2))]


@pytest.mark.parametrize("op", REDUCE)
def test_reductions_equal_numpy(group, op):
    for rows in (8, 6):
        expected = torch.from_numpy(REDUCE[op](np.stack(mixed(rows)), axis=0))
        assert torch.equal(group.all_reduce(mixed(rows), op), expected)
        for root in range(4):
            assert torch.equal(group.reduce(mixed(rows), op, root), expected)
        parts = group.reduce_scatter(mixed(rows), op)
        assert [part.tolist() for part in parts] == [part.tolist() for part in expected.tensor_split(4)]


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if "float8" not in str(dtype)], ids=str)
def test_every_dtype_can_be_reduced(group, dtype):
    columns = [[1, 0, 0], [2, 1, 0], [3, 0, 0], [4, 3, 0]]
    inputs = [torch.tensor(column).to(dtype) for column in columns]
    expected = {"sum": [10, 4, 0], "product": [24, 0, 0], "min": [1, 0, 0], "max": [4, 3, 0]}
    for op in ("sum", "product") if dtype.is_complex else expected:
        assert bits(group.all_reduce(inputs, op)) == bits(torch.tensor(expected[op]).to(dtype))
    assert group.all_reduce(inputs, "avg").tolist() == ([1, 0.5, 0] if dtype == torch.bool else [2.5, 1, 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_and_max_give_nan_whichever_rank_has_it(group, dtype):
    check_min_and_max(group, dtype)


def test_the_mean_of_large_half_precision_values_does_not_overflow(group):
    assert group.all_reduce([torch.tensor([60000.0], dtype=torch.float16)] * 4, "avg").tolist() == [60000]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moved_values_arrive_bit_for_bit(group, dtype):
    inputs = uneven(dtype)
    joined = bits(torch.cat(inputs))
    assert bits(group.all_gather(inputs)) == joined
    assert bits(group.gather(inputs, root=3)) == joined
    assert bits(group.broadcast(inputs[2], root=2)) == bits(inputs[2])
    assert list(map(bits, group.scatter(inputs, root=2))) == list(map(bits, inputs[2].tensor_split(4)))
    expected = [torch.cat([given.tensor_split(4)[rank] for given in inputs]) for rank in range(4)]
    assert list(map(bits, group.all_to_all(inputs))) == list(map(bits, expected))


@pytest.mark.parametrize("root", range(4))
def test_any_rank_can_be_the_root(group, root):
    inputs = [counting(4, 2, start=10 * rank) for rank in range(4)]
    assert torch.equal(group.broadcast(inputs, root), inputs[root])
    assert torch.equal(torch.cat(group.scatter(inputs, root)), inputs[root])
    kept = group.gather(inputs, root, into="kept")
    assert [shard.rows for shard in kept.shards] == [16 * (rank == root) for rank in range(4)]


def test_scalars_and_strided_inputs_are_right(group):
    assert group.all_reduce([1, 2, 3, 4]).tolist() == 10
    assert group.all_gather([torch.tensor(rank) for rank in range(4)]).tolist() == [0, 1, 2, 3]
    strided = [counting(3, 4, start=12 * rank).t()[::2] for rank in range(4)]
    assert torch.equal(group.all_reduce(strided), sum(strided))


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "broadcast"])
def test_into_shows_that_every_rank_got_the_output(group, kind):
    inputs = [counting(2, 3, start=6 * rank) for rank in range(4)]
    expected = {"all_reduce": sum(inputs), "all_gather": torch.cat(inputs), "broadcast": inputs[0]}[kind]
    kept = getattr(group, kind)(inputs, into="kept")
    assert [shard.tolist() for shard in group.run(lambda: kept.local)] == [expected.tolist()] * 4


def test_a_sharded_tensor_can_be_the_input_and_stays_as_it_was(group):
    whole = counting(8, 3)
    table = group.put("table", whole)
    assert torch.equal(group.reduce(table, root=1), sum(whole.chunk(4)))
    assert torch.equal(group.all_gather("table"), whole)
    assert torch.equal(group.all_to_all(table, into="turned")[:], whole[[0, 2, 4, 6, 1, 3, 5, 7]])
    assert torch.equal(group.broadcast(group.put("odd", whole[:7]), root=3), whole[6:7])
    assert torch.equal(table[:], whole)


def test_a_barrier_waits_for_earlier_runs(group):
    run = group.submit(lambda: sum(range(3_000_000)))
    group.barrier()
    assert run.status == "succeeded"


def test_unequal_sizes_are_refused_with_each_ranks_shape(group):
    with pytest.raises(gm.MismatchError, match=r"ranks 0, 2, 3: \(4,\) float32; rank 1: \(6,\) float32"):
        group.all_reduce([torch.ones(4), torch.ones(6), torch.ones(4), torch.ones(4)], into="kept")
    with pytest.raises(gm.MismatchError, match=r"rank 3: \(4,\) int64"):
        group.all_gather([torch.ones(4)] * 3 + [counting(4)])
    with pytest.raises(gm.MismatchError, match="each of the 4 ranks, but got 3"):
        group.all_reduce([torch.ones(4)] * 3)
    with pytest.raises(gm.InvalidError, match="root is 4"):
        group.broadcast(torch.ones(4), root=4)
    with pytest.raises(gm.InvalidError, match="'sum', 'avg'"):
        group.all_reduce([1, 2, 3, 4], "mean")
    assert group.tensors() == {}
    assert group.all_reduce([torch.ones(4)] * 4).tolist() == [4] * 4


def test_into_a_taken_name_is_refused_and_the_holder_kept(group):
    table = group.put("table", counting(4))
    with pytest.raises(gm.NameTakenError, match="'table'"):
        group.all_reduce(table, into="table")
    assert table[:].tolist() == [0, 1, 2, 3]
