"""Placing 64 GPUs on made-up clusters whose nodes have 8 GPUs in two NVLink islands, with a third of them taken."""

import random

from benchmarks.timing import race
from gpumuster_core.models import Gpu, Node
from gpumuster_service.scheduler.demand import WHOLE, Demand
from gpumuster_service.scheduler.placement import Vacancy, place


def made_up_nodes(count: int) -> list[Node]:
    def gpu(id: int) -> Gpu:
        island = range(id - id % 4, id - id % 4 + 4)
        return Gpu(id, id // 8, id % 8, f"GPU-{id}", "Made up", 80 << 30, True, None, tuple(set(island) - {id}))

    return [Node(n, f"node-{n}", "", 64, 1 << 40, tuple(map(gpu, range(8 * n, 8 * n + 8)))) for n in range(count)]


def time_placing(count: int) -> str:
    nodes = made_up_nodes(count)
    taken = dict.fromkeys(random.Random(0).sample(range(8 * count), 8 * count // 3), WHOLE)
    timings = race(
        {"place": lambda demand: place(demand, nodes, Vacancy(taken))},
        [Demand(64)] * 5,
        lambda _, ranks: len({rank.gpus[0] for rank in ranks} - taken.keys()) == 64,
    )
    return f"| {count:,} | {timings['place']} | {timings['place'].median / count * 1e6:.1f} µs |"


def main() -> None:
    print("| Nodes | Placing 64 GPUs | For each node |\n| --- | --- | --- |")
    print(*map(time_placing, (250, 1000, 4000)), sep="\n", end="\n\n", flush=True)
