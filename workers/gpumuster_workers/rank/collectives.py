"""Carries out a planned collective on one rank.

gloo and NCCL each lack some dtypes and all uneven forms, so whatever needs no arithmetic is moved as bytes.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gpumuster_core.rows.collectives import REDUCING, Plan
from gpumuster_core.rows.layout import split_evenly
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.serialization.tensors import TORCH_DTYPES, to_array, to_tensor

_REDUCIBLE = {"uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_BACKEND_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX, "product": dist.ReduceOp.PRODUCT}
_NUMPY_OPS: dict[str, Any] = {"min": np.minimum, "max": np.maximum, "product": np.multiply}


def perform(plan: Plan, rank: int, given: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    """This rank's output, on the CPU. Copying it there also waits for NCCL, whose calls return once queued."""
    if plan.collective == "barrier":
        token = torch.zeros(1, device=device)
        dist.all_reduce(token)
        token.item()
        return None
    spec = plan.inputs[rank]
    # A copy, because backends write to their inputs, and give wrong values for strided ones.
    mine = torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device=device)
    if given is not None:
        mine.copy_(given)
    if not any(spec.nbytes for spec in plan.outputs):
        return torch.empty(plan.outputs[rank].shape, dtype=TORCH_DTYPES[plan.outputs[rank].dtype], device="cpu")
    if plan.collective in REDUCING:
        return _reduce(plan, rank, mine).cpu()
    if plan.collective == "broadcast":
        dist.broadcast(_bytes(mine), plan.root)
        return mine.cpu()
    if plan.collective == "all_gather":
        return _typed(_all_gather(plan, mine), plan.outputs[rank]).cpu()
    ranks = range(len(plan.inputs))
    sent = [rows * spec.row_bytes for rows in _rows_sent(plan, rank)]
    received = [_rows_sent(plan, source)[rank] * spec.row_bytes for source in ranks]
    output = torch.empty(sum(received), dtype=torch.uint8, device=device)
    dist.all_to_all_single(output, _bytes(mine)[: sum(sent)], received, sent)
    return _typed(output, plan.outputs[rank]).cpu()


def _rows_sent(plan: Plan, source: int) -> list[int]:
    """How many rows a rank sends to each of the others in `gather`, `scatter` and `all_to_all`."""
    rows, ranks = plan.inputs[source].rows, range(len(plan.inputs))
    if plan.collective == "gather":
        return [rows if target == plan.root else 0 for target in ranks]
    return list(split_evenly(rows if plan.collective == "all_to_all" or source == plan.root else 0, len(ranks)))


def _all_gather(plan: Plan, mine: torch.Tensor) -> torch.Tensor:
    sizes = [spec.nbytes for spec in plan.inputs]
    padded = torch.nn.functional.pad(_bytes(mine), (0, max(sizes) - mine.nbytes))
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def _reduce(plan: Plan, rank: int, mine: torch.Tensor) -> torch.Tensor:
    world_size, spec, output = len(plan.inputs), plan.inputs[rank], plan.outputs[rank]
    if plan.op == "avg":
        # The sum of half-precision values may overflow where their mean does not.
        mine = mine.to(torch.float32 if output.dtype in ("float16", "bfloat16") else TORCH_DTYPES[output.dtype])
    op = _BACKEND_OPS.get(plan.op, dist.ReduceOp.SUM)
    nans = _nans_of_all_ranks(mine) if plan.op in ("min", "max") and mine.is_floating_point() else None
    scattered = False
    if not (spec.dtype in _REDUCIBLE or plan.op == "avg" or (mine.is_complex() and plan.op == "sum")):
        stacked = to_array(_typed(_all_gather(plan, mine), Spec((world_size, *spec.shape), spec.dtype)))
        mine = to_tensor(np.asarray(_NUMPY_OPS.get(plan.op, np.add).reduce(stacked, 0, stacked.dtype)))
    elif plan.collective == "reduce":
        dist.reduce(mine, plan.root, op)
    elif plan.collective == "reduce_scatter" and spec.rows % world_size == 0 and not mine.is_complex():
        parts = list(mine.chunk(world_size))
        mine, scattered = torch.empty_like(parts[rank]), True
        dist.reduce_scatter(mine, parts, op)
    else:
        dist.all_reduce(mine, op)
    if plan.collective == "reduce" and rank != plan.root:
        return mine.new_empty(output.shape, dtype=TORCH_DTYPES[output.dtype])
    if plan.collective == "reduce_scatter" and not scattered:
        mine = mine.tensor_split(world_size)[rank]
    if nans is not None:
        own_nans = nans.tensor_split(world_size)[rank] if plan.collective == "reduce_scatter" else nans
        mine.masked_fill_(own_nans, torch.nan)
    return (mine / world_size if plan.op == "avg" else mine).to(TORCH_DTYPES[output.dtype])


def _nans_of_all_ranks(mine: torch.Tensor) -> torch.Tensor | None:
    """A mask of the cells that are NaN on any rank, or None if there are none. Every rank must call this.

    In `min` and `max`, gloo keeps or drops a NaN by the order of ranks, and NCCL drops it. The ranks first agree on one
    byte, so that inputs without NaN cost one more pass over the memory and no mask.
    """
    found = mine.max().isnan().to(torch.uint8).reshape(1)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    if not found.item():
        return None
    mask = mine.isnan().to(torch.uint8)
    dist.all_reduce(mask, dist.ReduceOp.MAX)
    return mask.bool()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _typed(data: torch.Tensor, spec: Spec) -> torch.Tensor:
    dtype = TORCH_DTYPES[spec.dtype]
    return data.view(dtype).view(spec.shape) if len(data) else data.new_empty(spec.shape, dtype=dtype)
