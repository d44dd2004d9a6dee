"""What the service tells its clients: the topology, groups and runs."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpumuster_core import text
from gpumuster_core.errors import InvalidError, Problem

HOW_TO_SIMULATE = (
    'To try gpumuster without GPUs, simulate some: "gpumuster serve --simulate 2x4", '
    "or gm.local(nodes=2, gpus_per_node=4)."
)

ADMIN = "admin"
"""The name of whoever has the server's own token."""

SIMULATED_LABEL = "gpumuster/simulated"
"""The GPUs of a Ray node are simulated if it has this label, whatever its value, and never otherwise."""

HOW_TO_REPAIR_A_NODE = (
    'Check that "nvidia-smi" works on that node, and that LD_LIBRARY_PATH has the folder of libnvidia-ml.so.1 '
    "(on GKE, /usr/local/nvidia/lib64). Then start the node again. If its GPUs are meant to be simulated, "
    f'give it a label: "ray start --labels {SIMULATED_LABEL}=true".'
)


@dataclass(frozen=True)
class Gpu:
    """One GPU.

    Attributes:
        id: Its number in the cluster, which it keeps while nodes come and go.
        node: The id of its node.
        index: Its number within that node.
        uuid: The driver's UUID of the GPU or MIG instance.
        model: The name of its model.
        memory: Its memory, in bytes.
        simulated: Whether it is simulated. Its ranks then use CPU tensors and gloo.
        numa_node: The NUMA node to which it is attached, if that is known.
        nvlink_peers: The ids of the GPUs to which it has an NVLink.
        free: The share of it that a new group can get, from 0 to 1.
        groups: The names of the groups that hold it.
        utilization: How busy it is, from 0 to 1. None if there is no reading.
        memory_used: The bytes in use. None if there is no reading.
        fault: Why it is given to nobody, if NVML reports it as lost or with uncorrectable errors.

    Example:
        >>> gpu = cluster.topology().gpus[5]
        >>> gpu.id, gpu.node, gpu.index
        (5, 1, 1)
    """

    id: int
    node: int
    index: int
    uuid: str
    model: str
    memory: int
    simulated: bool = False
    numa_node: int | None = None
    nvlink_peers: tuple[int, ...] = ()
    free: float = 1.0
    groups: tuple[str, ...] = ()
    utilization: float | None = None
    memory_used: int | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Node:
    """One machine of the cluster.

    Attributes:
        id: Its number. Nodes are numbered in the order in which they first appear.
        host: Its host name.
        address: The IP address at which the other nodes reach it.
        cpus: How many CPUs it offers.
        memory: Its host memory, in bytes.
        gpus: Its GPUs.
        simulated: Whether its GPUs are simulated.
        alive: False once it has been lost.
        foreign_gpus: How many of its GPUs other Ray jobs hold.
        fault: Why some or all of its GPUs are missing from `gpus`. The rest of the node can still be used.
        drained: Whether it gets no new groups, after `Cluster.drain`.
        drain_reason: The reason that was given for that, if any.
        forgotten: Whether it is lost and no longer shown, after `Cluster.forget`.

    Example:
        >>> [len(node.gpus) for node in cluster.topology().nodes if node.alive]
        [4, 4]
    """

    id: int
    host: str
    address: str
    cpus: int
    memory: int
    gpus: tuple[Gpu, ...] = ()
    simulated: bool = False
    alive: bool = True
    foreign_gpus: int = 0
    fault: str | None = None
    drained: bool = False
    drain_reason: str | None = None
    forgotten: bool = False


def describe_faults(nodes: Sequence[Node]) -> list[str]:
    """A line for each distinct fault, and then the remedy. Empty if no node is faulty."""
    by_fault: dict[str, list[Node]] = {}
    for node in nodes:
        if node.fault:
            by_fault.setdefault(node.fault, []).append(node)
    lines = []
    for fault, faulty in by_fault.items():
        which = text.numbered("Node", (node.id for node in faulty))
        hosts = text.some(node.host for node in faulty)
        lines.append(f"{which} ({hosts}) {'is' if len(faulty) == 1 else 'are'} faulty. {fault}")
    return [*lines, HOW_TO_REPAIR_A_NODE] if lines else []


def describe_faulty_gpus(nodes: Sequence[Node]) -> list[str]:
    """A line for each faulty GPU of a living node."""
    gpus = (gpu for node in nodes if node.alive for gpu in node.gpus)
    return [f"GPU {gpu.id} is faulty, and is given to nobody. {gpu.fault}" for gpu in gpus if gpu.fault]


def describe_drain(node: Node) -> str:
    """Such as `node 1 (node-b) is drained: 'a new fan'`."""
    reason = f": {node.drain_reason!r}" if node.drain_reason else ""
    return f"node {node.id} ({node.host}) is drained{reason}"


@dataclass(frozen=True, repr=False)
class Topology:
    """Every node and GPU of a cluster, at one moment. It prints as a table.

    Attributes:
        nodes: The nodes, including those that have been lost. Forgotten ones are here too, but are not printed.

    Example:
        >>> topology = cluster.topology()
        >>> len(topology.nodes), len(topology.gpus)
        (2, 8)
    """

    nodes: tuple[Node, ...]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """All GPUs by id, so that `gpus[5].id` is 5."""
        return tuple(sorted((gpu for node in self.nodes for gpu in node.gpus), key=lambda gpu: gpu.id))

    def __repr__(self) -> str:
        return "\n".join([text.table(self._rows()), *self._notes()])

    def _repr_html_(self) -> str:
        return text.html_table(self._rows(), " ".join(self._notes()))

    @property
    def _shown(self) -> list[Node]:
        return [node for node in self.nodes if not node.forgotten]

    def _rows(self) -> list[list[object]]:
        rows: list[list[object]] = [["Node", "Host", "Address", "CPUs", "RAM", "GPU", "Model", "Memory", "State"]]
        for node in self._shown:
            about: list[object] = [node.id, node.host, node.address, node.cpus, text.size(node.memory)]
            for gpu in node.gpus:
                rows.append([*about, gpu.id, gpu.model, text.size(gpu.memory), _state(node, gpu) + _use(gpu)])
                about = [""] * len(about)
            if node.fault:
                rows.append([*about, "-", "", "", "faulty"])
            elif not node.gpus:
                rows.append([*about, "-", "", "", "lost" if not node.alive else "drained" * node.drained])
        return rows

    def _notes(self) -> list[str]:
        nodes = self._shown
        gpus = [gpu for node in nodes for gpu in node.gpus]
        simulated = sum(gpu.simulated for gpu in gpus)
        summary = f"{text.count(len(gpus), 'GPU')} on {text.count(len(nodes), 'node')}"
        notes = [summary + (f", {simulated} of them simulated." if simulated else ".")]
        notes += [
            f"Other Ray jobs hold {text.count(node.foreign_gpus, 'GPU')} on node {node.id}."
            for node in nodes
            if node.foreign_gpus
        ]
        notes += [text.sentence(describe_drain(node)) for node in nodes if node.drained]
        faults = describe_faulty_gpus(nodes) + describe_faults(nodes)
        return notes + faults if self.gpus or faults else [*notes, HOW_TO_SIMULATE]


def _use(gpu: Gpu) -> str:
    return "" if gpu.utilization is None else f", {gpu.utilization:.0%} busy, {text.size(gpu.memory_used or 0)} used"


def _state(node: Node, gpu: Gpu) -> str:
    if not node.alive:
        return "lost"
    withheld = "faulty" if gpu.fault else "drained" if node.drained else ""
    if gpu.groups:
        rest = f"{gpu.free:.0%} free" if gpu.free else withheld
        return f"group {text.some(gpu.groups)}" + (f" ({rest})" if rest else "")
    return "free" if gpu.free else withheld or "another Ray job"


@dataclass(frozen=True)
class Rank:
    """Where one rank of a group runs.

    Attributes:
        rank: Its number in the group.
        local_rank: Its number among the group's ranks on its node.
        local_world_size: How many of the group's ranks are on its node.
        node: The id of its node.
        host: That node's host name.
        gpus: The ids of its GPUs.
        pid: The id of its process, once that has started.
        actor: Ray's id of that process, as the dashboard shows it.

    Example:
        >>> [rank.gpus for rank in group.ranks]
        [(0,), (1,)]
    """

    rank: int
    local_rank: int
    local_world_size: int
    node: int
    host: str
    gpus: tuple[int, ...]
    pid: int | None = None
    actor: str | None = None


GroupState = Literal["waiting", "starting", "ready", "failed", "releasing"]


@dataclass(frozen=True)
class GroupInfo:
    """A group as the service saw it at one moment.

    Attributes:
        id: Identifies the group, and is never used for another.
        name: The name that it was given, or a generated one.
        state: "waiting" in the queue, "starting", "ready", "failed" or "releasing".
        world_size: The number of ranks.
        ranks: Where each rank runs. Empty while the group is in the queue.
        gpus: The ids of its GPUs.
        simulated: Whether those GPUs are simulated.
        backend: The backend of its process group, once that is known.
        ttl: Seconds without a renewal of its lease after which it is released. None if it is detached.
        place: Its place in the queue, counted from 1. None if it is not in the queue.
        waiting_for: Why it is still in the queue.
        error: Why it has failed, as problem details. `Error.from_problem` turns them into an exception.
        asked_for: Its request in words, such as "2 GPUs".
        owner: The user who made it, or "admin".
        created: When it was asked for, in seconds since 1970.
        last_used: When it last had a run or a call, or rows were read or written. It may lag by a second.
        running: The name of the function, command or collective that its ranks are in. None if there is none.
        priority: Its priority.
        preemptible: Whether a request with a higher priority may take its GPUs.
        preempted: If that has happened: for whom, in a sentence. The group is released after `preempt_grace`.
        idle_timeout: Seconds without use after which it is released, if there is such a limit.
        job: If it ends with one command, from `Cluster.launch`: the id of that run.

    Example:
        >>> info = group.info()
        >>> info.state, info.gpus
        ('ready', (0, 1))
    """

    id: str
    name: str
    state: GroupState
    world_size: int
    ranks: tuple[Rank, ...]
    gpus: tuple[int, ...]
    simulated: bool
    backend: str | None
    ttl: float | None
    place: int | None = None
    waiting_for: str | None = None
    error: Problem | None = None
    asked_for: str = ""
    owner: str = ADMIN
    created: float = 0
    last_used: float = 0
    running: str | None = None
    priority: int = 0
    preemptible: bool = False
    preempted: str | None = None
    idle_timeout: float | None = None
    job: str | None = None


def rank_rows(ranks: Sequence[Rank]) -> list[Sequence[object]]:
    """The rows of a table of ranks. The first row is the heading."""
    rows = [
        (r.rank, r.node, r.host, f"{r.local_rank} of {r.local_world_size}", text.some(r.gpus), r.pid or "")
        for r in ranks
    ]
    return [("Rank", "Node", "Host", "Local rank", "GPUs", "Process"), *rows]


def chosen_ranks(given: Iterable[int], world_size: int) -> tuple[int, ...]:
    """Some of a group's ranks, in the order given. Raises `InvalidError` for anything else."""
    try:
        items = list(given)
        ranks = tuple(map(operator.index, items))
        # A mask would pass for ranks 0 and 1, and bytes for their codes.
        is_mask = any(isinstance(item, bool) or "bool" in str(getattr(item, "dtype", "")) for item in items)
        are_numbers = not is_mask and not isinstance(given, str | bytes)
    except TypeError:
        are_numbers = False
    if not are_numbers:
        raise InvalidError(f"ranks must be a list of whole numbers, such as [0, 2], and not {given!r:.200}.")
    if not ranks:
        raise InvalidError("ranks is empty. Choose at least one rank, or leave it out for all.")
    unknown = {rank for rank in ranks if not 0 <= rank < world_size}
    if unknown:
        raise InvalidError(f"The group has no {text.numbered('rank', unknown)}. Its ranks are 0 to {world_size - 1}.")
    repeated = [rank for rank, times in Counter(ranks).items() if times > 1]
    if repeated:
        raise InvalidError(f"ranks has {text.numbered('rank', repeated)} more than once. Give each rank once.")
    return ranks


@dataclass(frozen=True)
class Proposal:
    """The answer of a dry run.

    Attributes:
        fits: Whether the group could start now.
        ranks: Where its ranks would run, if it fits.
        reason: Why it does not fit.

    Example:
        >>> [rank.node for rank in cluster.dry_run(gpus=[3, 4]).ranks]
        [0, 1]
    """

    fits: bool
    ranks: tuple[Rank, ...] = ()
    reason: str | None = None


@dataclass(frozen=True)
class LogLine:
    """One line that a rank printed.

    Attributes:
        number: Its number in the group's log, counted from 1.
        rank: The rank that printed it.
        stream: "stdout" or "stderr".
        text: The line, without its newline.
        run: The id of the run during which it was printed, if any.
        finished: False for a live line, such as a progress bar, which only those who ask for them get. The next line
            of its rank and stream replaces it. Live lines are numbered apart, and may have several rows or none.

    Example:
        >>> print(LogLine(1, 3, "stdout", "hello"))
        [rank 3] hello
    """

    number: int
    rank: int
    stream: Literal["stdout", "stderr"]
    text: str
    run: str | None = None
    finished: bool = True

    def __str__(self) -> str:
        return f"[rank {self.rank}] {self.text}"


RunState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class RunInfo:
    """The state of a run: a function or a command on the ranks of a group.

    Attributes:
        id: Identifies the run within its group.
        name: The name of its function or command.
        state: "queued", "running", "succeeded", "failed" or "cancelled".
        error: Why it did not succeed, as problem details. `Error.from_problem` turns them into an exception.
        exit_codes: A command's exit codes by rank, with None for a rank that has none.
        lines: The output that the request asked for. `Run.logs` gives all that is kept.
        results: A function's results by rank, if the run was sent as JSON.
        ranks: The ranks that were chosen for it, in the order of its results. None if it is on all.

    Example:
        >>> run = group.submit(pow, 2, 10)
        >>> run.result(), run.info().state
        ([1024, 1024], 'succeeded')
    """

    id: str
    name: str
    state: RunState
    error: Problem | None = None
    exit_codes: tuple[int | None, ...] | None = None
    lines: tuple[LogLine, ...] = ()
    results: list[Any] | None = None
    ranks: tuple[int, ...] | None = None

    @property
    def done(self) -> bool:
        """Whether the run has succeeded, failed or been cancelled."""
        return self.state not in ("queued", "running")


@dataclass(frozen=True)
class Shard:
    """The rows of a sharded tensor that belong to one rank.

    Attributes:
        rank: That rank.
        node: The id of its node.
        start: The first row.
        stop: The row after the last.

    Example:
        >>> [(shard.start, shard.stop) for shard in group.zeros("five", 5).shards]
        [(0, 3), (3, 5)]
    """

    rank: int
    node: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.stop - self.start


Device = Literal["cpu", "cuda"]
"""Where shards lie: in their nodes' shared memory, or on their ranks' GPUs."""


@dataclass(frozen=True)
class TensorInfo:
    """A sharded tensor, as REST and the command line describe it.

    Attributes:
        name: Its name in its group.
        shape: The shape of the whole tensor.
        dtype: The name of its dtype, such as "float32".
        shards: One for each rank.
        device: "cpu" if the shards lie in the nodes' memory, and "cuda" if on the ranks' GPUs.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    shards: tuple[Shard, ...]
    device: Device = "cpu"


@dataclass(frozen=True)
class ClusterInfo:
    """What a machine needs to know to join a cluster.

    Attributes:
        ray_address: The address of Ray's head. None on a Ray cluster that gpumuster did not start.
        versions: The versions of the server's software, by name.
        dashboard_url: The address of Ray's dashboard, if there is one.
        autoscale: Whether a request may wait for nodes from an autoscaler.
        user: Whose token has asked.
    """

    ray_address: str | None
    versions: dict[str, str]
    dashboard_url: str | None = None
    autoscale: bool = False
    user: str = ADMIN
