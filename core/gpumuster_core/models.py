"""What the service tells its clients: the topology, groups and runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpumuster_core import text
from gpumuster_core.errors import Problem

HOW_TO_SIMULATE = (
    'To try gpumuster without GPUs, simulate some: "gpumuster serve --simulate 2x4", '
    "or gm.local(nodes=2, gpus_per_node=4)."
)

SIMULATED_LABEL = "gpumuster/simulated"
"""The GPUs of a Ray node are simulated if it has this label, whatever its value, and never otherwise."""

HOW_TO_REPAIR_A_NODE = (
    'Check that "nvidia-smi" works on that node, and that LD_LIBRARY_PATH has the folder of libnvidia-ml.so.1 '
    "(on GKE, /usr/local/nvidia/lib64). Then start the node again. If its GPUs are meant to be simulated, "
    f'give it a label: "ray start --labels {SIMULATED_LABEL}=true".'
)


@dataclass(frozen=True)
class Gpu:
    """One GPU. `id` counts through the cluster, and `index` within the node.

    `free` is the part that no group holds and `utilization` how busy it is, both from 0 to 1.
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


@dataclass(frozen=True)
class Node:
    """One machine. `foreign_gpus` says how many of its GPUs other Ray jobs hold.

    `fault` says why some or all of its GPUs are missing from `gpus`. The rest of the node can still be used.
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


@dataclass(frozen=True, repr=False)
class Topology:
    """Every node and GPU of a cluster. It prints as a table."""

    nodes: tuple[Node, ...]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """All GPUs by id, so that `gpus[5].id` is 5."""
        return tuple(sorted((gpu for node in self.nodes for gpu in node.gpus), key=lambda gpu: gpu.id))

    def __repr__(self) -> str:
        return "\n".join([text.table(self._rows()), *self._notes()])

    def _repr_html_(self) -> str:
        return text.html_table(self._rows(), " ".join(self._notes()))

    def _rows(self) -> list[list[object]]:
        rows: list[list[object]] = [["Node", "Host", "Address", "CPUs", "RAM", "GPU", "Model", "Memory", "State"]]
        for node in self.nodes:
            about: list[object] = [node.id, node.host, node.address, node.cpus, text.size(node.memory)]
            for gpu in node.gpus:
                rows.append([*about, gpu.id, gpu.model, text.size(gpu.memory), _state(node, gpu) + _use(gpu)])
                about = [""] * len(about)
            if node.fault:
                rows.append([*about, "-", "", "", "faulty"])
            elif not node.gpus:
                rows.append([*about, "-", "", "", "" if node.alive else "lost"])
        return rows

    def _notes(self) -> list[str]:
        simulated = sum(gpu.simulated for gpu in self.gpus)
        summary = f"{text.count(len(self.gpus), 'GPU')} on {text.count(len(self.nodes), 'node')}"
        notes = [summary + (f", {simulated} of them simulated." if simulated else ".")]
        notes += [
            f"Other Ray jobs hold {text.count(node.foreign_gpus, 'GPU')} on node {node.id}."
            for node in self.nodes
            if node.foreign_gpus
        ]
        faults = describe_faults(self.nodes)
        return notes + faults if self.gpus or faults else [*notes, HOW_TO_SIMULATE]


def _use(gpu: Gpu) -> str:
    return "" if gpu.utilization is None else f", {gpu.utilization:.0%} busy, {text.size(gpu.memory_used or 0)} used"


def _state(node: Node, gpu: Gpu) -> str:
    if not node.alive:
        return "lost"
    if gpu.groups:
        return f"group {text.some(gpu.groups)}" + (f" ({gpu.free:.0%} free)" if gpu.free else "")
    return "free" if gpu.free else "another Ray job"


@dataclass(frozen=True)
class Rank:
    """Where one rank of a group runs. `gpus` holds GPU ids, and `actor` is Ray's id of its process."""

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
    """A group as the service sees it. `place` and `waiting_for` are set while it is in the queue."""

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


def rank_rows(ranks: Sequence[Rank]) -> list[Sequence[object]]:
    """As a table, with its heading."""
    rows = [
        (r.rank, r.node, r.host, f"{r.local_rank} of {r.local_world_size}", text.some(r.gpus), r.pid or "")
        for r in ranks
    ]
    return [("Rank", "Node", "Host", "Local rank", "GPUs", "Process"), *rows]


@dataclass(frozen=True)
class Proposal:
    """The answer of a dry run: the ranks as they would be placed now, or the reason why not."""

    fits: bool
    ranks: tuple[Rank, ...] = ()
    reason: str | None = None


@dataclass(frozen=True)
class LogLine:
    """One line that a rank printed. Lines are numbered from 1 within their group."""

    number: int
    rank: int
    stream: Literal["stdout", "stderr"]
    text: str
    run: str | None = None

    def __str__(self) -> str:
        return f"[rank {self.rank}] {self.text}"


RunState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class RunInfo:
    """A function or command on every rank of a group.

    Commands have `exit_codes`, and functions that were sent as JSON have `results`, both by rank.
    """

    id: str
    name: str
    state: RunState
    error: Problem | None = None
    exit_codes: tuple[int | None, ...] | None = None
    lines: tuple[LogLine, ...] = ()
    results: list[Any] | None = None

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")


@dataclass(frozen=True)
class Shard:
    """Rows `start` to `stop` of a tensor, which belong to one rank."""

    rank: int
    node: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


Device = Literal["cpu", "cuda"]
"""Where shards lie: in their nodes' shared memory, or on their ranks' GPUs."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    shards: tuple[Shard, ...]
    device: Device = "cpu"


@dataclass(frozen=True)
class ClusterInfo:
    """What a machine needs to know to join. `ray_address` is None on a Ray cluster that gpumuster did not start."""

    ray_address: str | None
    versions: dict[str, str]
    dashboard_url: str | None = None
