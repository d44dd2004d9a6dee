"""Splits any of torch's indices into the rows that it needs, and an index that picks from just those rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpumuster_core import limits
from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.client.table import Table, check_row_count, check_size, steps
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.writing import fitted
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec
from gpumuster_core.serialization.tensors import to_tensor

_PLACE_BYTES = 32  # What it takes to say where one value is, and to sort by that.
_AT_ONCE_BYTES = 8 << 20  # Up to here, it is not worth saving room.


def whole_rows(items: tuple[Any, ...], table: Table) -> Array | None:
    """The row numbers of an index that chooses whole rows and does nothing else. Otherwise None."""
    first = items[0] if items else ...
    if len(items) > 1:
        slices = [item for item in items[1:] if item is not ...]
        if len(slices) >= len(table.entry.spec.shape) or not all(map(is_everything, slices)):
            return None
        if sum(item is ... for item in items) > 1:
            return None
    if first is None or isinstance(first, bool | np.bool_):
        return None
    if isinstance(first, np.ndarray) and first.dtype == bool and first.ndim != 1:
        return None
    return row_numbers(slice(None) if first is ... else first, table)


@dataclass(frozen=True)
class Selection:
    """`whole[index]` is `whole[rows][picks]`. If `picks` is `separable`, it can be applied to a few rows at a time."""

    table: Table
    rows: Array
    picks: tuple[Any, ...]
    separable: bool

    @classmethod
    def of(cls, index: tuple[Any, ...], table: Table) -> "Selection":
        """From the items of an index, with arrays in the place of tensors."""
        shape = table.entry.spec.shape
        with _as_index_errors():
            items = [_standard(item) for item in index]
        taken = sum(map(_dimensions, items))
        if taken > len(shape):
            raise BadIndexError(f"The tensor has {len(shape)} dimensions, and the index is for {taken}.")
        spare = taken < len(shape)
        ellipses = [at for at, item in enumerate(items) if item is ...]
        if spare and len(ellipses) > 1 and any(item is not ... for item in items[ellipses[1] :]):
            raise BadIndexError("With more than one ... in an index, it is unclear what each stands for. Use one.")
        at = next((at for at, item in enumerate(items) if _dimensions(item) or (item is ... and spare)), len(items))
        if at == len(items) or items[at] is ...:
            items.insert(at, slice(None))
        width = _dimensions(items[at])
        if width > 1:
            mask = items[at]
            if mask.shape != shape[:width]:
                raise BadIndexError(f"A mask of shape {mask.shape} does not fit a tensor of shape {shape}.")
            check_row_count(int(np.count_nonzero(mask)))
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
            whole_bytes = len(self.rows) * spec.row_bytes
            if self._may_be_large():
                count = self._count()
                self._check_size(count)
                if whole_bytes > min(max(count * _PLACE_BYTES, _AT_ONCE_BYTES), limits.RESULT_BYTES):
                    return self._read_by_value()
            return self._pick(to_tensor(table.gather(self.rows))).clone(memory_format=torch.contiguous_format)
        picked = Spec((len(self.rows), *self._columns(1).shape[1:]), spec.dtype)
        self._check_size(math.prod(picked.shape))
        out = to_tensor(np.empty(picked.shape, DTYPES[spec.dtype]))
        for start, stop in steps(0, len(self.rows), max(spec.row_bytes, picked.row_bytes)):
            out[start:stop] = self._pick(to_tensor(table.gather(self.rows[start:stop])))
        return out

    def _read_by_value(self) -> torch.Tensor:
        """For few values from many rows, as with a mask of the tensor's shape. Each row is fetched once, in turn."""
        table, spec = self.table, self.table.entry.spec
        columns = self._columns(len(self.rows))
        rows = table.layout.wrap(self.rows)[self._places().ravel()]
        order = rows.argsort(kind="stable")
        distinct, places = np.unique(rows[order], return_inverse=True)
        within, out = columns.ravel()[order], np.empty(len(rows), DTYPES[spec.dtype])
        if not len(rows):
            table.require_listed()
        for start, stop in steps(0, len(distinct), spec.row_bytes):
            block = table.gather(distinct[start:stop]).reshape(stop - start, -1)
            part = slice(*places.searchsorted([start, stop]))
            out[order[part]] = block[places[part] - start, within[part]]
        return to_tensor(out.reshape(columns.shape))

    def _may_be_large(self) -> bool:
        """A quick bound, which spares `table[3, 2]` the counting. Each array multiplies by its size at most."""
        arrays = math.prod(pick.numel() or 1 for pick in self.picks if isinstance(pick, torch.Tensor))
        return len(self.rows) * self.table.entry.spec.row_bytes * arrays > min(_AT_ONCE_BYTES, limits.RESULT_BYTES)

    def _check_size(self, values: int) -> None:
        entry = self.table.entry
        check_size(values * DTYPES[entry.spec.dtype].itemsize, f"This selection of {entry.name!r}")

    def _count(self) -> int:
        """How many values are picked, found without making room for them."""
        shapes: list[tuple[int, ...]] = []
        one_of_each: list[Any] = []  # The index, with a single place wherever an array has many.
        for pick in self.picks:
            if isinstance(pick, torch.Tensor):
                is_mask = pick.dtype is torch.bool
                shapes.append((int(pick.count_nonzero()),) if is_mask else tuple(pick.shape))
                one_of_each += [slice(1)] * (pick.ndim if is_mask else 1)
            elif isinstance(pick, bool):
                shapes.append((int(pick),))
            else:
                one_of_each.append(pick)
        rows = _counting(1).view(()).expand(len(self.rows), *self.table.entry.spec.shape[1:])
        with _as_index_errors():
            return rows[tuple(one_of_each)].numel() * math.prod(np.broadcast_shapes(*shapes))

    def write(self, values: Array) -> None:
        """Each value is sent with its place, which takes more room than it does. So large writes go in blocks."""
        if not (self.separable and len(self.rows)):
            if self._may_be_large():
                self._check_size(self._count())
            columns = self._columns(len(self.rows))
            rows = np.asarray(self.rows[self._places()])
            return self.table.write(rows, fitted(values, columns.shape), columns=columns)
        columns = self._columns(1)
        values = fitted(values, (len(self.rows), *columns.shape[1:]))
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


def is_everything(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _standard(item: Any) -> Any:
    """Every kind of list and array as an array of bool or int64."""
    if item is None or item is ... or isinstance(item, slice | int):
        return item
    array = np.asarray(item)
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
