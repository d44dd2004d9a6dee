"""The collective gather: every rank names the rows that it wants, and all-to-all moves them from GPU to GPU."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from gpumuster_core import text
from gpumuster_core.errors import MismatchError, RankError, StateError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.device import DeviceStore

Select = Callable[[torch.Tensor], torch.Tensor]
"""Gives rows of this rank's shard as bytes, by their numbers within it."""


def exchange(
    table: Table, store: DeviceStore, device: torch.device, prepare: Callable[[], tuple[torch.Tensor, Select]]
) -> tuple[torch.Tensor, torch.Size]:
    """The rows as bytes on `device`, and the shape of their index. If `prepare` fails on any rank, all ranks raise."""
    shards, row_bytes = table.layout.shards, table.entry.spec.row_bytes
    if not dist.is_initialized() or dist.get_world_size() != len(shards):
        raise StateError("A collective gather needs the process group of all of the tensor's ranks.")
    backends = dist.get_backend_config()  # gloo goes through the CPU anyway, and a job may have nothing but NCCL.
    by_nccl = "cuda:nccl" in backends and (device.type == "cuda" or "cpu:" not in backends)
    wire = store.device if by_nccl and store.device else torch.device("cpu")
    failure, rows = None, torch.empty(0, dtype=torch.int64, device="cpu")
    try:
        rows, select = prepare()
    except Exception as error:
        failure = error
    flat = rows.to(wire).flatten()
    owners = torch.bucketize(flat, torch.tensor([shard.stop for shard in shards], device=wire), right=True)
    counts = owners.bincount(minlength=len(shards))
    mark = torch.full_like(counts, 0 if failure else table.entry.generation)
    heard = counts.new_empty(len(shards), 2)
    dist.all_to_all_single(heard, torch.stack([counts, mark], 1))
    (asked, marks), asking = heard.T.tolist(), counts.tolist()
    if failure:
        raise failure
    failed = [other for other, mark in enumerate(marks) if not mark]
    if failed:
        raise RankError(f"The collective gather lost a peer: it failed on {text.numbered('rank', failed)}.", failed[0])
    if len(set(marks)) > 1:
        raise MismatchError("The ranks are gathering from different tensors at once.")
    order = owners.argsort()
    wanted = flat.new_empty(sum(asked))
    dist.all_to_all_single(wanted, flat[order], asked, asking)
    found = torch.empty((len(flat), row_bytes), dtype=torch.uint8, device=wire)
    if row_bytes:
        # After NCCL has been aborted `wanted` may hold anything, and a bad index would end the GPU's context.
        own = shards[store.rank]
        given = select((wanted - own.start).clamp_(0, own.stop - own.start - 1)).to(wire) if len(wanted) else found[:0]
        dist.all_to_all_single(found, given, asking, asked)
    return found.to(device).index_select(0, order.argsort().to(device)), rows.shape
