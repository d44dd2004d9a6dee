"""Feeds events to the lifecycle, and carries out its instructions. It decides nothing, and never waits."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar, assert_never

from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import CancelledError, Error
from gpumuster_core.models import Rank
from gpumuster_service.groups.endings import Endings
from gpumuster_service.groups.execution import Execution
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle import events, instructions
from gpumuster_service.groups.lifecycle.all_groups import Lifecycle
from gpumuster_service.groups.lifecycle.context import Timeouts
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.state_file import StateFile
from gpumuster_service.ray_side.driver import Driver
from gpumuster_service.tasks import in_background
from gpumuster_service.telemetry import journal, metrics

T = TypeVar("T")

log = logging.getLogger("gpumuster")


class Owner(Protocol):
    """What the controller needs of the cluster around it."""

    groups: dict[str, Group]
    endings: Endings
    state_file: StateFile

    async def new_ranks(self, group: Group, places: Sequence[Rank]) -> Ranks: ...
    def note_resources(self) -> None: ...
    def note_change(self, group: Group, *, of_runs: bool) -> None: ...
    def save(self, group: Group) -> None: ...
    def forget(self, group: Group) -> None: ...


class Controller:
    def __init__(self, owner: Owner, driver: Driver, settings: Settings) -> None:
        timeouts = Timeouts(settings.start_timeout, settings.grace, settings.silence_timeout, settings.preempt_grace)
        self.lifecycle = Lifecycle(timeouts)
        self.lifecycle.ledger.may_grow = settings.autoscale
        self._owner = owner
        self._driver = driver
        self._settings = settings
        self._epoch = time.time() - time.monotonic()
        self._timers: dict[str | None, tuple[float, asyncio.TimerHandle]] = {}
        self._executions: dict[str, Execution] = {}

    def now(self) -> float:
        """Seconds since 1970, so that the next service can read them, on a clock that never jumps."""
        return self._epoch + time.monotonic()

    def dispatch(self, event: events.Event) -> None:
        """Raises if the lifecycle refuses the event."""
        self._follow(self.lifecycle.handle(event, self.now()))

    def dispatch_with(self, event: events.Event, record: Callable[[], T]) -> T:
        """If the lifecycle accepts the event, `record` makes what its instructions need, and that is returned."""
        todo = self.lifecycle.handle(event, self.now())
        recorded = record()
        self._follow(todo)
        return recorded

    def _follow(self, todo: list[instructions.Instruction]) -> None:
        touched = [self._owner.groups[id] for id in self.lifecycle.touched]
        for instruction in todo:
            self._carry_out(self._owner.groups[instruction.group], instruction)
        self._set_timer(None, self.lifecycle.deadline)
        for group in touched:
            self._set_timer(group.id, math.inf if group.gone else group.life.deadline)
            self._owner.note_change(group, of_runs=False)

    def _set_timer(self, group: str | None, deadline: float) -> None:
        due, timer = self._timers.get(group, (math.inf, None))
        if deadline == due:
            return
        if timer:
            timer.cancel()
            del self._timers[group]
        if deadline < math.inf:
            delay = max(0, deadline - self.now()) + 0.001  # The loop's timers count in milliseconds.
            self._timers[group] = deadline, asyncio.get_running_loop().call_later(delay, self._on_time, group)

    def _on_time(self, group: str | None) -> None:
        del self._timers[group]
        self.dispatch(events.TimePassed(group))

    def _carry_out(self, group: Group, instruction: instructions.Instruction) -> None:
        ranks = group.ranks
        match instruction:
            case instructions.Execute(attempt=attempt, resumed=resumed) if ranks:
                group.logs.begin_run(attempt.run, resumed=resumed)
                attempt = attempt if resumed else replace(attempt, began=self.now())
                group.runs.begin(attempt, 0 if resumed else group.logs.count)
                if resumed and attempt.submitted:  # The ranks' last. One that was submitted later has not begun.
                    group.runs.forgotten_until = attempt.submitted
                # While the state file has a job as a request, the next service would run it again.
                first = self._owner.state_file.settle if attempt.run == group.life.tenure.terms.job else None
                self._executions[group.id] = Execution(ranks, group.runs, self._driver, attempt, first, resumed=resumed)
                self._owner.note_change(group, of_runs=True)
            case instructions.EndRun(run=run, error=error):
                record = group.runs.unfinished.get(run)
                if record and record.attempt.listed:
                    self._owner.endings.record_run(group, record, error, self.now())
                group.runs.end(run, error, instruction.exit_codes, cancelled=isinstance(error, CancelledError))
                group.logs.end_run(run)
                self._owner.note_change(group, of_runs=True)
            case instructions.Begin(number=number, step=step):
                if group.step:
                    group.step.cancel()
                group.step = in_background(self._take_step(group, number, self._prepare(group, step))) if step else None
            case instructions.Interrupt(attempt=attempt_id) if ranks:
                execution = self._executions.get(group.id)
                if not (execution and execution.attempt.id == attempt_id and execution.withdraw()):
                    in_background(ranks.interrupt(attempt_id, instruction.ranks, self._settings.grace))
            case instructions.EndRestart(error=error):
                while group.restarts:
                    group.restarts.pop().set_result(error)
            case instructions.AnnouncePreemption() if ranks:
                since = group.life.tenure.timeline.grace_end - self._settings.preempt_grace
                in_background(ranks.announce_preemption(since, lambda: group.life.state == "releasing"))
            case instructions.RecordEnd(why=why, ending=ending):
                self._owner.endings.record_group(group, why, ending, self.now())
            case instructions.KillActors() if ranks:
                ranks.kill_actors(instruction.ranks)
            case instructions.GiveBack() if ranks:
                ranks.allocation.give_back()
                group.ranks = None
                asyncio.get_running_loop().call_soon(self._owner.note_resources)
            case instructions.Forget(why=why, leftover=leftover):
                if group.id in self._executions:
                    self._executions.pop(group.id).withdraw()
                group.gone, group.leftover = why, leftover
                journal.note(group.name, str(leftover or why))
                self._owner.forget(group)
            case instructions.Save():
                self._owner.save(group)
            case instructions.NoteReady(waited=waited, took=took):
                metrics.queue_wait.observe(waited)
                metrics.group_start.observe(took)
                journal.note(group.name, f"Ready with {group.life.resources}.")
            case instructions.Note(message=message, cause=None):
                journal.note(group.name, str(message))
            case instructions.Note(message=message, cause=cause) if cause:
                journal.note_failure(group.name, cause, message)

    def _prepare(self, group: Group, step: instructions.Step) -> instructions.Step:
        """What must be so before the next event is heard."""
        if isinstance(step, instructions.StartRanks) and group.ranks:
            group.ranks.take_actors(step.ranks)
        return step

    async def _take_step(self, group: Group, number: int, step: instructions.Step) -> None:
        try:
            event = await self._do(group, number, step)
        except Exception as caught:
            event = events.StepFailed(group.id, number, _as_error(caught))
        if event:
            self.dispatch(event)

    async def _do(self, group: Group, number: int, step: instructions.Step) -> events.StepEvent | None:
        if isinstance(step, instructions.Reserve):
            group.ranks = await self._owner.new_ranks(group, step.places)
        ranks, health = group.ranks, group.life.health
        assert ranks
        match step:
            case instructions.Reserve():
                # A node that has just been woken may have found a fault.
                granted = not ranks.has_faulty_gpus and await ranks.allocation.take(group.life.resources.cpus_per_rank)
                self._owner.note_resources()  # The request is placed again with what has been found out.
                if not granted:
                    return events.ReservationDenied(group.id, number)
            case instructions.StartRanks():
                await ranks.start(step.ranks, first=step.first)
            case instructions.Form():
                await ranks.form(self._settings.start_timeout)
            case instructions.Diagnose():
                return events.Diagnosed(group.id, number, (await group.diagnose()).report)
            case instructions.Inspect():
                await ranks.flush(unfinished_lines=True)
                faults = await ranks.lasting_faults(set(step.ranks) - health.dead.keys())
                entries = await ranks.entries(health.lost_nodes | health.silent_nodes) if step.with_entries else []
                return events.Inspected(group.id, number, faults, entries)
            case instructions.EndRanks():
                for node, machine in ranks.allocation.machines.items():
                    answer = events.NodeAnswered(group.id, number, node)
                    in_background(self._report_after(ranks.end_on(machine, step.ranks), answer))
                return None
            case instructions.FindAttempts():
                return events.AttemptsFound(group.id, number, await ranks.last_attempts())
            case _:
                assert_never(step)
        return events.StepDone(group.id, number)

    async def _report_after(self, work: Awaitable[None], event: events.Event) -> None:
        await work
        self.dispatch(event)


def _as_error(caught: BaseException) -> Error:
    while isinstance(caught, BaseExceptionGroup):
        caught = caught.exceptions[0]
    if isinstance(caught, Error):
        return caught
    log.error("A step failed in the service.", exc_info=caught)
    return Error(f"The service failed with {type(caught).__name__}: {caught}")
