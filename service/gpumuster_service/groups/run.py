"""One turn in a group's queue: a function, a command or a collective, on every rank."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from gpumuster_core import text
from gpumuster_core.errors import CancelledError, DeadlineError, Error, RankError
from gpumuster_core.models import LogLine, RunInfo, RunState
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.root_cause import root_cause
from gpumuster_service.tasks import Changes, in_background
from gpumuster_workers.jobs import Attempt, InterruptAttempt, Outcome

Begin = Callable[[Ranks, int], Awaitable[Outcome]]
"""Does one rank's part."""

# After the first failure, the others get a moment to fail by themselves, so that equal errors can be merged.
# Commands are processes that have just started, and may be seconds apart.
_SETTLE_SECONDS = {False: 0.1, True: 3.0}
_COME_FREE_SECONDS = {False: 0.8, True: 8.0}


class Run:
    def __init__(self, id: str, name: str, *, is_command: bool = False, retries: int = 0) -> None:
        self.retries = retries
        self.attempt = Attempt(id, name, is_command)
        self.id = id
        self.name = name
        self.is_command = is_command
        self.state: RunState = "queued"
        self.error: Error | None = None
        self.outcomes: dict[int, Outcome] = {}
        self.lines_before = 0
        self.task: asyncio.Task[None] | None = None
        self._stop: Error | None = None
        self._progress = Changes()
        self._world_size = 0

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def values(self) -> list[Any]:
        return [self.outcomes[rank].value for rank in range(self._world_size)]

    def info(self, lines: tuple[LogLine, ...] = ()) -> RunInfo:
        outcomes = (self.outcomes.get(rank, Outcome()) for rank in range(self._world_size))
        codes = tuple(None if outcome.failure and outcome.failure.died else outcome.exit_code for outcome in outcomes)
        problem = self.error.to_problem() if self.error else None
        return RunInfo(self.id, self.name, self.state, problem, codes if self.is_command and self.done else None, lines)

    def cancel(self, why: Error) -> None:
        if self.state == "queued" and self.task:
            self.task.cancel()
            self.finish(why)
        self._stop = self._stop or why
        self._progress.announce()

    def may_retry(self, error: Error | None) -> bool:
        return self.retries > 0 and isinstance(error, RankError) and self._stop is None

    def retry(self) -> None:
        """Ranks remember the turns that were called off, so each attempt has its own."""
        self.retries -= 1
        self.outcomes = {}
        self.attempt = replace(self.attempt, id=f"{self.id}/{self.retries}")

    def finish(self, error: Error | None) -> None:
        if not self.done:
            self.error = error
            self.state = "cancelled" if isinstance(error, CancelledError) else "failed" if error else "succeeded"

    async def perform(self, ranks: Ranks, begin: Begin, grace: float) -> Error | None:
        """Returns as soon as it is known how the run ends. After an error, some ranks may still be busy."""
        self.state, self._world_size = "running", len(ranks.places)

        outcomes = self.outcomes

        async def on(rank: int) -> None:
            outcomes[rank] = await begin(ranks, rank)
            self._progress.announce()

        for rank in range(self._world_size):
            in_background(on(rank))
        await self._progress.until(lambda: not self.busy or self._stop or _failed(self.outcomes))
        stop = self._stop if self.busy else None
        if not stop:
            await self.come_free(_SETTLE_SECONDS[self.is_command])
        early = dict(self.outcomes)
        if isinstance(stop, DeadlineError):
            stop = DeadlineError(f"{stop}\n\n{await ranks.diagnose()}")
        if self.busy:
            in_background(ranks.tell(self.busy, InterruptAttempt(self.attempt.id)))
            await self.come_free(_COME_FREE_SECONDS[self.is_command])
        if self.busy or _failed(self.outcomes) or not all(outcome.silent for outcome in self.outcomes.values()):
            await ranks.collect_news(flush=True)
        late = {rank: outcome for rank, outcome in self.outcomes.items() if rank not in early}
        error = stop or (root_cause(ranks.places, early, late | ranks.dead) if _failed(early) else None)
        notes = []
        if error and (dead := list(ranks.dead)) and (lost := await ranks.belongings(dead)):
            notes.append(f"{text.numbered('Rank', dead)} has to be replaced.{lost}")
        for rank, fault in (await ranks.lasting_faults(list(self.outcomes)) if error else {}).items():
            notes.append(f"Rank {rank} {fault}, and has to be replaced.{await ranks.belongings([rank])}")
        if error and (busy := self.busy):
            lost = await ranks.belongings(busy)
            notes.append(
                f"{text.numbered('Rank', busy)} did not stop. Unless it does in {grace:g} s, it is ended.{lost}"
            )
        if error and notes:
            error.args = ("\n\n".join([str(error), *notes]),)
        return error

    @property
    def busy(self) -> list[int]:
        return [rank for rank in range(self._world_size) if rank not in self.outcomes]

    async def come_free(self, seconds: float) -> bool:
        return await self._progress.until(lambda: not self.busy, seconds)


def _failed(outcomes: dict[int, Outcome]) -> bool:
    return any(outcome.failure for outcome in outcomes.values())
