"""Splits any of torch's indices into the rows that it needs, and an index that picks from just those rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpumuster_core.arrays import Array
from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.table import Table, steps
from gpumuster_core.tensors import to_array, to_tensor


def numbers_in(index: Any, table: Table) -> Array | None:
    """The row numbers of an index that chooses whole rows and does nothing else. Otherwise None."""
    kind = type(index)
    if kind is list:
        return None if _is_wide_mask(index) else row_numbers(index, table)
    if isinstance(index, torch.Tensor):
        if index.dtype is torch.int64:
            return index.numpy(force=True)
        index = to_array(index)
    elif isinstance(index, tuple | bool | np.bool_) or index is None or index is ...:
        return None
    if isinstance(index, np.ndarray) and index.dtype == bool and index.ndim != 1:
        return None
    return row_numbers(index, table)


@dataclass(frozen=True)
class Selection:
    """`whole[index]` is `whole[rows][picks]`. If `picks` is `separable`, it can be applied to a few rows at a time."""

    table: Table
    rows: Array
    picks: tuple[Any, ...]
    separable: bool

    @classmethod
    def of(cls, index: Any, table: Table) -> "Selection":
        shape = table.entry.spec.shape
        with _as_index_errors():
            items = [_plain(item) for item in (index if isinstance(index, tuple) else (index,))]
        if (taken := sum(map(_dimensions, items))) > len(shape):
            raise BadIndexError(f"The tensor has {len(shape)} dimensions, and the index is for {taken}.")
        spare = taken < len(shape)
        at = next((at for at, item in enumerate(items) if _dimensions(item) or (item is ... and spare)), len(items))
        if at == len(items) or items[at] is ...:
            items.insert(at, slice(None))
        if (width := _dimensions(first := items[at])) > 1:
            if first.shape != shape[:width]:
                raise BadIndexError(f"A mask of shape {tuple(first.shape)} does not fit a tensor of shape {shape}.")
            items[at : at + 1] = first.nonzero(as_tuple=True)
        first = items[at]
        rows = row_numbers(first.numpy() if isinstance(first, torch.Tensor) else first, table)
        basic = not any(isinstance(item, torch.Tensor | bool) for item in items[at + 1 :])
        if separable := basic and at == 0 and rows.ndim == 1:
            items[at] = slice(None)
        else:
            items[at] = slice(None) if isinstance(first, slice) else torch.arange(rows.size).view(rows.shape)
        table.layout.split(rows.ravel())
        return cls(table, rows.ravel(), tuple(items), separable)

    def read(self) -> torch.Tensor:
        """One column of a huge tensor needs room for that column only."""
        blocks = steps(0, len(self.rows), self.table.entry.spec.row_bytes) if self.separable else []
        parts = [
            self._pick(to_tensor(self.table.gather(self.rows[start:stop]))).clone(memory_format=torch.contiguous_format)
            for start, stop in blocks or [(0, len(self.rows))]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def cells(self) -> tuple[Array, Array]:
        """For each value that is picked, its row, and its place in that row."""
        shape = (len(self.rows), *self.table.entry.spec.shape[1:])
        rows = torch.from_numpy(self.rows.copy()).view(len(self.rows), *[1] * (len(shape) - 1))
        columns = torch.arange(math.prod(shape[1:])).view(shape[1:])
        return self._pick(rows.expand(shape)).numpy(), self._pick(columns.expand(shape)).numpy()

    def _pick(self, rows: torch.Tensor) -> torch.Tensor:
        with _as_index_errors():
            return rows[self.picks]


def _is_wide_mask(index: list[Any]) -> bool:
    inner: Any = index
    while type(inner) is list and inner:
        inner = inner[0]
    return type(inner) is bool and type(index[0]) is list


def _plain(item: Any) -> Any:
    """Every kind of list and array as a tensor of bool or int64."""
    if item is None or item is ... or isinstance(item, slice | int):
        return item
    array = to_array(item) if isinstance(item, torch.Tensor) else np.asarray(item)
    if array.dtype.kind not in "biu" and (array.size or hasattr(item, "dtype")):
        raise BadIndexError(f"An index must be integers or a mask, but got {item!r:.80}.")
    if array.dtype == np.uint64:
        array = array.clip(None, np.uint64(2**63 - 1))  # So that it stays out of range, and does not wrap round.
    array = array.astype(bool if array.dtype == bool else np.int64, order="C")
    return torch.from_numpy(array) if array.ndim else array.item()


def _dimensions(item: Any) -> int:
    """How many of the tensor's dimensions an item of an index is for."""
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1


@contextmanager
def _as_index_errors() -> Iterator[None]:
    try:
        yield
    except BadIndexError:
        raise
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise BadIndexError(f"The index does not fit: {error}") from None
