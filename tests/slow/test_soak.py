"""Concurrent clients while ranks and the service are killed. `make soak` runs it for ten minutes."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

import gpumuster as gm
from support.servers import Serve, command_line, segments
from support.waiting import eventually

SECONDS, SEED = float(os.environ.get("SOAK_SECONDS", 45)), int(os.environ.get("SOAK_SEED", 0))
ROWS, COLUMNS, HANG_SECONDS = 4096, 256, 90


class Soak:
    """Each step takes the dice of its thread. Rows and sums must never fail, whatever is killed."""

    def __init__(self, server, cluster):
        self.server, self.cluster = server, cluster
        self.group = cluster.group(gpus=[0, 2], name="store")
        self.table = self.group.put("table", torch.arange(ROWS)[:, None].repeat(1, COLUMNS))
        self.sums = self.group.zeros("sums", (2, COLUMNS), torch.int64)
        self.acknowledged = torch.arange(ROWS)  # Row r always holds r plus a multiple of ROWS, and only grows.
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
        (service := self.server.member("gpumuster_service.main")).kill()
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
        work += [([self.make_group], 1), (list(killers), 3)]
        self.stop.clear()
        pool = ThreadPoolExecutor(len(work))
        threads = [pool.submit(self.repeat, f"{seconds}/{number}", *job) for number, job in enumerate(work)]
        self.stop.wait(seconds)
        self.stop.set()
        for thread in threads:
            thread.result(HANG_SECONDS)

    def footprint(self):
        """MiB and descriptors of the processes that live throughout."""
        servers = [process for process in self.server.family() if "NodeActor" in command_line(process)]
        kinds = {"node servers": servers, "service": [self.server.member("gpumuster_service.main")]}
        return {
            kind: (sum(p.memory_info().rss for p in processes) >> 20, sum(p.num_fds() for p in processes))
            for kind, processes in (kinds | {"client": [psutil.Process()]}).items()
        }


@pytest.mark.timeout(SECONDS + 400)
def test_nothing_hangs_is_lost_or_leaks_while_ranks_and_the_service_are_killed(tmp_path):
    with Serve(tmp_path, "--simulate", "2x2") as server, server.connect() as cluster:
        soak = Soak(server, cluster)
        soak.run(SECONDS * 0.2, soak.kill_service, soak.kill_rank)
        early = soak.footprint()
        soak.run(SECONDS * 0.5, soak.kill_rank, soak.kill_service)
        soak.run(SECONDS * 0.3, soak.kill_rank)  # One service lives through all of this, so that a leak in it shows.
        late = soak.footprint()
        print(f"\nSeed {SEED}, {SECONDS:g} s: {dict(soak.counts)}. The longest step took {soak.longest:.1f} s.")
        print(f"MiB and descriptors, early: {early}\nMiB and descriptors, late: {late}")
        assert len(soak.counts) == 7
        assert soak.longest < HANG_SECONDS
        assert torch.equal(soak.table[:, 0], soak.acknowledged)
        assert soak.sums[:, -1].tolist() == [soak.counts["add"], 2 * soak.counts["add"]]
        for kind, (memory, descriptors) in late.items():
            assert (memory - early[kind][0] < 50, descriptors - early[kind][1] < 20) == (True, True), kind
        soak.group.close()
        assert (cluster.groups(), segments()) == ([], set())
