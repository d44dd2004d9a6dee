"""All that can happen to a group: what clients ask, what nodes and ranks report, and that time has passed."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from gpumuster_core.coordination.names import Entry
from gpumuster_core.errors import Error
from gpumuster_core.models import Node, Rank
from gpumuster_core.team import User
from gpumuster_service.scheduler.booking import PLAIN_TERMS, Terms
from gpumuster_service.scheduler.occupancy import Foreign
from gpumuster_service.scheduler.request import ResourceRequest
from gpumuster_workers.jobs import Attempt, Outcome


@dataclass(frozen=True)
class RunSpec:
    """A function, command or collective for every rank. `attempt` is its first, and holds its time-out."""

    attempt: Attempt
    retries: int = 0

    @property
    def id(self) -> str:
        return self.attempt.run


@dataclass(frozen=True)
class Timeline:
    """What has happened to a group so far, in seconds since 1970. It is `started` once it has its GPUs.

    One that has been `preempted`, for the reason given there, is released at `grace_end`.
    """

    created: float
    last_used: float
    started: float | None = None
    preempted: str | None = None
    grace_end: float = 0


@dataclass(frozen=True)
class GroupEvent:
    group: str


# From clients. `Lifecycle.handle` raises if it refuses one of these, and then nothing has changed.


@dataclass(frozen=True)
class GroupRequested(GroupEvent):
    """`runs` has the run that is its `terms.job`, if any. A request that an earlier service had has a `timeline`."""

    name: str
    resources: ResourceRequest
    wait: float
    ttl: float | None
    runs: tuple[RunSpec, ...] = ()
    terms: Terms = PLAIN_TERMS
    timeline: Timeline | None = None


@dataclass(frozen=True)
class LeaseRenewed(GroupEvent):
    """A lease does not run out while a client is being kept waiting. `waiting` counts one in, or with -1 out."""

    waiting: int = 0


@dataclass(frozen=True)
class RunSubmitted(GroupEvent):
    run: RunSpec


@dataclass(frozen=True)
class RunCancelled(GroupEvent):
    run: str
    why: Error


@dataclass(frozen=True)
class RestartRequested(GroupEvent):
    ranks: frozenset[int]


@dataclass(frozen=True)
class ReleaseRequested(GroupEvent):
    """`why` is what those who ask for the group afterwards are told."""

    why: Error | None = None


@dataclass(frozen=True)
class UsersChanged:
    """All named users. The groups of any other are released."""

    users: Mapping[str, User]


# From the state folder, when a service starts.


@dataclass(frozen=True)
class GroupAdopted(GroupEvent):
    """An earlier service has left these ranks. `runs` are those that it had spooled, some of which may have begun."""

    name: str
    resources: ResourceRequest
    ttl: float | None
    places: tuple[Rank, ...]
    runs: tuple[RunSpec, ...] = ()
    terms: Terms = PLAIN_TERMS
    timeline: Timeline | None = None


# The ends of steps. One that comes late, after its step has been given up, is ignored.


@dataclass(frozen=True)
class StepEvent(GroupEvent):
    step: int


@dataclass(frozen=True)
class StepDone(StepEvent):
    pass


@dataclass(frozen=True)
class StepFailed(StepEvent):
    error: Error


@dataclass(frozen=True)
class ReservationDenied(StepEvent):
    """Another Ray job turned out to hold some of it."""


@dataclass(frozen=True)
class Diagnosed(StepEvent):
    report: str


@dataclass(frozen=True)
class Inspected(StepEvent):
    """`faults` says which ranks a CUDA or NCCL error has made useless, each with the rest of a sentence on why."""

    faults: Mapping[int, str] = field(default_factory=dict)
    entries: Sequence[Entry] = ()


@dataclass(frozen=True)
class AttemptsFound(StepEvent):
    """The last attempt of each rank that has answered."""

    attempts: Sequence[Attempt]


@dataclass(frozen=True)
class NodeAnswered(StepEvent):
    node: int


# From ranks and nodes.


@dataclass(frozen=True)
class GroupUsed(GroupEvent):
    """Rows have been read or written, or an object has been called."""


@dataclass(frozen=True)
class RankFinished(GroupEvent):
    attempt: str
    rank: int
    outcome: Outcome


@dataclass(frozen=True)
class RankDied(GroupEvent):
    """`what` is the rest of a sentence that begins with the rank."""

    rank: int
    what: str
    exit_code: int | None = None


@dataclass(frozen=True)
class RankStopped(GroupEvent):
    """By a signal. Without `stopped`, it has been continued."""

    rank: int
    stopped: bool


@dataclass(frozen=True)
class ClusterChanged:
    """`silent` nodes are in Ray, but their servers have said nothing for `silence_timeout`."""

    nodes: Sequence[Node]
    foreign: Mapping[int, Foreign]
    slots: Set[int]
    silent: Set[int] = frozenset()


@dataclass(frozen=True)
class NodeLost:
    """It may come back, but without what it held."""

    node: int


@dataclass(frozen=True)
class ServiceStopping:
    """Queued runs and requests are left for the next service, if that `keeps_groups`."""

    keeps_groups: bool = True


@dataclass(frozen=True)
class TimePassed:
    """The `deadline` of this group has come, or with None that of the queue or of a lease."""

    group: str | None = None


Event = GroupEvent | ClusterChanged | UsersChanged | NodeLost | ServiceStopping | TimePassed
