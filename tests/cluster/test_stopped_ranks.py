"""A rank or a caller that is stopped fails its own calls in time, and one that is merely busy is left alone."""

import copy
import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.lease import SequencerLease
from gpumuster_core.wire.frames import Connection
from support.peers import PROMISED, SILENCE, await_stop, fails_in_time, in_child, stop_myself, stopped

pytestmark = pytest.mark.timeout(120)


class Agent:
    def total(self):
        dist.all_reduce(total := torch.tensor(gm.here().rank))
        return int(total)

    def port(self):
        return dist.group.WORLD.get_group_store().underlying_store.port

    def be_busy(self, seconds, on=0):
        if gm.here().rank == on:
            ctypes.PyDLL(None).sleep(int(seconds))  # It holds the GIL, so no thread of the rank can answer.
        return "done"

    def large(self):
        return torch.arange(8 << 20)


def set_silence_timeout(seconds):
    link = gm.here()._link
    before, link.access = link.access.silence_timeout, replace(link.access, silence_timeout=seconds)
    return before


@pytest.fixture
def impatient(group):
    """The shared group, in which this client and the ranks wait for a stopped process only briefly."""
    other = copy.copy(group)
    other._shared = replace(group._shared, link=Link(replace(group._link.access, silence_timeout=SILENCE)))
    before = group.run(set_silence_timeout, SILENCE)[0]
    yield other
    group.run(set_silence_timeout, before)


def test_whatever_needs_a_stopped_rank_fails_and_names_it(impatient):
    agents, shared = impatient.spawn(Agent), impatient.options(rank=3).share("shared", Agent)
    doomed, table = impatient.options(rank=3).share("doomed", Agent), impatient.zeros("table", 4, device="cuda")
    uses = {
        "method": (gm.RankError, lambda: shared.be_busy(0)),
        "collective": (gm.RankError, agents.total),
        "share": (gm.RankError, lambda: impatient.options(rank=3).share("new", Agent)),
        "drop": (gm.UnavailableError, lambda: gm.drop(doomed)),
        "gather": (gm.UnavailableError, lambda: table[3]),
        "write": (gm.UnavailableError, lambda: table.index_add_([0, 3], 1)),
    }

    def attempt(error, use):
        with fails_in_time(error, "rank 3 on") as caught:
            use()
        assert getattr(caught.value, "rank", 3) == 3

    with ThreadPoolExecutor(len(uses)) as pool, stopped(impatient.ranks[3].pid):
        attempts = {name: pool.submit(attempt, *use) for name, use in uses.items()}
        assert {name: done.exception(20) for name, done in attempts.items()} == dict.fromkeys(uses)
        assert agents[2].be_busy(0) == "done"
    assert agents.total() == [6] * 4


def test_a_busy_method_is_not_cut_off_and_neither_are_those_who_wait_behind_it(impatient):
    agents = impatient.spawn(Agent)
    port = agents[0].port()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(agents.be_busy, 2 * SILENCE, on=1), pool.submit(agents.total), pool.submit(agents.total)]
        assert [call.result() for call in calls] == [["done"] * 4, [6] * 4, [6] * 4]
    assert agents[0].port() == port


@pytest.mark.parametrize("step", ["await_grant", "keep"])
def test_a_caller_that_is_stopped_with_the_lease_loses_it(impatient, step):
    agents = impatient.spawn(Agent)
    port = agents[0].port()
    original = getattr(SequencerLease, step)

    def stop_with_the_lease():
        def stop_there(lease):
            setattr(SequencerLease, step, original)
            if step == "keep":
                stop_myself()
            result = original(lease)
            if step == "await_grant":
                stop_myself()
            return result

        setattr(SequencerLease, step, stop_there)
        if step == "await_grant":
            with pytest.raises(gm.StateError, match=r"stopped .* GPUMUSTER_SILENCE_TIMEOUT"):
                agents.total()
        assert [agents.total(), agents.total()] == [[6] * 4] * 2

    with in_child(stop_with_the_lease) as pid:
        await_stop(pid)
        began = time.monotonic()
        assert agents.total.options(timeout=20)() == [6] * 4
        assert time.monotonic() - began < PROMISED + 2  # The process group may have to be formed again.
        assert (agents[0].port() == port) == (step == "keep")
        os.kill(pid, signal.SIGCONT)


def test_a_caller_that_is_stopped_in_the_middle_of_a_reply_holds_up_nobody(impatient):
    shared = impatient.share("shared", Agent)

    def stop_half_way():
        original = Connection.receive_rest
        Connection.receive_rest = lambda *arguments: stop_myself() or original(*arguments)
        assert shared.large().numpy()[-1] == (8 << 20) - 1

    shared.be_busy(0)
    with in_child(stop_half_way) as pid:
        await_stop(pid)
        assert shared.be_busy.options(timeout=PROMISED)(0) == "done"
        os.kill(pid, signal.SIGCONT)
