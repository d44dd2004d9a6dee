"""The lifecycle of all groups together. It passes each event to its groups, and then lets the scheduler decide."""

import math

from gpumuster_core.errors import CapacityError, NameTakenError, NotFoundError
from gpumuster_core.models import ADMIN
from gpumuster_service.groups.lifecycle import events
from gpumuster_service.groups.lifecycle.context import Context, Timeouts
from gpumuster_service.groups.lifecycle.group import GroupLife
from gpumuster_service.groups.lifecycle.instructions import Instruction, Note, Save
from gpumuster_service.groups.lifecycle.phases import Phase
from gpumuster_service.scheduler.ledger import Expire, Preempt, Refuse, Start


class Lifecycle:
    """Send `TimePassed` at `deadline`, and at the `deadline` of each group. `touched` tells whose has moved."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._context = Context(timeouts)
        self.ledger = self._context.ledger
        self.groups: dict[str, GroupLife] = {}
        self.named: dict[str, GroupLife] = {}
        self.touched: dict[str, GroupLife] = {}

    @property
    def deadline(self) -> float:
        return math.inf if self._context.is_stopping else self.ledger.deadline

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        context = self._context
        context.now, context.instructions, self.touched = now, [], {}
        match event:
            case events.GroupRequested():
                self._require_free(event.name)
                self.ledger.request(event.group, event.name, event.resources, event.wait, event.ttl, now, event.terms)
                self._add(event)
                context.emit(Save(event.group))
            case events.GroupAdopted():
                about, seated = (
                    (event.group, event.name, event.resources),
                    event.timeline.started if event.timeline else None,
                )
                self.ledger.adopt(*about, event.ttl, event.places, now, event.terms, seated)
                self._add(event).adopt(event.places)
                self._release_if_ownerless(event.group)
            case events.UsersChanged():
                self.ledger.users = event.users
                for id in self.groups:
                    self._release_if_ownerless(id)
            case events.LeaseRenewed():
                self.ledger.renew(event.group, now, event.waiting)
            case events.GroupEvent(group=id) if id in self.groups:
                self._touch(id).handle(event)
            case events.TimePassed(group=id) if id in self.groups:
                self._touch(id).note_time()
            case events.NodeLost(node=node):
                for id in self.ledger.served:
                    self._touch(id).lose_node(node)
            case events.ClusterChanged():
                self._take_in(event)
            case events.ServiceStopping(keeps_groups=keeps_groups):
                context.is_stopping = True
                for id in self.ledger.served if keeps_groups else ():
                    self._touch(id).leave_job_to_next_service()
        self._settle()
        while not context.is_stopping and self._schedule():
            self._settle()
        return context.instructions

    def _require_free(self, name: str) -> None:
        if name in self.named or name in self.groups:
            raise NameTakenError(f"There is already a group named {name!r}. Choose another name, or release that one.")

    def _add(self, event: events.GroupRequested | events.GroupAdopted) -> GroupLife:
        group = GroupLife(self._context, event)
        self.groups[group.id] = self.named[group.name] = group
        return self._touch(group.id)

    def _touch(self, id: str) -> GroupLife:
        return self.touched.setdefault(id, self.groups[id])

    def _release_if_ownerless(self, id: str) -> None:
        group = self.groups[id]
        owner = group.tenure.terms.owner
        if owner != ADMIN and owner not in self.ledger.users:
            why = f"Group {group.name!r} was released because its owner, {owner!r}, was removed."
            self._touch(id).handle(events.ReleaseRequested(id, NotFoundError(why)))

    def _take_in(self, event: events.ClusterChanged) -> None:
        self.ledger.nodes, self.ledger.foreign, self.ledger.slots = event.nodes, event.foreign, event.slots
        self.ledger.silent = event.silent
        if event.silent != self._context.silent_nodes:
            self._context.silent_nodes = event.silent
            for id in self.ledger.served:
                self._touch(id)

    def _settle(self) -> None:
        for group in self.touched.values():
            group.settle()
            if group.phase is Phase.GONE and group.id in self.groups:
                del self.groups[group.id], self.named[group.name]

    def _schedule(self) -> bool:
        """Whether the scheduler had anything to say."""
        decisions = self.ledger.advance(self._context.now)
        for decision in decisions:
            group = self._touch(decision.group)
            match decision:
                case Start(ranks=places):
                    group.start(places)
                case Refuse(reason=reason):
                    self._context.emit(Note(group.id, reason, "no_capacity"))
                    group.release(CapacityError(reason), "refused")
                case Preempt(by=by):
                    group.preempt(by)
                case Expire() if group.state != "releasing":
                    lapse = f"Group {group.name!r} was released because its lease of {group.ttl:g} s ran out."
                    self._context.emit(Note(group.id, lapse, "lease_expired"))
                    group.release(NotFoundError(f"{lapse} Renew it in time, or use detach."), "expired")
        return bool(decisions)
