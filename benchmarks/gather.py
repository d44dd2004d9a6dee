"""Random rows of a 1,000,000 × 128 float32 table on 2 simulated nodes of 2 ranks, read by rank 0."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import ray
import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc

import gpumuster as gm
from benchmarks.peers import ray_actors, torch_rpc
from benchmarks.timing import OURS, Timing, race, show

ROWS, COLUMNS, RANKS = 1_000_000, 128, 4
SHARD = ROWS // RANKS
BATCHES = {5: 200, 256: 100, 4096: 20, 65536: 4}  # Rows in a batch: batches in a round.

_shard = torch.empty(0)


def make_shard(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).random((SHARD, COLUMNS), np.float32)


def take(rows: torch.Tensor) -> torch.Tensor:
    return _shard.index_select(0, rows)


class Holder:
    """NumPy arrays pass through Ray without a copy, and tensors do not."""

    def __init__(self, rank: int) -> None:
        self.shard = make_shard(rank)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.shard.take(rows, 0)


def by_hand(rows: torch.Tensor, ask: Callable, collect: Callable) -> torch.Tensor:
    """Ask all other owners at once, do the own part meanwhile, and put the parts in order."""
    numbers = rows.numpy()
    owners = numbers // SHARD
    places = {rank: found for rank in range(RANKS) if len(found := np.flatnonzero(owners == rank))}
    pending = {rank: ask(rank, numbers[found] - rank * SHARD) for rank, found in places.items() if rank}
    out = np.empty((len(numbers), COLUMNS), np.float32)
    if 0 in places:
        out[places[0]] = _shard.numpy().take(numbers[places[0]], 0)
    for rank, part in zip(pending, collect(list(pending.values())), strict=True):
        out[places[rank]] = np.asarray(part)
    return torch.from_numpy(out)


def measure(table: gm.ShardedTensor) -> dict[str, dict[str, Timing]]:
    whole = torch.from_numpy(np.concatenate([make_shard(rank) for rank in range(RANKS)]))
    with ray_actors(Holder, {rank: (rank,) for rank in range(1, RANKS)}) as actors:
        contenders = {
            OURS: table.__getitem__,
            "torch RPC": lambda rows: by_hand(
                rows,
                lambda rank, wanted: rpc.rpc_async(rank, take, (torch.from_numpy(wanted),)),
                torch.futures.wait_all,
            ),
            "Ray actors": lambda rows: by_hand(rows, lambda rank, wanted: actors[rank].take.remote(wanted), ray.get),
        }
        torch.manual_seed(0)
        return {
            f"{size:,} rows": race(
                contenders, list(torch.randint(ROWS, (count, size))), lambda rows, got: torch.equal(got, whole[rows])
            )
            for size, count in BATCHES.items()
        }


def on_rank(folder: Path) -> dict[str, dict[str, Timing]] | None:
    global _shard
    me = gm.here()
    _shard = torch.from_numpy(make_shard(me.rank))
    table = me.stitch("table", _shard)
    with torch_rpc(folder):
        results = measure(table) if me.rank == 0 else None
        dist.barrier()
    return results


def main() -> None:
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        results = cluster.group(gpus=RANKS).options(quiet=True).run(on_rank, Path(folder))[0]
    show("Gather", results, ["torch RPC", "Ray actors"])
