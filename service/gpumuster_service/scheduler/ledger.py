"""The scheduler's books: who holds what, who waits, and whose lease has run out.

Events go in through the methods, and `advance` says what is to be done about them.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile

from gpumuster_core import limits, text
from gpumuster_core.errors import CapacityError, LimitError
from gpumuster_core.models import Node, Proposal, Rank, Topology
from gpumuster_core.team import User
from gpumuster_service.scheduler import explanations, occupancy, quotas
from gpumuster_service.scheduler.booking import PLAIN_TERMS, Booking, Terms
from gpumuster_service.scheduler.occupancy import Foreign, Occupancy
from gpumuster_service.scheduler.placement import Usage, place
from gpumuster_service.scheduler.preemption import choose_victims
from gpumuster_service.scheduler.quotas import Quotas
from gpumuster_service.scheduler.request import ResourceRequest, in_service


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


@dataclass(frozen=True)
class Preempt:
    """The request `by` needs the group's GPUs. The group keeps them until `release` is called."""

    group: str
    by: Booking


Instruction = Start | Refuse | Expire | Preempt


@dataclass
class _Pass:
    """What is known of the requests that have been tried, from the head of the queue on, and still wait."""

    quotas: Quotas
    stuck: dict[ResourceRequest, set[str]] = field(default_factory=dict)  # They did not fit, and nothing is promised.
    promised: list[Booking] = field(default_factory=list)  # Copies, with the ranks that they will get.
    impossible: dict[ResourceRequest, str | None] = field(default_factory=dict)
    parked: dict[ResourceRequest, bool] = field(default_factory=dict)

    @property
    def ahead(self) -> set[ResourceRequest]:
        return {*self.stuck, *(booking.resources for booking in self.promised)}


@dataclass
class Ledger:
    """Requests are served by priority, and then in order. A later one may pass, but only with GPUs and CPUs that no
    earlier one could use. One that waits for its owner's quota, or for nodes that are not in service, holds none back.

    `advance` is called after every event, so it goes through the whole queue only if something has come free, the
    cluster has changed, or `deadline` has come. Replace `nodes`, `foreign`, `slots` and `users`; never change them in
    place.
    """

    nodes: Sequence[Node] = ()
    foreign: Mapping[int, Foreign] = field(default_factory=dict)
    slots: Set[int] = frozenset()  # GPUs that we hold in Ray, in use or not.
    silent: Set[int] = frozenset()  # Nodes that show as lost and get no groups, but are worth waiting for.
    users: Mapping[str, User] = field(default_factory=dict)
    may_grow: bool = False  # An autoscaler adds nodes, so a request may wait for more than there is.
    bookings: dict[str, Booking] = field(default_factory=dict)
    queue: dict[str, Booking] = field(default_factory=dict)
    served: dict[str, Booking] = field(default_factory=dict)
    deadline: float = math.inf  # Nothing runs out before this.
    _pass: _Pass = field(default_factory=lambda: _Pass(Quotas({}, (), ())))
    _untried: dict[str, Booking] = field(default_factory=dict)
    _tried_on: object = None

    def request(
        self,
        group: str,
        name: str,
        resources: ResourceRequest,
        wait: float,
        ttl: float | None,
        now: float,
        terms: Terms = PLAIN_TERMS,
    ) -> None:
        quotas.require_allowed(terms, self.users)
        booking = Booking(group, name, resources, wait, ttl, terms, now, now)
        reason = self._refusal(booking, _Pass(Quotas(self.users, self.nodes, ())))
        if reason:
            raise CapacityError(reason)
        if len(self.queue) >= limits.QUEUE_LENGTH:
            raise LimitError(f"The queue is full with {limits.QUEUE_LENGTH:,} requests. Try again later.")
        last = next(reversed(self.queue.values()), booking)
        self.bookings[group] = self.queue[group] = self._untried[group] = booking
        if terms.priority > last.terms.priority:
            self._sort_queue()

    def adopt(
        self,
        group: str,
        name: str,
        resources: ResourceRequest,
        ttl: float | None,
        ranks: tuple[Rank, ...],
        now: float,
        terms: Terms = PLAIN_TERMS,
    ) -> None:
        """Book a group that an earlier service has placed."""
        booking = self.bookings[group] = self.served[group] = Booking(group, name, resources, 0, ttl, terms, now, now)
        booking.seat(ranks, self.nodes)
        self._tried_on = None

    def renew(self, group: str, now: float, waiting: int = 0) -> None:
        booking = self.bookings.get(group)
        if booking:
            booking.renewed = now
            booking.waiting += waiting
            self.deadline = min(self.deadline, booking.lease_end)

    def note_leaving(self, group: str, *, is_preempted: bool = False) -> None:
        """Its GPUs are about to come free, so nobody has to be preempted for as many."""
        booking = self.served.get(group)
        if booking:
            booking.is_leaving = True
            booking.is_preempted |= is_preempted
            if any(other.terms.preemptible for other in self.served.values()):
                self._tried_on = None

    def release(self, group: str) -> None:
        booking = self.bookings.pop(group, None)
        if booking is None:
            return
        for books in (self.queue, self.served, self._untried):
            books.pop(group, None)
        # Where all who wait ask for the same, the others fare no better for one having left.
        equals = self._pass.stuck.get(booking.resources, set())
        is_one_of_equals = group in equals and len(equals) > 1 and len(self._pass.stuck) == 1
        equals.discard(group)
        if not is_one_of_equals or self._pass.quotas.applies_to(booking):
            self._tried_on = None

    def requeue(self, group: str) -> None:
        """Take back a start whose GPUs turned out to be another job's. The request keeps its place."""
        if group in self.served:
            self.served.pop(group).seat(None, ())
            self._sort_queue()

    def advance(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        if now >= self.deadline:
            instructions += self._expire(now)
        situation = self.nodes, self.foreign, self.slots, self.silent, self.users
        if now >= self.deadline or self._tried_on != situation:
            self._pass, self._untried = _Pass(Quotas(self.users, self.nodes, self.served.values())), dict(self.queue)
            self.deadline = min((booking.lease_end for booking in self.served.values()), default=math.inf)
        untried, self._untried = self._untried, {}
        for booking in untried.values():
            instructions += self._try(booking, now)
        self._tried_on = situation
        return instructions

    def propose(self, resources: ResourceRequest, terms: Terms = PLAIN_TERMS) -> Proposal:
        quotas.require_allowed(terms, self.users)
        booking = Booking("", "", resources, 0, None, terms, 0, 0)
        ahead = [other for other in self.queue.values() if other.terms.priority >= terms.priority]
        trial = _Pass(Quotas(self.users, self.nodes, self.served.values()))
        for other in ahead:
            self._note_waiting(other, trial)
        booking.over_quota = trial.quotas.excess(booking)
        ranks = None if booking.over_quota else self._place(resources, trial.ahead)
        if ranks:
            return Proposal(True, ranks)
        reason = self._refusal(booking, trial)
        if reason:
            return Proposal(False, reason=reason)
        booking.is_parked = self._is_parked(resources, trial)
        reason = f"Asked for {resources}. {self._hindrance(booking, ahead, self._obstacles)}"
        victims, _ = self._plan(booking, trial) if booking.holds_back else ([], None)
        if victims:
            reason += f" It would preempt {text.some(repr(victim.name) for victim in victims)}."
        return Proposal(False, reason=reason)

    def standing(self, group: str) -> tuple[int, str]:
        """A request's place in the queue, counted from 1, and what it is waiting for. Ask only about one that waits.

        One whose GPUs are being tried has the place that it would fall back to.
        """
        booking = self.bookings[group]
        if group in self.queue:
            ahead = list(takewhile(lambda other: other is not booking, self.queue.values()))
        else:
            ahead = [other for other in self.queue.values() if _order(other) < _order(booking)]
        return len(ahead) + 1, self._hindrance(booking, ahead, lambda resources: self._obstacles(resources, booking))

    def standings(self) -> dict[str, tuple[int, str]]:
        """The `standing` of the whole queue, for little more than the cost of one."""
        obstacles = cache(self._obstacles)
        standings: dict[str, tuple[int, str]] = {}
        ahead: list[Booking] = []
        for group, booking in self.queue.items():
            standings[group] = len(ahead) + 1, self._hindrance(booking, ahead, obstacles)
            ahead.append(booking)
        return standings

    def topology(self) -> Topology:
        nodes = [replace(node, alive=False) if node.id in self.silent else node for node in self.nodes]
        return occupancy.topology(nodes, self.served.values(), self.foreign, self.slots)

    def occupancy_for(self, resources: ResourceRequest) -> Occupancy:
        """What is taken now on the nodes that can get a group, as far as it matters to this request."""
        taken = Occupancy([node for node in in_service(self.nodes) if node.id not in self.silent], self.slots)
        taken.add(self.served.values())
        taken.add_foreign(self.foreign, resources)
        return taken

    def _sort_queue(self) -> None:
        waiting = (booking for booking in self.bookings.values() if booking.ranks is None)
        self.queue = {booking.id: booking for booking in sorted(waiting, key=lambda booking: -booking.terms.priority)}
        self._tried_on = None

    def _expire(self, now: float) -> list[Expire]:
        expired = [group for group, booking in self.bookings.items() if booking.lease_end <= now]
        for group in expired:
            self.bookings[group].ttl, self.bookings[group].is_leaving = None, True
            if group in self.queue:
                self.release(group)
        return list(map(Expire, expired))

    def _try(self, booking: Booking, now: float) -> Sequence[Instruction]:
        """Start a request, refuse it, or leave it in the queue. All that are ahead of it have been tried."""
        resources, tried = booking.resources, self._pass
        booking.over_quota = tried.quotas.excess(booking)
        is_hopeless = resources in tried.stuck or tried.parked.get(resources)  # It is no better off than its equal.
        ranks = None if booking.over_quota or is_hopeless else self._place(resources, tried.ahead)
        if ranks:
            booking.seat(ranks, self.nodes)
            self.served[booking.id] = self.queue.pop(booking.id)
            tried.quotas.note_started(booking)
            self.deadline = min(self.deadline, booking.deadline)
            return [Start(booking.id, ranks)]
        refusal = self._refusal(booking, tried)
        booking.is_parked = self._is_parked(resources, tried)
        victims, ranks = self._plan(booking, tried) if booking.holds_back and not is_hopeless else ([], None)
        booking.is_promised = ranks is not None
        refusal = refusal or self._overdue(booking, now)
        if refusal:
            del self.bookings[booking.id], self.queue[booking.id]
            return [Refuse(booking.id, refusal)]
        for victim in victims:
            victim.is_leaving = victim.is_preempted = True
        self._note_waiting(booking, tried, ranks)
        self.deadline = min(self.deadline, booking.deadline)
        return [Preempt(victim.id, booking) for victim in victims]

    def _note_waiting(self, booking: Booking, tried: _Pass, promised: tuple[Rank, ...] | None = None) -> None:
        if not booking.is_parked:
            tried.quotas.note_waiting(booking)
        if promised:
            tried.promised.append(replace(booking))
            tried.promised[-1].seat(promised, self.nodes)
        elif booking.holds_back:
            tried.stuck.setdefault(booking.resources, set()).add(booking.id)

    def _place(self, resources: ResourceRequest, ahead: Collection[ResourceRequest]) -> tuple[Rank, ...] | None:
        taken = self.occupancy_for(resources)
        ranks = place(resources, taken.nodes, taken.usage)
        if not (ranks and ahead):  # In a full cluster, the requests ahead need not be gone through.
            return ranks
        taken.hold_back(ahead)
        return place(resources, taken.nodes, taken.usage)

    def _plan(self, booking: Booking, tried: _Pass) -> tuple[list[Booking], tuple[Rank, ...] | None]:
        """Whom the request has to preempt, and the ranks that it gets once those and the leaving groups have gone."""
        served, priority = self.served.values(), booking.terms.priority
        lower = [other for other in served if other.terms.preemptible and other.terms.priority < priority]
        if not (lower or booking.is_promised):
            return [], None
        taken = self.occupancy_for(booking.resources)
        taken.add((other for other in served if other.is_leaving), -1)
        taken.add(tried.promised)
        taken.hold_back(tried.stuck)
        victims = choose_victims(booking.resources, taken, [other for other in lower if not other.is_leaving])
        if victims is None:
            return [], None
        taken.add(victims, -1)
        return victims, place(booking.resources, taken.nodes, taken.usage)

    def _impossible(self, resources: ResourceRequest, tried: _Pass) -> str | None:
        if resources not in tried.impossible:
            tried.impossible[resources] = explanations.impossible(resources, self.nodes)
        return tried.impossible[resources]

    def _is_parked(self, resources: ResourceRequest, tried: _Pass) -> bool:
        if resources not in tried.parked:
            has_drains = any(node.drained for node in self.nodes)
            needs_drained = has_drains and not place(resources, in_service(self.nodes), Usage())
            tried.parked[resources] = needs_drained or bool(self._impossible(resources, tried))
        return tried.parked[resources]

    def _refusal(self, booking: Booking, tried: _Pass) -> str | None:
        """Why waiting would not help. New nodes bring no GPUs with known ids."""
        reason = self._impossible(booking.resources, tried)
        if reason and self.may_grow and not booking.resources.ids:
            reason = None if booking.wait else f"{reason} Or pass wait=SECONDS, and the autoscaler is asked for nodes."
        return tried.quotas.refusal(booking) or reason

    def _overdue(self, booking: Booking, now: float) -> str | None:
        if now < booking.wait_end:
            return None
        waited = f" and waited {booking.wait:g} s" if booking.wait else ""
        remedy = "Wait longer" if booking.wait else "Pass wait=SECONDS to queue"
        obstacles = self.standing(booking.id)[1]
        return f"Asked for {booking.resources}{waited}. {obstacles} {remedy}, ask for less, or release a group."

    def _obstacles(self, resources: ResourceRequest, but: Booking | None = None) -> list[str]:
        served = (booking for booking in self.served.values() if booking is not but)
        return explanations.obstacles(resources, self.nodes, served, self.foreign, self.silent)

    def _hindrance(
        self, booking: Booking, ahead: Sequence[Booking], obstacles: Callable[[ResourceRequest], list[str]]
    ) -> str:
        if booking.over_quota:
            return booking.over_quota
        facts = obstacles(booking.resources)
        if self.may_grow and booking.is_parked and not booking.resources.ids:
            facts = ["the cluster needs more nodes from the autoscaler", *facts]
        return explanations.in_the_way(facts, ahead)


def _order(booking: Booking) -> tuple[int, float]:
    return -booking.terms.priority, booking.asked
