"""How cost grows with node servers, with readers, and with the nodes in the scheduler's books."""

import asyncio
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

from benchmarks import stand_ins
from benchmarks.nodes import ROWS, is_right, table_on
from benchmarks.report import Row
from benchmarks.timing import OURS, Timing, race
from gpumuster_core.config.settings import Settings
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.models import ClusterInfo, Gpu, Node
from gpumuster_core.rows.client.table import Table
from gpumuster_service.api.app import create_app
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.lifecycle.events import GroupRequested
from gpumuster_service.groups.state import State
from gpumuster_service.scheduler.placement import Usage, place
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest


def growth(work: str, timings: dict[int, Timing], noun: str, shown: int) -> Row:
    """The work grows with the count, so the time may too."""
    least, most = min(timings), max(timings)
    ratio = timings[most].median / timings[least].median
    named = {OURS if count == shown else f"{count:,} {noun}": timing for count, timing in timings.items()}
    result = f"{ratio:.3g}× the time for {most // least}× the {noun}"
    return Row(f"{work}, {shown:,} {noun}", result, f"at most {most // least}×", ratio <= most // least, named)


def read_along(table: Table, gate: multiprocessing.Barrier, results: multiprocessing.Queue) -> None:
    table.gather(np.array([0, -1]))
    gate.wait()
    times, random, end = [], np.random.default_rng(os.getpid()), time.monotonic() + 3
    while time.monotonic() < end:
        rows, start = random.integers(ROWS, size=256), time.perf_counter()
        got = table.gather(rows)
        times.append(time.perf_counter() - start)
        assert is_right(None, rows, got)
    results.put(times)


def with_readers(table: Table, count: int) -> list[float]:
    context = multiprocessing.get_context("fork")
    gate, results = context.Barrier(count), context.Queue()
    readers = [context.Process(target=read_along, args=(table, gate, results)) for _ in range(count)]
    for reader in readers:
        reader.start()
    times = [seconds for _ in readers for seconds in results.get(timeout=120)]
    for reader in readers:
        reader.join()
    return times


def gathers() -> Iterator[Row]:
    with ExitStack() as stack:
        tables = {servers: stack.enter_context(table_on(servers)) for servers in (2, 8, 32)}
        batches = list(np.random.default_rng(0).integers(ROWS, size=(20, 4096)))
        yield growth(
            "Gather 4,096 rows", race({n: t.gather for n, t in tables.items()}, batches, is_right), "node servers", 32
        )
        times = {count: with_readers(tables[2], count) for count in (1, 8, 64)}
    rates = " and ".join(f"{len(times[count]) / 3:,.0f}" for count in (1, 64))
    named = {"1 reader": Timing.of(times[1]), "8 readers": Timing.of(times[8]), OURS: Timing.of(times[64])}
    result, steady = f"{rates} gathers a second in all, for 1 and 64", len(times[64]) >= len(times[1])
    yield Row("Gather 256 rows, 64 readers at once", result, "no fewer for 64", steady, named)


def made_up_nodes(count: int) -> tuple[Node, ...]:
    """Each has 8 GPUs in two NVLink islands."""

    def gpu(id: int) -> Gpu:
        island = range(id - id % 4, id - id % 4 + 4)
        return Gpu(id, id // 8, id % 8, f"GPU-{id}", "Made up", 80 << 30, True, None, tuple(set(island) - {id}))

    return tuple(Node(n, f"node-{n}", "", 64, 1 << 40, tuple(map(gpu, range(8 * n, 8 * n + 8)))) for n in range(count))


def placing(counts: tuple[int, ...]) -> dict[int, Timing]:
    def on(count: int) -> Callable:
        nodes, taken = made_up_nodes(count), random.Random(0).sample(range(8 * count), 8 * count // 3)
        usage = Usage(dict.fromkeys(taken, WHOLE))
        return lambda resources: (place(resources, nodes, usage), usage.taken.keys())

    contenders = {count: on(count) for count in counts}
    return race(
        contenders,
        [ResourceRequest(64)] * 5,
        lambda _, __, got: len({rank.gpus[0] for rank in got[0]} - set(got[1])) == 64,
    )


class OnPaper(Cluster):
    """The real routes and books with no Ray behind them. A third of the GPUs are in groups of 64."""

    def __init__(self, count: int) -> None:
        super().__init__(stand_ins.Driver(), Settings(), StateDir(Path()), State())
        self.nodes.all = self.ledger.nodes = made_up_nodes(count)
        for name in map(str, range(count // 24)):  # The lifecycle's instructions are not carried out.
            self.controller.lifecycle.handle(GroupRequested(name, name, ResourceRequest(64), 0, None), 0)
            self.add_group(name, None)

    async def survey(self) -> None:
        pass


def routes(count: int) -> dict[str, Timing]:
    transport = httpx.ASGITransport(create_app(OnPaper(count), ClusterInfo(None, {}), "token"))
    client = httpx.AsyncClient(
        transport=transport, base_url="http://localhost", headers={"Authorization": "Bearer token"}
    )
    with asyncio.Runner() as runner:
        contenders = {
            "GET /v1/topology": lambda _: runner.run(client.get("/v1/topology")),
            "POST /v1/dry-run": lambda _: runner.run(client.post("/v1/dry-run", json={"gpus": 64})),
            "GET /v1/groups": lambda _: runner.run(client.get("/v1/groups")),
        }
        return race(contenders, range(3), lambda _, __, response: response.status_code == 200)


def measure() -> list[Row]:
    counts = (100, 1000)
    placed, served = placing(counts), {count: routes(count) for count in counts}
    scaled = growth("Place 64 GPUs", placed, "made-up nodes", 1000)
    met = scaled.met and placed[1000].median < 0.02
    return [
        *gathers(),
        Row(scaled.work, scaled.result, f"{scaled.target} and 20 ms", met, scaled.timings),
        *(growth(f"`{route}`", {n: served[n][route] for n in counts}, "made-up nodes", 1000) for route in served[100]),
    ]
