"""Reads what torchrun, srun, Fabric or mp.spawn say about a job, and works out each rank's place in it."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from gpumuster_core.errors import StateError
from gpumuster_core.models import Rank

_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")


@dataclass(frozen=True)
class Report:
    """What a rank tells the others. `machine` is equal where processes can reach each other's Unix sockets.

    `bound` is the position among `gpus` to which its process group is bound, and `current` that of its current device.
    """

    node: str | None
    machine: str
    host: str
    address: str
    pid: int
    gpus: tuple[str, ...]
    bound: int | None = None
    current: int | None = None


def node_number(env: Mapping[str, str]) -> str | None:
    return next((env[name] for name in _NODE_VARIABLES if env.get(name)), None)


def rendezvous_variables(env: Mapping[str, str]) -> dict[str, str] | None:
    """What `init_process_group` needs, from torchrun's variables or else SLURM's. None outside any job."""
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if all(env.get(name) for name in needed):
        return {name: env[name] for name in needed}
    if env.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "LOCAL_WORLD_SIZE" not in env:
        # Two jobs or steps may share a node. The range lies below the one from which Linux hands out ports.
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])) % 10000
        return {
            "RANK": env["SLURM_PROCID"],
            "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
            "MASTER_ADDR": env.get("MASTER_ADDR") or _slurm_address(first_host(env["SLURM_STEP_NODELIST"])),
            "MASTER_PORT": env.get("MASTER_PORT") or str(port),
        }
    if env.get("WORLD_SIZE", "1") != "1" or env.get("LOCAL_RANK", "0") != "0":
        missing = ", ".join(name for name in needed if not env.get(name))
        raise StateError(
            f"This job has several processes, but no process group and no {missing}. "
            "Call gm.attach() after fabric.launch() or init_process_group()."
        )
    return None


def first_host(hostlist: str) -> str:
    """`gpu007` from SLURM's `gpu[007-009,012],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).partition(",")[0]


def _slurm_address(node: str) -> str:
    """SLURM's name for a node need not be one that resolves."""
    with suppress(OSError, subprocess.SubprocessError):
        about = subprocess.check_output(["scontrol", "show", "node", node], text=True, timeout=30)
        found = re.search(r"NodeAddr=(\S+)", about)
        if found:
            return found[1]
    return node


def places(reports: Sequence[Report]) -> list[tuple[Rank, list[int]]]:
    """Each rank's place, and the positions of its GPUs among those that it sees.

    Nodes are numbered in the order of their first ranks, and GPUs node by node.
    Ranks of a node that see the same GPUs share them out evenly, or take turns if there are too few.
    """
    nodes: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        nodes[report.node, report.machine].append(rank)
    found, counted = [], 0
    for node, ranks in enumerate(nodes.values()):
        ids = {gpu: counted + n for n, gpu in enumerate(dict.fromkeys(g for r in ranks for g in reports[r].gpus))}
        counted += len(ids)
        for local_rank, rank in enumerate(ranks):
            seen = reports[rank].gpus
            rivals = [other for other in ranks if reports[other].gpus == seen]
            own = _share_out([reports[rival] for rival in rivals])[rivals.index(rank)]
            gpus = tuple(ids[seen[position]] for position in own)
            found.append((Rank(rank, local_rank, len(ranks), node, reports[rank].host, gpus, reports[rank].pid), own))
    return sorted(found, key=lambda pair: pair[0].rank)


def _share_out(rivals: Sequence[Report]) -> list[list[int]]:
    """The positions of each rank's GPUs, for ranks that see the same ones. The one that its script uses is first."""
    count = len(rivals[0].gpus)
    if not count:
        return [[] for _ in rivals]
    # Device 0 is also current where nobody has chosen one. It was chosen if the same script chose another elsewhere.
    scripts_choose = any(rival.current for rival in rivals)
    firsts = []
    for local_rank, rival in enumerate(rivals):
        choices = (rival.bound, rival.current if scripts_choose else None, local_rank % count)
        firsts.append(next(choice for choice in choices if choice is not None))
    spare = (position for position in range(count) if position not in firsts)
    each = max(1, count // len(rivals))
    return [[first, *islice(spare, each - 1)] for first in firsts]
