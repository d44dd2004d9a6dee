"""Sends one attempt at a run to the ranks, and reports how it ends on each."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from gpumuster_core import limits
from gpumuster_core.errors import Error
from gpumuster_service.groups.lifecycle.events import RankFinished
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.runs import Runs
from gpumuster_service.ray_side.driver import Actor, ActorLostError, Call, Driver, Pending, call_together
from gpumuster_service.tasks import in_background
from gpumuster_workers import jobs
from gpumuster_workers.jobs import Attempt, Code, Failure, Outcome

log = logging.getLogger("gpumuster")


class Execution:
    """Whatever goes wrong here becomes the outcome of the ranks that it concerns. It awaits `first` before it sends."""

    def __init__(
        self,
        ranks: Ranks,
        runs: Runs,
        driver: Driver,
        attempt: Attempt,
        first: Callable[[], Awaitable[None]] | None,
        *,
        resumed: bool,
    ) -> None:
        self._first = first
        self.attempt = attempt
        self._ranks = ranks
        self._runs = runs
        self._driver = driver
        self._preparing: asyncio.Task[None] | None = None
        if resumed:
            in_background(self._call_all("outcome_of", [(attempt.id,)]))
        else:
            self._preparing = in_background(self._send())

    def withdraw(self) -> bool:
        """True if no rank had been sent anything yet. Then none will be, and all are reported as free."""
        preparing, self._preparing = self._preparing, None
        if preparing:
            preparing.cancel()
            asyncio.get_running_loop().call_soon(self._end_unsent, Outcome())
        return preparing is not None

    async def _send(self) -> None:
        try:
            calls = await self._prepare()
        except ActorLostError:  # Rank 0's death has been reported, and the others have nothing to do.
            self._end_unsent(Outcome())
        except Exception as error:
            self._end_unsent(_failed("could not be sent the run", error))
        else:
            self._preparing = None
            await self._call_all("execute", calls)

    async def _prepare(self) -> list[tuple[object, ...]]:
        """The arguments for all ranks, or for each."""
        if self._first:
            await self._first()
        work = await self._runs.take_work(self.attempt.run)
        job = work.job
        if isinstance(job, Code) and job.command:  # It makes a process group of its own, so it needs its own store.
            job = replace(job, store_address=await self._ranks.call(0, "open_store", True))
        calls: list[tuple[object, ...]] = []
        for payload in work.payloads:
            if payload is None or len(payload) <= limits.INLINE_PAYLOAD_BYTES:
                calls.append((jobs.pack_order(self.attempt, job, payload),))
            else:
                calls.append((jobs.pack_order(self.attempt, job, None), await self._driver.store(payload)))
        if self.attempt.ranks is None:
            return calls
        notice = (jobs.pack_order(self.attempt, job, None),)
        return [calls[0] if self.attempt.is_on(rank) else notice for rank in range(len(self._ranks.places))]

    async def _call_all(self, method: str, arguments: list[tuple[object, ...]]) -> None:
        group, actors = self._ranks.link.access.name, dict(self._ranks.actors)
        calls = [
            Call(actor, method, arguments[rank % len(arguments)], f"{group} rank {rank}: {self.attempt.name}")
            for rank, actor in actors.items()
        ]
        try:
            replies = await call_together(calls)
        except Exception as error:
            self._end_unsent(_failed("could not be sent the run", error))
            return
        for rank, reply in zip(actors, replies, strict=True):
            if isinstance(reply, Pending):
                in_background(self._await_outcome(rank, actors[rank], reply))
            else:
                self._take_in(rank, reply)

    async def _await_outcome(self, rank: int, actor: Actor, reply: Pending) -> None:
        try:
            packed = await self._ranks.reply_from(rank, actor, reply.result())
        except ActorLostError:
            return
        except Exception as error:
            packed = jobs.pack_outcome(_failed("failed", error))
        self._take_in(rank, packed)

    def _take_in(self, rank: int, packed: bytes) -> None:
        outcome, value = jobs.unpack_outcome(packed)
        if value:
            self._runs.note_value(self.attempt, rank, value)
        self._report(rank, outcome)

    def _end_unsent(self, outcome: Outcome) -> None:
        self._preparing = None
        for rank in list(self._ranks.actors):
            self._report(rank, outcome)

    def _report(self, rank: int, outcome: Outcome) -> None:
        self._ranks.report(RankFinished(self._ranks.link.access.group, self.attempt.id, rank, outcome))


def _failed(what: str, error: Exception) -> Outcome:
    if isinstance(error, Error):
        return Outcome(failure=Failure(f"{what}: {error}"))
    log.error("A run failed in the service.", exc_info=error)
    return Outcome(failure=Failure(f"{what}: the service raised {error!r}"))
