"""`breakpoint()` on real ranks, from a client and from the command line."""

import asyncio
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from gpumuster._cli import main
from gpumuster_core.debugging import client
from support.programs import BIN, pointing_at
from support.waiting import eventually


@pytest.fixture
def type_in(monkeypatch):
    monkeypatch.setattr(client, "_has_spoken", False)
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


def adding_up(*stopping):
    def train():
        rank = dist.get_rank()
        loss = torch.tensor(10.0 + rank)
        if rank in stopping:
            breakpoint()
        dist.all_reduce(loss)
        return loss.item()

    return train


def await_stop(group, *ranks):
    eventually(lambda: group.diagnose().at_breakpoint == ranks)


def test_a_run_stops_on_rank_1_prints_a_variable_continues_and_finishes(group, type_in, capsys):
    type_in("p loss", "where", "list", "loss += 100", "c")
    assert group.options(quiet=True).run(adding_up(1)) == [146] * 4
    out, err = capsys.readouterr()
    _, value, stack, listing, *_ = out.split("(Pdb rank 1) ")
    assert value == "p loss\ntensor(11.)\n"
    assert stack.count(".py(") == 1
    assert "if rank in stopping:" in listing
    assert err.count("Rank 1 is at a breakpoint in train") == 1


def test_ranks_that_stop_together_are_taken_in_turn_and_the_variable_switches_stops_off(group, type_in, capsys):
    type_in("p rank", "c", "p rank", "c")
    assert group.run(adding_up(0, 3)) == [46] * 4
    out = capsys.readouterr().out
    assert "(Pdb rank 0) p rank\n0\n" in out
    assert "(Pdb rank 3) p rank\n3\n" in out
    type_in("q")
    assert group.options(env={"PYTHONBREAKPOINT": 0}).run(adding_up(2)) == [46] * 4
    with pytest.raises(gm.RankError, match=r"Rank 2 .*BdbQuit: The debugger was told to quit in train"):
        group.run(adding_up(2))


def test_an_async_run_is_stepped_across_a_wait_and_can_be_cancelled_at_its_stop(group, type_in, capsys):
    async def fetch():
        breakpoint()
        answer = await asyncio.sleep(0.01, 41)
        return answer + 1

    on_one = group.options(ranks=[2])
    type_in(f"until {fetch.__code__.co_firstlineno + 3}", "p answer", "n")
    assert on_one.run(fetch) == [42]
    assert "p answer\n41\n" in capsys.readouterr().out
    run = on_one.submit(fetch)
    await_stop(group, 2)
    assert group.diagnose().ranks[2].stack.count("File ") == 1
    assert run.cancel()
    assert on_one.run(lambda: (os.getpid(), sys.gettrace())) == [(group.ranks[2].pid, None)]


def test_diagnose_names_the_rank_and_the_command_attaches_through_the_relay_with_the_right_token(cluster, group):
    def debug(*arguments, **variables):
        command, env = [BIN / "gpumuster", "debug", *arguments], pointing_at(cluster, **variables)
        return subprocess.run(command, env=env, input="p loss\nc\n", capture_output=True, text=True, timeout=120)

    run = group.submit(adding_up(2))
    await_stop(group, 2)
    eventually(lambda: group.diagnose().waiting == (0, 1, 3))
    found = group.diagnose()
    assert f"Rank 2 is at a breakpoint in train ({__file__}:" in found.report
    assert f'Attach with "gpumuster debug {group.name}".' in found.report
    assert found.ranks[2].stack.count("File ") == 1

    assert debug(group.name, GPUMUSTER_TOKEN="wrong").returncode == 5
    assert group.diagnose().at_breakpoint == (2,)
    done = debug(group.name, GPUMUSTER_RELAY="1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "(Pdb rank 2) p loss\ntensor(12.)\n" in done.stdout
    assert run.result(60) == [46] * 4


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [(["nobody"], 3, "nobody"), (["shared", "--rank", "4"], 2, "ranks are 0 to 3"), (["shared"], 2, "has no input")],
)
def test_the_command_refuses_what_it_cannot_debug(cluster, group, monkeypatch, capsys, arguments, code, words):
    monkeypatch.setenv("GPUMUSTER_TOKEN", cluster.token)
    monkeypatch.setattr(sys, "argv", ["gpumuster", "debug", *arguments, "--url", cluster.url])
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == code
    assert words in capsys.readouterr().err


def test_a_timeout_ends_the_prompt_and_a_cancel_frees_the_users_threads_too(group, monkeypatch):
    pids = [rank.pid for rank in group.ranks]
    reading, writing = os.pipe()
    with os.fdopen(reading) as silent, os.fdopen(writing, "w"):
        monkeypatch.setattr(sys, "stdin", silent)
        with pytest.raises(gm.DeadlineError, match="Rank 1 is at a breakpoint"):
            group.options(timeout=1).run(adding_up(1))

    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: breakpoint()).result()

    run = group.submit(in_a_thread)
    await_stop(group, 0, 1, 2, 3)
    assert run.cancel()
    assert group.run(os.getpid) == pids
    assert group.diagnose().at_breakpoint == ()


def agent_class():
    class Agent:
        def act(self):
            rank = gm.here().rank
            if rank % 2:
                breakpoint()
            return rank

        async def think(self):
            thought = 6
            breakpoint()
            return thought

        def is_traced(self):
            return sys.gettrace() is not None

    return Agent


def test_methods_stop_at_their_caller(group, type_in, capsys):
    agents = group.spawn(agent_class())
    type_in("rank *= 10", "c", "rank *= 10", "c", "thought += 1", "where", "c")
    assert agents.act() == [0, 10, 2, 30]
    assert agents.is_traced() == [False] * 4
    assert agents[2].think() == 7
    assert capsys.readouterr().out.partition("(Pdb rank 2) where")[2].count(".py(") == 1


def test_a_call_that_times_out_at_a_breakpoint_does_not_keep_its_object(group):
    impatient = group.options(rank=1, timeout=1).share("agent", agent_class())
    with pytest.raises(gm.DeadlineError):
        impatient.act()
    assert group.options(rank=1, timeout=60).share("agent", agent_class()).is_traced() is False


def test_a_restart_lets_a_method_go_on(group):
    agent = group.options(rank=3).share("agent", agent_class())
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(agent.act)
        await_stop(group, 3)
        group.restart()
        assert call.result(60) == 3
