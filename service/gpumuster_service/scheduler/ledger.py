"""The scheduler's books: who holds what, who waits, and whose lease has run out.

Events go in through the methods, and `advance` says what is to be done about them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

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
    """A request, which has `ranks` once it is served. Its lease ends `ttl` seconds after it was last renewed."""

    name: str
    resources: ResourceRequest
    wait: float
    ttl: float | None
    asked: float
    renewed: float
    ranks: tuple[Rank, ...] | None = None


@dataclass
class Ledger:
    """Requests are served in order. A later one may pass, but only with GPUs and CPUs that no earlier one could use."""

    nodes: Sequence[Node] = ()
    foreign: Mapping[int, Foreign] = field(default_factory=dict)
    slots: Set[int] = frozenset()  # GPUs that we hold in Ray, in use or not.
    bookings: dict[str, Booking] = field(default_factory=dict)
    _tried: object = None

    def request(
        self, group: str, name: str, resources: ResourceRequest, wait: float, ttl: float | None, now: float
    ) -> None:
        if reason := self._impossible(resources):
            raise CapacityError(reason)
        if len(self._queue()) >= limits.QUEUE_LENGTH:
            raise LimitError(f"The queue is full with {limits.QUEUE_LENGTH:,} requests. Try again later.")
        self.bookings[group] = Booking(name, resources, wait, ttl, now, now)

    def renew(self, group: str, now: float) -> None:
        if booking := self.bookings.get(group):
            booking.renewed = now

    def release(self, group: str) -> None:
        self.bookings.pop(group, None)

    def requeue(self, group: str) -> None:
        """Take back a start whose GPUs turned out to be another job's. The request keeps its place."""
        if booking := self.bookings.get(group):
            booking.ranks = None
            self._tried = None

    def advance(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        for group, booking in list(self.bookings.items()):
            if booking.ttl is not None and now >= booking.renewed + booking.ttl:
                booking.ttl = None
                instructions.append(Expire(group))
                if booking.ranks is None:
                    self.release(group)
        # This runs several times a second, and an unchanged cluster would give the same answers again.
        changed = self._tried != self._circumstances()
        ahead: list[Booking] = []
        stuck: set[ResourceRequest] = set()  # An equal demand further back would fare no better.
        for group, booking in self._queue().items():
            worth_trying = changed and booking.resources not in stuck
            if worth_trying and (ranks := self._place(booking.resources, ahead)):
                booking.ranks = ranks
                instructions.append(Start(group, ranks))
            elif reason := (worth_trying and self._impossible(booking.resources)) or self._overdue(booking, ahead, now):
                self.release(group)
                instructions.append(Refuse(group, reason))
                changed = True
            else:
                ahead.append(booking)
                stuck.add(booking.resources)
        self._tried = self._circumstances()
        return instructions

    def propose(self, resources: ResourceRequest) -> Proposal:
        ahead = list(self._queue().values())
        if ranks := self._place(resources, ahead):
            return Proposal(True, ranks)
        return Proposal(
            False, reason=self._impossible(resources) or f"Asked for {resources}. {self._obstacles(resources, ahead)}"
        )

    def standing(self, group: str) -> tuple[int | None, str | None]:
        """A request's place in the queue, counted from 1, and what it is waiting for."""
        queue = self._queue()
        if group not in queue:
            return None, None
        position = list(queue).index(group)
        return position + 1, self._obstacles(queue[group].resources, list(queue.values())[:position])

    def topology(self) -> Topology:
        taken, holders = self._taken(), self._holders()
        nodes = []
        for node in self.nodes:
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

    def _circumstances(self) -> object:
        return tuple(self.nodes), dict(self.foreign), frozenset(self.slots), tuple(self.bookings)

    def _queue(self) -> dict[str, Booking]:
        return {group: booking for group, booking in self.bookings.items() if booking.ranks is None}

    def _held(self) -> Iterable[tuple[Booking, Rank]]:
        return ((booking, rank) for booking in self.bookings.values() for rank in booking.ranks or ())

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

    def _place(self, resources: ResourceRequest, ahead: Sequence[Booking]) -> tuple[Rank, ...] | None:
        taken = dict(self._taken())
        cpus: dict[int, float] = defaultdict(float, {node: foreign.cpus for node, foreign in self.foreign.items()})
        for booking, rank in self._held():
            cpus[rank.node] += cpus_booked(booking.resources)
        earlier_requests = {booking.resources for booking in ahead}
        for node in self.nodes:
            if foreign := self.foreign.get(node.id):
                # Ray gives out the lowest free GPU, so those are the best guess, after any that would not do anyway.
                # A wrong guess shows when the GPU is reserved, and the request is then placed again.
                unknown = [gpu for gpu in node.gpus if gpu.id not in self.slots and gpu.id not in foreign.known]
                unknown.sort(key=lambda gpu: (gpu.id in taken, resources.accepts(gpu)))
                guessed = [gpu.id for gpu in unknown[: max(0, foreign.gpus - len(foreign.known))]]
                taken.update(dict.fromkeys([*foreign.known, *guessed], WHOLE))
            for earlier in earlier_requests:
                usable = [gpu.id for gpu in node.gpus if earlier.accepts(gpu)]
                taken.update(dict.fromkeys(usable, WHOLE))
                if cpus_booked(earlier) and (usable or not earlier.width):
                    cpus[node.id] = node.cpus
        return place(resources, self.nodes, Usage(taken, cpus, self.slots))

    def _overdue(self, booking: Booking, ahead: Sequence[Booking], now: float) -> str | None:
        if now < booking.asked + booking.wait:
            return None
        waited = f" and waited {booking.wait:g} s" if booking.wait else ""
        remedy = "Wait longer" if booking.wait else "Pass wait=SECONDS to queue"
        obstacles = self._obstacles(booking.resources, ahead)
        return f"Asked for {booking.resources}{waited}. {obstacles} {remedy}, ask for less, or release a group."

    def _obstacles(self, resources: ResourceRequest, ahead: Sequence[Booking]) -> str:
        """Who is in the way."""
        usable = {gpu.id: node.id for node in self.nodes if node.alive for gpu in node.gpus if resources.accepts(gpu)}
        nodes = set(usable.values()) if resources.width else {node.id for node in self.nodes}
        facts = []
        for booking in self.bookings.values():
            ranks = [rank for rank in booking.ranks or () if rank.node in nodes]
            if gpus := {gpu for rank in ranks for gpu in rank.gpus if gpu in usable}:
                facts.append(f"group {booking.name!r} holds {text.numbered('GPU', gpus)}")
            if cpus_booked(resources) and (cpus := cpus_booked(booking.resources) * len(ranks)):
                facts.append(f"group {booking.name!r} holds {text.count(cpus, 'CPU')}")
        for node, foreign in self.foreign.items():
            if node in nodes and resources.width and (gpu_count := max(foreign.gpus, len(foreign.known))):
                which = f" ({text.numbered('GPU', foreign.known)})" if foreign.known else ""
                facts.append(f"other Ray jobs hold {text.count(gpu_count, 'GPU')} on node {node}{which}")
            if node in nodes and cpus_booked(resources) and foreign.cpus:
                facts.append(f"other Ray jobs hold {text.count(foreign.cpus, 'CPU')} on node {node}")
        if ahead:
            facts.append(f"ahead in the queue: {text.some(repr(booking.name) for booking in ahead)}")
        if not facts:
            return "Nothing is in the way."
        return f"In the way: {'; '.join(facts[:20])}{'; and more' if facts[20:] else ''}."

    def _impossible(self, resources: ResourceRequest) -> str | None:
        """Why a demand would not fit even if the cluster were empty."""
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
        if lost := [node.host for node in self.nodes if not node.alive and any(map(resources.accepts, node.gpus))]:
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
