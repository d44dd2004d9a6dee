"""One instance on each rank, their collectives, and callbacks to a shared master."""

import concurrent.futures
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm


class Agent:
    def __init__(self, base=0):
        self.number = base + gm.here().rank
        self.heard = []

    def add(self, x, scale=1):
        return self.number + x * scale

    def total(self, x):
        self.heard.append(x)
        dist.all_reduce(total := torch.tensor(self.number + x))
        return int(total)

    def do(self, function):
        return function(self)

    def report_to(self, master):
        return master.record(self.number)


class Master:
    def __init__(self, agents):
        self.agents = agents
        self.records = []

    def record(self, number):
        records = self.records
        time.sleep(0.002)  # Another callback that got in now would lose a record.
        self.records = [*records, number]
        return number

    def ask(self, how):
        self.records = []
        if how == "all":
            answers = self.agents.report_to(self)
        elif how == "in turn":
            answers = [agent.report_to(self) for agent in self.agents]
        else:
            futures = [agent.report_to.future(self) for agent in self.agents]
            if how == "wait":
                concurrent.futures.wait(futures)
            answers = [future.result() for future in futures]
        return answers, sorted(self.records)


def test_all_each_or_one_can_be_called_now_or_as_a_future(group):
    agents = group.spawn(Agent, base=10)
    assert (len(agents), agents.number, [gm.owner(agent) for agent in agents]) == (4, [10, 11, 12, 13], [0, 1, 2, 3])
    assert agents.add(1, scale=100) == [110, 111, 112, 113]
    assert agents.add.each([1, 2, 3, 4], scale=[100, 100, 0, 0]) == [110, 211, 12, 13]
    assert agents[-1].add(1) == 14
    futures = [agents.add.future(1), agents.add.each.future(range(4)), agents[1].add.future(1)]
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert [future.result() for future in futures] == [[11, 12, 13, 14], [10, 12, 14, 16], 12]
    assert group.run(lambda: agents[3 - gm.here().rank].number) == [13, 12, 11, 10]


def test_bad_calls_are_named_and_leave_the_spawn_usable(group):
    with pytest.raises(ZeroDivisionError):
        group.options(name="agents").spawn(lambda: Agent(1 // (gm.here().rank - 2)))
    agents = group.options(name="agents").spawn(Agent)
    with pytest.raises(gm.MismatchError, match="each of the 4 ranks in every argument, but got 3"):
        agents.add.each([1, 2, 3])
    with pytest.raises(AttributeError, match="no attribute 'ad'"):
        agents.ad(1)
    with pytest.raises(IndexError, match="no rank 4"):
        agents[4]
    assert agents.total(0) == [6] * 4
    gm.drop(agents)
    with pytest.raises(gm.NotFoundError, match="dropped"):
        agents.total(0)


def test_concurrent_callers_reach_all_ranks_in_one_order_beside_a_runs_collectives(group):
    agents = group.spawn(Agent)

    def call_and_reduce():
        for step in range(25):
            x = 100 * gm.here().rank + step
            assert agents.total(x) == [6 + 4 * x] * 4
            dist.all_reduce(total := torch.ones(3))
            assert total.tolist() == [4] * 3

    run = group.submit(call_and_reduce)
    assert [agents.total(-x)[0] for x in range(25)] == [6 - 4 * x for x in range(25)]
    run.result()
    first, *others = agents.heard
    assert len(first) == 125
    assert others == [first] * 3


def test_calls_to_all_ranks_take_turns_even_in_a_concurrent_spawn(group):
    def alone(self):
        self.heard.append("in")
        time.sleep(0.02)
        self.heard.append("out")

    agents = group.options(concurrent=True).spawn(Agent)
    concurrent.futures.wait([agents.do.future(alone) for _ in range(3)])
    assert agents.heard == [["in", "out"] * 3] * 4


def test_an_objects_folder_and_variables_follow_the_run_that_is_under_way(group, tmp_path):
    def look(_):
        return str(Path.cwd()), os.environ.get("MODE")

    agents = group.spawn(Agent)
    during = group.options(working_dir=tmp_path, env={"MODE": "a"}).run(lambda: agents[gm.here().rank].do(look))
    assert during == [(str(tmp_path), "a")] * 4
    assert not {str(tmp_path), "a"}.intersection(*agents.do(look))


def test_a_rank_that_raises_frees_the_others_from_their_collective(group):
    agents = group.spawn(Agent)
    for failing in (0, 2):
        with pytest.raises(TypeError) as caught:
            agents.total.each(["a" if rank == failing else 1 for rank in range(4)])
        assert f"Rank {failing} on" in str(caught.value.__cause__)
        assert agents.total(1) == [10] * 4


def test_a_caller_that_gives_up_on_a_stuck_collective_frees_the_ranks(group):
    agents = group.spawn(Agent)
    with pytest.raises(gm.DeadlineError):
        agents.do.options(timeout=0.5)(lambda self: self.number == 3 or self.total(0))
    assert agents.total(1) == [10] * 4


def test_ddp_in_a_spawn_outlives_a_harmless_error_and_a_failed_run(group):
    def make():
        agent = Agent()
        agent.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        return agent

    def gradient(self):
        self.model.zero_grad()
        self.model(torch.tensor([float(self.number)])).backward()
        return self.model.module.weight.grad.item()

    agents = group.spawn(make)
    with pytest.raises(TypeError):
        agents.add()
    with pytest.raises(gm.RankError):
        group.run(lambda: dist.barrier() if gm.here().rank else 1 / 0)
    group.barrier()
    assert agents.do(gradient) == [1.5] * 4


@pytest.mark.parametrize("how", ["all", "in turn", "result", "wait"])
def test_agents_report_back_to_their_master_in_the_middle_of_its_call(group, how):
    master = group.options(timeout=60).share("master", Master, group.spawn(Agent))
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        assert list(callers.map(master.ask, [how] * 9)) == [([0, 1, 2, 3], [0, 1, 2, 3])] * 9


def test_a_master_that_polls_is_called_back(group):
    class Member:
        def act(self, master):
            return master.report(gm.here().rank)

    class Master:
        def step(self, members):
            futures = [members[rank].act.future(self) for rank in (1, 2)]
            while not all(future.done() for future in futures):
                pass
            return [future.result() for future in futures]

        def report(self, rank):
            return -rank

    master = group.options(timeout=30).share("master", Master)
    assert master.step(group.spawn(Member)) == [-1, -2]
