"""The processes of one group: starting them, forming their process group, noticing their deaths, and ending them."""

import asyncio
import pickle
import secrets
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpumuster_core import text
from gpumuster_core.coordination import names
from gpumuster_core.diagnostics.diagnosis import Diagnosis, StackDump, diagnose
from gpumuster_core.errors import DeadlineError, Error, RankError, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access, NodeAccess, Peer
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Rank
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.wire.messages import Reply, Request
from gpumuster_service.groups.root_cause import root_cause
from gpumuster_service.groups.state import SavedRanks
from gpumuster_service.ray_side.driver import Actor, ActorLostError
from gpumuster_service.resources.allocation import Allocation
from gpumuster_service.resources.nodes import Machine, Nodes
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest
from gpumuster_service.scheduler.visibility import visible_gpus
from gpumuster_service.tasks import in_background
from gpumuster_workers.jobs import (
    GLOO,
    NCCL,
    Assignment,
    Attempt,
    DumpStack,
    Failure,
    FindLastingFault,
    InterruptAttempt,
    Job,
    Outcome,
)
from gpumuster_workers.node.output import Line
from gpumuster_workers.node.roster import DumpStackFromOutside, News
from gpumuster_workers.rank.command import describe_exit

_NEWS_SECONDS = 2  # A node that has been cut off answers nothing until Ray gives it up.
_ANSWER_SECONDS = 2
_LOOK_SECONDS = 6


def new_access(group: str, name: str, places: Iterable[Rank], machines: dict[int, Machine]) -> Access:
    nodes = tuple(NodeAccess(m.id, m.report.host, m.report.endpoint) for m in machines.values())
    positions = {node: position for position, node in enumerate(machines)}
    return Access(group, name, secrets.token_hex(32), nodes, tuple(positions[place.node] for place in places))


class Ranks:
    def __init__(
        self,
        allocation: Allocation,
        access: Access,
        resources: ResourceRequest,
        nodes: Nodes,
        on_news: Callable[[list[Line]], None],
    ) -> None:
        self.allocation = allocation
        self.places = list(allocation.places)
        self.link = Link.to(access)
        self.actors: dict[int, Actor] = {}
        self._resources = resources
        self._nodes = nodes
        self._on_news = on_news
        self._gpus = {gpu.id: gpu for node in allocation.machines for gpu in nodes.all[node].gpus}
        used = [self._gpus[gpu] for place in self.places for gpu in place.gpus]
        self.simulated = any(gpu.simulated for gpu in used)
        # NCCL refuses two ranks on one GPU, and does not work between MIG instances.
        unfit = self.simulated or resources.share < WHOLE or any(gpu.uuid.startswith("MIG-") for gpu in used)
        self.backend = NCCL if used and not unfit else GLOO
        self._ends: list[asyncio.Future[Outcome]] = [asyncio.Future() for _ in self.places]

    @property
    def dead(self) -> dict[int, Outcome]:
        return {rank: end.result() for rank, end in enumerate(self._ends) if end.done()}

    @property
    def lost_machines(self) -> list[Machine]:
        return [m for m in self.allocation.machines.values() if self._nodes.living.get(m.id) is not m]

    async def start(self, timeout: float) -> None:
        machines = self.allocation.machines.values()
        await asyncio.gather(*(m.actor.call("open_group", self.link.access, at) for at, m in enumerate(machines)))
        await self._start(range(len(self.places)))
        await self.form(timeout)

    async def replace(self, ranks: Collection[int], timeout: float) -> None:
        """New processes on the same GPUs, and a new process group. The node servers keep the shards meanwhile."""
        await self.end(ranks, "was being replaced")
        await self._start(ranks)
        await self.form(timeout)

    async def form(self, timeout: float) -> None:
        (store_address,) = await self._all({0: self.call(0, "open_store", False)})
        try:
            async with asyncio.timeout(timeout):
                await self._all({rank: self.call(rank, "form", store_address, timeout) for rank in self.actors})
        except (Error, TimeoutError) as error:
            await self.tell(self.actors, InterruptAttempt(f"form-{store_address.port}"))
            if isinstance(error, Error):
                raise
            raise DeadlineError(
                f"The ranks did not form their process group within {timeout:g} s. Can the nodes reach each other? "
                "GPUMUSTER_START_TIMEOUT sets that time."
            ) from None

    async def call(self, rank: int, method: str, *args: object, title: str | None = None) -> Any:
        """What a rank's main thread returns. If it raises or dies, an `Outcome` says so."""
        end, call = self._ends[rank], asyncio.ensure_future(self.actors[rank].call(method, *args, title=title))
        try:
            # Ray does not notice the death of a rank whose children keep its sockets open, but its node does.
            await asyncio.wait([call, end], return_when=asyncio.FIRST_COMPLETED)
            return call.result() if call.done() else end.result()
        except ActorLostError as error:
            if "low on memory" in str(error):
                self._mark_dead(rank, "was killed by Ray because its node was running out of memory", -9)
            for _ in range(20):
                await self.collect_news()
                if (await asyncio.wait([end], timeout=0.05))[0]:
                    break
            self._mark_dead(rank, f"was ended by Ray: {error}")
            return end.result()
        except Error as error:
            return Outcome(failure=Failure(f"failed: {error}"))
        finally:
            call.cancel()

    async def execute(self, rank: int, attempt: Attempt, job: Job, what: str) -> Outcome:
        title = f"{self.link.access.name} rank {rank}: {what}"
        reply = await self.call(rank, "execute", pickle.dumps((attempt, job), 5), title=title)
        outcome: Outcome = reply if isinstance(reply, Outcome) else pickle.loads(reply)  # The user's values stay bytes.
        return outcome

    async def tell(self, ranks: Iterable[int], request: Request[Reply]) -> dict[int, Reply]:
        """Ask ranks on their sockets, which answer even while they are busy. Those that do not are left out."""
        peers = {self.link.ranks[rank]: rank for rank in ranks if not self._ends[rank].done()}
        return {peers[peer]: answer for peer, answer in (await self._ask(peers, request)).items()}

    async def lasting_faults(self, ranks: Iterable[int]) -> dict[int, str]:
        """Those of the ranks that a CUDA or NCCL error has made useless, each with the rest of a sentence on why."""
        if self.simulated or not self._resources.width:
            return {}
        return {rank: fault for rank, fault in (await self.tell(ranks, FindLastingFault())).items() if fault}

    async def _ask(self, peers: Iterable[Peer], request: Request[Reply]) -> dict[Peer, Reply]:
        outcomes = await asyncio.to_thread(fanout.ask_each, self.link, dict.fromkeys(peers, request), _ANSWER_SECONDS)
        return {peer: outcome for peer, outcome in outcomes.items() if not isinstance(outcome, Error)}

    async def diagnose(self) -> Diagnosis:
        """Ranks that do not answer are looked at by their node."""
        answers = await self.tell(self.actors, DumpStack())

        async def sight(rank: int) -> StackDump:
            if (end := self.dead.get(rank)) and end.failure:
                return StackDump(rank, f"  {end.failure.what}")
            node = self.link.nodes[self.link.access.rank_nodes[rank]]
            try:
                return (
                    answers[rank]
                    if rank in answers
                    else await asyncio.to_thread(self.link.ask, node, DumpStackFromOutside(rank), _LOOK_SECONDS)
                )
            except Error as error:
                return StackDump(rank, f"  does not answer. {error}")

        return diagnose(await asyncio.gather(*map(sight, range(len(self.places)))))

    async def served(self) -> dict[str, tuple[int, int]]:
        """The rows and bytes that each holder has sent, if it has sent any."""
        answers = await self._ask([*self.link.nodes, *self.link.shards], CountServed())
        return {str(peer).replace("shards", "ranks"): (rows, size) for peer, (rows, size) in answers.items() if rows}

    async def belongings(self, ranks: Collection[int]) -> str:
        """A sentence on what lives in these ranks' processes, and so is lost with them."""
        try:
            async with asyncio.timeout(0.3):  # An error is waiting for this, and a node may be what has failed.
                entries = await asyncio.to_thread(names.everything, self.link)
        except (Error, TimeoutError):
            return ""
        lost = [
            f"its {'instance' if entry.kind == 'object' else 'GPU shard'} of {entry.name!r}"
            for entry in entries
            if (entry.device == "cuda" if entry.kind == "tensor" else entry.rank is None or entry.rank in ranks)
        ]
        return f" Lost with it: {text.some(lost)}." if lost else ""

    async def collect_news(self, *, flush: bool = False) -> None:
        """Fetch what the ranks have printed, and learn of deaths."""
        asked = [in_background(self._collect_from(machine, flush)) for machine in self.allocation.machines.values()]
        await asyncio.wait(asked, timeout=_NEWS_SECONDS)

    async def end(self, ranks: Collection[int], why: str) -> None:
        for rank in ranks:
            self._mark_dead(rank, why)
        await self._on_nodes("end_ranks", list(ranks))
        for rank in ranks:
            self.actors[rank].kill()

    async def close(self) -> None:
        """Returns once the ranks and all that they started are gone."""
        await self._on_nodes("close_group")
        for actor in self.actors.values():
            actor.kill()

    def saved(self) -> SavedRanks:
        ranks = range(len(self.places))
        return SavedRanks(
            tuple(self.places),
            self.link.access,
            tuple(tuple(slot.reservation.name for slot in self.allocation.slots[rank]) for rank in ranks),
            tuple(self.actors[rank].name for rank in ranks),
            tuple(reservation.name for reservation in self.allocation.cpus),
        )

    async def _start(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            self.actors[rank] = self.allocation.slots[rank][0].take_actor()
            self.actors[rank].send("warm")
            self._ends[rank] = asyncio.Future()
        pids = await self._all({rank: self.call(rank, "join", self._assignment(self.places[rank])) for rank in ranks})
        for rank, pid in zip(ranks, pids, strict=True):
            self.places[rank] = replace(self.places[rank], pid=pid, actor=self.actors[rank].id)

    def _assignment(self, place: Rank) -> Assignment:
        machine, resources = self.allocation.machines[place.node], self._resources
        visible = visible_gpus(place, self.places, self._gpus, machine.report.driver)
        # Other groups may come to use the node's other GPUs, so each GPU comes with its share of the CPUs.
        part = (
            resources.width * resources.share / WHOLE / machine.ray.gpus
            if resources.width
            else 1 / place.local_world_size
        )
        return Assignment(
            access=self.link.access,
            place=place,
            visible=tuple(self._gpus[gpu].uuid for gpu in visible),
            own=tuple(map(visible.index, place.gpus)),
            simulated=self.simulated,
            backend=self.backend,
            threads=resources.cpus_per_rank or max(1, int(min(machine.report.cores, machine.ray.cpus) * part)),
        )

    async def _all(self, calls: dict[int, Coroutine[Any, Any, Any]]) -> list[Any]:
        """The results of calls to ranks. The first that fails raises at once, since the others may wait for it."""
        tasks = {rank: asyncio.create_task(call) for rank, call in calls.items()}
        try:
            for next_to_end in asyncio.as_completed(tasks.values()):
                if isinstance(outcome := await next_to_end, Outcome):
                    rank = next(rank for rank, task in tasks.items() if task.done() and task.result() is outcome)
                    raise root_cause(self.places, {rank: outcome}, self.dead) or RankError("A rank failed.", rank)
            return [task.result() for task in tasks.values()]
        finally:
            for task in tasks.values():
                task.cancel()

    async def _collect_from(self, machine: Machine, flush: bool) -> None:
        ends, news = list(self._ends), News()
        if machine not in self.lost_machines:
            try:
                news = await machine.actor.call("news", self.link.access.group, flush)
            except ActorLostError:
                self._nodes.lose(machine)
        for rank, code in news.dead.items():
            if self._ends[rank] is ends[rank]:  # Otherwise this is old news about a rank that has been replaced.
                self._mark_dead(rank, _cause_of_death(code, starved=rank in news.starved), code)
        if machine in self.lost_machines:
            for place in (place for place in self.places if place.node == machine.id):
                self._mark_dead(place.rank, f"was lost with its node, node {machine.id}")
        self._on_news(news.lines)

    def _mark_dead(self, rank: int, what: str, exit_code: int | None = None) -> None:
        if not self._ends[rank].done():
            failure = Failure(what.rstrip(".") + ".", died=True)
            self._ends[rank].set_result(Outcome(failure=failure, exit_code=exit_code))

    async def _on_nodes(self, method: str, *args: object) -> None:
        async def on(machine: Machine) -> None:
            with suppress(UnavailableError):
                await machine.actor.call(method, self.link.access.group, *args)

        await asyncio.gather(*(on(m) for m in self.allocation.machines.values() if m not in self.lost_machines))


def _cause_of_death(code: int | None, *, starved: bool) -> str:
    if starved:
        return "was killed by the kernel because memory ran out"
    return "died" if code is None else describe_exit(code)
