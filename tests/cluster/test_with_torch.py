"""Sharded tensors with DTensor and DataLoader, and shards on (simulated) GPUs."""

import os
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import gpumuster as gm
from support.values import bits, counting, random_bits


def stitch_dtensor(whole, mesh, *dimensions):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    placements = [Replicate() if dimension is None else Shard(dimension) for dimension in dimensions]
    try:
        return gm.here().stitch("table", distribute_tensor(whole, init_device_mesh("cpu", mesh), placements))
    except gm.InvalidError as error:
        return str(error)


@pytest.mark.parametrize("layout", [((4,), 0), ((1, 4), None, 0), ((2, 2), 0, 0)], ids=str)
def test_a_dtensor_that_is_sharded_by_rows_is_stitched(group, layout):
    assert torch.equal(group.run(stitch_dtensor, counting(5, 4), *layout)[0][:], counting(5, 4))


def test_any_other_dtensor_is_explained_on_every_rank(group):
    for said in group.run(stitch_dtensor, counting(8, 4), (1, 4), 0, 1):
        assert "mesh has shape (1, 4), and along axis 1 it is Shard(dim=1)" in said
        assert "shape (4,) with the placement [Shard(0)]" in said
    assert group.tensors() == {}


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_dataloader_reads_it_with_any_kind_of_worker(group, start):
    table = group.put("table", counting(10, 2))
    table[[0, 9]]
    loader = DataLoader(table, 4, num_workers=2 * bool(start), multiprocessing_context=start)
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in counting(10, 2).split(4)]


def test_a_batch_is_one_gather(group, monkeypatch):
    table, asked = group.put("table", counting(10, 2)), []
    gather = table._table.gather
    monkeypatch.setattr(table._table, "gather", lambda rows: asked.append(rows.tolist()) or gather(rows))
    list(DataLoader(table, 6))
    assert asked == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_in_a_collective_gather_each_rank_gets_the_rows_that_it_asked_for(group, device):
    whole = random_bits((9, 3), torch.bfloat16)
    wanted = [torch.tensor([[8, 0], [-1, 4]]), [], [3, 3, 3], torch.tensor([7, 1], dtype=torch.int32)]

    def gather():
        me = gm.here()
        table = me.stitch("table", whole.split([2, 0, 6, 1])[me.rank], device=device)
        return table.collective_gather(wanted[me.rank])

    assert list(map(bits, group.run(gather))) == [bits(whole[rows]) for rows in wanted]


def test_rows_that_another_thread_changes_during_a_collective_gather_count_as_they_were(group):
    table = group.put("table", torch.arange(8))

    def gather():
        rows, exchange = torch.tensor([0, 2]), torch.distributed.all_to_all_single
        with mock.patch("torch.distributed.all_to_all_single", lambda *given: (exchange(*given), rows.fill_(7))):
            return table.collective_gather(rows).tolist(), rows.tolist()

    assert group.run(gather) == [([0, 2], [7, 7])] * 4


def test_a_bad_index_in_a_collective_gather_fails_on_every_rank_and_hangs_none(group):
    table = group.put("table", counting(8), device="cuda")

    def gather():
        with pytest.raises(gm.Error) as caught:
            table.collective_gather([8 if gm.here().rank == 2 else 0])
        return type(caught.value), table.collective_gather([7]).item()

    assert group.run(gather) == [(gm.BadIndexError if rank == 2 else gm.RankError, 7) for rank in range(4)]
    with pytest.raises(gm.StateError, match="Only the ranks"):
        table.collective_gather([0])


def test_a_collective_gather_from_a_dropped_tensor_fails_on_every_rank(group):
    table = group.put("table", counting(8))
    gm.drop(table)

    def gather():
        with pytest.raises(gm.NotFoundError):
            table.collective_gather([0])

    group.options(timeout=30).run(gather)


def test_shards_on_gpus_are_the_ranks_own_and_serve_collectives_and_rest(group, http):
    table = group.zeros("table", (4, 2), torch.int64, device="cuda")

    def fill():
        me = gm.here()
        table.local.fill_(me.rank + 1)
        return table.gather(torch.tensor([me.rank]), device=me.device).tolist()

    assert group.run(fill) == [[[rank + 1] * 2] for rank in range(4)]
    assert group.all_reduce(table).tolist() == [[10, 10]]
    assert http.get("/v1/groups/shared/tensors/table").json()["device"] == "cuda"
    assert http.post("/v1/groups/shared/tensors/table/gather", json={"rows": [3]}).json()["data"] == [[4, 4]]


def test_a_shard_on_a_gpu_dies_with_its_rank_and_says_so(group):
    table = group.put("table", counting(4), device="cuda")
    assert table[:].tolist() == [0, 1, 2, 3]
    with pytest.raises(gm.RankError):
        group.run(lambda: gm.here().rank == 3 and os._exit(1))
    with pytest.raises(gm.UnavailableError, match="rank 3"):
        table[[3]]
    group.restart()
    with pytest.raises(gm.NotFoundError, match="lost when that rank was replaced"):
        table[[3]]
    with pytest.raises(gm.NotFoundError):
        table.index_add_([0, 3], 1)
    assert table[:3].tolist() == [0, 1, 2]
