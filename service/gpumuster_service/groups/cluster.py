"""Carries out what the ledger decides: it starts and releases groups, and keeps the state file."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence

from gpumuster_core import text
from gpumuster_core.config.settings import Settings
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import (
    CancelledError,
    CapacityError,
    DeadlineError,
    Error,
    NameTakenError,
    NotFoundError,
    UnavailableError,
)
from gpumuster_core.link.membership import Access
from gpumuster_core.models import GroupInfo, Rank
from gpumuster_service.groups import state
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.ranks import Ranks, new_access
from gpumuster_service.ray_side.driver import Actor, Driver
from gpumuster_service.resources.allocation import Allocation
from gpumuster_service.resources.nodes import Nodes
from gpumuster_service.resources.slots import Slots
from gpumuster_service.scheduler.ledger import Booking, Expire, Ledger, Refuse, Start
from gpumuster_service.scheduler.request import ResourceRequest
from gpumuster_service.tasks import in_background
from gpumuster_service.telemetry import journal, metrics

log = logging.getLogger("gpumuster")

_TICK_SECONDS = 0.25
_SETTLE_SECONDS = 10  # After a crash, Ray takes a moment to free what a half-started group held.
_REMEMBERED = 1000  # Groups that are gone, so that a client that asks for one hears why.
_ATTEMPTS = 8  # At taking GPUs that other Ray jobs turn out to hold, for a request that may not wait any longer.


class Cluster:
    def __init__(self, driver: Driver, settings: Settings, home: StateDir, saved: state.State) -> None:
        self.settings = settings
        self.ledger = Ledger()
        self.nodes = Nodes(driver, saved.nodes)
        self.groups: dict[str, Group] = {}
        self._driver = driver
        self._home = home
        self._saved = saved
        self._slots = Slots(driver, self.nodes, settings.keep_warm_seconds)
        self._gone: dict[str, Error] = {}
        self._starts = saved.starts + 1

    async def open(self) -> None:
        """Find the nodes, and take over the groups of an earlier service."""
        await self.nodes.refresh(self.settings.start_timeout)
        if not self.nodes.living:
            raise UnavailableError(next(iter(self.nodes.trouble.values()), "No Ray node has answered."))
        requests = self._saved.requests
        for saved in self._saved.groups:
            await self._adopt(saved)
        self._clear_ray(keep_node_actors=True)
        sweeps = (machine.actor.call("close_groups_but", list(self.groups)) for machine in self.nodes.living.values())
        await asyncio.gather(*sweeps, return_exceptions=True)  # A node that has just died is noticed later.
        await self.tick()
        for asked in requests:
            try:
                self.request(asked.demand, asked.name, max(asked.wait, _SETTLE_SECONDS), asked.ttl, asked.key, asked.id)
            except Error as refusal:
                self._gone[asked.id] = refusal
        self._save()

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self.tick()
            except Exception:
                log.exception("Could not look at the Ray cluster.")

    async def close(self, *, keep_groups: bool) -> None:
        self._slots.keep_warm = 0
        ending = [group for group in self.groups.values() if not keep_groups or group.state not in ("ready", "failed")]
        await asyncio.gather(*(self.release(group, NotFoundError("The server has been stopped.")) for group in ending))
        self._clear_ray(keep_node_actors=bool(self.groups))

    async def tick(self) -> None:
        await self.nodes.refresh()
        await self._slots.survey()
        self._advance()
        if self.nodes.all != self._saved.nodes:
            self._save()

    def request(
        self,
        resources: ResourceRequest,
        name: str | None,
        wait: float,
        ttl: float | None,
        key: str | None,
        id: str = "",
    ) -> Group:
        id = id or f"g-{secrets.token_hex(6)}"
        name = id if name is None else text.check_name(name, "group")
        if any(name in (other.name, other.id) for other in self.groups.values()):
            raise NameTakenError(f"There is already a group named {name!r}. Choose another name, or release that one.")
        with metrics.failures.labels("no_capacity").count_exceptions(CapacityError):
            self.ledger.request(id, name, resources, wait, ttl, time.monotonic())
        group = self.groups[id] = Group(id, name, key, resources, ttl, self.settings, self._save)
        self._advance()
        self._save()
        return group

    def find(self, name_or_id: str) -> Group:
        named = (group for group in self.groups.values() if group.name == name_or_id)
        if group := self.groups.get(name_or_id) or next(named, None):
            return group
        if gone := self._gone.get(name_or_id):
            raise Error.from_problem(gone.to_problem())
        others = text.some(repr(group.name) for group in self.groups.values())
        raise NotFoundError(f"There is no group {name_or_id!r:.200}. The groups are: {others}.")

    def info(self, group: Group) -> GroupInfo:
        return group.info(*self.ledger.standing(group.id))

    def renew(self, group: Group) -> None:
        self.ledger.renew(group.id, time.monotonic())

    async def release(self, group: Group, why: Error | None = None) -> None:
        """Returns when the GPUs are free. `why` is what those who ask for the group afterwards are told."""
        self._begin_release(group, why)
        await group.changes.until(lambda: group.gone)

    def _begin_release(self, group: Group, why: Error | None) -> None:
        if group.state != "releasing":
            cancelled = CancelledError(f"The request for group {group.name!r} was cancelled.")
            released = NotFoundError(f"Group {group.name!r} has been released.")
            why = why or (cancelled if group.state in ("waiting", "starting") else released)
            if group.state == "waiting":
                self.ledger.release(group.id)  # At once, so that it is not started meanwhile.
            group.become("releasing")
            self._save()
            in_background(self._release(group, why))

    async def _release(self, group: Group, why: Error) -> None:
        try:
            await group.stop()
            await self._dismiss(group)
        finally:
            self.ledger.release(group.id)
            del self.groups[group.id]
            group.gone = self._gone[group.id] = why
            if len(self._gone) > _REMEMBERED:
                del self._gone[next(iter(self._gone))]
            journal.note(group.name, str(why))
            group.changes.announce()
            self._save()
            self._advance()

    async def _dismiss(self, group: Group) -> None:
        if ranks := group.ranks:
            try:
                await ranks.close()
            finally:
                ranks.allocation.give_back()
                group.ranks = None

    def _advance(self) -> None:
        ledger, now = self.ledger, time.monotonic()
        ledger.nodes, ledger.foreign, ledger.slots = self.nodes.all, self._slots.foreign, self._slots.gpus
        for group in self.groups.values():
            if group.attendants or group.state == "starting":
                ledger.renew(group.id, now)
        for instruction in ledger.advance(now):
            group = self.groups[instruction.group]
            match instruction:
                case Start(ranks=places):
                    group.become("starting")
                    group.task = in_background(self._start(group, places))
                case Refuse(reason=reason):
                    metrics.failures.labels("no_capacity").inc()
                    self._begin_release(group, CapacityError(reason))
                case Expire():
                    metrics.failures.labels("lease_expired").inc()
                    lapse = f"Group {group.name!r} was released because its lease of {group.ttl:g} s ran out."
                    self._begin_release(group, NotFoundError(f"{lapse} Renew it in time, or use detach."))
        booked = {gpu for booking in ledger.bookings.values() for rank in booking.ranks or () for gpu in rank.gpus}
        self._slots.sweep(booked)
        ledger.slots = self._slots.gpus

    async def _start(self, group: Group, places: Sequence[Rank]) -> None:
        limit, began = self.settings.start_timeout, time.monotonic()
        try:
            ranks = self._assemble(group, places)
            async with asyncio.timeout(limit + 5):  # The steps' own deadlines say more, so they come first.
                if not await ranks.allocation.take(group.resources.cpus_per_rank):
                    self._requeue(group, ranks)
                    return
                await ranks.start(limit)
        except Exception as caught:
            journal.note_failure(
                group.name, "start_failed", error := _as_error(caught, f"Group {group.name!r} did not start", limit)
            )
            self._begin_release(group, error)
            return
        group.become("ready")
        metrics.queue_wait.observe(began - self.ledger.bookings[group.id].asked)
        metrics.group_start.observe(time.monotonic() - began)
        journal.note(group.name, f"Ready with {group.resources}.")
        self._save()
        await group.watch()

    def _assemble(self, group: Group, places: Sequence[Rank], access: Access | None = None) -> Ranks:
        machines = {place.node: self.nodes[place.node] for place in places}
        access = access or new_access(group.id, group.name, places, machines)
        allocation = Allocation(self._slots, group.id, places, machines)
        group.ranks = Ranks(allocation, access, group.resources, self.nodes, group.hear)
        return group.ranks

    def _requeue(self, group: Group, ranks: Ranks) -> None:
        booking = self.ledger.bookings[group.id]
        group.attempts += 1
        if group.attempts >= _ATTEMPTS and time.monotonic() > booking.asked + booking.wait:
            raise CapacityError(
                f"Asked for {group.resources}, but other Ray jobs hold them. Pass wait=SECONDS to queue."
            )
        ranks.allocation.give_back()
        group.ranks = None
        group.become("waiting")
        self.ledger.requeue(group.id)
        self._advance()

    async def _adopt(self, saved: state.SavedGroup) -> None:
        line = self._starts * 10**9  # Clients ask for the lines after the last that they have seen.
        group = Group(saved.id, saved.name, saved.key, saved.demand, saved.ttl, self.settings, self._save, line)
        try:
            ranks = self._assemble(group, saved.ranks.places, saved.ranks.access)
            ranks.allocation.adopt(saved.ranks.slots, saved.ranks.cpus, self._driver)
            for node in saved.ranks.access.nodes:
                if self.nodes[node.id].report.endpoint != node.endpoint:
                    raise UnavailableError(f"Node {node.id} ({node.host}) has been lost.")
        except Error as error:
            self._gone[group.id] = NotFoundError(f"Group {group.name!r} was lost while the service was down. {error}")
            if group.ranks:
                group.ranks.allocation.give_back()
            return
        ranks.actors = {rank: Actor.find(name) for rank, name in enumerate(saved.ranks.actors)}
        now = time.monotonic()
        self.ledger.bookings[group.id] = Booking(
            group.name, group.resources, 0, group.ttl, now, now, saved.ranks.places
        )
        self.groups[group.id] = group
        group.become("ready")
        group.task = in_background(group.watch())
        await group.resume()

    def _clear_ray(self, *, keep_node_actors: bool) -> None:
        """Remove all of ours that no group holds."""
        kept = {machine.actor.name for machine in self.nodes.living.values() if keep_node_actors}
        for ranks in (group.ranks.saved() for group in self.groups.values() if group.ranks):
            kept.update(ranks.actors, ranks.cpus, *ranks.slots)
        self._driver.remove_all_but(kept)

    def _save(self) -> None:
        groups = tuple(
            state.SavedGroup(group.id, group.name, group.key, group.resources, group.ttl, group.ranks.saved())
            for group in self.groups.values()
            if group.ranks and group.state in ("ready", "failed")
        )
        requests = tuple(
            state.SavedRequest(g.id, g.name, g.key, g.resources, g.ttl, self.ledger.bookings[g.id].wait)
            for g in self.groups.values()
            if g.state in ("waiting", "starting") and g.id in self.ledger.bookings
        )
        namespace, session = self._saved.namespace, self._driver.session
        self._saved = state.State(state.VERSION, namespace, session, self.nodes.all, groups, requests, self._starts)
        try:
            state.save(self._home, self._saved)
        except OSError as error:
            log.warning("Could not save the state in %s: %s", self._home.path, error)


def _as_error(caught: BaseException, what: str, limit: float) -> Error:
    while isinstance(caught, BaseExceptionGroup):
        caught = caught.exceptions[0]
    if isinstance(caught, Error):
        return caught
    if isinstance(caught, TimeoutError):
        return DeadlineError(f"{what} within {limit:g} s. GPUMUSTER_START_TIMEOUT sets that time.")
    log.error("%s.", what, exc_info=caught)
    return Error(f"{what}: {type(caught).__name__}: {caught}")
