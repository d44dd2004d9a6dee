"""Concurrent clients while processes are killed and stopped, runs fail and the disk is full.

`make soak` runs it for ten minutes.
"""

import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch

import gpumuster as gm
from support.disks import full, small_disk
from support.peers import stopped
from support.programs import pointing_at, script, start_python
from support.servers import Serve, command_line, node_server, segments
from support.waiting import eventually

SECONDS, SEED = float(os.environ.get("SOAK_SECONDS", 45)), int(os.environ.get("SOAK_SEED", 0))
ROWS, COLUMNS, HANG_SECONDS = 4096, 256, 90

IMPATIENT_CLIENT = """
    import sys, time, gpumuster as gm

    class Idler:
        def idle(self, seconds):
            for _ in range(seconds * 100):
                time.sleep(0.01)

    group = gm.connect().find("steady")
    idlers = group.spawn(Idler)
    for line in sys.stdin:
        try:
            print("waiting", flush=True)
            group.run(time.sleep, 600) if line == "run\\n" else idlers.idle(600)
        except KeyboardInterrupt:
            assert (group.run(int), idlers.idle(0)) == ([0], [None])
            print("usable", flush=True)
    """


class Soak:
    """Each step takes the dice of its thread. Rows and sums must never fail, whatever is killed."""

    def __init__(self, server, cluster, steady, client):
        self.server, self.cluster, self.steady, self.client = server, cluster, steady, client
        self.group = cluster.group(gpus=[0, 2], name="store")
        self.table = self.group.put("table", torch.arange(ROWS)[:, None].repeat(1, COLUMNS))
        self.sums = self.group.zeros("sums", (2, COLUMNS), torch.int64)
        self.acknowledged = torch.arange(ROWS)  # Row r always holds r plus a multiple of ROWS, and only grows.
        self.no_crash = threading.Lock()  # A client that is sending a run when the service crashes gets an error.
        self.counts, self.longest, self.stop = Counter(), 0, threading.Event()

    def write(self, dice):
        rows = torch.tensor(dice.sample(range(ROWS), dice.choice([1, 30, 2000])))
        self.table[rows] = (values := self.acknowledged[rows] + ROWS)[:, None]
        self.acknowledged[rows] = values

    def read(self, dice):
        rows = torch.tensor(dice.choices(range(ROWS), k=dice.choice([1, 30, 2000])))
        least, got = self.acknowledged[rows], self.table[rows]
        assert torch.equal(got, got[:, :1].expand_as(got)), "a half-written row"
        assert torch.equal(got[:, 0] % ROWS, rows), "a wrong row"
        assert (got[:, 0] >= least).all(), "a lost write"

    def add(self, dice):
        self.sums.index_add_([0, 1, 1], 1)

    def call(self, dice):
        with suppress(gm.RankError, gm.NotFoundError, gm.UnavailableError):  # Its rank may be dead.
            assert self.group.options(rank=dice.randrange(2)).share("echo", dict).get(0, word := dice.random()) == word

    def spawn_and_drop(self, dice):
        """On a group of its own, whose ranks are never killed. So nothing here may fail."""
        agents, word = self.steady.spawn(dict), dice.random()
        assert agents.get(0, word) == [word]
        gm.drop(agents)

    def fail_a_run(self, dice):
        with self.no_crash, pytest.raises(gm.RankError, match="ZeroDivisionError"):
            self.steady.run(lambda: 1 / 0)

    def leave_a_result_for_later(self, dice):
        value = dice.randrange(100)
        with self.no_crash:
            run = self.steady.submit(torch.full, (dice.choice([1, 1 << 18]),), value)
        eventually(run.done)
        assert run.result()[0][-1] == value

    def press_ctrl_c(self, dice):
        """In a client that waits for a run or for a spawn's method."""
        with self.no_crash:
            print(dice.choice(["run", "call"]), file=self.client.stdin, flush=True)
            assert self.client.stdout.readline() == "waiting\n"
            time.sleep(dice.uniform(0.05, 0.3))
            self.client.send_signal(signal.SIGINT)
            assert self.client.stdout.readline() == "usable\n"

    def stop_a_process(self, dice):
        """For less than the silence timeout, so its callers only wait."""
        rank = dice.choice(self.group.info().ranks)
        service = self.server.member("gpumuster_service.main")
        with stopped(dice.choice([rank.pid, node_server(self.server, rank).pid, service.pid])):
            time.sleep(dice.uniform(0.1, 2))

    def fill_the_disk(self, dice):
        with full(self.server.state):
            time.sleep(dice.uniform(0.5, 2))
        time.sleep(1)  # What is only in memory while the disk is full would not survive a crash.

    def make_group(self, dice):
        with suppress(gm.UnavailableError), self.cluster.group(gpus=dice.choice([[1], [3], [1, 3]]), wait=60) as new:
            values = torch.arange(new.world_size) + dice.randrange(1000)
            assert new.all_reduce(new.put("values", values)) == values.sum()

    def kill_rank(self, dice):
        psutil.Process(dice.choice(self.group.info().ranks).pid).kill()
        eventually(lambda: self.group.info().state == "failed")
        self.group.restart()
        assert self.group.all_reduce([1, 2]) == 3

    def kill_service(self, dice):
        service = self.server.member("gpumuster_service.main")
        with self.no_crash:
            service.kill()
            eventually(lambda: not service.is_running())
            assert self.group.all_reduce([1, 2]) == 3

    def repeat(self, number, steps, pause):
        dice = random.Random(f"{SEED}/{number}")
        try:
            while not self.stop.wait(dice.uniform(0, 2 * pause)):
                steps.append(step := steps.pop(0))
                began = time.monotonic()
                step(dice)
                self.longest = max(self.longest, time.monotonic() - began)
                self.counts[step.__name__] += 1
        finally:
            self.stop.set()

    def run(self, seconds, *killers):
        work = [([step], 0.01) for step in (self.write, self.read, self.add, self.call)]
        on_steady = [self.spawn_and_drop, self.fail_a_run, self.leave_a_result_for_later, self.press_ctrl_c]
        work += [(on_steady, 0.3), ([self.make_group], 1), (list(killers), 1.5)]
        self.stop.clear()
        pool = ThreadPoolExecutor(len(work))
        threads = [pool.submit(self.repeat, f"{seconds}/{number}", *job) for number, job in enumerate(work)]
        self.stop.wait(seconds)
        self.stop.set()
        for thread in threads:
            thread.result(HANG_SECONDS)

    def footprint(self):
        """MiB, descriptors and threads of the processes that live throughout, each at its least in a few seconds."""
        kinds = {
            "node servers": [process for process in self.server.family() if "NodeActor" in command_line(process)],
            "service": [self.server.member("gpumuster_service.main")],
            "a rank": [psutil.Process(self.steady.ranks[0].pid)],
            "client": [psutil.Process()],
        }
        looks = {kind: [] for kind in kinds}
        for _ in range(10):
            for kind, processes in kinds.items():
                uses = ((p.memory_info().rss >> 20, p.num_fds(), p.num_threads()) for p in processes)
                looks[kind].append(list(map(sum, zip(*uses, strict=True))))
            time.sleep(0.2)
        return {kind: tuple(map(min, *found)) for kind, found in looks.items()}


@pytest.mark.timeout(SECONDS + 400)
def test_nothing_hangs_is_lost_or_leaks_whatever_befalls_the_cluster(tmp_path):
    with ExitStack() as stack:
        stack.enter_context(small_disk(tmp_path / "state", "64m"))
        server = stack.enter_context(Serve(tmp_path, "--simulate", "2x2"))
        cluster = stack.enter_context(server.connect())
        steady = cluster.group(ranks=1, name="steady")
        program = script(tmp_path, IMPATIENT_CLIENT)
        client = stack.enter_context(start_python(program, env=pointing_at(cluster), stdin=subprocess.PIPE))
        soak = Soak(server, cluster, steady, client)
        harms = [soak.stop_a_process, soak.fill_the_disk, soak.kill_rank]
        soak.run(SECONDS * 0.2, soak.kill_service, *harms)
        early = soak.footprint()
        soak.run(SECONDS * 0.5, *harms, soak.kill_service)
        soak.run(SECONDS * 0.3, *reversed(harms))  # One service lives through all of this, so that a leak in it shows.
        late = soak.footprint()
        print(f"\nSeed {SEED}, {SECONDS:g} s: {dict(soak.counts)}. The longest step took {soak.longest:.1f} s.")
        print(f"MiB, descriptors and threads, early: {early}\nMiB, descriptors and threads, late: {late}")
        assert len(soak.counts) == 13
        assert soak.longest < HANG_SECONDS
        assert torch.equal(soak.table[:, 0], soak.acknowledged)
        assert soak.sums[:, -1].tolist() == [soak.counts["add"], 2 * soak.counts["add"]]
        for kind, uses in late.items():
            grown = [after - before for after, before in zip(uses, early[kind], strict=True)]
            assert [growth < most for growth, most in zip(grown, (50, 20, 20), strict=True)] == [True] * 3, kind
        soak.group.close()
        steady.close()
        assert (cluster.groups(), segments()) == ([], set())
        eventually(lambda: not any((server.state / "spool").iterdir()))
