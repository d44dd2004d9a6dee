"""Turns whatever was given as the values of a write into an array of the tensor's dtype."""

import weakref
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.operators import real
from gpumuster_core.serialization.arrays import Array, broadcast
from gpumuster_core.serialization.tensors import as_tensor, to_array

_INT64 = range(-(2**63), 2**63)

_shared: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
"""By generation, the mapped memory of each tensor of which `local` has handed out a view."""


def converted(values: Any, dtype: torch.dtype) -> Array:
    """Python's numbers go straight to the dtype. By way of float32 they would lose digits."""
    if type(values) is torch.Tensor and values.dtype is dtype and _is_dense(values):
        return to_array(values)
    values = real(values)
    if isinstance(values, np.integer | np.floating) and values.dtype.name != str(dtype).removeprefix("torch."):
        values = values.item()  # As a number it is refused if it overflows. As an array it would wrap round.
    if isinstance(values, float | complex) or (isinstance(values, int) and int(values) in _INT64):
        return to_array(_number(values, dtype))
    given = as_tensor(values, None if isinstance(values, torch.Tensor | np.ndarray | np.generic) else dtype)
    if given.is_complex() and not dtype.is_complex:
        raise MismatchError(f"{given.dtype} values do not fit a tensor of {dtype}.")
    return to_array(given.to("cpu", dtype))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _number(value: complex, dtype: torch.dtype) -> torch.Tensor:
    """Assigned by torch, so that it is rounded, wrapped or refused as torch does it."""
    cell = torch.empty((), dtype=dtype, device="cpu")
    try:
        cell[...] = value  # type: ignore[assignment]
    except RuntimeError:
        raise InvalidError(f"{value} does not fit a tensor of {dtype} without overflow. Convert it first.") from None
    return cell


def scaled(values: Any, alpha: float, dtype: torch.dtype) -> Any:
    """`alpha * values`, to be added to a tensor of this dtype. The product is taken before it is narrowed."""
    if alpha == 1 and type(values) is torch.Tensor and values.dtype is dtype and _is_dense(values):
        return values
    values = real(values)
    given = as_tensor(values)
    terms = [given] if alpha == 1 else [given, as_tensor(alpha)]
    if not all(torch.can_cast(term.dtype, dtype) for term in terms):
        raise MismatchError(f"{alpha} times {given.dtype} cannot be added to {dtype}. Convert the values.")
    wide = torch.complex128 if given.is_complex() else torch.float64 if "float" in str(given.dtype) else torch.int64
    return values if alpha == 1 else as_tensor(values, wide) * alpha


def fitted(values: Array, shape: tuple[int, ...]) -> Array:
    """The values broadcast to a selection. Dimensions that are left over must have length 1, even if it is empty."""
    if any(length != 1 for length in values.shape[: max(0, values.ndim - len(shape))]):
        raise MismatchError(f"Values of shape {values.shape} do not fit a selection of shape {shape}.")
    return broadcast(values, shape)


def note_view(table: Table, shard: Array) -> None:
    """Remember that the caller has this shard without a copy, for `apart_from`."""
    if isinstance(shard.base, np.ndarray):
        _shared[table.entry.generation] = shard.base


def apart_from(table: Table, array: Array) -> Array:
    """A write goes in pieces. If it read from the table's own memory, the first could change what the next sends."""
    memory = _shared.get(table.entry.generation)
    return array.copy() if memory is not None and np.may_share_memory(array, memory) else array
