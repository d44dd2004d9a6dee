"""All that the lifecycle can tell the controller to do."""

from dataclasses import dataclass

from gpumuster_core.errors import Error
from gpumuster_core.models import Rank
from gpumuster_core.team import Ending
from gpumuster_service.telemetry.causes import Cause
from gpumuster_workers.jobs import Attempt

# Steps take time. A group is in one at most, and each ends with a `StepEvent` or at its deadline.


@dataclass(frozen=True)
class Reserve:
    """Take these ranks' slots in Ray."""

    places: tuple[Rank, ...]


@dataclass(frozen=True)
class StartRanks:
    """Make the actors in their slots into ranks. The `first` time, open the group on its nodes beforehand."""

    ranks: tuple[int, ...]
    first: bool


@dataclass(frozen=True)
class Form:
    """Form a new process group of all ranks."""


@dataclass(frozen=True)
class Diagnose:
    """Read every rank's stack."""


@dataclass(frozen=True)
class Inspect:
    """Have the nodes send all output and deaths so far. Ask these ranks for lasting faults, and perhaps list names."""

    ranks: tuple[int, ...]
    with_entries: bool = False


@dataclass(frozen=True)
class EndRanks:
    """Have each node end these ranks and all that they started. With None, close the whole group there."""

    ranks: tuple[int, ...] | None


@dataclass(frozen=True)
class FindAttempts:
    """Ask the ranks what they were last told to do."""


Step = Reserve | StartRanks | Form | Diagnose | Inspect | EndRanks | FindAttempts


@dataclass(frozen=True)
class Instruction:
    group: str


@dataclass(frozen=True)
class Begin(Instruction):
    """Give up the step that is under way, if any, and begin this one, if any."""

    number: int
    step: Step | None


@dataclass(frozen=True)
class Execute(Instruction):
    """Send every rank its part of a run. If it is `resumed` they have it already, and are asked how it ends."""

    attempt: Attempt
    resumed: bool = False


@dataclass(frozen=True)
class Interrupt(Instruction):
    attempt: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class EndRun(Instruction):
    run: str
    error: Error | None
    exit_codes: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class EndRestart(Instruction):
    """Answer all who have asked for a restart."""

    error: Error | None


@dataclass(frozen=True)
class AnnouncePreemption(Instruction):
    """To the ranks, which pass it on to their commands as SIGTERM."""


@dataclass(frozen=True)
class KillActors(Instruction):
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class GiveBack(Instruction):
    """The group's slots and CPUs."""


@dataclass(frozen=True)
class RecordEnd(Instruction):
    """For the history. It comes when the release begins, so that a crash during that loses nothing."""

    why: Error
    ending: Ending


@dataclass(frozen=True)
class Forget(Instruction):
    """The group is gone for the reason `why`. `leftover` names the nodes that could not clear up after it."""

    why: Error
    leftover: Error | None = None


@dataclass(frozen=True)
class Save(Instruction):
    """What the state file says about the group is out of date."""


@dataclass(frozen=True)
class NoteReady(Instruction):
    """For the log and the metrics: the seconds in the queue, and those from then on."""

    waited: float
    took: float


@dataclass(frozen=True)
class Note(Instruction):
    """For the log. With a `cause`, it is a failure, and is counted."""

    message: Error | str
    cause: Cause | None = None
