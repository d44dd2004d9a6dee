"""Random rows of a 1,000,000 × 128 float32 table on 4 ranks of simulated nodes, read and written by rank 0."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.nn.functional import embedding

import gpumuster as gm
from benchmarks.data import COLUMNS, RANKS, ROWS, SHARD, make_shard, whole_table
from benchmarks.load import Spinner, spinning, unauthenticated
from benchmarks.peers import bare_socket, one_sided_mpi, ray_actors, torch_rpc
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, race

BATCHES = {5: 100, 256: 60, 4096: 20, 65536: 4}  # Rows in a batch: batches in a round.
ROUNDS = 15

_shard = torch.empty(0)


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


def all_to_all(rows: torch.Tensor) -> torch.Tensor:
    """Every rank must take part: swap the counts, then the row numbers, then the rows."""
    owners = rows // SHARD
    order, asking = owners.argsort(), owners.bincount(minlength=RANKS)
    dist.all_to_all_single(asked := torch.empty_like(asking), asking)
    dist.all_to_all_single(
        wanted := rows.new_empty(int(asked.sum())), rows[order] % SHARD, asked.tolist(), asking.tolist()
    )
    dist.all_to_all_single(got := torch.empty(len(rows), COLUMNS), take(wanted), asking.tolist(), asked.tolist())
    return torch.empty_like(got).index_copy_(0, order, got)


def collective_peers() -> dict[str, Callable]:
    mesh = init_device_mesh("cpu", (RANKS,))
    weight = DTensor.from_local(_shard, mesh, [Shard(0)])
    return {
        "DTensor": lambda rows: embedding(DTensor.from_local(rows, mesh, [Replicate()]), weight).full_tensor(),
        "all-to-all": lambda rows: all_to_all(rows[:0] if dist.get_rank() else rows),
    }


def batches(size: int) -> list[torch.Tensor]:
    return list(torch.randint(ROWS, (BATCHES[size], size), generator=torch.Generator().manual_seed(size)))


def against_peers(table: gm.ShardedTensor, whole: torch.Tensor) -> Iterator[Row]:
    def is_right(name: str, rows: torch.Tensor, got: Any) -> bool:
        return got == len(rows) * COLUMNS * 2 if name == "bare socket" else torch.equal(got, whole[rows])

    out = torch.empty(max(BATCHES), COLUMNS)
    with (
        ray_actors(Holder, {rank: (rank,) for rank in range(1, RANKS)}) as actors,
        one_sided_mpi() as mpi,
        bare_socket() as exchange,
    ):
        contenders = {
            OURS: table.__getitem__,
            **({"one-sided MPI": mpi} if mpi else {}),
            "torch RPC": lambda rows: by_hand(
                rows,
                lambda rank, wanted: rpc.rpc_async(rank, take, (torch.from_numpy(wanted),)),
                torch.futures.wait_all,
            ),
            "Ray actors": lambda rows: by_hand(rows, lambda rank, wanted: actors[rank].take.remote(wanted), ray.get),
            **collective_peers(),
            "index_select": lambda rows: torch.index_select(whole, 0, rows, out=out[: len(rows)]),
            "bare socket": lambda rows: exchange(0, len(rows) * COLUMNS * 2),  # The half that is on the other node.
        }
        for size, target in zip(BATCHES, (2, 2.2, 3, 2.4), strict=True):
            timings = race(contenders, batches(size), is_right, ROUNDS)
            yield faster(f"Gather {size:,} rows across two nodes", timings, target, plotted=True)


def while_busy(table: gm.ShardedTensor, whole: torch.Tensor) -> Row:
    spinners = [gm.here().options(rank=rank).share(f"spinner{rank}", Spinner) for rank in range(1, RANKS)]
    with unauthenticated(len(spinners)) as running:
        during = {OURS: lambda: spinning(spinners), "unrelated processes": running}
        contenders = dict.fromkeys(during, table.__getitem__)
        timings = race(contenders, batches(256) * 2, lambda _, rows, got: torch.equal(got, whole[rows]), 30, during)
    return within("Gather 256 rows while the owners run pure Python", timings, 1)


def writes(table: gm.ShardedTensor, whole: torch.Tensor) -> Iterator[Row]:
    """Each batch is written with new values, and then gathered."""
    for size in BATCHES:
        work = [(rows, whole[rows]) for rows in batches(size)]

        def is_right(name: str, given: tuple[torch.Tensor, torch.Tensor], got: Any) -> bool:
            rows, values = given
            if name == OURS:
                whole[rows] = values
                return bool(torch.equal(table[rows[-5:]], values.neg_()[-5:].neg()))
            return torch.equal(got, whole[rows])

        contenders = {OURS: lambda given: table.__setitem__(*given), "the gather": lambda given: table[given[0]]}
        yield within(f"Write {size:,} rows across two nodes", race(contenders, work, is_right), 1.5)


def stitched() -> gm.ShardedTensor:
    global _shard
    _shard = torch.from_numpy(make_shard(gm.here().rank))
    return gm.here().stitch("table", _shard)


def on_two_nodes(folder: Path) -> list[Row]:
    table, rows = stitched(), []
    with torch_rpc(folder):
        if gm.here().rank:
            following = collective_peers()
            for size in BATCHES:
                race(following, batches(size), lambda *_: True, ROUNDS)  # Rank 0 checks and times.
        else:
            rows += against_peers(table, whole := whole_table())
        dist.barrier()
    return [*rows, while_busy(table, whole), *writes(table, whole)] if rows else []


def on_one_node() -> list[Row]:
    table, rows = stitched(), []
    if gm.here().rank == 0:
        whole = whole_table().clone()  # Memory from torch, as a user's tensor has.
        contenders = {OURS: table.__getitem__, "index_select": lambda rows: whole.index_select(0, rows)}
        for size in BATCHES:
            timings = race(contenders, batches(size), lambda _, rows, got: torch.equal(got, whole[rows]), 30)
            work, more = (
                f"Gather {size:,} rows on one node",
                (timings[OURS].median - timings["index_select"].median) * 1e6,
            )
            few = Row(work, f"{more:.1f} µs more than index_select", "under 15 µs", more < 15, timings)
            rows.append(few if size == 5 else within(work, timings, 1.3))
    return rows


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=4, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        with cluster.group(gpus=RANKS, strategy="spread") as group:
            rows = group.options(quiet=True).run(on_two_nodes, Path(folder))[0]
        return rows + cluster.group(gpus=RANKS).run(on_one_node)[0]
