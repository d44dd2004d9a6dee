"""Works out what the requests in the queue lack, for an autoscaler to add."""

import math
from dataclasses import dataclass, replace
from itertools import islice

from gpumuster_service.scheduler.ledger import Ledger
from gpumuster_service.scheduler.occupancy import Occupancy
from gpumuster_service.scheduler.placement import cpus_booked, place, room_on
from gpumuster_service.scheduler.quotas import Quotas
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest

_REQUESTS = 100  # From the head of the queue. The others get their turn as these are served.


@dataclass(frozen=True)
class Bundles:
    """`count` times so many GPUs and CPUs, each on one node. With `apart`, no two may be on the same node."""

    count: int
    gpus: int
    cpus: float
    apart: bool


@dataclass(frozen=True)
class Shortfall:
    """A request needs `whole`, of which today's nodes lack `missing`. The rest is free on the nodes in `awaited`."""

    missing: Bundles
    whole: Bundles
    awaited: frozenset[int]


def shortfalls(ledger: Ledger) -> dict[str, Shortfall]:
    """By group. What is free counts for one request only, and nobody grows the cluster beyond their quota."""
    quotas = Quotas(ledger.users, ledger.nodes, ledger.served.values())
    found: dict[str, Shortfall] = {}
    taken: Occupancy | None = None
    for booking in islice(ledger.queue.values(), _REQUESTS):
        resources, is_over_quota = booking.resources, quotas.excess(booking)
        quotas.note_waiting(booking)
        if is_over_quota or booking.promise or resources.ids:
            continue
        taken = taken or ledger.occupancy_for(booking)
        room = min(resources.ranks, sum(room_on(resources, node, taken.usage) for node in taken.nodes))
        ranks = (place(replace(resources, ranks=room), taken.nodes, taken.usage) if room else None) or ()
        taken.add([booking.copy_on(ranks, taken.nodes)])
        if room < resources.ranks:
            missing, whole = (_bundles(resources, count, ledger) for count in (resources.ranks - room, resources.ranks))
            found[booking.id] = Shortfall(missing, whole, frozenset(rank.node for rank in ranks))
    return found


def _bundles(resources: ResourceRequest, ranks: int, ledger: Ledger) -> Bundles:
    """Never more than is needed. If it turns out to be too little, the rest is asked for when the nodes have come."""
    gpus = (gpu for node in ledger.nodes for gpu in node.gpus if resources.accepts(gpu))
    share = min(map(resources.share_of, gpus), default=resources.share)
    in_a_bundle = min(WHOLE // share, ranks, resources.ranks_per_node or ranks)
    count = math.ceil(ranks / (resources.ranks_per_node or in_a_bundle))
    return Bundles(count, resources.width, cpus_booked(resources) * in_a_bundle, bool(resources.ranks_per_node))
