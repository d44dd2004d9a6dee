"""Asks Ray's autoscaler for the nodes that waiting requests lack.

Each request has a placement group that no node of today may take, which the autoscaler sees as demand. Ray's
`request_resources` would not do: it replaces what other jobs have asked for, and one request that can never be met
would keep all others from being served.
"""

import secrets
import time

from gpumuster_core.models import Node
from gpumuster_service.ray_side.driver import Driver, Reservation
from gpumuster_service.resources.nodes import Nodes
from gpumuster_service.scheduler.ledger import Ledger
from gpumuster_service.scheduler.request import ResourceRequest
from gpumuster_service.scheduler.shortfall import Shortfall, shortfalls

# A placement group of ours may have landed on a new node. Until Ray shows that it has gone, the node looks full.
_SETTLE_SECONDS = 3
# The autoscaler knows nothing of models or faults. After a node that a request cannot use, it would bring more of them.
_WRONG_NODE_SECONDS = 600


class Growth:
    def __init__(self, driver: Driver, nodes: Nodes, ledger: Ledger) -> None:
        self._driver = driver
        self._nodes = nodes
        self._ledger = ledger
        self._ray_nodes: set[str] = set()
        self._asked: dict[str, tuple[Shortfall, Reservation]] = {}
        self._settled_at = 0.0
        self._quiet_until: dict[str, float] = {}
        self._wanted: dict[str, Shortfall] = {}
        self._revision = -1

    def review(self) -> set[int]:
        """Returns the nodes that the requests are counting on. Those must not be scaled away while others start."""
        now = time.monotonic()
        self._note_arrivals(now)
        if self._revision != self._ledger.revision:
            self._revision, self._wanted = self._ledger.revision, shortfalls(self._ledger)
        self._quiet_until = {id: end for id, end in self._quiet_until.items() if end > now and id in self._wanted}
        for group in [group for group, (asked, _) in self._asked.items() if asked != self._wanted.get(group)]:
            self._withdraw(group)
        if now < self._settled_at:
            return set(self._nodes.living) if self._wanted else set()
        if not self._nodes.are_arriving:
            for group in self._wanted.keys() - self._asked.keys() - self._quiet_until.keys():
                self._ask(group, self._wanted[group])
        return {node for shortfall in self._wanted.values() for node in shortfall.awaited}

    def _note_arrivals(self, now: float) -> None:
        living = {machine.ray.id: self._nodes.all[machine.id] for machine in self._nodes.living.values()}
        arrived = [node for id, node in living.items() if id not in self._ray_nodes]
        self._ray_nodes = set(living)
        if not (arrived and self._asked):
            return
        self._settled_at = now + _SETTLE_SECONDS
        for group in list(self._asked):
            self._withdraw(group)
            booking = self._ledger.queue.get(group)
            if booking and any(_is_wrong(node, booking.resources) for node in arrived):
                self._quiet_until[group] = now + _WRONG_NODE_SECONDS

    def _withdraw(self, group: str) -> None:
        _, demand = self._asked.pop(group)
        demand.remove()

    def _ask(self, group: str, shortfall: Shortfall) -> None:
        # The first version of the autoscaler ignores which nodes are ruled out, and counts what is free by itself.
        bundles = shortfall.missing if self._driver.autoscaler_reads_labels else shortfall.whole
        name = f"nodes for {group} {secrets.token_hex(4)}"
        each = {"GPU": bundles.gpus, "CPU": bundles.cpus}
        demand = self._driver.demand(name, [each] * bundles.count, self._ray_nodes, apart=bundles.apart)
        self._asked[group] = shortfall, demand


def _is_wrong(node: Node, resources: ResourceRequest) -> bool:
    """Whether the autoscaler takes it for one with the GPUs that the request needs, although it has none of use."""
    is_useless = node.drained or not any(map(resources.accepts, node.gpus))
    return bool(resources.width and (node.gpus or node.fault) and is_useless)
