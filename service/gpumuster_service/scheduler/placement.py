"""Chooses the nodes and GPUs for a request: all of it, or nothing."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby

from gpumuster_core.models import Gpu, Node, Rank
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest

IDLE_RANK_CPUS = 0.125
"""What a CPU-only rank books if it names no CPUs. It keeps a slip of the finger from starting a thousand processes."""


@dataclass(frozen=True)
class Usage:
    """What is not to be had: units by GPU id, and CPUs by node id. `warm` GPUs have an actor waiting."""

    taken: Mapping[int, int] = field(default_factory=dict)
    taken_cpus: Mapping[int, float] = field(default_factory=dict)
    warm: Set[int] = frozenset()


def cpus_booked(resources: ResourceRequest) -> float:
    return resources.cpus_per_rank or (0 if resources.width else IDLE_RANK_CPUS)


def place(resources: ResourceRequest, nodes: Sequence[Node], usage: Usage) -> tuple[Rank, ...] | None:
    """The ranks, node by node and in GPU order, or None if they do not all fit."""
    alive = [node for node in nodes if node.alive]
    open_gpus = {node.id: _open_gpus(resources, node, usage) for node in alive}
    warmth = {node: sum(gpu.id in usage.warm for gpu in gpus) for node, gpus in open_gpus.items()}
    # CPU-only ranks get a CPU each if there are enough, before any node is crowded.
    for cpus in dict.fromkeys([resources.cpus_per_rank or float(not resources.width), cpus_booked(resources)]):
        room = {node.id: _room(resources, node, open_gpus[node.id], usage, cpus) for node in alive}
        wanted = resources.ranks // resources.together
        if sum(room.values()) >= wanted:
            counts = _spread(room, wanted) if resources.strategy == "spread" else _pack(room, warmth, wanted)
            used = (node for node in alive if node.id in counts)
            seated = [(node, _seats(resources, counts[node.id], open_gpus[node.id], usage)) for node in used]
            ranks: list[Rank] = []
            # A node that came back with other GPUs has a new id, and its GPUs have their old ones.
            for node, seats in sorted(seated, key=lambda pair: pair[1][0]):
                for local_rank, gpus in enumerate(seats):
                    ranks.append(Rank(len(ranks), local_rank, len(seats), node.id, node.host, gpus))
            return tuple(ranks)
    return None


def room_on(resources: ResourceRequest, node: Node, usage: Usage) -> int:
    """How many of the ranks fit on a node. `place` succeeds exactly if the living nodes have room for all together."""
    gpus = _open_gpus(resources, node, usage)
    return _room(resources, node, gpus, usage, cpus_booked(resources)) * resources.together


def _open_gpus(resources: ResourceRequest, node: Node, usage: Usage) -> list[Gpu]:
    most = WHOLE - resources.share * resources.together
    gpus = [gpu for gpu in node.gpus if usage.taken.get(gpu.id, 0) <= most and resources.accepts(gpu)]
    return [gpu for gpu in gpus if _lots(resources, gpu, usage)] if resources.memory else gpus


def _lots(resources: ResourceRequest, gpu: Gpu, usage: Usage) -> int:
    """How many times over the ranks that go together fit on a GPU."""
    return (WHOLE - usage.taken.get(gpu.id, 0)) // (resources.share_of(gpu) * resources.together)


def _room(resources: ResourceRequest, node: Node, gpus: list[Gpu], usage: Usage, cpus: float) -> int:
    """How many lots of `resources.together` ranks fit on a node."""
    most = resources.ranks_per_node or 1 << 30
    if cpus:
        most = min(most, max(0, int((node.cpus - usage.taken_cpus.get(node.id, 0)) / cpus)))
    if not resources.width:
        return most
    whole = resources.share == WHOLE
    by_gpus = len(gpus) // resources.width if whole else sum(_lots(resources, gpu, usage) for gpu in gpus)
    return min(by_gpus, most // resources.together)


def _pack(room: Mapping[int, int], warmth: Mapping[int, int], wanted: int) -> dict[int, int]:
    """The fewest nodes: the roomiest until one can hold the rest, and then the tightest that can."""
    nodes = sorted((size, -warmth[node], node) for node, size in room.items() if size)
    counts = {}
    while wanted:
        size, _, node = nodes.pop(bisect_left(nodes, (min(wanted, nodes[-1][0]),)))
        counts[node] = min(size, wanted)
        wanted -= counts[node]
    return counts


def _spread(room: Mapping[int, int], wanted: int) -> dict[int, int]:
    """The most nodes, as evenly as they allow."""
    counts: dict[int, int] = {}
    nodes = sorted((node for node in room if room[node]), key=lambda node: -room[node])
    while wanted:
        for node in nodes[:wanted]:
            counts[node] = counts.get(node, 0) + 1
        wanted -= min(wanted, len(nodes))
        nodes = [node for node in nodes if counts.get(node, 0) < room[node]]
    return counts


def _seats(resources: ResourceRequest, lots: int, gpus: list[Gpu], usage: Usage) -> list[tuple[int, ...]]:
    """The GPU ids of each rank on one node."""
    if not resources.width:
        return [()] * lots
    if resources.share < WHOLE:
        # Packing fills GPUs that are shared already, and spreading takes a lot from each in turn.
        spread = resources.strategy == "spread"
        free = {gpu.id: _lots(resources, gpu, usage) for gpu in gpus}
        offers = sorted(
            (turn if spread else 0, -room if spread else room, gpu not in usage.warm, gpu)
            for gpu, room in free.items()
            for turn in range(room)
        )
        return sorted((offer[-1],) for offer in offers[:lots] for _ in range(resources.together))
    chosen = _neighbours(sorted(gpus, key=lambda gpu: (gpu.id not in usage.warm, gpu.id)), lots * resources.width)
    chosen.sort(key=lambda gpu: gpu.id)
    seats = []
    while chosen:
        own = _grow(chosen[0], chosen, resources.width)
        chosen = [gpu for gpu in chosen if gpu not in own]
        seats.append(tuple(sorted(gpu.id for gpu in own)))
    return seats


def _neighbours(gpus: list[Gpu], size: int) -> list[Gpu]:
    """The GPUs with the most NVLinks among them. Of equals, the earliest in the list."""
    if size in (1, len(gpus)) or not any(gpu.nvlink_peers for gpu in gpus):
        return gpus[:size]
    return max((_grow(seed, gpus, size) for seed in gpus), key=lambda own: sum(_links(gpu, own) for gpu in own))


def _grow(seed: Gpu, gpus: list[Gpu], size: int) -> list[Gpu]:
    own, rest = [seed], [gpu for gpu in gpus if gpu is not seed]
    while len(own) < size:
        own.append(max(rest, key=lambda gpu: _links(gpu, own)))
        rest.remove(own[-1])
    return own


def _links(gpu: Gpu, others: list[Gpu]) -> int:
    return sum(other.id in gpu.nvlink_peers for other in others)


def by_node(ranks: Sequence[Rank]) -> dict[int, list[Rank]]:
    return {node: list(members) for node, members in groupby(ranks, lambda rank: rank.node)}
