"""What the service costs when it is large or its queue is long, and how soon it tells of a death."""

import os
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch.distributed as dist

import gpumuster as gm
from benchmarks.report import Row
from benchmarks.stand_ins import GPUS, stand_in_cluster
from benchmarks.timing import OURS, Timing, duration

NODES, PAGES, SECONDS = 1000, 10, 30


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def large_cluster() -> Row:
    """A page that is open and left alone only reads /v1/events."""
    with stand_in_cluster(NODES) as (cluster, service):
        for _ in range(NODES * GPUS // 64):
            cluster.group(gpus=64, detach=True)
        readings, done = Counter(), threading.Event()

        def be_page(number: int) -> None:
            for name, data in cluster._client.events():
                readings[number] += len(data) * (name == "readings")
                if done.is_set():
                    return

        pages = [threading.Thread(target=be_page, args=(number,)) for number in range(PAGES)]
        for page in pages:
            page.start()
        time.sleep(5)
        before, began, seen = cpu_seconds(service), time.monotonic(), readings.copy()
        time.sleep(SECONDS)
        cores = (cpu_seconds(service) - before) / (time.monotonic() - began)
        fewest = min(readings[number] - seen[number] for number in range(PAGES))
        done.set()
        for page in pages:
            page.join()
        assert all(gpu.groups and gpu.utilization is not None for gpu in cluster.topology().gpus)
        assert fewest > NODES * GPUS * SECONDS * 0.75, f"A page has got only {fewest} readings."
    work = f"The service with {NODES:,} stand-in nodes in use and {PAGES} open pages"
    return Row(work, f"{cores:.2f} of a core", "under 0.5", cores < 0.5)


def long_queue(cluster: gm.Cluster) -> Row:
    family = psutil.Process().children(recursive=True)
    commands = {p: p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"]) if p in family}
    (service,) = [process for process, command in commands.items() if "gpumuster_service.main" in command]
    costs: dict[int, list[float]] = {100: [], 1000: []}
    for count in [100, 1000] * 3:
        before = cpu_seconds(service)
        requests = [cluster.request(gpus=1, wait=600) for _ in range(count)]
        assert requests[-1].info().place == count
        for request in requests:
            request.close()
        costs[count].append(cpu_seconds(service) - before)
    few, many = Timing.of(costs[100]), Timing.of(costs[1000])
    ratio, timings = many.median / few.median, {OURS: many, "100 requests": few}
    work = "The service's CPU time to queue and cancel 1,000 requests"
    return Row(work, f"{ratio:.3g}× that of 100", "at most 15×", ratio <= 15, timings)


def deaths(group: gm.Group, note: Path) -> Row:
    def die_while_the_others_wait() -> None:
        dist.barrier()
        if gm.here().rank == 3:
            note.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    delays = []
    for _ in range(10):
        with suppress(gm.RankError):
            group.run(die_while_the_others_wait)
        delays.append(time.monotonic() - float(note.read_text()))
        assert "SIGKILL" in group.info().error["detail"]
        group.restart()
    work, timings = "From a rank's death to its caller's error", {OURS: Timing.of(delays)}
    return Row(work, f"{duration(max(delays))} at the longest", "within 1 s", max(delays) <= 1, timings)


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        group = cluster.group(gpus=4)
        rows = [deaths(group, Path(folder, "note")), long_queue(cluster)]
    return [*rows, large_cluster()]
