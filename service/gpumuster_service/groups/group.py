"""One group in the service: its state, its queue of runs, and its recovery after one has failed."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from gpumuster_core import limits, text
from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import (
    CancelledError,
    DeadlineError,
    Error,
    InvalidError,
    LimitError,
    NotFoundError,
    RankError,
    StateError,
)
from gpumuster_core.models import GroupInfo, GroupState
from gpumuster_service.groups.logs import Logs
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.root_cause import root_cause
from gpumuster_service.groups.run import Begin, Run
from gpumuster_service.scheduler.request import ResourceRequest
from gpumuster_service.tasks import Changes, in_background
from gpumuster_service.telemetry import journal
from gpumuster_workers.jobs import Attempt, GetLastAttempt, InterruptAttempt
from gpumuster_workers.node.output import Line

_WATCH_SECONDS = 0.2


class Group:
    def __init__(
        self,
        id: str,
        name: str,
        key: str | None,
        resources: ResourceRequest,
        ttl: float | None,
        settings: Settings,
        save: Callable[[], None],
        first_line: int = 0,
    ) -> None:
        self.id = id
        self.name = name
        self.key = key
        self.resources = resources
        self.ttl = ttl
        self.state: GroupState = "waiting"
        self.error: Error | None = None
        self.gone: Error | None = None
        self.ranks: Ranks | None = None
        self.logs = Logs(first_line)
        self.runs: dict[str, Run] = {}
        self.changes = Changes()
        self.attendants = 0
        self.attempts = 0
        self.task: asyncio.Task[None] | None = None
        self._settings = settings
        self._save = save
        self._queue = asyncio.Lock()  # It is fair, so every rank sees the runs in the order in which they came.
        self._unfinished: set[Run] = set()
        self._current: Run | None = None

    def info(self, place: int | None, waiting_for: str | None) -> GroupInfo:
        places = tuple(self.ranks.places) if self.ranks else ()
        return GroupInfo(
            id=self.id,
            name=self.name,
            state=self.state,
            world_size=self.resources.ranks,
            ranks=places,
            gpus=tuple(sorted({gpu for rank in places for gpu in rank.gpus})),
            simulated=bool(self.ranks and self.ranks.simulated),
            backend=self.ranks.backend if self.ranks else None,
            ttl=self.ttl,
            place=place,
            waiting_for=waiting_for,
            error=self.error.to_problem() if self.error else None,
        )

    def become(self, state: GroupState, error: Error | None = None) -> None:
        self.state, self.error = state, error
        self.changes.announce()

    @contextmanager
    def attended(self) -> Iterator[None]:
        """The lease does not run out while a client is being kept waiting."""
        self.attendants += 1
        try:
            yield
        finally:
            self.attendants -= 1

    def started(self) -> Ranks:
        """The ranks, alive or not. Tensors can be used either way."""
        if self.state == "releasing":
            raise NotFoundError(f"Group {self.name!r} is being released.")
        if self.ranks is None or self.state in ("waiting", "starting"):
            raise StateError(f"Group {self.name!r} is still {self.state}. Wait until it is ready.")
        return self.ranks

    def working(self) -> Ranks:
        ranks = self.started()
        if self.error:
            remedy = "Release it and make a new one." if ranks.lost_machines else "Restart it to go on."
            detail = f"Group {self.name!r} has failed. {self.error} {remedy}"
            raise Error.from_problem(self.error.to_problem() | {"detail": detail})
        return ranks

    def hear(self, lines: list[Line]) -> None:
        if lines:
            self.logs.add(lines, self._current.id if self._current else None)
            self.changes.announce()

    async def watch(self) -> None:
        """Keep the logs fresh, and notice a rank that dies between runs."""
        while self.ranks:
            await self.ranks.collect_news()
            if not self._queue.locked():
                self._note_deaths(self.ranks)
            await asyncio.sleep(_WATCH_SECONDS)

    def submit(self, run: Run, begin: Begin, timeout: float | None, *, listed: bool = True) -> None:
        self.working()
        if len(self._unfinished) >= limits.QUEUE_LENGTH:
            raise LimitError(f"Group {self.name!r} has {limits.QUEUE_LENGTH:,} runs waiting. Let some finish first.")
        if listed:
            self.runs[run.id] = run
            if len(self.runs) > limits.RUNS_KEPT:
                self.runs.pop(next((id for id, old in self.runs.items() if old.done), ""), None)
        run.lines_before = self.logs.count
        self._unfinished.add(run)
        run.task = in_background(self._take_turn(run, begin))
        run.task.add_done_callback(lambda _: self._unfinished.discard(run))
        if timeout is not None:
            alarm = asyncio.get_running_loop().call_later(timeout, self._time_out, run, timeout)
            run.task.add_done_callback(lambda _: alarm.cancel())

    async def resume(self) -> None:
        """After the service was started again: a run that is under way keeps its turn, and its results can be had."""
        ranks = self.started()
        attempts = set((await ranks.tell(ranks.actors, GetLastAttempt())).values())
        if len(attempts) != 1:  # It reached only some of the ranks.
            await asyncio.gather(*(ranks.tell(ranks.actors, InterruptAttempt(attempt.id)) for attempt in attempts))
            attempts = {Attempt("")}
        attempt = attempts.pop()
        run = Run(attempt.id.partition("/")[0], attempt.name, is_command=attempt.is_command)
        run.attempt = attempt
        self.submit(
            run, lambda ranks, rank: ranks.call(rank, "outcome_of", attempt.id), None, listed=bool(attempt.name)
        )

    def find_run(self, id: str) -> Run:
        if id not in self.runs:
            raise NotFoundError(f"Group {self.name!r} has no run {id!r}. It keeps the last {limits.RUNS_KEPT:,}.")
        return self.runs[id]

    def cancel(self, run: Run, why: Error) -> None:
        run.cancel(why)
        self.changes.announce()

    async def restart(self, chosen: Collection[int]) -> None:
        """Replace the dead ranks, the chosen ones and those whose GPU has failed. A running run is cancelled."""
        ranks = self.started()
        if unknown := set(chosen) - set(range(len(ranks.places))):
            raise InvalidError(f"Group {self.name!r} has no {text.numbered('rank', unknown)}.")
        if self._current:
            self.cancel(self._current, CancelledError("The run was cancelled because its group was restarted."))
        async with self._queue:
            await self.started().collect_news()
            if lost := ranks.lost_machines:
                hosts = text.some(f"node {machine.id} ({machine.report.host})" for machine in lost)
                raise StateError(f"Group {self.name!r} has lost {hosts}. Release it and make a new one.")
            await self._recover(ranks, {*chosen, *ranks.dead})
            self.working()

    async def stop(self) -> None:
        """End all work, so that the ranks can be closed."""
        tasks = [task for task in (self.task, *(run.task for run in self._unfinished)) if task]
        for run in self._unfinished:
            run.finish(CancelledError(f"The run was cancelled because group {self.name!r} was released."))
        for task in tasks:
            task.cancel()
        self.changes.announce()
        await asyncio.gather(*tasks, return_exceptions=True)
        async with self._queue:
            pass

    async def _take_turn(self, run: Run, begin: Begin) -> None:
        async with self._queue:
            try:
                ranks = self.working()
                self._current = run
                error = await run.perform(ranks, begin, self._settings.grace)
                while ranks.dead and run.may_retry(error) and not ranks.lost_machines:
                    await run.come_free(self._settings.grace)
                    await self._recover(ranks, {*ranks.dead, *run.busy})
                    run.retry()
                    error = await run.perform(self.working(), begin, self._settings.grace)
                self._note_deaths(ranks)
                if isinstance(error, RankError | DeadlineError) and not ranks.dead:
                    journal.note_failure(self.name, "raised" if isinstance(error, RankError) else "timeout", error)
                run.finish(error)
            except Error as refusal:
                run.finish(refusal)
                return
            finally:
                run.finish(Error("The service failed while it ran this. Its log says more."))
                self._current = None
                self.changes.announce()
            if error or not all(outcome.intact for outcome in run.outcomes.values()):
                await run.come_free(self._settings.grace)
                self._note_deaths(ranks)
                if self.error:
                    await ranks.end(run.busy, "did not come free after another rank had died, and was ended")
                else:
                    await self._recover(ranks, run.busy)

    async def _recover(self, ranks: Ranks, replaced: Collection[int]) -> None:
        """Form the process group anew, since the ranks may be out of step in the old one."""
        replaced = {*replaced, *await ranks.lasting_faults(ranks.actors)}
        failure = await self._replace(ranks, replaced)
        # A rank that cannot abort NCCL finds that out only now.
        if failure and (stuck := await ranks.lasting_faults(ranks.actors)):
            replaced |= stuck.keys()
            failure = await self._replace(ranks, stuck)
        if self.state != "releasing":
            self.become("failed" if failure else "ready", failure)
        if replaced:
            self._save()

    async def _replace(self, ranks: Ranks, replaced: Collection[int]) -> Error | None:
        if replaced:
            journal.note(self.name, f"Replacing {text.numbered('rank', replaced)}.")
        try:
            await ranks.replace(sorted(replaced), self._settings.start_timeout)
        except Error as error:
            return error
        return None

    def _note_deaths(self, ranks: Ranks) -> None:
        error: RankError | None = root_cause(ranks.places, ranks.dead, {})
        if error and self.state == "ready":
            journal.note_failure(self.name, "rank_died", error)
            self.become("failed", error)

    def _time_out(self, run: Run, timeout: float) -> None:
        what = "was still waiting for earlier runs" if run.state == "queued" else "had not finished"
        self.cancel(run, DeadlineError(f"{run.name} {what} after {timeout:g} s, which is its timeout."))
