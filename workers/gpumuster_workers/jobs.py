"""What the service sends to ranks, and what comes back. Users' values stay bytes on the way."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.diagnostics.diagnosis import StackDump
from gpumuster_core.link.membership import Access
from gpumuster_core.models import Rank
from gpumuster_core.rows.collectives import Plan
from gpumuster_core.wire.frames import Buffer
from gpumuster_core.wire.messages import Request

NCCL = "cpu:gloo,cuda:nccl"
GLOO = "gloo"

QUIET_SECONDS = 0.1  # After this long without traffic, gloo is taken to have no message on its way.
TRAFFIC_SECONDS = 5  # The longest that an abort waits for that.


@dataclass(frozen=True)
class Assignment:
    """Makes a waiting actor one rank of a group.

    `visible` holds the UUIDs of the group's GPUs on this node, and `own` the positions of this rank's among them.
    `actor` is the name that the process has in Ray. `memory_fraction` is the most of its GPU that torch may take.
    The ranks of a named user's group get the `service_url` and the group's `token`.
    """

    access: Access
    place: Rank
    visible: tuple[str, ...]
    own: tuple[int, ...]
    simulated: bool
    backend: str
    threads: int
    actor: str = ""
    memory_fraction: float | None = None
    service_url: str | None = None
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class StoreAddress:
    """Where the ranks find each other: the torch store of rank 0."""

    address: str
    port: int


@dataclass(frozen=True)
class Attempt:
    """One try at a run. Ranks remember their last, which is how a new service learns of it and of its time-out.

    `id` is the run's, and for a retry has the number of retries left after a slash. `submitted` and `began` are in
    seconds since 1970. Users' functions and commands are `listed`, and collectives are not.

    With `ranks`, only those do the job. The others are still told of it, so that all remember the same attempt.
    """

    id: str
    name: str = ""
    submitted: float = 0
    timeout: float | None = None
    listed: bool = False
    is_command: bool = False
    as_json: bool = False
    ranks: tuple[int, ...] | None = None
    began: float | None = None

    @property
    def run(self) -> str:
        return self.id.partition("/")[0]

    def is_on(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def forming_id(store: StoreAddress) -> str:
    """Forming a process group is an attempt too, so that it can be interrupted."""
    return f"(form {store.port})"


@dataclass(frozen=True)
class Code:
    """A function or a command. Its payload is the packed function, or the files that the command needs.

    `folder` is the working directory as the client knows it. Unless it is `required`, a node may lack it.
    A command that may wait for long has the time at which it was `sent`, since its files may be edited meanwhile.
    """

    command: tuple[str, ...] | None = None
    env: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    required: bool = False
    store_address: StoreAddress | None = None
    sent: float | None = None


@dataclass(frozen=True)
class CollectiveJob:
    """A rank's input is its shard of `source`, or its payload. With `into`, the output becomes its shard of that."""

    plan: Plan
    source: TensorEntry | None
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

    failure: Failure | None = None
    exit_code: int | None = None
    intact: bool = True
    silent: bool = False


# Ray passes bytes on as they are, and takes several times as long over anything else.


def pack_order(attempt: Attempt, job: Job, payload: Buffer | None) -> bytes:
    return pickle.dumps((attempt, job, None if payload is None else bytes(payload)), 5)


def unpack_order(packed: bytes) -> tuple[Attempt, Job, Buffer | None]:
    order: tuple[Attempt, Job, Buffer | None] = pickle.loads(packed)
    return order


def pack_outcome(outcome: Outcome, value: Sequence[Buffer] = ()) -> bytes:
    """`value` is the job's result in pieces."""
    pickled = pickle.dumps(outcome, 5)
    return b"".join([len(pickled).to_bytes(8, "little"), pickled, *value])


def unpack_outcome(packed: bytes) -> tuple[Outcome, memoryview]:
    """The value is not copied."""
    end = 8 + int.from_bytes(packed[:8], "little")
    return pickle.loads(packed[8:end]), memoryview(packed)[end:]


@dataclass(frozen=True)
class GetLastAttempt(Request[Attempt]):
    """Asks a rank, on its socket, which job it began last. If that has ended, it comes without its time-out."""


@dataclass(frozen=True)
class PauseAttempt(Request[float]):
    """Hold this job at its next line of Python, and interrupt it in `seconds` at the latest. It may be asked again.

    The reply says for how many seconds the rank's gloo sockets have been quiet, up to `QUIET_SECONDS`.
    """

    attempt: str
    seconds: float


@dataclass(frozen=True)
class InterruptAttempt(Request[None]):
    """Stop this job on a rank's main thread, or keep it from beginning."""

    attempt: str


@dataclass(frozen=True)
class NotePreemption(Request[None]):
    """The group has been preempted. Each command that was submitted until then gets SIGTERM, once."""

    since: float


@dataclass(frozen=True)
class FindLastingFault(Request[str | None]):
    """Why a rank has to be replaced, if it has. The reply is the rest of a sentence that begins with the rank."""


@dataclass(frozen=True)
class DumpStack(Request[StackDump]):
    """Asks a rank where its threads are."""
