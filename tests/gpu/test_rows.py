"""Shards in GPU memory, and rows on their way to a GPU."""

import time
from unittest import mock

import pytest
import torch
from safetensors import safe_open

import gpumuster as gm
from support.examples import MINILM_KEY, minilm_file
from support.gpus import is_busy, keep_busy
from support.values import DTYPES, bits, counting, random_bits


def test_rows_go_to_the_clients_gpu(group):
    table = group.put("table", counting(80, 5))
    rows = table.gather(torch.tensor([0, 20, 75], device="cuda"), device="cuda:0")
    assert (rows.device.type, rows.tolist()) == ("cuda", counting(80, 5)[[0, 20, 75]].tolist())


def test_shards_are_read_written_and_gathered_collectively(group):
    whole = counting(40, 3).float()

    def use():
        me = gm.here()
        table = me.stitch("table", whole.tensor_split(me.world_size)[me.rank].cuda())
        own = torch.tensor([table.shards[me.rank].start], device="cuda")
        mixed = torch.tensor([39, 0, -2], device="cuda")
        results = [table.gather(own, device="cuda"), table.gather_future(mixed, device="cuda").result()]
        results.append(table.collective_gather(mixed))
        assert all(tensor.is_cuda for tensor in (table.local, *results))
        assert torch.equal(torch.cat(results).cpu(), whole[torch.cat([own, mixed, mixed]).cpu()])

    group.run(use)
    table = group.tensor("table")
    table[[0, 39, 0]] = torch.tensor([[1.0], [2.0], [3.0]])
    table[39, 1] = 7
    assert table.index_add_([0, 0], 1)[[0, 39]].tolist() == [[5, 5, 5], [2, 7, 2]]
    with pytest.raises(gm.CapacityError, match="free of"):
        group.zeros("huge", (1 << 30, 1 << 12), device="cuda")


def test_rows_that_another_thread_changes_after_their_check_never_reach_a_kernel(group):
    table = group.put("table", counting(40, 3), device="cuda")

    def gather():
        rows, extremes = torch.tensor([table.shards[gm.here().rank].start], device="cuda"), torch.Tensor.aminmax
        with mock.patch.object(torch.Tensor, "aminmax", lambda given: (extremes(given), rows.fill_(1 << 40))[0]):
            return table.gather(rows, device="cuda").tolist(), rows.item()

    assert group.run(gather) == [([counting(40, 3)[shard.start].tolist()], 1 << 40) for shard in table.shards]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shards_keep_every_dtype(group, dtype):
    whole, rows = random_bits((41, 3), dtype), [40, 0, *range(10, 30)]
    table = group.put("table", whole, device="cuda")
    expected = bits(torch.stack([whole[row] for row in rows]))
    assert bits(table[rows]) == bits(group.run(table.collective_gather, rows)[1]) == expected


def test_a_real_embedding_table_in_gpu_shards_equals_its_file(group):
    table = group.load("words", minilm_file(), MINILM_KEY, device="cuda")
    rows = torch.randint(len(table), (4096,), generator=torch.Generator().manual_seed(0))
    with safe_open(minilm_file(), "pt") as file:
        expected = bits(file.get_tensor(MINILM_KEY)[rows])

    def on_rank():
        found = table.gather(rows.cuda(), device="cuda"), table.collective_gather(rows.cuda())
        assert all(tensor.is_cuda for tensor in (table.local, *found))
        return found

    assert [bits(found) for pair in group.run(on_rank) for found in pair] == [expected] * 4
    assert bits(table[rows]) == expected


def test_a_gather_into_a_tensor_comes_after_the_kernels_that_still_use_it(group):
    table = group.put("table", counting(4, 2))

    def overwrite():
        out = torch.zeros(1, 2, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy(1)
            old = out.clone()
            return old, table.gather_future([3], out=out).result()

    assert [tensor.tolist() for tensor in group.run(overwrite)[0]] == [[[0, 0]], [[6, 7]]]


def test_a_prefetch_does_not_wait_for_the_kernels_that_it_is_meant_to_overlap(group):
    table = group.put("table", counting(4, 2))

    def prefetch():
        table.gather_future([0], device="cuda").result()
        keep_busy()
        rows = table.gather_future([3], device="cuda").result()
        return is_busy(), rows.tolist()

    assert group.run(prefetch)[0] == (True, [[6, 7]])


def test_a_shard_is_read_written_and_dropped_while_its_ranks_stream_is_held_up(group):
    table, notes = group.put("table", counting(80, 2), device="cuda"), group.share("notes", set)

    def hold_up():
        if gm.here().rank == 0:
            keep_busy(4)
            notes.add("busy")
            while "served" not in notes:
                time.sleep(0.01)
            return is_busy()
        while "busy" not in notes:
            time.sleep(0.01)
        rows = table.index_add_(range(20), 1)[:20]
        gm.drop(table)
        notes.add("served")
        return rows.tolist()

    assert group.run(hold_up) == [True, (counting(20, 2) + 1).tolist()]


def test_a_new_shard_loads_the_kernels_for_few_rows_and_for_many(nccl_group):
    def stitch():
        sizes = {"index_select": set(), "index_add_": set()}

        def recording(name):
            def record(tensor, dimension, rows, *values):
                sizes[name].add(len(rows) > 16)
                return method(tensor, dimension, rows, *values)

            method = getattr(torch.Tensor, name)
            return mock.patch.object(torch.Tensor, name, record)

        with recording("index_select"), recording("index_add_"):
            table = gm.here().stitch("table", torch.arange(12.0, device="cuda").view(4, 3))
        return sizes, table.local.flatten().tolist()

    both = {False, True}
    assert nccl_group.run(stitch)[0] == ({"index_select": both, "index_add_": both}, list(range(12)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_operand_on_a_gpu_gets_its_result_there(group, device):
    whole = counting(8, 3).float()
    table, other, rows = group.put("table", whole, device=device), whole.flip(0), torch.tensor([7, 0, 2])
    for found, expected in [
        (table < other.cuda(), whole < other),
        (other[0].cuda() == table, other[0] == whole),
        (table >= torch.tensor(4, device="cuda"), whole >= 4),
        (table.index_select(0, rows.cuda()), whole[rows]),
        (torch.index_select(table, 1, rows[1:].cuda()), whole[:, [0, 2]]),
        (torch.nn.functional.embedding(rows.cuda(), table), whole[rows]),
    ]:
        assert found.is_cuda
        assert bits(found.cpu()) == bits(expected)
    assert other[0].cuda() in table
    assert bits(torch.as_tensor(table, device="cuda").cpu()) == bits(whole)


def test_indices_and_values_may_be_on_a_gpu(group):
    whole, rows = counting(4, 3), torch.tensor([3, 0])
    table = group.put("table", whole, device="cuda")
    assert bits(table[table > torch.tensor(7, device="cuda")]) == bits(whole[whole > 7])
    assert bits(table[list(rows.cuda()), :]) == bits(whole[rows])
    with pytest.warns(UserWarning, match="uint8 is a mask"):
        assert bits(table[torch.tensor([1, 0, 0, 1], dtype=torch.uint8).cuda()]) == bits(whole[[0, 3]])
    table.index_add_(0, rows.cuda(), whole[:2].cuda())
    assert bits(table[:]) == bits(whole.index_add(0, rows, whole[:2]))
