"""After a CUDA or NCCL error no call reports success, the error names the rank, and the group works again."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from emulation.machine import is_emulated
from support.gpus import fail_a_kernel
from support.recovery import Agent, RecoveryTests, add_up_ranks, fail_spawn_drop_and_reduce, spawn_agents, sums
from support.values import counting
from support.waiting import eventually


def queue_a_collective():
    """Nothing here waits for it, so under NCCL this returns whether or not the other ranks ever come."""
    dist.all_reduce(torch.full((1,), 100, device="cuda"))


def time_out_on_rank_0(*_):
    if gm.here().rank == 0:
        dist.group.WORLD._get_backend(torch.device("cuda"))._set_default_timeout(timedelta(seconds=0.5))
        queue_a_collective()
    return "garbage"


class TestRecovery(RecoveryTests):
    pass


@pytest.mark.timeout(900)
def test_a_run_fails_and_then_a_spawn_is_made_and_dropped_again_and_again(group):
    fail_spawn_drop_and_reduce(group, 200 if is_emulated() else 20)  # Real communicators take seconds to connect.


@pytest.mark.parametrize("first", [True, False], ids=["its first", "a later one"])
@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_raises_while_a_spawns_collective_is_queued_spoils_no_later_sum(group, failing, first):
    agents = group.options(timeout=20).spawn(Agent)
    if not first:
        agents.add_up()
    with pytest.raises(ZeroDivisionError) as caught:
        agents.do(lambda self: 1 / 0 if gm.here().rank == failing else queue_a_collective())
    assert f"Rank {failing} on" in str(caught.value.__cause__)
    assert [agents.add_up(), agents.add_up()] == [[3, 3]] * 2


def test_a_rank_that_raises_with_an_unmatched_collective_queued_keeps_its_process(nccl_pair):
    pids, agents = nccl_pair.run(os.getpid), spawn_agents(nccl_pair)

    def stumble(*_):
        if gm.here().rank == 0:
            queue_a_collective()
            raise ValueError("after queueing")

    with pytest.raises(gm.RankError, match=r"Rank 0 on \S+ raised ValueError"):
        nccl_pair.run(stumble)
    assert nccl_pair.options(timeout=30).run(add_up_ranks) == [3, 3]
    with pytest.raises(ValueError, match="after queueing"):
        agents.do(stumble)
    assert agents.add_up() == [3, 3]
    assert nccl_pair.run(os.getpid) == pids


def test_a_run_whose_last_collective_timed_out_is_no_success(nccl_pair):
    with pytest.raises(gm.RankError, match=r"Rank 0 on .* a collective timed out"):
        nccl_pair.options(timeout=30).run(time_out_on_rank_0)
    assert nccl_pair.run(add_up_ranks) == [3, 3]


def test_a_method_whose_last_collective_timed_out_is_no_success(nccl_pair):
    agents = spawn_agents(nccl_pair)
    agents.add_up()
    with pytest.raises(gm.RankError, match=r"Rank 0 on .* a collective timed out"):
        agents.do(time_out_on_rank_0)
    assert agents[0].rank() == 0
    assert agents.add_up() == [3, 3]


def test_torch_does_not_end_a_rank_some_minutes_after_a_time_out(nccl_group):
    names = ["TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_ENABLE_MONITORING"]  # test_nccl_rules.py shows what they do.
    assert nccl_group.run(lambda: list(map(os.environ.get, names)))[0] == ["0", "0"]


def test_a_rank_that_dies_in_a_runs_collective_is_named_and_frees_the_others(group):
    survivor = group.run(os.getpid)[0]
    with pytest.raises(gm.RankError, match=r"Rank 1 on \S+ exited with code 7"):
        group.run(lambda: os._exit(7) if gm.here().rank else add_up_ranks())
    group.restart()
    assert group.run(lambda: (add_up_ranks(), os.getpid()))[0] == (3, survivor)


def test_a_time_out_frees_a_rank_from_a_collective_and_says_who_had_not_come(nccl_pair):
    with pytest.raises(gm.DeadlineError, match=r"Rank 0 has begun the most collectives.* Rank 1 has not reached it"):
        nccl_pair.options(timeout=1).run(lambda: gm.here().rank or queue_a_collective())
    assert nccl_pair.run(add_up_ranks) == [3, 3]


def test_a_device_side_assert_in_a_run_replaces_that_rank(group):
    before, table = group.run(os.getpid), group.put("table", counting(4))
    with pytest.raises(gm.RankError, match=r"(?s)^Rank 1 on .*device-side assert.*has to be replaced") as caught:
        group.run(lambda: fail_a_kernel() if gm.here().rank else add_up_ranks())
    assert caught.value.rank == 1
    assert group.run(add_up_ranks) == sums(group)
    assert [pid == old for pid, old in zip(group.run(os.getpid), before, strict=True)] == [True, False]
    assert table[:].tolist() == [0, 1, 2, 3]


def test_after_a_device_side_assert_in_a_method_everything_on_that_gpu_asks_for_a_restart(group):
    agents, table = spawn_agents(group), group.put("table", counting(4), device="cuda")
    uses = [
        lambda: agents.do(lambda self: fail_a_kernel() if gm.here().rank else add_up_ranks()),
        agents.add_up,
        agents[1].rank,
        lambda: table[[3]],
        lambda: table.index_add_([3], 1),
    ]
    for use in uses:
        with pytest.raises(gm.RankError, match=r"Rank 1 can no longer use its GPU .*device-side assert.*restart\(\)"):
            use()
    assert table[:2].tolist() == [0, 1]
    gm.drop(table)
    assert group.info().state == "ready"
    group.restart()
    assert group.run(add_up_ranks) == sums(group)


def test_a_rank_whose_abort_hangs_is_replaced(nccl_group):
    def fail_and_hang_in_the_abort():
        if gm.here().rank == 0:
            dist.ProcessGroup.abort = lambda self: threading.Event().wait()
            raise ValueError

    before = nccl_group.run(os.getpid)
    with pytest.raises(gm.RankError, match="ValueError"):
        nccl_group.run(fail_and_hang_in_the_abort)
    after = nccl_group.run(os.getpid)
    assert (after[0] != before[0], after[1:]) == (True, before[1:])


def test_an_abort_that_only_waits_for_a_spawns_collective_costs_no_rank(nccl_pair):
    agents, notes, pids = spawn_agents(nccl_pair), nccl_pair.share("notes", set), nccl_pair.run(os.getpid)

    def reduce_late(self):
        if gm.here().rank == 1:
            eventually(lambda: "aborting" in notes)
            time.sleep(12)  # Longer than an abort may take.
        queue_a_collective()
        notes.add("queued")

    def fail():
        def abort_and_free_memory(self):
            """As NCCL's does, which waits for every kernel on the GPU."""
            dist.ProcessGroup.abort = abort
            abort(self)
            notes.add("aborting")
            torch.cuda.synchronize(gm.here().device)

        abort, dist.ProcessGroup.abort = dist.ProcessGroup.abort, abort_and_free_memory
        raise ValueError

    call = agents.do.future(reduce_late)
    eventually(lambda: "queued" in notes)
    with pytest.raises(gm.RankError, match="ValueError"):
        nccl_pair.run(fail)
    call.result()
    assert nccl_pair.run(os.getpid) == pids
