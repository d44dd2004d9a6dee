"""The cluster as the routes see it. It joins the nodes, the slots, the controller and the state folder."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from gpumuster_core import text
from gpumuster_core.config.settings import Settings
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.diagnostics.checkup import Checkup
from gpumuster_core.errors import CapacityError, Error, NotFoundError, UnavailableError
from gpumuster_core.link.membership import Access
from gpumuster_core.models import ADMIN, GroupInfo, Rank, Topology
from gpumuster_service.groups import state
from gpumuster_service.groups.controller import Controller
from gpumuster_service.groups.endings import Endings
from gpumuster_service.groups.group import SAVE_USE_SECONDS, Group
from gpumuster_service.groups.lifecycle import events
from gpumuster_service.groups.ranks import Ranks, new_access
from gpumuster_service.groups.runs import RunRecord, Work
from gpumuster_service.groups.spool import Spool
from gpumuster_service.groups.state_file import StateFile
from gpumuster_service.ray_side.driver import Driver
from gpumuster_service.resources.allocation import Allocation
from gpumuster_service.resources.examination import examine
from gpumuster_service.resources.growth import Growth
from gpumuster_service.resources.idleness import Idleness
from gpumuster_service.resources.nodes import Machine, Nodes
from gpumuster_service.resources.slots import Slots
from gpumuster_service.scheduler import maintenance
from gpumuster_service.scheduler.request import ResourceRequest
from gpumuster_service.tasks import Changes
from gpumuster_service.team.drains import Drains
from gpumuster_service.team.history import History
from gpumuster_service.team.users import Users
from gpumuster_service.telemetry import metrics
from gpumuster_workers.node import events as node_events

log = logging.getLogger("gpumuster")

_SURVEY_SECONDS = 0.25
_SURVEY_SHARE = 0.05  # Of the time. In a large cluster, surveys come less often.
_SHOWN_USE_SECONDS = 5  # Use alone makes a new list of groups no more often than this.


class Cluster:
    """`changes` is announced whenever `revision` has grown, or a group has been added to `active`.

    `revocations` is announced whenever a token may have ended. `url` is the service's own.
    """

    def __init__(self, driver: Driver, settings: Settings, home: StateDir, saved: state.State, url: str = "") -> None:
        self.settings = settings
        self.url = url
        self.users, self.drains, self.history = Users(home.path), Drains(home.path), History(home.path)
        self.endings = Endings(self.history)
        self.revocations = Changes()
        self.driver = driver
        self.groups: dict[str, Group] = {}
        self.controller = Controller(self, driver, settings)
        self.ledger = self.controller.lifecycle.ledger
        self.nodes = Nodes(driver, saved.nodes, self, settings.start_timeout, settings.silence_timeout)
        self.nodes.set_drains(self.drains.reasons)
        self.slots = Slots(driver, self.nodes, settings.keep_warm_seconds)
        self.idleness = Idleness(self.nodes, self.slots)
        self.growth = Growth(driver, self.nodes, self.ledger)
        self.spool = Spool(home.path, settings.spool_limit)
        self.state_file = StateFile(home, replace(saved, ray_session=driver.session, starts=saved.starts + 1))
        self.first_line = saved.starts * 10**9  # Clients ask for the lines after the last that they have seen.
        self.changes = Changes()
        self.revision = 0  # Grows when the topology or the list of groups may have changed.
        self.active: set[str] = set()  # Groups with new runs, output or names, until somebody clears this.
        self.surveyed = time.monotonic()
        self.unheard: list[node_events.GroupEvent] | None = []  # Until the last service's groups have been adopted.
        self.keyed: dict[str, Group] = {}  # By the idempotency keys of their requests.
        self._shown: dict[str, object] = {}
        self._resources: events.ClusterChanged | None = None

    # For the routes

    def request(self, event: events.GroupRequested, key: str | None, job: Work | None = None) -> Group:
        """`job` is the work of the event's one run."""

        def record() -> Group:
            group = self.add_group(event.group, key)
            if job:
                group.runs.add(event.runs[0], job, group.logs.count, queued=True)
            return group

        if job:
            self.spool.require_room(job.nbytes)
        with metrics.failures.labels("no_capacity").count_exceptions(CapacityError):
            return self.controller.dispatch_with(event, record)

    def find(self, name_or_id: str) -> Group:
        named = self.controller.lifecycle.named.get(name_or_id)
        group = self.groups.get(name_or_id) or (self.groups[named.id] if named else None)
        if group:
            return group
        if name_or_id in self.endings.by_id:
            raise Error.from_problem(self.endings.by_id[name_or_id].to_problem())
        others = text.some(repr(group.name) for group in self.groups.values())
        detail = f"There is no group {name_or_id!r:.200}. The groups are: {others}."
        if name_or_id in self.endings.by_name:
            last = self.endings.by_name[name_or_id]
            detail += f' "gpumuster history {name_or_id}" has the last of that name. {last}'
        raise NotFoundError(detail)

    def topology(self) -> Topology:
        return self.nodes.with_readings(self.ledger.topology())

    def info(self, group: Group) -> GroupInfo:
        standing = self.ledger.standing(group.id) if group.life.state == "waiting" else None
        return group.info(standing, self.controller.now())

    def infos(self) -> list[GroupInfo]:
        queued, now = self.ledger.standings(), self.controller.now()
        shown = (group for group in self.groups.values() if group.life.state != "releasing")
        return [group.info(queued[group.id], now) if group.id in queued else self.info(group) for group in shown]

    def renew(self, group: Group, waiting: int = 0) -> None:
        if group.life.ttl is not None:
            self.controller.dispatch(events.LeaseRenewed(group.id, waiting))

    @contextmanager
    def attending(self, group: Group) -> Iterator[None]:
        """The lease does not run out while a client is being kept waiting."""
        self.renew(group, 1)
        try:
            yield
        finally:
            self.renew(group, -1)

    def submit(self, group: Group, spec: events.RunSpec, work: Work) -> RunRecord:
        group.life.require_working()
        queued = not group.life.is_free
        group.runs.spool_lingering()
        if spec.attempt.listed:
            self.spool.require_room(work.nbytes if queued or spec.retries else 0)
        record = partial(group.runs.add, spec, work, group.logs.count, queued=queued)
        run = self.controller.dispatch_with(events.RunSubmitted(group.id, spec), record)
        self.note_change(group, of_runs=True)
        return run

    async def restart(self, group: Group, ranks: Sequence[int]) -> None:
        answer: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        await group.await_adoption()
        group.life.require_started()
        event = events.RestartRequested(group.id, frozenset(ranks))
        self.controller.dispatch_with(event, partial(group.restarts.append, answer))
        error = await asyncio.shield(answer)
        if error:
            raise Error.from_problem(error.to_problem())

    async def release(self, group: Group, why: Error | None = None) -> None:
        """Returns when the GPUs are free."""
        self.controller.dispatch(events.ReleaseRequested(group.id, why))
        await group.changes.until(lambda: group.gone)
        await self.history.settle()

    def note_users(self) -> None:
        self.controller.dispatch(events.UsersChanged(self.users.all))
        self.revocations.announce()
        self._note_revision()

    async def survey(self) -> None:
        """Ask Ray for its nodes, and what other jobs hold. It has no way to announce either."""
        await self.nodes.refresh()
        await self.slots.survey()
        self.surveyed = time.monotonic()
        self.note_resources()
        if self.settings.ray_address and self.unheard is None:  # A Ray cluster of our own has no autoscaler.
            awaited = self.growth.review() if self.settings.autoscale else set()
            self.idleness.review({rank.node for rank in self._booked_ranks()} | awaited)
        long_ago = self.controller.now() - SAVE_USE_SECONDS
        for group in [group for group in self.groups.values() if group.life.running]:
            if group.life.tenure.timeline.last_used < long_ago:  # So that the state file knows of a long run.
                self.controller.dispatch(events.GroupUsed(group.id))

    async def examine(self) -> Checkup:
        # The client goes on to dial the node servers itself.
        self.idleness.keep_awake(self.nodes.living, 3 * self.settings.silence_timeout)
        return await examine(self.nodes, self.settings.silence_timeout)

    async def keep_surveying(self) -> None:
        while True:
            began = time.process_time()
            try:
                await self.survey()
            except Exception:
                log.exception("Could not look at the Ray cluster.")
            await asyncio.sleep(min(max(_SURVEY_SECONDS, (time.process_time() - began) / _SURVEY_SHARE), 2))

    async def survey_if_possible(self) -> None:
        """For an answer that is better fresh, and better old than never."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.survey(), 2)

    def require_healthy(self) -> None:
        silence = time.monotonic() - self.surveyed
        if silence > self.settings.silence_timeout + 2:
            raise UnavailableError(f"Ray's head has not answered for {silence:.0f} s, so no group can start or end.")

    # For the controller

    def add_group(self, id: str, key: str | None) -> Group:
        group = self.groups[id] = Group(self.controller.lifecycle.touched[id], key, self.spool, self.first_line)
        if key:
            self.keyed[key] = group
        return group

    async def new_ranks(self, group: Group, places: Sequence[Rank]) -> Ranks:
        wakings = self.nodes.wake({place.node for place in places})
        if wakings:
            await asyncio.wait(wakings)
        return self.assemble(group.id, group.name, group.owner, group.life.resources, places, None)

    def assemble(
        self, id: str, name: str, owner: str, resources: ResourceRequest, places: Sequence[Rank], access: Access | None
    ) -> Ranks:
        machines = {place.node: self.nodes[place.node] for place in places}
        silence = self.settings.silence_timeout
        access = replace(access, silence_timeout=silence) if access else new_access(id, name, places, machines, silence)
        gpus = {gpu.id: gpu for node in machines for gpu in self.nodes.all[node].gpus}
        allocation, url = Allocation(self.slots, id, places, machines), None if owner == ADMIN else self.url
        return Ranks(allocation, access, resources, gpus, self.controller.dispatch, url)

    def note_resources(self) -> None:
        """Tell the lifecycle what has changed in Ray, and give back the slots that are due."""
        self.slots.sweep({gpu for rank in self._booked_ranks() for gpu in rank.gpus})
        now = events.ClusterChanged(self.nodes.all, self.slots.foreign, self.slots.gpus, self.nodes.silent)
        if now != self._resources:
            self._resources = now
            self.state_file.save_nodes(self.nodes.all)
            self.controller.dispatch(now)
            self._note_revision()

    def note_change(self, group: Group, *, of_runs: bool) -> None:
        group.changes.announce()
        if of_runs and not group.gone:
            self.active.add(group.id)
            self.changes.announce()
        if group.is_worth_saving:
            self.save(group)
        life, timeline = group.life, group.life.tenure.timeline
        running, used = life.running and life.running.name, timeline.last_used // _SHOWN_USE_SECONDS
        shown = (
            None if group.gone else (life.state, str(life.error), not group.ranks, running, used, timeline.preempted)
        )
        if self._shown.pop(group.id, None) != shown:
            self._note_revision()
        if shown:
            self._shown[group.id] = shown

    def save(self, group: Group) -> None:
        life, booking = group.life, self.ledger.bookings.get(group.id)
        saved, group.saved_timeline = group.saved(), life.tenure.timeline
        if life.state == "releasing" or booking is None:
            self.state_file.remove_group(group.id)
        elif life.has_started and group.ranks:
            self.state_file.save_group(replace(saved, ranks=group.ranks.saved()))
        else:
            self.state_file.save_group(replace(saved, wait_until=booking.asked + booking.wait))
        self._note_revision()

    def forget(self, group: Group) -> None:
        assert group.gone
        del self.groups[group.id]
        self.keyed.pop(group.key or "", None)
        self.active.discard(group.id)
        group.runs.close()
        if group.life.tenure.terms.job:
            self.endings.remember_job(group, self.controller.now())
        self.endings.remember(group.id, group.name, group.gone)
        self.revocations.announce()
        self._note_revision()

    # For the nodes

    def hear(self, event: node_events.GroupEvent) -> None:
        group = self.groups.get(event.group)
        if self.unheard is not None:
            self.unheard.append(event)
        elif group is None or group.ranks is None:
            return
        elif isinstance(event, node_events.RankEvent):
            actor = group.ranks.actors.get(event.rank)
            if actor is None or actor.name != event.actor:  # It is about a process that has been replaced.
                return
            if isinstance(event, node_events.RankExited):
                self.controller.dispatch(events.RankDied(group.id, event.rank, event.describe(), event.exit_code))
            elif isinstance(event, node_events.RankSignalled):
                self.controller.dispatch(events.RankStopped(group.id, event.rank, event.stopped))
        elif isinstance(event, node_events.Used):
            self.controller.dispatch(events.GroupUsed(group.id))
        else:
            if isinstance(event, node_events.Output):
                group.logs.add(event.lines)
            self.note_change(group, of_runs=True)

    def note_arrival(self, machine: Machine) -> None:
        if self.unheard is None:  # No living group is on a node that has only just come.
            machine.actor.send("close_groups_but", [])

    def note_loss(self, machine: Machine) -> None:
        if self.settings.autoscale and machine.id in self.nodes.left_idle:  # Or the list would grow without end.
            self.nodes.all = maintenance.with_forgotten(self.nodes.all, {machine.id})
        if self.unheard is None:
            self.note_resources()  # First, or the queue would move on to the lost node's GPUs.
            self.controller.dispatch(events.NodeLost(machine.id))

    def note_health(self) -> None:
        self.note_resources()

    def _booked_ranks(self) -> Iterator[Rank]:
        return (rank for booking in self.ledger.served.values() for rank in booking.ranks or ())

    def _note_revision(self) -> None:
        self.revision += 1
        self.changes.announce()
