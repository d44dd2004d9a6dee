"""`gpumuster doctor --gpus`: tries the free GPUs, and says what to do about whatever fails."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from gpumuster._cluster import Cluster
from gpumuster._group import Group
from gpumuster_core import text
from gpumuster_core.diagnostics.checkup import Finding
from gpumuster_core.errors import Error, RankError, StateError
from gpumuster_core.models import Topology
from gpumuster_workers.rank import gpu_checks

_CHECK_SECONDS = 120
_NCCL_LOG = "To see NCCL's own account, start the nodes with NCCL_DEBUG=INFO."

_REMEDIES = {
    "group": f'Check that "nvidia-smi" works on that node, and that the nodes reach each other. {_NCCL_LOG}',
    "identity": "Start the node without CUDA_VISIBLE_DEVICES, or with UUIDs in it, and let no rank change it.",
    "within nodes": (
        "Give /dev/shm 1 GiB or more. If NCCL_P2P_DISABLE=1 on the nodes helps, turn off PCI access control (ACS) "
        f"and the IOMMU. {_NCCL_LOG}"
    ),
    "between nodes": (
        "Let all TCP through between the nodes, and check NCCL_SOCKET_IFNAME. If NCCL_IB_DISABLE=1 on the nodes helps, "
        f"the fault is in InfiniBand or in the limit on locked memory. {_NCCL_LOG}"
    ),
    "GPU shard": 'See in "nvidia-smi" whether other processes fill the GPU, and open --node-ports between the nodes.',
    "recovery": (
        "Leave TORCH_NCCL_ASYNC_ERROR_HANDLING unset on the nodes. If that is so already, report this with --json. "
        "Meanwhile, call group.restart() after a failed run."
    ),
}


@dataclass
class GpuReport:
    """`bus_gbps` has the all-reduce's bandwidth by host, and for all nodes together. `errors` has the full texts."""

    topology: Topology
    findings: list[Finding] = field(default_factory=list)
    simulated: bool = False
    backend: str | None = None
    ranks: list[gpu_checks.RankFacts] = field(default_factory=list)
    bus_gbps: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def note_failure(self, check: str, error: Error) -> None:
        self.errors[check] = str(error)
        self.findings.append(Finding(check, "problem", str(error).partition("\n")[0], _REMEDIES[check]))


def check_gpus(cluster: Cluster) -> GpuReport:
    report = GpuReport(cluster.topology())
    gpus = _free_gpus(cluster, report.topology)
    if not gpus:
        remedy = 'Release a group or wait for one to end. "gpumuster topology" shows the GPUs and who holds them.'
        within = "" if cluster.whoami().max_gpus is None else " within your quota"
        report.findings.append(Finding("group", "problem", f"No GPU is free{within}, so none was checked.", remedy))
        return report
    try:
        group = cluster.group(gpus)
    except Error as error:
        report.note_failure("group", error)
        return report
    with group:
        _Checks(group, report).run_all()
    return report


def _free_gpus(cluster: Cluster, topology: Topology) -> list[int] | int:
    """Real ones if there are any. Ray tells only how many its other jobs hold, so a count may fit where ids do not."""
    free = [gpu for node in topology.nodes if node.alive for gpu in node.gpus if gpu.free == 1]
    ids = [gpu.id for gpu in free if not gpu.simulated] or [gpu.id for gpu in free]
    if not ids or cluster.dry_run(ids).fits:
        return ids
    return next((count for count in range(len(ids), 0, -1) if cluster.dry_run(count).fits), 0)


class _Checks:
    """Each returns what it has found, or raises."""

    def __init__(self, group: Group, report: GpuReport) -> None:
        self._group = group.options(timeout=_CHECK_SECONDS, quiet=True)
        self._report = report
        self._info = group.info()
        self._ranks_by_node = [
            [place.rank for place in self._info.ranks if place.node == node]
            for node in dict.fromkeys(place.node for place in self._info.ranks)
        ]

    def run_all(self) -> None:
        report, info = self._report, self._info
        report.simulated, report.backend = info.simulated, info.backend
        took = f"Took {text.numbered('GPU', info.gpus)} on {text.count(len(self._ranks_by_node), 'node')}"
        if info.simulated:
            detail = f"{took}. They are simulated: the checks below use CPUs and gloo, and say nothing of CUDA or NCCL."
            report.findings.append(Finding("group", "warning", detail, "Run this again on nodes with real GPUs."))
        else:
            report.findings.append(Finding("group", "ok", f"{took}, with the backend {info.backend}."))
        checks: dict[str, Callable[[], str]] = {
            "identity": self._identity,
            "within nodes": self._within_nodes,
            "between nodes": self._between_nodes,
            "GPU shard": self._shard,
            "recovery": self._recovery,
        }
        for name, check in checks.items():
            try:
                report.findings.append(Finding(name, "ok", check()))
            except Error as error:
                report.note_failure(name, error)
                with suppress(Error):  # If this fails too, the next check says so.
                    self._group.restart()

    def _identity(self) -> str:
        self._report.ranks = self._group.run(gpu_checks.describe_rank)
        if self._info.simulated:
            return "Not checked: a simulated GPU has no UUID that CUDA knows."
        given = {gpu.id: gpu.uuid for gpu in self._report.topology.gpus}
        return compare_uuids([given[place.gpus[0]] for place in self._info.ranks], self._report.ranks)

    def _within_nodes(self) -> str:
        shared = [ranks for ranks in self._ranks_by_node if len(ranks) > 1]
        if not shared:
            return "Not checked: no node has two free GPUs."
        speeds = self._group.run(gpu_checks.all_reduce_within, self._ranks_by_node)
        found = {self._info.ranks[ranks[0]].host: min(speeds[rank] for rank in ranks) for ranks in shared}
        self._report.bus_gbps |= found
        return _all_reduce_went_at(text.some(f"{speed:.3g} GB/s on {host}" for host, speed in found.items()))

    def _between_nodes(self) -> str:
        if len(self._ranks_by_node) == 1:
            return "Not checked: the free GPUs are on one node."
        speed = min(self._group.run(gpu_checks.all_reduce_within, [list(range(self._info.world_size))]))
        self._report.bus_gbps["all nodes"] = speed
        return _all_reduce_went_at(f"{speed:.3g} GB/s")

    def _shard(self) -> str:
        self._group.run(gpu_checks.use_gpu_shards)
        return "Every rank read the right rows from every shard, alone and collectively."

    def _recovery(self) -> str:
        size, pids = self._info.world_size, self._group.run(os.getpid)
        try:
            self._group.run(gpu_checks.add_up_ranks, size - 1)
        except RankError as error:
            if gpu_checks.DeliberateError.__name__ not in str(error):
                raise
        else:
            raise StateError("A run in which a rank raised was reported as a success.")
        if self._group.run(gpu_checks.add_up_ranks) != [size * (size + 1) // 2] * size:
            raise StateError("After a rank had raised, the next all-reduce gave a wrong sum.")
        replaced = [rank for rank, pid in enumerate(self._group.run(os.getpid)) if pid != pids[rank]]
        if replaced:
            raise StateError(f"{text.numbered('Rank', replaced)} did not come free, and had to be replaced.")
        return f"Rank {size - 1} raised during a collective, and the group went on in the same processes."


def compare_uuids(given: list[str], ranks: list[gpu_checks.RankFacts]) -> str:
    """For a MIG instance, some versions of CUDA tell the UUID of the whole GPU. That proves nothing either way."""
    unconfirmed = []
    for uuid, facts in zip(given, ranks, strict=True):
        kind, _, digits = uuid.partition("-")
        if digits == facts.uuid:
            continue
        if kind != "MIG":
            raise StateError(f"Rank {facts.rank} on {facts.host} was given {uuid}, but is on GPU-{facts.uuid}.")
        unconfirmed.append(facts.rank)
    if unconfirmed:
        return f"Not checked for {text.numbered('rank', unconfirmed)}: CUDA does not confirm a MIG instance's UUID."
    return "Each rank is on the GPU whose UUID it was given."


def _all_reduce_went_at(speeds: str) -> str:
    return f"An all-reduce of {text.size(gpu_checks.ALL_REDUCE_BYTES)} was right. Bus bandwidth: {speeds}."
