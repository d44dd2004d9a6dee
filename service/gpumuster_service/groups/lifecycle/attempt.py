"""One attempt at a run: from sending it to the ranks until it is known how it has ended."""

from collections.abc import Collection, Sequence
from enum import Enum, auto

from gpumuster_core import text
from gpumuster_core.coordination.names import Entry
from gpumuster_core.errors import DeadlineError, Error
from gpumuster_service.groups.lifecycle.context import Health, Wait
from gpumuster_service.groups.lifecycle.events import Diagnosed, Inspected, StepEvent
from gpumuster_service.groups.lifecycle.instructions import Diagnose, Execute, Inspect, Interrupt
from gpumuster_service.groups.lifecycle.root_cause import root_cause
from gpumuster_workers.jobs import Attempt, Outcome

# After the first failure, the others get a moment to fail by themselves, so that equal errors can be merged.
# Commands are processes that have just started, and may be seconds apart.
_SETTLE_SECONDS, _COMMAND_SETTLE_SECONDS = 0.1, 3.0
_INTERRUPT_SECONDS, _COMMAND_INTERRUPT_SECONDS = 1.0, 8.0
_DIAGNOSE_SECONDS = 10
INSPECT_SECONDS = 5


class Stage(Enum):
    EXECUTING = auto()  # The user's code runs, for as long as it likes.
    SETTLING = auto()  # A rank has failed, and the others may be about to.
    DIAGNOSING = auto()  # The time is up, and the stacks are read before they are unwound.
    INTERRUPTING = auto()
    INSPECTING = auto()  # The last output, any deaths, and what is lost with the ranks that have to be replaced.
    OVER = auto()  # `error` is final. Some ranks may still be busy.


class RunAttempt:
    def __init__(self, attempt: Attempt, wait: Wait, health: Health, *, resumed: bool = False) -> None:
        self.attempt = attempt
        self.stage = Stage.EXECUTING
        self.busy = set(health.ranks)
        self.outcomes: dict[int, Outcome] = {}
        self.error: Error | None = None
        self.patient_until = 0.0  # Until then, a command's failure on one rank does not end it on the others.
        self._before_interrupt: dict[int, Outcome] = {}
        self._wait = wait
        self._health = health
        self._context = wait.context
        wait.clear()
        self._context.emit(Execute(wait.group, attempt, resumed))

    @property
    def exit_codes(self) -> tuple[int | None, ...]:
        outcomes = (self.outcomes.get(rank, Outcome()) for rank in self._health.ranks)
        return tuple(None if outcome.failure and outcome.failure.died else outcome.exit_code for outcome in outcomes)

    @property
    def spoils_process_group(self) -> bool:
        """After any error, the ranks may be out of step in it."""
        return bool(self.error) or not all(outcome.intact for outcome in self.outcomes.values())

    def note_outcome(self, rank: int, outcome: Outcome) -> None:
        if rank not in self.busy:
            return
        self.busy.remove(rank)
        self.outcomes[rank] = outcome
        if self.stage in (Stage.EXECUTING, Stage.SETTLING) and not self.busy:
            self._before_interrupt = dict(self.outcomes)
            self._inspect()
        elif self.stage is Stage.EXECUTING and outcome.failure:
            self.stage = Stage.SETTLING
            for_commands = max(_COMMAND_SETTLE_SECONDS, self.patient_until - self._context.now)
            self._wait.begin(None, for_commands if self.attempt.is_command else _SETTLE_SECONDS)
        elif self.stage is Stage.INTERRUPTING and not self.busy:
            self._inspect()

    def stop(self, why: Error) -> None:
        """A run that has failed or ended by itself keeps its own outcome."""
        if self.stage is Stage.SETTLING and self.patient_until:
            self._interrupt()
        if self.stage is not Stage.EXECUTING:
            return
        self.error = why
        if isinstance(why, DeadlineError):
            self.stage = Stage.DIAGNOSING
            self._wait.begin(Diagnose(), _DIAGNOSE_SECONDS)
        else:
            self._interrupt()

    def go_on(self, event: StepEvent | None) -> None:
        """The stage's step has ended, or with None its deadline has come. What did not come in time is left out."""
        if self.stage is Stage.DIAGNOSING and isinstance(event, Diagnosed):
            self.error = DeadlineError(f"{self.error}\n\n{event.report}")
        if self.stage in (Stage.SETTLING, Stage.DIAGNOSING):
            self._interrupt()
        elif self.stage is Stage.INTERRUPTING:
            self._inspect()
        elif self.stage is Stage.INSPECTING:
            self._conclude(event if isinstance(event, Inspected) else Inspected("", 0))

    def _interrupt(self) -> None:
        self._before_interrupt = dict(self.outcomes)
        if not self.busy:
            self._inspect()
            return
        self.stage = Stage.INTERRUPTING
        self._wait.begin(None, _COMMAND_INTERRUPT_SECONDS if self.attempt.is_command else _INTERRUPT_SECONDS)
        self._context.emit(Interrupt(self._wait.group, self.attempt.id, tuple(sorted(self.busy))))

    def _inspect(self) -> None:
        if self.error or any(outcome.failure for outcome in self.outcomes.values()):
            step = Inspect(tuple(sorted(self.outcomes.keys() - self._health.dead.keys())), with_entries=True)
        elif not all(outcome.silent for outcome in self.outcomes.values()):
            step = Inspect(())
        else:
            self.stage = Stage.OVER
            return
        self.stage = Stage.INSPECTING
        self._wait.begin(step, INSPECT_SECONDS)

    def _conclude(self, found: Inspected) -> None:
        self.stage, early, dead = Stage.OVER, self._before_interrupt, self._health.dead
        if not self.error and any(outcome.failure for outcome in early.values()):
            late = {rank: outcome for rank, outcome in self.outcomes.items() if rank not in early}
            self.error = root_cause(self._health.places, early, late | dead)
        if not self.error:
            return
        notes = []
        lost_with_the_dead = _belongings(found.entries, dead) if dead else ""
        if lost_with_the_dead:
            notes.append(f"{text.numbered('Rank', dead)} has to be replaced.{lost_with_the_dead}")
        for rank, fault in found.faults.items():
            notes.append(f"Rank {rank} {fault}, and has to be replaced.{_belongings(found.entries, [rank])}")
        if self.busy:
            notes.append(
                f"{text.numbered('Rank', self.busy)} did not stop. Unless it does in {self._context.timeouts.grace:g} "
                f"s, it is ended.{_belongings(found.entries, self.busy)}"
            )
        self.error = Error.from_problem(self.error.to_problem() | {"detail": "\n\n".join([str(self.error), *notes])})


def _belongings(entries: Sequence[Entry], ranks: Collection[int]) -> str:
    """A sentence on what lives in these ranks' processes, and so is lost with them."""
    lost = []
    for entry in entries:
        if entry.kind == "tensor" and entry.device == "cuda":
            lost.append(f"its GPU shard of {entry.name!r}")
        elif entry.kind == "object" and (entry.rank is None or entry.rank in ranks):
            lost.append(f"its instance of {entry.name!r}")
    return f" Lost with it: {text.some(lost)}." if lost else ""
