"""The scheduler's books: who holds what, who waits, and whose lease has run out.

Events go in through the methods, and `advance` says what is to be done about them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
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
    held: Occupancy  # By the groups that are served. Only for the promises that there were when the pass began.
    stuck: dict[ResourceRequest, set[str]] = field(default_factory=dict)  # These hold back what they could use.
    no_room: set[ResourceRequest] = field(default_factory=set)  # These have a promise, and do not fit elsewhere.
    impossible: dict[ResourceRequest, str | None] = field(default_factory=dict)
    parked: dict[ResourceRequest, bool] = field(default_factory=dict)


@dataclass
class Ledger:
    """Requests are served by priority, and then in order. A later one may pass, but only with GPUs and CPUs that no
    earlier one could use. One that waits for its owner's quota, or for nodes that are not in service, holds none back.
    Nor does one that has preempted others: it has a promise of their GPUs, which only a higher priority can take away.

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
    revision: int = 0  # Grows when a request has been tried or released.
    _pass: _Pass = field(default_factory=lambda: _Pass(Quotas({}, (), ()), Occupancy(())))
    _untried: dict[str, Booking] = field(default_factory=dict)
    _tried_in: object = None  # The nodes, the users and so on, as they were during the last pass.
    _is_stale: bool = False  # The whole queue has to be tried again.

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
        reason = self._refusal(booking, _Pass(Quotas(self.users, self.nodes, ()), Occupancy(())))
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
        seated: float | None = None,
    ) -> None:
        """Book a group that an earlier service has placed."""
        booking = self.bookings[group] = self.served[group] = Booking(group, name, resources, 0, ttl, terms, now, now)
        booking.seat(ranks, self.nodes)
        booking.seated = seated or now
        self._is_stale = True

    def renew(self, group: str, now: float, waiting: int = 0) -> None:
        booking = self.bookings.get(group)
        if booking:
            booking.renewed = now
            booking.waiting += waiting
            self.deadline = min(self.deadline, booking.lease_end)

    def note_leaving(self, group: str, *, is_preempted: bool = False) -> None:
        """Its GPUs are about to come free, so nobody has to be preempted for as many."""
        booking = self.served.get(group)
        if booking and not booking.is_leaving:
            booking.is_leaving = True
            booking.is_preempted |= is_preempted
            if any(other.terms.preemptible for other in self.served.values()):
                self._is_stale = True

    def release(self, group: str) -> None:
        booking = self.bookings.pop(group, None)
        if booking is None:
            return
        self.revision += 1
        for books in (self.queue, self.served, self._untried):
            books.pop(group, None)
        # Where all who wait ask for the same, the others fare no better for one having left.
        equals = self._pass.stuck.get(booking.resources, set())
        is_one_of_equals = group in equals and len(equals) > 1 and len(self._pass.stuck) == 1
        equals.discard(group)
        if not is_one_of_equals or self._pass.quotas.applies_to(booking):
            self._is_stale = True

    def requeue(self, group: str) -> None:
        """Take back a start whose GPUs turned out to be another job's. The request keeps its place."""
        if group in self.served:
            self.served.pop(group).seat(None, ())
            self._sort_queue()

    def advance(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        situation = self.nodes, self.foreign, self.slots, self.silent, self.users
        if now >= self.deadline:
            instructions += self._expire(now)
        if now >= self.deadline or situation != self._tried_in:
            self._tried_in, self._is_stale = situation, True
        while self._is_stale or self._untried:
            if self._is_stale:
                self._drop_broken_promises()
                self._pass, self._untried, self._is_stale = self._new_pass(), dict(self.queue), False
                self.deadline = min((booking.lease_end for booking in self.served.values()), default=math.inf)
            untried, self._untried = self._untried, {}
            self.revision += 1
            for booking in untried.values():
                instructions += self._try(booking, now)
                if self._is_stale:  # A promise has been given up, and what it had is for those ahead to have first.
                    break
        return instructions

    def propose(self, resources: ResourceRequest, terms: Terms = PLAIN_TERMS) -> Proposal:
        quotas.require_allowed(terms, self.users)
        booking, trial = Booking("", "", resources, 0, None, terms, 0, 0), self._new_pass()
        ahead = [other for other in self.queue.values() if other.terms.priority >= terms.priority]
        for other in ahead:
            self._note_waiting(other, trial)
        booking.over_quota = trial.quotas.excess(booking)
        ranks = None if booking.over_quota else self._place(booking, trial)
        if ranks:
            return Proposal(True, ranks)
        reason = self._refusal(booking, trial)
        if reason:
            return Proposal(False, reason=reason)
        booking.is_parked = self._is_parked(resources, trial)
        reason = f"Asked for {resources}. {self._hindrance(booking, ahead, self._obstacles)}"
        victims = self._preempt_for(booking, trial) if booking.holds_back else []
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

    def occupancy_for(self, booking: Booking) -> Occupancy:
        """What this request cannot have now, on the nodes that can get a group."""
        taken = self._occupancy(self.served.values())
        taken.add_foreign(self.foreign, booking.resources)
        others = (other for other in self._promised() if other is not booking)
        taken.add(other.promise for other in others if other.promise and other.terms.priority >= booking.terms.priority)
        return taken

    def _occupancy(self, bookings: Iterable[Booking]) -> Occupancy:
        taken = Occupancy([node for node in in_service(self.nodes) if node.id not in self.silent], self.slots)
        taken.add(bookings)
        return taken

    def _new_pass(self) -> _Pass:
        held = self._occupancy(self.served.values() if self._promised() else ())
        return _Pass(Quotas(self.users, self.nodes, self.served.values()), held)

    def _promised(self) -> list[Booking]:
        return [booking for booking in self.queue.values() if booking.promise]

    def _sort_queue(self) -> None:
        waiting = (booking for booking in self.bookings.values() if booking.ranks is None)
        self.queue = {booking.id: booking for booking in sorted(waiting, key=lambda booking: -booking.terms.priority)}
        self._is_stale = True

    def _expire(self, now: float) -> list[Expire]:
        expired = [group for group, booking in self.bookings.items() if booking.lease_end <= now]
        for group in expired:
            self.bookings[group].ttl = None
            self.note_leaving(group)
            if group in self.queue:
                self.release(group)
        return list(map(Expire, expired))

    def _try(self, booking: Booking, now: float) -> Sequence[Instruction]:
        """Start a request, refuse it, or leave it in the queue. All that are ahead of it have been tried."""
        tried, resources = self._pass, booking.resources
        booking.over_quota, refusal = tried.quotas.excess(booking), tried.quotas.refusal(booking)
        if booking.promise and (booking.over_quota or refusal):
            booking.promise, self._is_stale = None, True
        ranks = None if booking.over_quota or refusal else self._room_for(booking, tried)
        if ranks:
            return [self._start(booking, ranks, now)]
        refusal = self._refusal(booking, tried)
        booking.is_parked = self._is_parked(resources, tried)
        may_preempt = not refusal and booking.holds_back and resources not in tried.stuck
        victims = self._preempt_for(booking, tried) if may_preempt else []
        refusal = refusal or self._overdue(booking, now)  # Not if it has just got a promise.
        if refusal:
            del self.bookings[booking.id], self.queue[booking.id]
            return [Refuse(booking.id, refusal)]
        for victim in victims:
            victim.is_leaving = victim.is_preempted = True
        if may_preempt and booking.promise:
            self._drop_broken_promises()
        self._note_waiting(booking, tried)
        self.deadline = min(self.deadline, booking.deadline)
        return [Preempt(victim.id, booking) for victim in victims]

    def _room_for(self, booking: Booking, tried: _Pass) -> tuple[Rank, ...] | None:
        if booking.promise and tried.held.has_room_for(booking.promise):
            return booking.promise.ranks
        # It would fare no better than an equal request ahead of it.
        is_hopeless = booking.resources in (tried.no_room if booking.promise else tried.stuck)
        if is_hopeless or tried.parked.get(booking.resources):
            return None
        ranks = self._place(booking, tried)
        if not ranks and booking.promise:
            tried.no_room.add(booking.resources)
        return ranks

    def _start(self, booking: Booking, ranks: tuple[Rank, ...], now: float) -> Start:
        if booking.promise and booking.promise.ranks != ranks:
            self._is_stale = True
        booking.seat(ranks, self.nodes)
        booking.seated, booking.promise = now, None
        self.served[booking.id] = self.queue.pop(booking.id)
        self._pass.quotas.note_started(booking)
        self._pass.held.add([booking])
        if any(other.terms.priority < booking.terms.priority for other in self._promised()):
            self._drop_broken_promises()
        self.deadline = min(self.deadline, booking.deadline)
        return Start(booking.id, ranks)

    def _note_waiting(self, booking: Booking, tried: _Pass) -> None:
        if not booking.is_parked:
            tried.quotas.note_waiting(booking)
        if booking.holds_back:
            tried.stuck.setdefault(booking.resources, set()).add(booking.id)

    def _place(self, booking: Booking, tried: _Pass) -> tuple[Rank, ...] | None:
        taken = self.occupancy_for(booking)
        ranks = place(booking.resources, taken.nodes, taken.usage)
        if not (ranks and tried.stuck):  # In a full cluster, the requests ahead need not be gone through.
            return ranks
        taken.hold_back(tried.stuck)
        return place(booking.resources, taken.nodes, taken.usage)

    def _preempt_for(self, booking: Booking, tried: _Pass) -> list[Booking]:
        """The groups that have to go, beside those that are leaving. If it then fits, the request gets a promise."""
        served, priority = self.served.values(), booking.terms.priority
        lower = [other for other in served if other.terms.preemptible and other.terms.priority < priority]
        if not lower:
            return []
        taken = self.occupancy_for(booking)
        taken.remove(other for other in served if other.is_leaving)
        taken.hold_back(tried.stuck)
        victims = choose_victims(booking.resources, taken, [other for other in lower if not other.is_leaving])
        if victims is None:
            return []
        taken.remove(victims)
        ranks = place(booking.resources, taken.nodes, taken.usage)
        assert ranks
        booking.promise = booking.copy_on(ranks, taken.nodes)
        return victims

    def _drop_broken_promises(self) -> None:
        """A higher priority has taken their GPUs, or those are no longer in service."""
        promised = self._promised()
        if not promised:
            return
        future = self._occupancy(other for other in self.served.values() if not other.is_leaving)
        for booking in promised:
            if booking.promise and future.has_room_for(booking.promise):
                future.add([booking.promise])
            else:
                booking.promise, self._is_stale = None, True

    def _expected_nodes(self, *, for_a_job: bool) -> list[Node]:
        """With those lost ones as alive that are worth waiting for.

        One that was stopped during a drain is meant to come back. A job has no client to ask again after a reboot.
        """
        awaited = {node.id for node in self.nodes if (for_a_job or node.drained) and not (node.alive or node.forgotten)}
        return [replace(node, alive=True) if node.id in awaited else node for node in self.nodes]

    def _impossible(self, resources: ResourceRequest, tried: _Pass) -> str | None:
        if resources not in tried.impossible:
            tried.impossible[resources] = explanations.impossible(resources, self._expected_nodes(for_a_job=False))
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
        if reason and booking.terms.job and place(booking.resources, self._expected_nodes(for_a_job=True), Usage()):
            reason = None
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
        return explanations.obstacles(
            resources, self._expected_nodes(for_a_job=False), served, self.foreign, self.silent
        )

    def _hindrance(
        self, booking: Booking, ahead: Sequence[Booking], obstacles: Callable[[ResourceRequest], list[str]]
    ) -> str:
        if booking.over_quota:
            return booking.over_quota
        facts = obstacles(booking.resources)
        if booking.terms.job and booking.is_parked:
            lost = (node for node in self.nodes if not (node.alive or node.forgotten or node.drained))
            facts = [*(f"node {node.id} ({node.host}) is lost" for node in lost), *facts]
        if self.may_grow and booking.is_parked and not booking.resources.ids:
            facts = ["the cluster needs more nodes from the autoscaler", *facts]
        return explanations.in_the_way(facts, ahead)


def _order(booking: Booking) -> tuple[int, float]:
    return -booking.terms.priority, booking.asked
