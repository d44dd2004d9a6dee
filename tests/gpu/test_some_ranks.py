"""Runs on chosen ranks under NCCL, where a collective that nobody joins raises nothing by itself."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.recovery import add_up_ranks


def only_queue():
    dist.all_reduce(torch.ones(1, device="cuda"))


def go_on_with_garbage():
    add_up_ranks()
    time.sleep(600)


def make_a_model():
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())


@pytest.mark.parametrize("function", [add_up_ranks, only_queue, go_on_with_garbage, make_a_model, dist.barrier])
def test_a_collective_on_one_rank_fails_and_the_ranks_keep_their_processes(nccl_pair, function):
    pids = nccl_pair.run(os.getpid)
    with pytest.raises(gm.RankError, match="A collective needs rank 0, but this run is only on rank 1"):
        nccl_pair.options(ranks=[1], timeout=60).run(function)
    assert nccl_pair.run(lambda: (os.getpid(), add_up_ranks())) == [(pid, 3) for pid in pids]


def test_one_rank_works_on_its_gpu_and_cannot_send_to_the_other(nccl_pair):
    one = nccl_pair.options(ranks=[1], timeout=60)
    assert one.run(lambda: torch.arange(3, device="cuda").sum().item()) == [3]
    with pytest.raises(gm.RankError, match="A send or receive needs rank 0"):
        one.run(lambda: dist.send(torch.ones(1, device="cuda"), 0))
    assert nccl_pair.run(add_up_ranks) == [3, 3]


def test_a_subgroup_of_the_chosen_ranks_works_also_in_an_async_function(nccl_pair):
    def make_subgroup():
        dist.subgroup = dist.new_group([1])

    async def add_up():
        return add_up_ranks(dist.subgroup)

    nccl_pair.run(make_subgroup)
    assert nccl_pair.options(ranks=[1], timeout=60).run(add_up) == [2]
    assert nccl_pair.run(lambda: delattr(dist, "subgroup") or add_up_ranks()) == [3, 3]
