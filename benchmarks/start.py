"""From asking for 4 ranks to the end of their first all-reduce, on simulated GPUs, beside torchrun.

Also the time that importing takes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

import gpumuster as gm
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, Timing, race

ROUNDS = 5
SCRIPT = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
assert total == 4
print(f"{time.time()} ", end="")
dist.destroy_process_group()
"""


def ours(cluster: gm.Cluster) -> float:
    start = time.time()
    with cluster.group(gpus=4) as group:
        assert group.all_reduce([torch.ones(1)] * 4) == 4
        return time.time() - start


def torchrun(script: Path) -> float:
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": ""}
    start = time.time()
    command = [sys.executable, "-m", "torch.distributed.run", *options, script]
    return max(map(float, subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).split())) - start


def wait_until_idle() -> None:
    """A released group's successors are still importing torch."""
    deadline = time.monotonic() + 60
    while psutil.cpu_percent(1) * psutil.cpu_count() > 50 and time.monotonic() < deadline:
        pass


def imports() -> list[Row]:
    def python(*arguments: str) -> Callable[[object], int]:
        return lambda _: subprocess.run([sys.executable, *arguments], capture_output=True).returncode

    ways = {
        "import gpumuster": python("-c", "import gpumuster"),
        "gpumuster --help": python("-m", "gpumuster", "--help"),
    }
    timings = race(ways | {"import torch": python("-c", "import torch")}, [None], lambda _, __, code: code == 0, 7)
    return [within(f"`{way}`", {OURS: timings[way], "import torch": timings["import torch"]}, 0.25) for way in ways]


def measure() -> list[Row]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "first.py")).write_text(SCRIPT)
        for work, keep_warm in (("Cold", 0), ("Warm", 600)):
            with gm.local(nodes=1, gpus_per_node=4, keep_warm=keep_warm) as cluster:
                samples: dict[str, list[float]] = {OURS: [], "torchrun": []}
                ours(cluster)
                for _ in range(ROUNDS):
                    wait_until_idle()
                    samples["torchrun"].append(torchrun(script))
                    samples[OURS].append(ours(cluster))
            results[work] = {name: Timing.of(times) for name, times in samples.items()}
    work = "From a request to the first all-reduce on 4 ranks"
    return [faster(f"{work}, warm", results["Warm"], 20), within(f"{work}, cold", results["Cold"], 1.3), *imports()]
