"""Finding GPUs, ranks on them, and their collectives."""

import os
import re

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.gpus import contexts
from support.programs import BIN, EXAMPLES, output_of
from support.recovery import add_up_ranks, spawn_agents
from support.reductions import FLOATS, check_min_and_max
from support.values import DTYPES, bits, counting, random_bits


def test_the_topology_shows_what_cuda_sees_in_its_order(cluster):
    seen = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    listed = cluster.topology().nodes[0].gpus
    assert [(gpu.uuid[4:], gpu.model, gpu.simulated) for gpu in listed] == [(str(p.uuid), p.name, False) for p in seen]
    assert min(gpu.memory for gpu in listed) >= min(p.total_memory for p in seen)


def test_cuda_tensors_use_nccl_and_arrive_on_the_cpu(nccl_group):
    def add():
        totals = {"cuda": torch.ones(3, device="cuda"), "cpu": torch.ones(3)}
        for total in totals.values():
            dist.all_reduce(total)
        return totals, dist.get_backend()

    totals, backend = nccl_group.run(add)[0]
    assert "nccl" in backend
    expected = ("cpu", [nccl_group.world_size] * 3)
    assert [(total.device.type, total.tolist()) for total in totals.values()] == [expected] * 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_collectives_that_move_rows_keep_every_dtype(nccl_group, dtype):
    size = nccl_group.world_size
    inputs = [random_bits((rank + size, 3), dtype, rank) for rank in range(size)]
    assert bits(nccl_group.all_gather(inputs)) == bits(nccl_group.gather(inputs)) == bits(torch.cat(inputs))
    assert bits(torch.cat(nccl_group.scatter(inputs[-1]))) == bits(inputs[-1])
    assert bits(nccl_group.broadcast(inputs[0], root=size - 1)) == bits(inputs[0])
    expected = [torch.cat([given.tensor_split(size)[rank] for given in inputs]) for rank in range(size)]
    assert list(map(bits, nccl_group.all_to_all(inputs))) == list(map(bits, expected))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("rows", [4, 5])
def test_collectives_that_reduce_agree_with_torch(nccl_group, dtype, rows):
    inputs = [counting(rows, 2, start=3 * rank).to(dtype) for rank in range(nccl_group.world_size)]
    stacked = torch.stack(inputs)
    expected = {"sum": stacked.sum(0), "product": stacked.prod(0), "avg": stacked.sum(0) / len(inputs)}
    if not dtype.is_complex:
        expected |= {"min": stacked.amin(0), "max": stacked.amax(0)}
    for op, result in expected.items():
        assert nccl_group.all_reduce(inputs, op).tolist() == result.tolist()
        assert nccl_group.reduce(inputs, op, root=len(inputs) - 1).tolist() == result.tolist()
        assert torch.cat(nccl_group.reduce_scatter(inputs, op)).tolist() == result.tolist()
    nccl_group.barrier()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_and_max_give_nan_under_nccl(nccl_group, dtype):
    check_min_and_max(nccl_group, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_and_max_give_nan_under_gloo(halves, dtype):
    check_min_and_max(halves, dtype)


def test_ranks_that_share_a_gpu_use_gloo(halves):
    assert halves.run(lambda: (gm.here().device.type, dist.get_backend(), add_up_ranks())) == [("cuda", "gloo", 3)] * 2
    assert halves.all_reduce([1, 2]) == 3
    assert spawn_agents(halves).add_up() == [3, 3]


def test_each_rank_is_on_the_gpu_that_it_was_given_and_touches_no_other(empty_cluster):
    def own_uuid():
        assert torch.cuda.current_device() == gm.here().device.index == gm.here().local_rank
        return f"GPU-{torch.cuda.get_device_properties(gm.here().device).uuid}"

    gpus = empty_cluster.topology().nodes[0].gpus[-2:]
    group = empty_cluster.group(gpus=gpus)
    assert group.run(own_uuid) == [gpu.uuid for gpu in gpus]

    table = group.put("table", counting(4, 2), device="cuda")
    assert table.index_add_([3], 1)[[3]].tolist() == [[7, 8]]
    group.run(lambda: table.gather_future([0], device="cuda").result())
    assert spawn_agents(group).do(lambda self: torch.ones(1, device="cuda").device.index) == list(range(len(gpus)))
    gm.drop(table)
    assert group.run(contexts) == [[rank] for rank in range(len(gpus))]


def test_ranks_with_two_gpus_can_use_both_also_for_collectives(empty_cluster, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")

    def use_both(*_):
        totals = [torch.full((1,), device.index, device=device) for device in gm.here().devices]
        for total in totals:
            dist.all_reduce(total)
        return [total.item() for total in totals]

    group = empty_cluster.group(gpus=4 if gpu_count >= 4 else 2, gpus_per_rank=2)
    expected = [[0 + 2, 1 + 3]] * 2 if group.world_size == 2 else [[0, 1]]
    assert group.run(use_both) == spawn_agents(group).do(use_both) == expected

    class OnTheSecond:
        def __init__(self):
            torch.cuda.set_device(gm.here().devices[1])

        def look(self):
            own_stream = torch.cuda.current_stream() != torch.cuda.default_stream()
            return gm.here().devices.index(torch.ones(1, device="cuda").device), own_stream

        async def look_later(self):
            return self.look()

        def be_called_back(self, other):
            return other.do(lambda _, caller: caller.look(), self)

    serial, concurrent = group.spawn(OnTheSecond), group.options(concurrent=True).spawn(OnTheSecond)
    for method in (serial.look, serial.look_later, concurrent.look, concurrent.look_later):
        assert [method() for _ in range(4)] == [[(1, True)] * group.world_size] * 4
    assert serial[0].be_called_back(spawn_agents(group)[0]) == (1, True)


def test_ddp_under_launch_reaches_the_same_loss_as_on_cpus(empty_cluster, gpu_count):
    ranks = 4 if gpu_count >= 4 else 1
    run = empty_cluster.group(gpus=ranks, strategy="spread").launch(["python", EXAMPLES / "ddp.py"], wait=False)
    assert run.result() == [0] * ranks
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    alone = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    on_cpus = output_of(BIN / "torchrun", *alone, EXAMPLES / "ddp.py", env=env)
    on_gpus = re.search(r"\[rank 0\] loss (\S+)", run.logs())[1]
    assert float(on_gpus) == pytest.approx(float(on_cpus.split()[1]), rel=1e-5)  # Sums are taken in another order.
