"""Rows on their way to a GPU, and from a rank's own shard on it. Each is beside the same work in plain torch."""

from collections.abc import Callable

import torch

import gpumuster as gm
from benchmarks.report import Row, within
from benchmarks.timing import OURS, race

TO_GPU, OWN_SHARD = "Gather 65,536 rows from host memory to `cuda:0`", "Gather 65,536 rows of a rank's own GPU shard"
PINNED, CHECKED = "index_select and a pinned copy", "index_select with a bounds check"
TARGETS = {TO_GPU: (PINNED, 1.25), OWN_SHARD: (CHECKED, 1.3)}

Gather = Callable[[torch.Tensor], torch.Tensor]


def finished(gather: Gather) -> Gather:
    def wait(rows: torch.Tensor) -> torch.Tensor:
        result = gather(rows)
        torch.cuda.synchronize()
        return result

    return wait


def on_rank(table_rows: int = 1_000_000, rounds: int = 15) -> list[Row]:
    me, whole, batches = gm.here(), torch.rand(table_rows, 128), torch.randint(table_rows, (5, 65536))
    in_host, on_gpu = me.stitch("host", whole), me.stitch("gpu", whole.cuda())
    pinned, shard = torch.empty(65536, 128, pin_memory=True), on_gpu.local

    def by_way_of_pinned(rows: torch.Tensor) -> torch.Tensor:
        return torch.index_select(whole, 0, rows, out=pinned).to("cuda", non_blocking=True)

    def with_bounds_check(rows: torch.Tensor) -> torch.Tensor:
        """A gather raises for a bad row number, where a bare index_select would end the GPU's context."""
        least, most = torch.stack(rows.aminmax()).tolist()
        if least < 0 or most >= len(shard):
            raise IndexError
        return shard.index_select(0, rows)

    def is_right(name: str, rows: torch.Tensor, got: torch.Tensor) -> bool:
        return got.is_cuda and torch.equal(got.cpu(), whole[rows.cpu()])

    def compare(work: str, table: gm.ShardedTensor, plain: Gather, inputs: torch.Tensor) -> Row:
        peer, target = TARGETS[work]
        contenders = {OURS: finished(lambda rows: table.gather(rows, device="cuda")), peer: finished(plain)}
        return within(work, race(contenders, list(inputs), is_right, rounds), target)

    return [
        compare(TO_GPU, in_host, by_way_of_pinned, batches),
        compare(OWN_SHARD, on_gpu, with_bounds_check, batches.cuda()),
    ]


def measure() -> list[Row]:
    if not torch.cuda.is_available():
        return [Row(work, "not measured: no GPU", f"at most {most}× {peer}") for work, (peer, most) in TARGETS.items()]
    with gm.local() as cluster:
        return cluster.group(gpus=1).run(on_rank)[0]
