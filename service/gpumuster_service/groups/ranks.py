"""The processes of one group, and how each step is done to them. When, and for how long, is the lifecycle's to say."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from gpumuster_core.coordination import names
from gpumuster_core.diagnostics.diagnosis import Diagnosis, StackDump, diagnose
from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access, NodeAccess, Peer
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Gpu, Rank
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.wire.handshake import group_token
from gpumuster_core.wire.messages import Request
from gpumuster_service.groups.lifecycle import events
from gpumuster_service.groups.lifecycle.root_cause import root_cause
from gpumuster_service.groups.state import SavedRanks
from gpumuster_service.ray_side.driver import Actor, ActorLostError
from gpumuster_service.resources.allocation import Allocation
from gpumuster_service.resources.nodes import Machine
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest
from gpumuster_service.scheduler.visibility import visible_gpus
from gpumuster_service.tasks import Threads, in_background
from gpumuster_workers import jobs
from gpumuster_workers.jobs import GLOO, NCCL, Assignment, Attempt, Failure, Outcome
from gpumuster_workers.node.roster import DumpStackFromOutside

R = TypeVar("R")

_ANSWER_SECONDS = 2  # For questions that can do without their answers. A stopped process must not hold the rest up.
_PAUSE_SECONDS = 0.3  # Ranks that take longer to answer do not hold up the interruption of those that have answered.
_LOOK_SECONDS = 6
_CAUSE_SECONDS = 1  # Ray does not know why a rank has died, so its node gets this long to say.
_THREADS = 16


def new_access(group: str, name: str, places: Iterable[Rank], machines: dict[int, Machine], silence: float) -> Access:
    nodes = tuple(NodeAccess(m.id, m.report.host, m.report.endpoint) for m in machines.values())
    positions = {node: position for position, node in enumerate(machines)}
    rank_nodes = tuple(positions[place.node] for place in places)
    return Access(group, name, secrets.token_hex(32), nodes, rank_nodes, silence_timeout=silence)


class Ranks:
    """`report` takes an event to the lifecycle. `gpus` has at least the group's own, by id.

    With a `service_url`, the ranks get that and the group's own token.
    """

    def __init__(
        self,
        allocation: Allocation,
        access: Access,
        resources: ResourceRequest,
        gpus: dict[int, Gpu],
        report: Callable[[events.GroupEvent], None],
        service_url: str | None,
    ) -> None:
        self.token = None if service_url is None else group_token(access.group, access.secret)
        self._service_url = service_url
        self.allocation = allocation
        self.places = list(allocation.places)
        self.link = Link.to(access)
        self.actors: dict[int, Actor] = {}
        self.report = report
        self._group = access.group
        self._resources = resources
        self._gpus = gpus
        self._threads = Threads(_THREADS)
        used = [gpus[gpu] for place in self.places for gpu in place.gpus]
        self.gpu_count = round(sum(map(resources.share_of, used)) / WHOLE, 4)
        self.has_faulty_gpus = any(gpu.fault for gpu in used)
        self.simulated = any(gpu.simulated for gpu in used)
        # NCCL refuses two ranks on one GPU, and does not work between MIG instances.
        unfit = self.simulated or resources.share < WHOLE or any(gpu.uuid.startswith("MIG-") for gpu in used)
        self.backend = NCCL if used and not unfit else GLOO

    def take_actors(self, ranks: Iterable[int]) -> None:
        """From now on, news of these ranks' earlier processes is ignored."""
        for rank in ranks:
            self.actors[rank] = self.allocation.slots[rank][0].take_actor()

    def kill_actors(self, ranks: Iterable[int]) -> None:
        for rank in self.actors.keys() & set(ranks):
            self.actors[rank].kill()

    async def start(self, ranks: Sequence[int], *, first: bool) -> None:
        if first:
            machines = enumerate(self.allocation.machines.values())
            await asyncio.gather(*(m.actor.call("open_group", self.link.access, position) for position, m in machines))
        pids = await self._call_each({rank: ("join", self._assignment(self.places[rank])) for rank in ranks})
        for rank, pid in zip(ranks, pids, strict=True):
            self.places[rank] = replace(self.places[rank], pid=pid, actor=await self.actors[rank].id())

    async def form(self, timeout: float) -> None:
        (store,) = await self._call_each({0: ("open_store", False)})
        try:
            await self._call_each(dict.fromkeys(self.actors, ("form", store, timeout)))
        except BaseException:  # The step may also have been given up. Ranks that wait for the others must come free.
            in_background(self._ask_ranks(self.actors, jobs.InterruptAttempt(jobs.forming_id(store))))
            raise

    async def call(self, rank: int, method: str, *args: object) -> Any:
        """What a rank's main thread returns."""
        return await self.reply_from(rank, self.actors[rank], self.actors[rank].call(method, *args))

    async def reply_from(self, rank: int, actor: Actor, reply: Awaitable[Any]) -> Any:
        """If the rank is dead, that is reported before `ActorLostError` is raised."""
        try:
            return await reply
        except ActorLostError as error:
            if "low on memory" in str(error):
                what = "was killed by Ray because its node was out of memory"
                death = events.RankDied(self._group, rank, what, -9)
            else:
                death = events.RankDied(self._group, rank, f"was ended by Ray: {error}")
                await asyncio.sleep(_CAUSE_SECONDS)
            if self.actors[rank] is actor:
                self.report(death)
            raise

    async def interrupt(self, attempt: str, ranks: Collection[int], grace: float) -> None:
        """Nothing frees a rank whose gloo message is cut off. So all are paused until their tensors have arrived."""
        longest = min(jobs.TRAFFIC_SECONDS, grace / 2)
        deadline = time.monotonic() + longest
        pause = jobs.PauseAttempt(attempt, longest + _ANSWER_SECONDS)
        while time.monotonic() < deadline:
            quiet = min((await self._ask_ranks(ranks, pause, _PAUSE_SECONDS)).values(), default=0)
            if quiet >= jobs.QUIET_SECONDS:
                break
            await asyncio.sleep(jobs.QUIET_SECONDS - quiet)
        await self._ask_ranks(ranks, jobs.InterruptAttempt(attempt))

    async def announce_preemption(self, since: float, is_over: Callable[[], object]) -> None:
        """A rank that is stopped, being replaced, or holds the interpreter in one long call is told when it can be."""
        untold = set(range(len(self.places)))
        while untold and not is_over():
            untold -= (await self._ask_ranks(untold, jobs.NotePreemption(since))).keys()
            await asyncio.sleep(_PAUSE_SECONDS)

    def forget_values(self, attempt: str) -> None:
        for actor in self.actors.values():
            actor.send("forget_value", attempt)

    async def end_on(self, machine: Machine, ranks: Sequence[int] | None) -> None:
        """A node server that is stopped does this when it goes on."""
        with suppress(UnavailableError):
            if ranks is None:
                await machine.actor.call("close_group", self._group)
            else:
                await machine.actor.call("end_ranks", self._group, list(ranks))

    async def flush(self, *, unfinished_lines: bool) -> None:
        """Wait until the nodes have sent what the ranks have printed so far, and which have died."""
        streams = (machine.stream for machine in self.allocation.machines.values())
        flushes = [stream.flush(self._group, unfinished_lines=unfinished_lines) for stream in streams]
        await asyncio.wait(flushes, timeout=_ANSWER_SECONDS)

    async def lasting_faults(self, ranks: Collection[int]) -> dict[int, str]:
        if self.simulated or not self._resources.width:
            return {}
        return {rank: fault for rank, fault in (await self._ask_ranks(ranks, jobs.FindLastingFault())).items() if fault}

    async def entries(self, lost_nodes: Collection[int]) -> list[names.Entry]:
        """The group's names, or none if they cannot be had at once. An error is waiting for this."""
        pairs = zip(self.link.nodes, self.link.access.nodes, strict=True)
        living = [peer for peer, node in pairs if node.id not in lost_nodes]
        answers = await self._ask(dict.fromkeys(living[:1], names.ListEntries()), 0.3)
        return next(iter(answers.values()), [])

    async def last_attempts(self) -> list[Attempt]:
        """Those of the ranks that answer, as soon as one does."""
        for rank, actor in self.actors.items():
            try:
                await actor.id()
            except ActorLostError:
                self.report(events.RankDied(self._group, rank, "ended while the service was down"))
        while True:
            answers = await self._ask_ranks(self.actors, jobs.GetLastAttempt())
            if answers:
                return list(answers.values())
            await asyncio.sleep(0.2)

    async def diagnose(self, dead: dict[int, Outcome]) -> Diagnosis:
        """Ranks that do not answer are looked at by their node."""
        dumps = {rank: StackDump(rank, f"  {end.failure.what}") for rank, end in dead.items() if end.failure}
        dumps |= await self._ask_ranks(self.actors.keys() - dumps.keys(), jobs.DumpStack())

        async def from_outside(rank: int) -> None:
            node = self.link.nodes[self.link.access.rank_nodes[rank]]
            try:
                dumps[rank] = await self._threads.run(self.link.ask, node, DumpStackFromOutside(rank), _LOOK_SECONDS)
            except Error as error:
                dumps[rank] = StackDump(rank, f"  does not answer. {error}")

        await asyncio.gather(*map(from_outside, self.actors.keys() - dumps.keys()))
        return diagnose([dumps[rank] for rank in sorted(dumps)])

    async def served(self) -> dict[str, tuple[int, int]]:
        """The rows and bytes that each holder has sent. Also none, since Prometheus needs a series to begin at 0."""
        answers = await self._ask(dict.fromkeys([*self.link.nodes, *self.link.shards], CountServed()), _ANSWER_SECONDS)
        return {str(peer).replace("shards", "ranks"): (sent.rows, sent.nbytes) for peer, sent in answers.items()}

    def saved(self) -> SavedRanks:
        ranks = range(len(self.places))
        return SavedRanks(
            tuple(self.places),
            self.link.access,
            tuple(tuple(slot.reservation.name for slot in self.allocation.slots[rank]) for rank in ranks),
            tuple(self.actors[rank].name for rank in ranks),
            tuple(reservation.name for reservation in self.allocation.cpus),
        )

    async def _ask_ranks(
        self, ranks: Iterable[int], request: Request[R], seconds: float = _ANSWER_SECONDS
    ) -> dict[int, R]:
        """On their sockets, which answer even while they are busy."""
        answers = await self._ask({self.link.ranks[rank]: request for rank in ranks}, seconds)
        return {peer.number: answer for peer, answer in answers.items()}

    async def _ask(self, requests: dict[Peer, Request[R]], seconds: float) -> dict[Peer, R]:
        """Those that do not answer are left out."""
        answers = await self._threads.run(fanout.ask_each, self.link, requests, seconds) if requests else {}
        return {peer: answer for peer, answer in answers.items() if not isinstance(answer, Error)}

    async def _call_each(self, calls: dict[int, tuple[Any, ...]]) -> list[Any]:
        """The results by rank. The first that fails raises at once, since the others may be waiting for it."""

        async def call(rank: int) -> Any:
            try:
                return await self.call(rank, *calls[rank])
            except Error as error:
                await self.flush(unfinished_lines=True)  # If a death is the cause, the lifecycle hears that first.
                failed = {rank: Outcome(failure=Failure(f"failed: {error}"))}
                raise root_cause(self.places, failed, {}) or error from None

        tasks = [asyncio.create_task(call(rank)) for rank in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _assignment(self, place: Rank) -> Assignment:
        machine, resources = self.allocation.machines[place.node], self._resources
        visible = visible_gpus(place, self.places, self._gpus, machine.report.driver)
        if resources.width:  # Other groups may come to use the node's other GPUs, so each comes with its share of CPUs.
            part = sum(resources.share_of(self._gpus[gpu]) for gpu in place.gpus) / WHOLE / machine.ray.gpus
        else:
            part = 1 / place.local_world_size
        return Assignment(
            access=self.link.access,
            place=place,
            visible=tuple(self._gpus[gpu].uuid for gpu in visible),
            own=tuple(map(visible.index, place.gpus)),
            simulated=self.simulated,
            backend=self.backend,
            threads=resources.cpus_per_rank or max(1, int(min(machine.report.cores, machine.ray.cpus) * part)),
            actor=self.actors[place.rank].name,
            memory_fraction=resources.memory / self._gpus[place.gpus[0]].memory if resources.memory else None,
            service_url=self._service_url,
            token=self.token,
        )
