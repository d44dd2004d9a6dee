"""Changing objects while they live: apply, reload, respawn, and slices of a spawn."""

import asyncio
import os
import pickle
import sqlite3
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from gpumuster_core import limits
from support.waiting import eventually


class Agent:
    def __init__(self, weights=None):
        torch.set_grad_enabled(False)
        self.database = sqlite3.connect(":memory:")
        self.weights, self.steps = weights, 0

    def step(self, size=1):
        self.steps += size
        if self.weights is not None:
            self.weights += 1
        return gm.here().rank, self.steps

    def total(self):
        dist.all_reduce(total := torch.tensor(gm.here().rank))
        return int(total), torch.is_grad_enabled(), self.database.execute("select 7").fetchone()[0]

    async def total_later(self):
        await asyncio.sleep(0)
        dist.all_reduce(total := torch.tensor(gm.here().rank))
        return int(total), dist.group.WORLD.group_name

    def die(self):
        os._exit(1)


def test_apply_reaches_the_real_instances(group):
    agents, scores = group.spawn(Agent), group.options(rank=2).share("scores", dict, best=[1])
    assert gm.apply(agents, lambda agent, size, *, function: agent.step(size * function), 2, function=5)[3] == (3, 10)
    assert gm.apply(agents[1], lambda agent: agent.database.execute("select 1").fetchone()) == (1,)
    assert gm.apply(agents[2:], lambda agent: agent.steps) == [10, 10]
    gm.apply(scores, lambda scores: scores["best"].append(gm.here().rank))
    assert scores["best"] == [1, 2]
    with pytest.raises(KeyError):
        gm.apply(scores, lambda scores: scores["worst"])
    with pytest.raises(gm.InvalidError, match="the function itself"):
        gm.apply(scores, 5)
    with pytest.raises(gm.InvalidError, match="not a list"):
        gm.apply([], len)


def test_a_slice_calls_its_instances_at_once_and_no_others(group):
    agents = group.spawn(Agent)
    assert agents[1:].step() == [(1, 1), (2, 1), (3, 1)]
    assert agents[::-2].step.each([10, 20]) == [(3, 11), (1, 21)]
    assert (agents.steps, agents[1:][1:].steps, agents[1:][0].steps) == ([0, 21, 1, 11], [1, 11], 21)
    assert ([gm.owner(agent) for agent in agents[2:]], len(agents[:3]), agents[:]) == ([2, 3], 3, agents)
    assert pickle.loads(pickle.dumps(agents[2:])).step.future(0).result() == [(2, 1), (3, 11)]

    def exchange(_):
        value = torch.tensor(gm.here().rank)
        return int(dist.send(value, 1) or value) if value == 2 else (dist.recv(value, 2), int(value))[1]

    assert gm.apply(agents[1:3], exchange) == [2, 2]
    assert gm.apply(agents[1:2], lambda _: gm.apply(agents, lambda _: dist.barrier())) == [[None] * 4]
    with pytest.raises(TypeError) as caught:
        agents[2:].step.each([1, "a"])
    assert "Rank 3 on" in str(caught.value.__cause__)
    for bad, words in [(lambda: agents[4:], "no rank in it"), (lambda: agents[2:][2], "is on ranks 2, 3")]:
        with pytest.raises(gm.BadIndexError, match=words):
            bad()
    with pytest.raises(gm.InvalidError, match="only as a whole"):
        gm.drop(agents[1:])


@pytest.mark.parametrize("concurrent", [False, True])
def test_an_async_method_has_the_spawns_own_process_group(group, concurrent):
    agents = group.options(concurrent=concurrent).spawn(Agent)
    (own,) = set(gm.apply(agents, lambda _: dist.group.WORLD.group_name))
    assert [agents.total_later() for _ in range(3)] == [[(6, own)] * 4] * 3
    assert own not in group.run(lambda: dist.group.WORLD.group_name)


def test_a_task_that_outlives_its_call_to_all_ranks_may_make_one(group):
    async def start(agent, agents):
        async def later():
            await asyncio.sleep(0.1)
            agent.heard = await agents.step.future()

        agent.heard, agent.task = None, gm.here().rank or asyncio.create_task(later())

    agents = group.spawn(Agent)
    gm.apply(agents, start, agents)
    eventually(lambda: agents[0].heard == [(rank, 1) for rank in range(4)])


def test_reload_keeps_the_state_and_every_handle_gets_the_new_methods(group, http):
    agents = group.options(name="agents").spawn(Agent)
    other_handle, one = group.object("agents"), agents[1]
    agents.step(5)
    factor = 10

    class Better(Agent):
        def step(self, size=1):
            return super().step(factor * size)

        def report(self):
            return type(self).__name__, self.steps

    gm.reload(agents, Better)
    assert agents.step()[0] == (0, 15)
    assert agents.total() == [(6, False, 7)] * 4
    assert agents.report() == other_handle.report() == [one.report()] * 4 == [("Better", 15)] * 4
    assert "report" in dir(agents) and "report" in dir(group.object("agents"))
    assert http.get("/v1/groups/shared/objects/agents").json()["type"] == "Better"
    gm.reload(agents[3], Agent)
    assert [steps for _, steps in agents.step()] == [25, 25, 25, 16]
    gm.drop(other_handle)
    assert not group.objects()


def test_a_reload_that_fails_on_one_rank_changes_no_instance(group):
    class Slotted:
        __slots__ = ()

        def step(self):
            return "slotted"

    class MissingOnRank2:
        def __reduce__(self):
            return lambda: __import__("not_on_this_node" if gm.here().rank == 2 else "os").sep, ()

    class Old:
        def step(self):
            return "old"

    class New:
        def step(self):
            return "new"

    class Unloadable(Old):
        part = MissingOnRank2()

    class Unsendable(New):
        lock = threading.Lock()

    agents, mixed = group.spawn(Old), group.spawn(lambda: Slotted() if gm.here().rank == 3 else Old())
    Old.step = New.step
    for handle, new_class, words in [
        (mixed, New, "A Slotted cannot become a New"),
        (agents, Unloadable, "cannot be loaded on rank 2.*not_on_this_node"),
        (agents, Unsendable, "cannot be pickled"),
        (agents, New(), "the new class itself"),
    ]:
        with pytest.raises(gm.InvalidError, match=words):
            gm.reload(handle, new_class)
    assert (agents.step(), mixed.step()) == (["old"] * 4, ["old", "old", "old", "slotted"])
    gm.reload(agents, Old)
    assert agents.step() == ["new"] * 4


def test_respawn_makes_the_instances_that_died_and_keeps_the_others(group):
    class Better(Agent):
        def __init__(self, weights):
            super().__init__(weights)
            self.steps = 100

    agents, together = group.spawn(Agent, torch.zeros(2)), group.spawn(lambda: (dist.barrier(), Agent())[1])
    group.run(lambda: setattr(limits, "CODE_BYTES", 1 << 20))
    heavy = group.spawn(Agent, torch.zeros(1 << 20))
    group.run(lambda most: setattr(limits, "CODE_BYTES", most), limits.CODE_BYTES)
    agents.step()
    gm.reload(agents, Better)
    assert gm.respawn(agents) == []
    for rank in (0, 3):  # The first has the sequencer, and the second has not written its node's recipe.
        with pytest.raises(gm.RankError):
            agents[rank].die()
    assert gm.respawn(agents) == [0, 3]
    assert agents.steps == [100, 1, 1, 100]
    assert [weights.tolist() for weights in agents.weights] == [[0, 0], [1, 1], [1, 1], [0, 0]]
    assert agents.total() == [(6, False, 7)] * 4
    with pytest.raises(gm.MismatchError, match="constructor uses a collective, but only ranks 0, 3"):
        gm.respawn(together)
    with pytest.raises(gm.StateError, match="were not kept"):
        gm.respawn(heavy)
    with pytest.raises(gm.NotFoundError, match=r"gm\.respawn"):
        together.step()
    assert together[1].step() == (1, 1)
    gm.drop(agents)
    with pytest.raises(gm.NotFoundError, match="has been dropped"):
        gm.respawn(agents)
    for bad, words in [(together[1:], "whole spawn"), (group.share("one", list), "not a spawn")]:
        with pytest.raises(gm.InvalidError, match=words):
            gm.respawn(bad)


def test_share_warns_when_it_finds_something_else_than_was_asked_for(group):
    group.share("b", list)
    for place, factory, words in [
        (group, dict, "a list, and was not made by dict"),
        (group.options(concurrent=True), list, "not concurrent"),
    ]:
        with pytest.warns(UserWarning, match=words) as caught:
            assert gm.fetch(place.share("b", factory)) == []
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert group.share("b", list) == group.object("b")
        assert (
            group.share("made", lambda: Agent()) == group.share("made", lambda: Agent()) == group.share("made", Agent)
        )
