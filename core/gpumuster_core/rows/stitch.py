"""All ranks together make one tensor from the rows that each of them has."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from gpumuster_core import codec, text
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.coordination.rendezvous import Participant
from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.models import Device
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.collectives import require_joinable
from gpumuster_core.rows.create import creating, device_named
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.rows.together import require_one_call, step_together
from gpumuster_core.serialization.arrays import Spec, dtype_name
from gpumuster_core.serialization.tensors import as_tensor


def stitch(me: Participant, name: str, rows: Any, device: object, *, replace: bool) -> Table:
    together = partial(step_together, me, "Stitching")

    def describe() -> tuple[str, Spec, Device]:
        nonlocal rows
        tensor = rows = as_tensor(_own_rows(rows, len(me.link.shards)))
        if not tensor.ndim:
            raise InvalidError("stitch joins tensors by rows, and a scalar has none. Pass a vector.")
        place = device_named(("cuda" if tensor.is_cuda else "cpu") if device is None else device)
        return text.check_name(name, "tensor"), Spec(tuple(tensor.shape), dtype_name(tensor.dtype)), place

    def allocate() -> TensorEntry | None:
        if me.rank:
            return None
        lengths = [spec.rows for spec in specs]
        return stack.enter_context(
            creating(me.link, name, specs[0].with_rows(sum(lengths)), offers[0][2], lengths, replace=replace)
        ).entry

    def copy() -> None:
        shard = ShardedTensor(table).local.copy_(rows)
        if shard.is_cuda:
            torch.cuda.current_stream(shard.device).synchronize()

    described = together(describe)
    require_one_call(described)
    offers = codec.decode(list[tuple[str, Spec, Device]], described)
    asked = dict.fromkeys(name for name, _, _ in offers)
    if len(asked) > 1:
        raise MismatchError(f"The ranks are stitching different tensors at once: {text.some(map(repr, asked))}.")
    on_gpus = [rank for rank, offer in enumerate(offers) if offer[2] == "cuda"]
    if 0 < len(on_gpus) < len(offers):
        raise MismatchError(f'Only {text.numbered("rank", on_gpus)} gave rows on a GPU. Pass device="cpu" or "cuda".')
    specs = [spec for _, spec, _ in offers]
    require_joinable(specs, f"Stitching {name!r}")
    with ExitStack() as stack:
        table = Table(me.link, codec.decode(TensorEntry, together(allocate)[0]))
        together(copy)
        together(stack.close)
    return table


def _own_rows(rows: Any, world_size: int) -> Any:
    """This rank's part of a DTensor, which must be split by rows and in no other way."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(rows, module.DTensor):
        return rows
    mesh = rows.device_mesh
    remedy = f"Make it on a mesh of shape ({world_size},) with the placement [Shard(0)], or redistribute it to that."
    ranks = mesh.mesh.flatten().tolist()
    if ranks != list(range(world_size)):
        raise InvalidError(f"The DTensor's mesh has ranks {text.some(ranks)}, not all ranks in order. {remedy}")
    for axis, (length, placement) in enumerate(zip(mesh.shape, rows.placements, strict=True)):
        if length > 1 and not (type(placement) is module.Shard and placement.dim == 0):
            idle = " An axis of length 1 splits nothing, whatever its placement." * (1 in mesh.shape)
            raise InvalidError(
                f"The DTensor is not sharded by rows: its mesh has shape {tuple(mesh.shape)}, and along axis {axis} it "
                f"is {placement!r}.{idle} {remedy}"
            )
    local = rows.to_local()
    return local if local.numel() else local.new_empty((len(local), *rows.shape[1:]))
