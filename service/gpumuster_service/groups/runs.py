"""What the service keeps of a group's runs: their work until it is sent, and how they ended until that is fetched."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpumuster_core import codec, limits, text
from gpumuster_core.errors import Error, NotFoundError, StateError
from gpumuster_core.models import RunInfo
from gpumuster_core.wire.frames import Buffer, Frame
from gpumuster_service.groups.lifecycle.events import RunSpec
from gpumuster_service.groups.spool import Spool
from gpumuster_workers.jobs import Attempt, Code, Job

_FETCH_SECONDS = 2  # A client that is waiting gets this long to take a result from memory, before it is spooled.


@dataclass(frozen=True)
class Work:
    """What the ranks are sent. There is one payload for all of them, or one for each."""

    job: Job
    payloads: Sequence[Buffer | None]

    @property
    def nbytes(self) -> int:
        return sum(len(payload) for payload in self.payloads if payload is not None)


@dataclass(frozen=True)
class _SpooledRun:
    spec: RunSpec
    code: Code


@dataclass(frozen=True)
class _SpooledResult:
    attempt: Attempt
    info: RunInfo


@dataclass(eq=False)
class RunRecord:
    """`values` go by their place among the results, and are None once they are not in memory.

    `watchers` are waiting for the run's end.
    """

    attempt: Attempt
    info: RunInfo
    lines_before: int = 0
    work: Work | None = None
    values: dict[int, Buffer] | None = field(default_factory=dict)
    watchers: int = 0
    started: float | None = None
    spooling: asyncio.TimerHandle | None = None

    @property
    def has_large_values(self) -> bool:
        return self.values is None or sum(map(len, self.values.values())) > limits.KEPT_RESULT_BYTES


class Runs:
    """The last runs are listed. An older one whose outcome nobody has fetched is still found, in the spool.

    A run that was submitted before `forgotten_until` may have ended without leaving a trace.
    """

    def __init__(self, group: str, name: str, spool: Spool) -> None:
        self.listed: dict[str, RunRecord] = {}
        self.unfinished: dict[str, RunRecord] = {}
        self.forgotten_until = 0.0
        self._lingering: RunRecord | None = None
        self._group = group
        self._name = name
        self._spool = spool

    def __contains__(self, id: str) -> bool:
        return id in self.listed or self._result_file(id) in self._spool

    def restore(self, files: dict[str, Any], lines_before: int) -> tuple[RunSpec, ...]:
        """Take the group's files out of those that the last service spooled. Returns the runs that had not ended."""
        results, runs = [], []
        for name in [name for name in files if name.startswith(f"{self._group}.")]:
            about = files.pop(name)
            try:
                if name.endswith(".result"):
                    results.append(codec.decode(_SpooledResult, about))
                else:
                    runs.append(codec.decode(_SpooledRun, about).spec)
            except ValueError:
                self._spool.remove(name)
        for result in sorted(results, key=lambda result: result.attempt.submitted):
            self._spool.remove(self._run_file(result.info.id))
            self._list(RunRecord(result.attempt, result.info, values=None))
        waiting = sorted((run for run in runs if run.id not in self), key=lambda run: run.attempt.submitted)
        for spec in waiting:
            self._add(spec.attempt, lines_before)
        self.forgotten_until = time.time()  # Until the ranks have said which run was their last.
        return tuple(waiting)

    def add(self, spec: RunSpec, work: Work, lines_before: int, *, queued: bool) -> RunRecord:
        """A run that starts at once is spooled only if it may have to be sent again, and does not wait for that."""
        run = self._add(spec.attempt, lines_before)
        run.work = work
        if isinstance(work.job, Code) and (queued or spec.retries):
            payloads = [payload for payload in work.payloads if payload is not None]
            self._spool.put(self._run_file(spec.id), Frame.of_json(_SpooledRun(spec, work.job), payloads))
            run.work = None if queued else work
        return run

    async def settle(self, id: str, seconds: float) -> None:
        """Wait until the next service would know that this run is queued, or that it no longer is."""
        await self._spool.settle(self._run_file(id), seconds)

    def begin(self, attempt: Attempt, lines_before: int) -> None:
        if attempt.run in self and attempt.run not in self.unfinished:
            return  # The last service saw its end.
        run = self.unfinished.get(attempt.run) or self._add(attempt, lines_before)
        run.attempt, run.info, run.values = attempt, replace(run.info, state="running"), {}
        run.started = run.started or attempt.began  # A retry is part of the same run.

    async def take_work(self, id: str) -> Work:
        run = self.unfinished[id]
        work, run.work = run.work, None
        if work:
            return work
        frame = await self._spool.get(self._run_file(id))
        return Work(codec.decode(_SpooledRun, frame.json()).code, frame.buffers or [None])

    def note_value(self, attempt: Attempt, rank: int, value: Buffer) -> None:
        run = self.unfinished.get(attempt.run)
        if run and run.attempt.id == attempt.id and run.values is not None:
            run.values[rank if attempt.ranks is None else attempt.ranks.index(rank)] = value

    def end(self, id: str, error: Error | None, exit_codes: tuple[int | None, ...], *, cancelled: bool) -> None:
        run = self.unfinished.pop(id, None)
        if run is None:
            return
        run.work = None
        run.info = replace(
            run.info,
            state="cancelled" if cancelled else "failed" if error else "succeeded",
            error=error.to_problem() if error else None,
            exit_codes=exit_codes if run.attempt.is_command else None,
        )
        if error:
            run.values = {}
        if run.attempt.listed and run.watchers and not self.unfinished:
            self._lingering = run
            run.spooling = asyncio.get_running_loop().call_later(_FETCH_SECONDS, self._spool_result, run)
        elif run.attempt.listed:
            self._spool_result(run)
        self._spool.remove(self._run_file(id))

    async def find(self, id: str) -> RunRecord:
        if id in self.listed:
            return self.listed[id]
        if id not in self:
            raise NotFoundError(
                f"Group {self._name!r} has no run {id!r}. It keeps the last {limits.RUNS_KEPT:,}, and any other whose "
                "outcome has not been fetched."
            )
        result = codec.decode(_SpooledResult, (await self._spool.get(self._result_file(id))).json())
        return RunRecord(result.attempt, result.info, values=None)

    async def values_of(self, run: RunRecord) -> Sequence[Buffer]:
        """In the order of the run's ranks. Commands have none."""
        if run.info.state != "succeeded" or run.attempt.is_command:
            return []
        if run.values is not None:
            return [run.values[place] for place in sorted(run.values)]
        if self._result_file(run.info.id) not in self._spool:
            raise StateError(
                f"The results of {run.info.name} have been fetched already, and those over "
                f"{text.size(limits.KEPT_RESULT_BYTES)} are not kept after that. To get such values more than once, "
                "keep them on the ranks or in a file."
            )
        return (await self._spool.get(self._result_file(run.info.id))).buffers

    def note_sent(self, run: RunRecord, values: Sequence[Buffer]) -> None:
        """The outcome is on its way. Large values may not arrive, so only `discard_values` gives those up."""
        if sum(map(len, values)) <= limits.KEPT_RESULT_BYTES:
            run.values = dict(enumerate(map(bytes, values)))
            self._cancel_spooling(run)
            self._spool.remove(self._result_file(run.info.id))
        elif run.attempt.as_json:  # Nobody will say that these have arrived.
            if run.spooling:
                self._spool_result(run)
            self._spool.mark_expendable(self._result_file(run.info.id))

    def discard_values(self, run: RunRecord) -> None:
        if run.info.done:
            self._cancel_spooling(run)
            self._spool.remove(self._result_file(run.info.id))
            run.values = None

    def spool_lingering(self) -> None:
        """A result lingers in memory for a waiting client only while the ranks have it too, as their last."""
        run, self._lingering = self._lingering, None
        if run and run.spooling:
            self._spool_result(run)

    def close(self) -> None:
        for run in self.listed.values():
            self._cancel_spooling(run)
        self._spool.remove_all(f"{self._group}.")

    def _add(self, attempt: Attempt, lines_before: int) -> RunRecord:
        run = self.unfinished[attempt.run] = RunRecord(
            attempt, RunInfo(attempt.run, attempt.name, "queued", ranks=attempt.ranks), lines_before
        )
        if attempt.listed:
            self._list(run)
        return run

    def _list(self, run: RunRecord) -> None:
        self.listed[run.info.id] = run
        if len(self.listed) > limits.RUNS_KEPT:
            oldest = next((old for old in self.listed.values() if old.info.done and not old.spooling), None)
            if oldest:
                del self.listed[oldest.info.id]
                self.forgotten_until = max(self.forgotten_until, oldest.attempt.submitted)

    def _spool_result(self, run: RunRecord) -> None:
        self._cancel_spooling(run)
        values = run.values or {}
        frame = Frame.of_json(_SpooledResult(run.attempt, run.info), [values[place] for place in sorted(values)])
        self._spool.put(self._result_file(run.info.id), frame)
        if run.has_large_values:
            run.values = None

    def _cancel_spooling(self, run: RunRecord) -> None:
        if run.spooling:
            run.spooling.cancel()
            run.spooling = None

    def _run_file(self, id: str) -> str:
        return f"{self._group}.{id}.run"

    def _result_file(self, id: str) -> str:
        return f"{self._group}.{id}.result"
