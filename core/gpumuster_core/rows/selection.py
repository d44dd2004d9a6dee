"""Splits any of torch's indices into the rows that it needs, and an index that picks from just those rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.reader import Table, check_row_count, check_size, steps
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec, broadcast
from gpumuster_core.serialization.tensors import as_tensor, to_array, to_tensor


def numbers_in(index: Any, table: Table) -> Array | None:
    """The row numbers of an index that chooses whole rows and does nothing else. Otherwise None."""
    kind = type(index)
    if kind is list:
        return None if _is_wide_mask(index) else row_numbers(index, table)
    if isinstance(index, torch.Tensor):
        if index.dtype is torch.int64 and not index.is_sparse:
            return index.cpu().numpy(force=True)  # `to_array` says why `cpu()` comes first.
        index = to_array(as_tensor(index))
    elif index is ...:
        index = slice(None)
    elif isinstance(index, tuple):
        rest = [item for item in index[1:] if item is not ...]
        whole = all(isinstance(item, slice) and item == slice(None) for item in rest)
        return numbers_in(index[0], table) if index and whole and len(rest) < len(table.entry.spec.shape) else None
    elif isinstance(index, bool | np.bool_) or index is None:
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
        taken = sum(map(_dimensions, items))
        if taken > len(shape):
            raise BadIndexError(f"The tensor has {len(shape)} dimensions, and the index is for {taken}.")
        spare = taken < len(shape)
        at = next((at for at, item in enumerate(items) if _dimensions(item) or (item is ... and spare)), len(items))
        if at == len(items) or items[at] is ...:
            items.insert(at, slice(None))
        width = _dimensions(items[at])
        if width > 1:
            mask = items[at]
            if mask.shape != shape[:width]:
                raise BadIndexError(f"A mask of shape {mask.shape} does not fit a tensor of shape {shape}.")
            items[at : at + 1] = map(np.ascontiguousarray, mask.nonzero())
        rows = row_numbers(items[at], table)
        # Two arrays in an index act together, and may move their dimension to the front.
        arrays = sum(isinstance(item, np.ndarray | bool) for item in items)
        separable = arrays <= 1 and at == 0 and rows.ndim == 1
        if separable or isinstance(items[at], slice):
            items[at] = slice(None)
        else:
            items[at] = np.arange(rows.size).reshape(rows.shape)
        table.layout.split(rows.ravel())  # This checks their range.
        picks = tuple(torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in items)
        return cls(table, rows.ravel(), picks, separable)

    def read(self) -> torch.Tensor:
        """One column of a huge tensor needs room for that column only."""
        table, spec = self.table, self.table.entry.spec
        if not (self.separable and len(self.rows)):
            return self._pick(to_tensor(table.gather(self.rows))).clone(memory_format=torch.contiguous_format)
        picked = Spec((len(self.rows), *self._columns(1).shape[1:]), spec.dtype)
        check_size(picked.nbytes, f"This selection of {table.entry.name!r}")
        out = to_tensor(np.empty(picked.shape, DTYPES[spec.dtype]))
        for start, stop in steps(0, len(self.rows), max(spec.row_bytes, picked.row_bytes)):
            out[start:stop] = self._pick(to_tensor(table.gather(self.rows[start:stop])))
        return out

    def write(self, values: Array) -> None:
        """Each value is sent with its place, which takes more room than it does. So large writes go in blocks."""
        if not (self.separable and len(self.rows)):
            self.table.check_count(len(self.rows))
            columns = self._columns(len(self.rows))
            rows = np.asarray(self.rows[self._places()])
            return self.table.write(rows, broadcast(values, columns.shape), columns=columns)
        columns = self._columns(1)
        values = broadcast(values, (len(self.rows), *columns.shape[1:]))
        for start, stop in steps(0, len(self.rows), 64 * columns.size):
            rows = self.rows[start:stop]
            self.table.write(rows.repeat(columns.size), values[start:stop], columns=np.tile(columns.ravel(), len(rows)))
        return None

    def _columns(self, rows: int) -> Array:
        """For each value that is picked from this many rows, its place in its row."""
        row_shape = self.table.entry.spec.shape[1:]
        return self._pick(_counting(math.prod(row_shape)).view(row_shape).expand(rows, *row_shape)).numpy()

    def _places(self) -> Array:
        """For each value that is picked, the place of its row in `rows`."""
        count, row_shape = len(self.rows), self.table.entry.spec.shape[1:]
        return self._pick(_counting(count).view(count, *[1] * len(row_shape)).expand(count, *row_shape)).numpy()

    def _pick(self, rows: torch.Tensor) -> torch.Tensor:
        with _as_index_errors():
            return rows[self.picks]


def _counting(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _is_wide_mask(index: list[Any]) -> bool:
    inner: Any = index
    while type(inner) is list and inner:
        inner = inner[0]
    return type(inner) is bool and type(index[0]) is list


def _plain(item: Any) -> Any:
    """Every kind of list and array as an array of bool or int64."""
    if item is None or item is ... or isinstance(item, slice | int):
        return item
    array = to_array(item) if isinstance(item, torch.Tensor) else np.asarray(item)
    if array.dtype.kind not in "biu" and (array.size or hasattr(item, "dtype")):
        raise BadIndexError(f"An index must be integers or a mask, but got {item!r:.80}.")
    if array.dtype != bool:
        check_row_count(array.size)
    if array.dtype == np.uint64:
        array = array.clip(None, np.uint64(2**63 - 1))  # So that it stays out of range, and does not wrap round.
    array = array.astype(bool if array.dtype == bool else np.int64, order="C")
    return array if array.ndim else array.item()


def _dimensions(item: Any) -> int:
    """How many of the tensor's dimensions an item of an index is for."""
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


@contextmanager
def _as_index_errors() -> Iterator[None]:
    try:
        yield
    except BadIndexError:
        raise
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise BadIndexError(f"The index does not fit: {error}") from None
