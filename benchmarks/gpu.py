"""Rows on their way to a real GPU, and from a rank's own shard on it."""

from collections.abc import Callable

import torch

import gpumuster as gm
from benchmarks.report import Row, within
from benchmarks.timing import OURS, race

TO_GPU, OWN_SHARD = "Gather 65,536 rows from host memory to `cuda:0`", "Gather 65,536 rows of a rank's own GPU shard"


def finished(work: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda rows: (work(rows), torch.cuda.synchronize())[0]


def on_rank() -> list[Row]:
    me, whole, batches = gm.here(), torch.rand(1_000_000, 128), torch.randint(1_000_000, (5, 65536))
    in_host, on_gpu, pinned = me.stitch("host", whole), me.stitch("gpu", whole.cuda()), whole[:65536].pin_memory()

    def is_right(name: str, rows: torch.Tensor, got: torch.Tensor) -> bool:
        return torch.equal(got.cpu(), pinned if name == "a pinned copy" else whole[rows.cpu()])

    def timed(contenders: dict[str, Callable], inputs: torch.Tensor) -> dict:
        return race({name: finished(work) for name, work in contenders.items()}, list(inputs), is_right)

    copies = {OURS: lambda rows: in_host.gather(rows, device="cuda"), "a pinned copy": lambda _: pinned.cuda()}
    shard = on_gpu.local
    selections = {
        OURS: lambda rows: on_gpu.gather(rows, device="cuda"),
        "index_select": lambda rows: shard.index_select(0, rows),
    }
    return [within(TO_GPU, timed(copies, batches), 1.25), within(OWN_SHARD, timed(selections, batches.cuda()), 1.3)]


def measure() -> list[Row]:
    if not torch.cuda.is_available():
        skipped = "not measured: no GPU"
        return [
            Row(TO_GPU, skipped, "at most 1.25× a pinned copy"),
            Row(OWN_SHARD, skipped, "at most 1.3× index_select"),
        ]
    with gm.local() as cluster:
        return cluster.group(gpus=1).run(on_rank)[0]
