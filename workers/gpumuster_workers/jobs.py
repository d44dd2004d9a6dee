"""What the service sends to ranks, and what comes back. Users' values stay bytes on the way."""

from dataclasses import dataclass, field

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.diagnostics.diagnosis import StackDump
from gpumuster_core.link.membership import Access
from gpumuster_core.models import Rank
from gpumuster_core.rows.collectives import Plan
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.wire.frames import Buffer
from gpumuster_core.wire.messages import Request

NCCL = "cpu:gloo,cuda:nccl"
GLOO = "gloo"


@dataclass(frozen=True)
class Assignment:
    """Makes a waiting actor one rank of a group.

    `visible` holds the UUIDs of the group's GPUs on this node, and `own` the positions of this rank's among them.
    """

    access: Access
    place: Rank
    visible: tuple[str, ...]
    own: tuple[int, ...]
    simulated: bool
    backend: str
    threads: int


@dataclass(frozen=True)
class StoreAddress:
    """Where the ranks find each other: the torch store of rank 0."""

    address: str
    port: int


@dataclass(frozen=True)
class Attempt:
    """Names a job. Only users' runs have a `name`."""

    id: str
    name: str = ""
    is_command: bool = False


@dataclass(frozen=True)
class Code:
    """A packed function, or a command with the files that it needs.

    `folder` is the working directory as the client knows it. Unless it is `required`, a node may lack it.
    """

    payload: Buffer | None
    command: tuple[str, ...] | None = None
    env: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    required: bool = False
    store_address: StoreAddress | None = None
    json_result: bool = False


@dataclass(frozen=True)
class CollectiveJob:
    """One rank's part of a collective. With `into`, the output becomes its shard and is not sent back."""

    plan: Plan
    input: Array | TensorEntry | None
    into: TensorEntry | None


Job = Code | CollectiveJob


@dataclass(frozen=True)
class Failure:
    """What happened to a rank, as the rest of a sentence that begins with its name."""

    what: str
    traceback: str = ""
    died: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a job ended on one rank. `intact` is False if the process group has to be formed again.

    `silent` says that it has printed nothing, which saves asking its node.
    """

    value: Buffer | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    intact: bool = True
    silent: bool = False


@dataclass(frozen=True)
class GetLastAttempt(Request[Attempt]):
    """Asks a rank, on its socket, which job it began last."""


@dataclass(frozen=True)
class InterruptAttempt(Request[None]):
    """Stop this job on a rank's main thread, or keep it from beginning."""

    attempt: str


@dataclass(frozen=True)
class FindLastingFault(Request[str | None]):
    """Why a rank has to be replaced, if it has. The reply is the rest of a sentence that begins with the rank."""


@dataclass(frozen=True)
class DumpStack(Request[StackDump]):
    """Asks a rank where its threads are."""
