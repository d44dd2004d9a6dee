"""What passes through the service: runs, collectives and REST. And collectives inside a run, beside torchrun."""

import http.client
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import ray
import torch
import torch.distributed as dist

import gpumuster as gm
from benchmarks.peers import ray_actors
from benchmarks.report import Row, within
from benchmarks.timing import OURS, Timing, race


def nothing() -> None:
    pass


class PlainActor:
    def join(self, store: str, rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)

    def nothing(self) -> None:
        pass

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        dist.all_reduce(total := torch.tensor(values))
        return total.numpy()


def beside_ray_actors(url: str, token: str, folder: str) -> list[Row]:
    """On a rank of another group, because that can use both the SDK and Ray."""
    inputs = [torch.full((4,), float(rank)) for rank in range(4)]
    with gm.connect(url, token) as cluster, ray_actors(PlainActor, dict.fromkeys(range(4), ())) as actors:
        group = cluster.find("measured")
        ray.get([actor.join.remote(f"{folder}/store", rank) for rank, actor in actors.items()])
        runs = {
            OURS: lambda _: group.run(nothing),
            "Ray actors": lambda _: ray.get([actor.nothing.remote() for actor in actors.values()]),
        }
        sums = {
            OURS: lambda _: group.all_reduce(inputs),
            "Ray actors": lambda _: ray.get([actors[r].all_reduce.remote(inputs[r].numpy()) for r in actors])[0],
        }
        return [
            within("`group.run(nothing)` on 4 ranks", race(runs, range(50), lambda _, __, got: got == [None] * 4), 2.5),
            within(
                "Small all-reduce from the SDK on 4 ranks",
                race(sums, range(50), lambda _, __, got: got.tolist() == [6] * 4),
                2,
            ),
        ]


def over_rest(cluster: gm.Cluster, group: gm.Group) -> Row:
    torch.set_num_threads(1)  # Idle threads of torch's would spin after each check.
    whole = torch.rand(1_000_000, 128)
    table, connection = group.put("table", whole), http.client.HTTPConnection(urlsplit(cluster.url).netloc)
    headers = {"Authorization": f"Bearer {cluster.token}", "Accept": "application/octet-stream"}

    def gather(rows: torch.Tensor) -> np.ndarray:
        connection.request(
            "POST", f"/v1/groups/{group.id}/tensors/table/gather", json.dumps({"rows": rows.tolist()}).encode(), headers
        )
        return np.frombuffer(connection.getresponse().read(), np.float32).reshape(-1, 128)

    contenders = {OURS: gather, "the direct path": table.__getitem__}
    timings = race(
        contenders, list(torch.randint(len(whole), (20, 4096))), lambda _, rows, got: np.array_equal(got, whole[rows])
    )
    return within("Gather 4,096 rows over REST, binary", timings, 4)


def time_all_reduces() -> list[float]:
    import time

    import torch
    import torch.distributed as dist

    times, values = [], torch.empty(1 << 20)
    for _ in range(20):
        values.fill_(1)
        start = time.perf_counter()
        dist.all_reduce(values)
        times.append(time.perf_counter() - start)
        assert values.eq(2).all()
    return times[2:]


def beside_torchrun(group: gm.Group, folder: str) -> Iterator[Row]:
    """Both jobs stay up and take turns. torchrun's waits for a line on its input."""
    Path(folder, "job.py").write_text(
        f"{inspect.getsource(time_all_reduces)}\n"
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "while True:\n"
        "    dist.broadcast(going := torch.tensor(dist.get_rank() or len(sys.stdin.readline())), 0)\n"
        "    if not going: break\n"
        "    times = time_all_reduces()\n"
        "    if not dist.get_rank(): print(times, flush=True)\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    samples: dict[str, list[float]] = {OURS: [], "torchrun": []}
    with subprocess.Popen([*launcher, "--nproc-per-node=2", Path(folder, "job.py")], env=env, **pipes) as job:
        for _ in range(100):
            job.stdin.write(b"\n")
            samples["torchrun"] += json.loads(job.stdout.readline())
            samples[OURS] += group.run(time_all_reduces)[0]
    yield within(
        "All-reduce of 4 MiB inside `run` on 2 ranks", {name: Timing.of(t) for name, t in samples.items()}, 1.03
    )


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        with cluster.group(gpus=4, name="measured") as group, cluster.group(ranks=1) as caller:
            rows = [*caller.run(beside_ray_actors, cluster.url, cluster.token, folder)[0], over_rest(cluster, group)]
        return [*rows, *beside_torchrun(cluster.group(gpus=2), folder)]
