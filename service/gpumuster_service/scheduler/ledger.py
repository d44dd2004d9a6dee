"""The scheduler's books: who holds what, who waits, and whose lease has run out.

Events go in through the methods, and `advance` says what is to be done about them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache

from gpumuster_core import limits, text
from gpumuster_core.errors import CapacityError, LimitError
from gpumuster_core.models import Node, Proposal, Rank, Topology
from gpumuster_service.scheduler.placement import Usage, cpus_booked, place
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest, explain_missing_gpus


@dataclass(frozen=True)
class Foreign:
    """What other Ray jobs hold on a node. Ray tells only how many GPUs, so `known` has those found out by trying."""

    gpus: int = 0
    cpus: float = 0
    known: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Start:
    group: str
    ranks: tuple[Rank, ...]


@dataclass(frozen=True)
class Refuse:
    """The request has left the queue."""

    group: str
    reason: str


@dataclass(frozen=True)
class Expire:
    """The group's lease has run out. It keeps its GPUs until `release` is called."""

    group: str


Instruction = Start | Refuse | Expire


@dataclass
class Booking:
    """A request, which has `ranks` once it is served.

    Its lease ends `ttl` seconds after it was last renewed, but not while any client is `waiting` for an answer.
    """

    name: str
    resources: ResourceRequest
    wait: float
    ttl: float | None
    asked: float
    renewed: float
    ranks: tuple[Rank, ...] | None = None
    waiting: int = 0

    @property
    def lease_end(self) -> float:
        return math.inf if self.ttl is None or self.waiting else self.renewed + self.ttl

    @property
    def deadline(self) -> float:
        return min(self.lease_end, self.asked + self.wait if self.ranks is None else math.inf)


@dataclass
class Ledger:
    """Requests are served in order. A later one may pass, but only with GPUs and CPUs that no earlier one could use.

    `advance` is called after every event, so it goes through the whole queue only if something has come free, the
    cluster has changed, or `deadline` has come. Replace `nodes`, `foreign` and `slots`; never change them in place.
    """

    nodes: Sequence[Node] = ()
    foreign: Mapping[int, Foreign] = field(default_factory=dict)
    slots: Set[int] = frozenset()  # GPUs that we hold in Ray, in use or not.
    silent: Set[int] = frozenset()  # Nodes that show as lost and get no groups, but are worth waiting for.
    bookings: dict[str, Booking] = field(default_factory=dict)
    queue: dict[str, Booking] = field(default_factory=dict)
    served: dict[str, Booking] = field(default_factory=dict)
    deadline: float = math.inf  # Nothing runs out before this.
    _stuck: dict[ResourceRequest, set[str]] = field(default_factory=dict)  # The queue's requests that did not fit.
    _untried: dict[str, Booking] = field(default_factory=dict)
    _tried_on: object = None

    def request(
        self, group: str, name: str, resources: ResourceRequest, wait: float, ttl: float | None, now: float
    ) -> None:
        reason = self._impossible(resources)
        if reason:
            raise CapacityError(reason)
        if len(self.queue) >= limits.QUEUE_LENGTH:
            raise LimitError(f"The queue is full with {limits.QUEUE_LENGTH:,} requests. Try again later.")
        booking = Booking(name, resources, wait, ttl, now, now)
        self.bookings[group] = self.queue[group] = self._untried[group] = booking

    def adopt(
        self, group: str, name: str, resources: ResourceRequest, ttl: float | None, ranks: tuple[Rank, ...], now: float
    ) -> None:
        """Book a group that an earlier service has placed."""
        self.bookings[group] = self.served[group] = Booking(name, resources, 0, ttl, now, now, ranks)
        self._tried_on = None

    def renew(self, group: str, now: float, waiting: int = 0) -> None:
        booking = self.bookings.get(group)
        if booking:
            booking.renewed = now
            booking.waiting += waiting
            self.deadline = min(self.deadline, booking.lease_end)

    def release(self, group: str) -> None:
        booking = self.bookings.pop(group, None)
        if booking is None:
            return
        for books in (self.queue, self.served, self._untried):
            books.pop(group, None)
        equals = self._stuck.get(booking.resources, set())
        equals.discard(group)
        # Where all who wait ask for the same, the others fare no better for one having left.
        if booking.ranks is not None or not equals or len(self._stuck) > 1:
            self._tried_on = None

    def requeue(self, group: str) -> None:
        """Take back a start whose GPUs turned out to be another job's. The request keeps its place."""
        if group in self.served:
            self.served.pop(group).ranks = None
            self.queue = {id: booking for id, booking in self.bookings.items() if booking.ranks is None}
            self._tried_on = None

    def advance(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        if now >= self.deadline:
            instructions += self._expire(now)
        if now >= self.deadline or self._tried_on != (self.nodes, self.foreign, self.slots, self.silent):
            self._stuck, self._untried = {}, dict(self.queue)
            self.deadline = min((booking.lease_end for booking in self.served.values()), default=math.inf)
        untried, self._untried = self._untried, {}
        for group, booking in untried.items():
            instructions += self._try(group, booking, now)
        self._tried_on = self.nodes, self.foreign, self.slots, self.silent
        return instructions

    def propose(self, resources: ResourceRequest) -> Proposal:
        ahead = list(self.queue.values())
        ranks = self._place(resources, {booking.resources for booking in ahead})
        if ranks:
            return Proposal(True, ranks)
        reason = (
            self._impossible(resources) or f"Asked for {resources}. {_in_the_way(self._obstacles(resources), ahead)}"
        )
        return Proposal(False, reason=reason)

    def standing(self, group: str) -> tuple[int, str]:
        """A request's place in the queue, counted from 1, and what it is waiting for. Ask only about one that waits.

        One whose GPUs are being tried has the place that it would fall back to.
        """
        ahead = self._ahead_of(group)
        return len(ahead) + 1, _in_the_way(self._obstacles(self.bookings[group].resources, but=group), ahead)

    def standings(self) -> dict[str, tuple[int, str]]:
        """The `standing` of the whole queue, for little more than the cost of one."""
        obstacles = cache(self._obstacles)
        standings: dict[str, tuple[int, str]] = {}
        ahead: list[Booking] = []
        for group, booking in self.queue.items():
            standings[group] = len(ahead) + 1, _in_the_way(obstacles(booking.resources), ahead)
            ahead.append(booking)
        return standings

    def topology(self) -> Topology:
        taken, holders = self._taken(), self._holders()
        nodes = []
        for node in self._answering_nodes():
            foreign = self.foreign.get(node.id, Foreign())
            unslotted = [gpu.id for gpu in node.gpus if gpu.id not in self.slots and gpu.id not in taken]
            theirs = unslotted if foreign.gpus >= len(unslotted) else foreign.known
            if node.alive and not theirs and len(unslotted) == len(node.gpus) and not foreign.gpus:
                nodes.append(node)
                continue
            gpus = tuple(
                replace(
                    gpu,
                    free=round(1 - taken[gpu.id] / WHOLE, 4) if node.alive and gpu.id not in theirs else 0.0,
                    groups=tuple(holders.get(gpu.id, ())),
                )
                for gpu in node.gpus
            )
            nodes.append(replace(node, gpus=gpus, foreign_gpus=foreign.gpus))
        return Topology(tuple(nodes))

    def _expire(self, now: float) -> list[Expire]:
        expired = [group for group, booking in self.bookings.items() if booking.lease_end <= now]
        for group in expired:
            self.bookings[group].ttl = None
            if group in self.queue:
                self.release(group)
        return list(map(Expire, expired))

    def _try(self, group: str, booking: Booking, now: float) -> list[Instruction]:
        """Start a request, refuse it, or leave it in the queue. All that are ahead of it have been tried."""
        refusal = None
        if booking.resources not in self._stuck:  # An equal request further back would fare no better.
            booking.ranks = self._place(booking.resources, self._stuck.keys())
            if booking.ranks:
                self.served[group] = self.queue.pop(group)
                self.deadline = min(self.deadline, booking.deadline)
                return [Start(group, booking.ranks)]
            refusal = self._impossible(booking.resources)
        refusal = refusal or self._overdue(group, booking, now)
        if refusal:
            del self.bookings[group], self.queue[group]
            return [Refuse(group, refusal)]
        self._stuck.setdefault(booking.resources, set()).add(group)
        self.deadline = min(self.deadline, booking.deadline)
        return []

    def _ahead_of(self, group: str) -> list[Booking]:
        if group in self.queue:
            return list(self.queue.values())[: list(self.queue).index(group)]
        return [booking for booking in self.queue.values() if booking.asked < self.bookings[group].asked]

    def _answering_nodes(self) -> Sequence[Node]:
        """All nodes, with the silent ones as lost."""
        if not self.silent:
            return self.nodes
        return [replace(node, alive=False) if node.id in self.silent else node for node in self.nodes]

    def _held(self) -> Iterable[tuple[Booking, Rank]]:
        return ((booking, rank) for booking in self.served.values() for rank in booking.ranks or ())

    def _taken(self) -> Counter[int]:
        taken: Counter[int] = Counter()
        for booking, rank in self._held():
            taken.update(dict.fromkeys(rank.gpus, booking.resources.share))
        return taken

    def _holders(self) -> dict[int, dict[str, None]]:
        holders: dict[int, dict[str, None]] = defaultdict(dict)
        for booking, rank in self._held():
            for gpu in rank.gpus:
                holders[gpu][booking.name] = None
        return holders

    def _place(self, resources: ResourceRequest, ahead: Set[ResourceRequest]) -> tuple[Rank, ...] | None:
        taken = dict(self._taken())
        cpus: dict[int, float] = defaultdict(float, {node: foreign.cpus for node, foreign in self.foreign.items()})
        for booking, rank in self._held():
            cpus[rank.node] += cpus_booked(booking.resources)
        for node in self.nodes:
            foreign = self.foreign.get(node.id)
            if foreign:
                # Ray gives out the lowest free GPU, so those are the best guess, after any that would not do anyway.
                # A wrong guess shows when the GPU is reserved, and the request is then placed again.
                unknown = [gpu for gpu in node.gpus if gpu.id not in self.slots and gpu.id not in foreign.known]
                unknown.sort(key=lambda gpu: (gpu.id in taken, resources.accepts(gpu)))
                guessed = [gpu.id for gpu in unknown[: max(0, foreign.gpus - len(foreign.known))]]
                taken.update(dict.fromkeys([*foreign.known, *guessed], WHOLE))
        ranks = place(resources, self._answering_nodes(), Usage(taken, cpus, self.slots))
        if not (ranks and ahead):  # In a full cluster, the requests ahead need not be gone through.
            return ranks
        for node in self.nodes:
            for earlier in ahead:
                usable = [gpu.id for gpu in node.gpus if earlier.accepts(gpu)]
                taken.update(dict.fromkeys(usable, WHOLE))
                if cpus_booked(earlier) and (usable or not earlier.width):
                    cpus[node.id] = node.cpus
        return place(resources, self._answering_nodes(), Usage(taken, cpus, self.slots))

    def _overdue(self, group: str, booking: Booking, now: float) -> str | None:
        if now < booking.asked + booking.wait:
            return None
        waited = f" and waited {booking.wait:g} s" if booking.wait else ""
        remedy = "Wait longer" if booking.wait else "Pass wait=SECONDS to queue"
        obstacles = self.standing(group)[1]
        return f"Asked for {booking.resources}{waited}. {obstacles} {remedy}, ask for less, or release a group."

    def _obstacles(self, resources: ResourceRequest, but: str = "") -> list[str]:
        """Who holds what a request could use."""
        usable = {gpu.id: node.id for node in self.nodes if node.alive for gpu in node.gpus if resources.accepts(gpu)}
        nodes = set(usable.values()) if resources.width else {node.id for node in self.nodes}
        facts = [f"node {node} does not answer" for node in sorted(nodes & self.silent)]
        for group, booking in self.served.items():
            ranks = [rank for rank in booking.ranks or () if rank.node in nodes and group != but]
            gpus = {gpu for rank in ranks for gpu in rank.gpus if gpu in usable}
            cpus = cpus_booked(booking.resources) * len(ranks)
            if gpus:
                facts.append(f"group {booking.name!r} holds {text.numbered('GPU', gpus)}")
            if cpus_booked(resources) and cpus:
                facts.append(f"group {booking.name!r} holds {text.count(cpus, 'CPU')}")
        for node, foreign in self.foreign.items():
            gpu_count = max(foreign.gpus, len(foreign.known))
            if node in nodes and resources.width and gpu_count:
                which = f" ({text.numbered('GPU', foreign.known)})" if foreign.known else ""
                facts.append(f"other Ray jobs hold {text.count(gpu_count, 'GPU')} on node {node}{which}")
            if node in nodes and cpus_booked(resources) and foreign.cpus:
                facts.append(f"other Ray jobs hold {text.count(foreign.cpus, 'CPU')} on node {node}")
        return facts

    def _impossible(self, resources: ResourceRequest) -> str | None:
        """Why a request would not fit even if the cluster were empty."""
        if place(resources, self.nodes, Usage()):
            return None
        alive = [node for node in self.nodes if node.alive]
        grow = 'add a node with "gpumuster join"'
        cpus = text.some(f"{node.host}: {node.cpus}" for node in alive)
        if not resources.width:
            if resources.ranks_per_node and resources.ranks > resources.ranks_per_node * len(alive):
                has = f"the cluster has {text.count(len(alive), 'node')}"
                return f"Asked for {resources}, but {has}. Allow more ranks on a node, or {grow}."
            return f"Asked for {resources}, but the nodes have too few CPUs ({cpus}). Ask for less, or {grow}."
        counts = [sum(map(resources.accepts, node.gpus)) for node in alive]
        by_node = text.some(f"{node.host}: {count}" for node, count in zip(alive, counts, strict=True))
        models = {f"{gpu.model} with {text.size(gpu.memory)}": None for node in alive for gpu in node.gpus}
        lost = [node.host for node in self.nodes if not node.alive and any(map(resources.accepts, node.gpus))]
        if lost:
            by_node += f"; lost: {text.some(lost)}"
        elif not models:
            return explain_missing_gpus(f"Asked for {resources}, but the cluster has 0 GPUs.", alive)
        filtered = bool(resources.model or resources.min_memory)
        has = f"the cluster has {sum(counts)}{' of those' if filtered or resources.ids else ''} ({by_node})"
        if sum(counts) * (WHOLE // resources.share) < resources.ranks * resources.width:
            most = sum(count // resources.width * resources.width for count in counts)
            by_ranks = resources.share < WHOLE and resources.together == 1
            enough = text.count(most * (WHOLE // resources.share), "rank") if by_ranks else most
            fewer = f"Ask for {enough} or fewer" if most and not resources.ids else "Ask for others"
            listed = f" Its GPUs: {text.some(models)}." if filtered else ""
            return explain_missing_gpus(f"Asked for {resources}, but {has}.{listed} {fewer}, or {grow}.", self.nodes)
        rules = "One rank's GPUs are never on two nodes. " * (resources.width > 1)
        rules += f"The nodes' CPUs: {cpus}. " * bool(resources.cpus_per_rank)
        return (
            f"Asked for {resources}, and {has}, but they cannot be laid out that way. {rules}Ask for less, or {grow}."
        )


def _in_the_way(obstacles: Sequence[str], ahead: Sequence[Booking]) -> str:
    facts = list(obstacles[:21])
    if ahead:
        more = f" and {len(ahead) - 12} more" if len(ahead) > 12 else ""
        facts.append(f"ahead in the queue: {text.some(repr(booking.name) for booking in ahead[:12])}{more}")
    if not facts:
        return "Nothing is in the way."
    return f"In the way: {'; '.join(facts[:20])}{'; and more' if facts[20:] else ''}."
