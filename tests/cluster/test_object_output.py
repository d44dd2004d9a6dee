"""What methods print, at their callers and in the logs."""

import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

import gpumuster as gm
from support.programs import pointing_at, script, start_python
from support.waiting import eventually


class Talker:
    def __init__(self, greeting=None):
        if greeting:
            print(greeting)

    def say(self, *words, **options):
        print(*words, **options)
        return len(words)

    def complain(self):
        print("no end of line ✓", end="", file=sys.stderr)
        raise ValueError

    def relay(self, others):
        print("asking")
        others[1:3].say("answering")
        return others[3].say.future("later").result()

    def flood(self, count):
        if gm.here().rank == 2:
            for number in range(count):
                print("line", number)
        dist.barrier()


def test_prints_reach_the_caller_and_the_logs_once(group, capsys):
    talkers, boss = group.spawn(Talker, "made"), group.options(rank=1).share("boss", Talker)
    assert talkers.say("hello", 1) == [2] * 4
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(
        f"[rank {rank}] {text}" for rank in range(4) for text in ("made", "hello 1")
    )
    assert boss.relay(talkers) == 1
    first, *middle, last = capsys.readouterr().out.splitlines()
    assert (first, sorted(middle), last) == (
        "[rank 1] asking",
        ["[rank 1] answering", "[rank 2] answering"],
        "[rank 3] later",
    )
    with pytest.raises(ValueError):
        talkers[2].complain()
    group.options(quiet=True).object("boss").say("unheard")
    assert tuple(capsys.readouterr()) == ("", "[rank 2] no end of line ✓\n")
    assert [group.logs().count(text) for text in ("[rank 2] answering", "[rank 1] unheard")] == [1, 1]
    group.run(lambda: gm.here().rank or boss.say("from a run"))
    assert capsys.readouterr().out == "[rank 1] from a run\n"


def test_a_rank_that_prints_much_is_heard_while_the_others_wait_for_it(group, capsys):
    group.options(timeout=60).spawn(Talker).flood(3000)
    assert capsys.readouterr().out.splitlines() == [f"[rank 2] line {number}" for number in range(3000)]


def test_a_method_that_keeps_printing_still_times_out_and_a_closed_output_fails_no_call(group, monkeypatch):
    def chatter(talker):
        for _ in range(1500):
            talker.say("more")
            time.sleep(0.001)

    talkers = group.options(name="talkers").spawn(Talker)
    with pytest.raises(gm.DeadlineError):
        gm.apply(group.options(timeout=0.5, quiet=True).object("talkers")[0], chatter)
    with open(os.devnull, "w") as closed:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdout", closed)
    assert talkers[1].say("unseen") == 1


@pytest.mark.parametrize("relay", ["0", "1"])
def test_output_is_live_and_ctrl_c_stops_an_async_method(cluster, group, tmp_path, relay):
    source = """
        import asyncio, gpumuster as gm
        class Sleeper:
            async def sleep(self):
                rank = gm.here().rank
                try:
                    if rank == 3:
                        print("asleep")
                    while rank == 1:
                        pass
                    await asyncio.sleep(600)
                finally:
                    self.has_cleaned_up = True
        sleepers = gm.connect().find("shared").spawn(Sleeper)
        try:
            sleepers.sleep()
        except KeyboardInterrupt:
            print(sleepers.has_cleaned_up)
        """
    client = start_python(script(tmp_path, source), env=pointing_at(cluster, GPUMUSTER_RELAY=relay))
    assert client.stdout.readline() == "[rank 3] asleep\n"
    client.send_signal(signal.SIGINT)
    assert client.communicate(timeout=60)[0] == "[True, True, True, True]\n"


def test_a_caller_that_is_stopped_does_not_hold_up_a_method_that_prints(cluster, group, tmp_path):
    done = group.share("done", list)
    source = """
        import os, signal, gpumuster as gm
        def chatter(done, caller):
            os.kill(caller, signal.SIGSTOP)
            for _ in range(300):
                print("x" * 5000)
            done.append(True)
            return "the result"
        print(gm.apply(gm.connect().find("shared").options(quiet=True).object("done"), chatter, os.getpid()))
        """
    client = start_python(script(tmp_path, source), env=pointing_at(cluster))
    eventually(lambda: len(done))
    client.send_signal(signal.SIGCONT)
    assert client.communicate(timeout=60)[0] == "the result\n"
