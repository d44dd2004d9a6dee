"""A group's runs that have not ended: their order, their time-outs and their retries."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpumuster_core import limits
from gpumuster_core.errors import DeadlineError, Error, LimitError, UnavailableError
from gpumuster_service.groups.lifecycle.context import Context
from gpumuster_service.groups.lifecycle.events import RunSpec
from gpumuster_service.groups.lifecycle.instructions import EndRun, Interrupt
from gpumuster_workers.jobs import Attempt


class RunQueue:
    """Every rank sees the runs in this one order. The first stays here while it runs.

    The time-out of a `job` counts from `start_job`, because it may wait for its GPUs for any time.
    """

    def __init__(self, context: Context, group: str, job: str | None) -> None:
        self.runs: dict[str, RunSpec] = {}
        self.job_error: Error | None = None
        self._job = job
        self._context = context
        self._group = group
        self._expiries: dict[str, float] = {}

    @property
    def first(self) -> RunSpec | None:
        return next(iter(self.runs.values()), None)

    @property
    def deadline(self) -> float:
        return min(self._expiries.values(), default=math.inf)

    @property
    def is_job_over(self) -> bool:
        return self._job is not None and self._job not in self.runs

    def require_room(self, group_name: str) -> None:
        if len(self.runs) >= limits.QUEUE_LENGTH:
            raise LimitError(f"Group {group_name!r} has {limits.QUEUE_LENGTH:,} runs waiting. Let some finish first.")

    def add(self, run: RunSpec) -> None:
        self.runs[run.id] = run
        if run.id != self._job:
            self._set_expiry(run)

    def start_job(self) -> None:
        """The ranks are told this time too, so that the next service keeps the same time-out."""
        if self._job in self.runs:
            job = self.runs[self._job]
            self.runs[job.id] = replace(job, attempt=replace(job.attempt, submitted=self._context.now))
            self._set_expiry(self.runs[job.id])

    def take_over(self, attempts: Sequence[Attempt], ranks: tuple[int, ...]) -> Attempt:
        """Of the ranks' last attempts, the newest, which is to be followed to its end.

        No run that may have begun under an earlier service is ever sent again.
        """
        newest = max(attempts, key=lambda attempt: (attempt.submitted, attempt.listed, bool(attempt.timeout)))
        if any(attempt.id == newest.id and not attempt.listed for attempt in attempts):
            newest = replace(newest, listed=False)  # Its results have been fetched, and some ranks have let theirs go.
        under_way = {attempt.id for attempt in attempts}
        if len(under_way) > 1:  # It had reached only some of the ranks.
            for id in sorted(under_way):
                self._context.emit(Interrupt(self._group, id, ranks))
        for run in list(self.runs.values()):
            if run.attempt.submitted <= newest.submitted and run.id != newest.run:
                lost = f"{run.attempt.name} had begun when the service crashed, and how it ended is not known."
                self.end(run.id, UnavailableError(lost))
        spooled = self.runs.get(newest.run)
        if newest.run != self._job:
            self.start_job()
        retries_left = int(newest.id.partition("/")[2] or (spooled.retries if spooled else 0))
        self._put_first(RunSpec(newest, retries_left if spooled else 0))
        return newest

    def _put_first(self, run: RunSpec) -> None:
        """A run that an earlier service began. Ranks that have finished it give it no time-out."""
        others, self.runs = self.runs, {}
        self._expiries.pop(run.id, None)
        self.runs[run.id] = run
        self._set_expiry(run)
        self.runs |= {id: other for id, other in others.items() if id != run.id}

    def prepare_retry(self, id: str) -> None:
        """Ranks remember the attempts that were interrupted, so each has an id of its own."""
        run = self.runs[id]
        self.runs[id] = RunSpec(replace(run.attempt, id=f"{id}/{run.retries - 1}"), run.retries - 1)

    def forbid_retries(self, id: str) -> None:
        self.runs[id] = replace(self.runs[id], retries=0)

    def take_overdue(self, running: str | None) -> dict[str, DeadlineError]:
        """The runs whose time is up, each with its error. None is returned twice."""
        overdue = {}
        for id in [id for id, expiry in self._expiries.items() if expiry <= self._context.now]:
            del self._expiries[id]
            attempt = self.runs[id].attempt
            what = "had not finished" if id == running or attempt.id != id else "was still waiting for earlier runs"
            overdue[id] = DeadlineError(f"{attempt.name} {what} after {attempt.timeout:g} s, which is its timeout.")
        return overdue

    def end(self, id: str, error: Error | None, exit_codes: tuple[int | None, ...] = ()) -> None:
        del self.runs[id]
        self._expiries.pop(id, None)
        if id == self._job:
            self.job_error = error
        self._context.emit(EndRun(self._group, id, error, exit_codes))

    def end_all(self, error: Error) -> None:
        for id in list(self.runs):
            self.end(id, error)

    def _set_expiry(self, run: RunSpec) -> None:
        if run.attempt.timeout is not None:
            self._expiries[run.id] = run.attempt.submitted + run.attempt.timeout
