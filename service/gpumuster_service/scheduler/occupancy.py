"""Works out what is taken: by our groups, by other Ray jobs, and for requests that are ahead in the queue."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpumuster_core.models import Node, Topology
from gpumuster_service.scheduler.booking import Booking
from gpumuster_service.scheduler.placement import Usage, cpus_booked
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest


@dataclass(frozen=True)
class Foreign:
    """What other Ray jobs hold on a node. Ray tells only how many GPUs, so `known` has those found out by trying."""

    gpus: int = 0
    cpus: float = 0
    known: frozenset[int] = frozenset()


@dataclass
class Occupancy:
    """Units by GPU id, and CPUs by node id. Both add up, so that a booking can be taken out again."""

    nodes: Sequence[Node]
    slots: Set[int] = frozenset()
    units: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    cpus: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def usage(self) -> Usage:
        """It follows later changes."""
        return Usage(self.units, self.cpus, self.slots)

    def add(self, bookings: Iterable[Booking]) -> None:
        self._count(bookings, 1)

    def remove(self, bookings: Iterable[Booking]) -> None:
        self._count(bookings, -1)

    def has_room_for(self, booking: Booking) -> bool:
        """On the very GPUs and nodes that its ranks name."""
        ranks_on = Counter(rank.node for rank in booking.ranks or ())
        cpus = cpus_booked(booking.resources)
        return (
            ranks_on.keys() <= self._nodes_by_id.keys()
            and all(
                self.cpus[id] + cpus * count <= self._nodes_by_id[id].cpus for id, count in ranks_on.items() if cpus
            )
            and all(self.units[gpu] + units <= WHOLE for gpu, units in booking.units.items())
            and booking.units.keys()
            <= {gpu.id for id in ranks_on for gpu in self._nodes_by_id[id].gpus if not gpu.fault}
        )

    @cached_property
    def _nodes_by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    def add_foreign(self, foreign: Mapping[int, Foreign], resources: ResourceRequest) -> None:
        """Guess which GPUs other jobs have, in the way that is best for this request."""
        for node in self.nodes:
            theirs = foreign.get(node.id)
            if theirs:
                # Ray gives out the lowest free GPU, so those are the best guess, after any that would not do anyway.
                # A wrong guess shows when the GPU is reserved, and the request is then placed again.
                unknown = [gpu for gpu in node.gpus if gpu.id not in self.slots and gpu.id not in theirs.known]
                unknown.sort(key=lambda gpu: (self.units.get(gpu.id, 0) > 0, resources.accepts(gpu)))
                guessed = [gpu.id for gpu in unknown[: max(0, theirs.gpus - len(theirs.known))]]
                self._bar([*theirs.known, *guessed])
                self.cpus[node.id] += theirs.cpus

    def hold_back(self, ahead: Collection[ResourceRequest]) -> None:
        """Count as taken all that these requests could use."""
        for node in self.nodes:
            for earlier in ahead:
                usable = [gpu.id for gpu in node.gpus if earlier.accepts(gpu)]
                self._bar(usable)
                if cpus_booked(earlier) and (usable or not earlier.width):
                    self.cpus[node.id] += node.cpus

    def _count(self, bookings: Iterable[Booking], sign: int) -> None:
        for booking in bookings:
            for gpu, units in booking.units.items():
                self.units[gpu] += sign * units
            for rank in booking.ranks or ():
                self.cpus[rank.node] += sign * cpus_booked(booking.resources)

    def _bar(self, gpus: Iterable[int]) -> None:
        for gpu in gpus:
            self.units[gpu] += WHOLE


def topology(
    nodes: Sequence[Node], served: Collection[Booking], foreign: Mapping[int, Foreign], slots: Set[int]
) -> Topology:
    """The nodes, with who holds each GPU and how much of it is to be had."""
    occupancy, holders = Occupancy(nodes), defaultdict(list)
    occupancy.add(served)
    for booking in served:
        for gpu in booking.units:
            holders[gpu].append(booking.name)

    def shown(node: Node) -> Node:
        others = foreign.get(node.id, Foreign())
        unslotted = [gpu.id for gpu in node.gpus if gpu.id not in slots and gpu.id not in holders]
        barred = {*(unslotted if others.gpus >= len(unslotted) else others.known)}
        barred.update(gpu.id for gpu in node.gpus if gpu.fault or node.drained or not node.alive)
        if not barred and len(unslotted) == len(node.gpus) and not others.gpus:
            return node
        gpus = tuple(
            replace(
                gpu,
                free=0.0 if gpu.id in barred else round(1 - occupancy.units[gpu.id] / WHOLE, 4),
                groups=tuple(holders.get(gpu.id, ())),
            )
            for gpu in node.gpus
        )
        return replace(node, gpus=gpus, foreign_gpus=others.gpus)

    return Topology(tuple(map(shown, nodes)))
