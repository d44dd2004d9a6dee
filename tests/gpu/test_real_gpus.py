import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.programs import EXAMPLES
from support.values import DTYPES, bits, counting, random_bits


def test_the_topology_shows_what_cuda_sees(cluster):
    seen = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    listed = cluster.topology().gpus
    assert {(gpu.uuid[4:], gpu.model, gpu.simulated) for gpu in listed} == {(str(p.uuid), p.name, False) for p in seen}
    assert min(gpu.memory for gpu in listed) >= min(p.total_memory for p in seen)


def test_each_rank_computes_on_the_gpu_that_it_was_given(cluster, group):
    def own_uuid():
        assert torch.cuda.current_device() == gm.here().device.index == gm.here().local_rank
        return str(torch.cuda.get_device_properties(gm.here().device).uuid)

    assert group.run(own_uuid) == [gpu.uuid[4:] for gpu in cluster.topology().gpus]


def test_cuda_tensors_use_nccl_and_arrive_on_the_cpu(group):
    def add():
        totals = {"cuda": torch.ones(3, device="cuda"), "cpu": torch.ones(3)}
        for total in totals.values():
            dist.all_reduce(total)
        return totals, dist.get_backend()

    totals, backend = group.run(add)[0]
    assert "nccl" in backend
    assert [(total.device.type, total.tolist()) for total in totals.values()] == [("cpu", [group.world_size] * 3)] * 2


def test_collectives_keep_every_dtype(group):
    size = group.world_size
    for dtype in DTYPES:
        inputs = [random_bits((rank + 1, 3), dtype, rank) for rank in range(size)]
        assert bits(group.all_gather(inputs)) == bits(torch.cat(inputs))
        assert bits(torch.cat(group.scatter(inputs[-1]))) == bits(inputs[-1])
    inputs = [counting(2 * size, start=rank) for rank in range(size)]
    assert torch.equal(torch.cat(group.reduce_scatter(inputs)), sum(inputs))
    assert group.all_reduce([given.short() for given in inputs], "max").tolist() == inputs[-1].tolist()


def test_rows_go_to_the_gpu(group):
    table = group.put("table", counting(80, 5))
    rows = table.gather(torch.tensor([0, 20, 75], device="cuda"), device="cuda:0")
    assert (rows.device.type, rows.tolist()) == ("cuda", counting(80, 5)[[0, 20, 75]].tolist())


def test_ddp_runs_under_launch(group):
    assert group.launch(["python", EXAMPLES / "ddp.py"]) == [0] * group.world_size


def test_ranks_that_share_a_gpu_use_gloo(cluster):
    with cluster.group(gpus=1, gpus_per_rank=0.5) as group:
        assert group.run(lambda: (gm.here().device.type, dist.get_backend())) == [("cuda", "gloo")] * 2
        assert group.all_reduce([1, 2]) == 3


def test_a_rank_with_two_gpus_can_use_both(cluster, two_gpus):
    with cluster.group(gpus=2, gpus_per_rank=2) as group:
        assert group.run(lambda: [torch.ones(1, device=d).device.index for d in gm.here().devices]) == [[0, 1]]


def test_a_rank_that_raises_frees_those_that_wait_in_nccl(two_gpus, group):
    def stumble():
        total = torch.ones(1, device="cuda") * (1 // gm.here().rank)
        dist.all_reduce(total)
        return total.item()

    with pytest.raises(gm.RankError, match="ZeroDivisionError"):
        group.run(stumble)
    assert group.all_reduce([1] * group.world_size) == group.world_size


def test_shards_in_gpu_memory_are_read_written_and_gathered_collectively(group):
    whole = counting(40, 3).float()

    def use():
        me = gm.here()
        table = me.stitch("table", whole.tensor_split(me.world_size)[me.rank].cuda())
        own, mixed = (
            torch.tensor([table.shards[me.rank].start], device="cuda"),
            torch.tensor([39, 0, -2], device="cuda"),
        )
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
