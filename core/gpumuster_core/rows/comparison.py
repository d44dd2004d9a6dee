"""Compares a sharded tensor with a number, a tensor or an array, a few rows at a time."""

import math
import operator
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.rows.client.table import Table, check_size, steps
from gpumuster_core.serialization.arrays import DISGUISES
from gpumuster_core.serialization.tensors import TORCH_DTYPES, as_tensor, to_array, to_tensor

Relation = Literal["eq", "ne", "lt", "le", "gt", "ge"]
"""The names that torch and `operator` both use."""

MIRRORED: dict[Relation, Relation] = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
"""The relation that holds when the two sides change places."""

_PROMOTED_BYTES = 8  # torch may convert both sides to a wider dtype, so a step leaves this much room for each value.


def is_comparable(other: object) -> bool:
    if isinstance(other, np.ndarray | np.generic):
        return other.dtype.kind in "biufc" and not isinstance(other, np.ma.MaskedArray)
    return isinstance(other, int | float | complex | torch.Tensor)


def compare(table: Table, relation: Relation, other: Any) -> Any:
    """torch's values: on the device of `other` if that is a tensor, and as an array if it is NumPy's.

    pandas compares its arrays with a handle this way, and would take a tensor for a single False.
    """
    shape = _result_shape(table, other)
    check_size(math.prod(shape), f"The comparison with {table.entry.name!r}")
    result = torch.empty(shape, dtype=torch.bool, device="cpu")
    for place, part in _parts(table, relation, other):
        result[place] = part
    if isinstance(other, np.ndarray | np.generic):
        return result.numpy()
    return result.to(other.device) if isinstance(other, torch.Tensor) else result


def contains(table: Table, other: Any) -> bool:
    """Whether any value is equal. It keeps no result, and stops at the first rows that have one."""
    return any(part.any() for _, part in _parts(table, "eq", other))


def _result_shape(table: Table, other: Any) -> tuple[int, ...]:
    ours, theirs = table.entry.spec.shape, tuple(getattr(other, "shape", ()))
    pairs = zip((1,) * (len(theirs) - len(ours)) + ours, (1,) * (len(ours) - len(theirs)) + theirs, strict=True)
    shape = []
    for own, their in pairs:
        if own != their and 1 not in (own, their):
            raise MismatchError(
                f"{table.entry.name!r} has shape {ours}, and cannot be compared with shape {theirs}. "
                "Counted from the last, their lengths must be equal or 1."
            )
        shape.append(their if own == 1 else own)
    return tuple(shape)


def _parts(table: Table, relation: Relation, other: Any) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """The result in pieces, each with the index of its place in the whole."""
    spec, shape = table.entry.spec, _result_shape(table, other)
    if not math.prod(shape):
        table.require_listed()
        yield (...,), _apply(relation, torch.empty(shape, dtype=TORCH_DTYPES[spec.dtype], device="cpu"), other)
        return
    within_a_row = (slice(None),) * (len(spec.shape) - 1)
    # Shapes are matched from the last dimension, so `other` may have more dimensions before the one for the rows.
    differs_by_row = getattr(other, "ndim", 0) >= len(spec.shape) and other.shape[-len(spec.shape)] > 1
    row_bytes = max(spec.row_bytes, math.prod(shape) // spec.rows * _PROMOTED_BYTES)
    for start, stop in steps(0, spec.rows, row_bytes):
        rows = to_tensor(table.gather(np.arange(start, stop, dtype=np.int64)))
        place = (..., slice(start, stop), *within_a_row) if spec.rows > 1 else (...,)  # A single row is broadcast.
        yield place, _apply(relation, rows, other[place] if differs_by_row else other)


def _apply(relation: Relation, rows: torch.Tensor, other: Any) -> torch.Tensor:
    try:
        result: torch.Tensor = getattr(torch, relation)(rows, _for_torch(other))
    except (RuntimeError, OverflowError, TypeError, InvalidError) as error:
        if isinstance(other, np.ndarray | np.generic) and str(rows.dtype).removeprefix("torch.") not in DISGUISES:
            # NumPy has comparisons that torch lacks, such as the order of uint32.
            return torch.from_numpy(getattr(operator, relation)(to_array(rows), np.asarray(other)))
        given = getattr(other, "dtype", type(other).__name__)
        raise InvalidError(
            f"torch cannot compare {rows.dtype} with this {given}: {error}. "
            "Read the rows with table[rows] or table[:], and convert them."
        ) from None
    return result


def _for_torch(other: Any) -> Any:
    if isinstance(other, np.generic):
        return other.item()
    return as_tensor(other).cpu() if isinstance(other, np.ndarray | torch.Tensor) else other
