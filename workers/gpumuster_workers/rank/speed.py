"""What `gpumuster bench` runs on every rank. Bandwidths are in 10**9 bytes a second, as nccl-tests defines them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from gpumuster_core.errors import StateError
from gpumuster_workers.rank.here import here

_ROW_BYTES = 1024


@dataclass(frozen=True)
class CollectiveSpeed:
    collective: str
    bytes: int
    seconds: float
    algorithm_gbps: float
    bus_gbps: float


@dataclass(frozen=True)
class LinkSpeed:
    reader: str
    holder: str
    gbps: float
    slow: bool = False


def collectives(largest: int) -> list[CollectiveSpeed]:
    """The size is that of the output. Bus bandwidth scales by what each rank's link has to carry."""
    me = here()
    ranks, device = me.world_size, me.device if "nccl" in dist.get_backend() else torch.device("cpu")
    found = []
    for name, passes in (("all_reduce", 2), ("all_gather", 1)):
        for size in reversed([largest >> shift for shift in range(0, largest.bit_length() - 10, 4)]):
            whole = torch.zeros(ranks, max(1, size // 4 // ranks), device=device)
            seconds = _time_collective(name, whole, rounds=20 if size < 1 << 20 else 5)
            speed = whole.nbytes / seconds / 1e9
            found.append(CollectiveSpeed(name, whole.nbytes, seconds, speed, speed * passes * (ranks - 1) / ranks))
    return found


def links(size: int) -> list[LinkSpeed]:
    """One rank of each node reads from each node, one pair at a time."""
    me = here()
    rows = size // _ROW_BYTES if me.local_rank == 0 else 0
    shard = torch.full((rows, _ROW_BYTES), me.rank % 256, dtype=torch.uint8, device="cpu")
    table = me.stitch("gpumuster-bench", shard)
    hosts = {node.id: node.host for node in me._link.access.nodes}
    holders, found = [shard for shard in table.shards if shard.rows], []
    for reader in holders:
        for holder in holders if reader.rank == me.rank else ():
            wanted = holder.start + torch.randperm(holder.rows, device="cpu")
            if not table[wanted].eq(holder.rank % 256).all():
                raise StateError(f"The rows from {hosts[holder.node]} are wrong.")
            seconds = statistics.median(_time(partial(table.gather, wanted)) for _ in range(3))
            found.append(LinkSpeed(me.host, hosts[holder.node], size / seconds / 1e9))
        dist.all_reduce(torch.zeros(1, device="cpu"))
    return found


def mark_slow(speeds: Sequence[LinkSpeed]) -> list[LinkSpeed]:
    """A link between two nodes is slow if it has less than half the speed of the fastest."""
    best = max((link.gbps for link in speeds if link.reader != link.holder), default=0)
    return [replace(link, slow=link.reader != link.holder and link.gbps < best / 2) for link in speeds]


def _time_collective(name: str, whole: torch.Tensor, rounds: int) -> float:
    """The mean over the rounds and the ranks, after one round whose result is checked."""
    me, parts, mine = here(), list(whole), torch.ones_like(whole[0])

    def repeat(times: int) -> None:
        for _ in range(times):
            dist.all_reduce(whole) if name == "all_reduce" else dist.all_gather(parts, mine)
        whole[0, 0].item()  # NCCL's calls return once they are queued.

    whole[me.rank] = 1
    repeat(1)
    if not whole.eq(1).all():
        raise StateError(f"{name} gave a wrong result.")
    whole.zero_()
    total = torch.zeros(1, dtype=torch.float64, device="cpu")
    dist.all_reduce(total)
    dist.all_reduce(total.fill_(_time(partial(repeat, rounds))))
    return total.item() / rounds / me.world_size


def _time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
