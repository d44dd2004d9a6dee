"""From asking for 4 ranks to the end of their first all-reduce, on simulated GPUs, beside torchrun."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import gpumuster as gm
from benchmarks.timing import OURS, Timing, show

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


def main() -> None:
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
    show("Start", results, ["torchrun"])
