"""Reads an index: by torch's rules between a handle's brackets, and as row numbers in the arguments of its methods."""

from operator import countOf
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.operators import Operators, real
from gpumuster_core.rows.selection import Selection, is_everything, whole_rows
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import as_tensor, to_array
from gpumuster_core.system.warning import warn

_TUPLE_BELOW = 32  # torch takes a list that is shorter than this for a tuple, unless it holds only numbers.
_NUMBERS = frozenset([int, bool, np.bool_, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])
_NESTED = (list, tuple, range, np.ndarray, torch.Tensor, Operators)
_DEEPEST = 64  # No array has more dimensions.


def chosen_by(index: Any, table: Table) -> Array | Selection:
    """The row numbers, if the index chooses whole rows and does nothing else."""
    numbers = _usual_rows(index, table)
    if numbers is not None:
        return numbers
    if isinstance(index, tuple):
        items = tuple(map(_plain, index))
    else:
        items = (_short_list(index) if isinstance(index, list) and len(index) < _TUPLE_BELOW else _plain(index),)
    rows = whole_rows(items, table)
    return Selection.of(items, table) if rows is None else rows


def rows_argument(rows: Any, table: Table) -> Array:
    """The `rows` of a method. Unlike in brackets, uint8 is numbers, and a tuple or a nested list is one index."""
    if type(rows) is list:
        return row_numbers(rows, table)
    if isinstance(rows, torch.Tensor):
        if rows.dtype is torch.int64 and not rows.is_sparse:
            return rows.cpu().numpy(force=True)
        rows = to_array(as_tensor(rows))
    elif isinstance(rows, Operators):
        return rows_argument(real(rows), table)
    numbers = whole_rows((list(rows) if isinstance(rows, tuple) else rows,), table)
    if numbers is None:
        raise BadIndexError(f"This takes whole rows: integers, a slice or a flat mask, and not {rows!r:.80}.")
    return numbers


def _usual_rows(index: Any, table: Table) -> Array | None:
    """A short cut for the indices that most programs use. None for any other."""
    kind = type(index)
    if kind is torch.Tensor and index.dtype is torch.int64 and not index.is_sparse:
        numbers: Array = index.cpu().numpy(force=True)  # `to_array` says why `cpu()` comes first.
        return numbers
    if kind is int or kind is slice or (kind is np.ndarray and index.dtype.kind == "i"):
        return row_numbers(index, table)
    if kind is tuple and len(index) == 2 and is_everything(index[1]) and type(index[0]) is not tuple:
        return _usual_rows(index[0], table) if len(table.entry.spec.shape) > 1 else None
    if not (kind is list and index and type(index[0]) is int):
        return None
    if len(index) >= _TUPLE_BELOW:
        return row_numbers(index, table)
    if countOf(map(type, index), int) < len(index):
        return None
    try:
        return np.fromiter(index, np.int64)  # It is faster than `row_numbers`, by what the check has cost.
    except OverflowError:
        return row_numbers(index, table)


def _short_list(index: list[Any]) -> Any:
    """It is one array of row numbers whatever it holds. That is NumPy's rule, and the one that torch has announced."""
    if any(item is None or item is ... or isinstance(item, slice) for item in index):
        raise BadIndexError("A list in an index holds row numbers. Put slices, None and ... in a tuple: table[a, b].")
    if not any(isinstance(item, _NESTED) for item in index):
        return _plain(index)
    array = _from_list(index, as_numbers=False)
    warn(
        "A list that holds lists, arrays or tensors is one index here, as in NumPy, so table[[a, b]] means the whole "
        "rows a and b. torch still takes it for table[a, b]. Write table[a, b] for single values, or pass one tensor "
        "of row numbers."
    )
    return array


def _plain(item: Any) -> Any:
    """Tensors, handles and lists as arrays. Only torch's uint8 is a mask: NumPy's stays numbers."""
    if type(item) is slice or type(item) is int:
        return item
    item = real(item)
    if isinstance(item, torch.Tensor):
        array = to_array(item if item.dtype is torch.int64 and item.layout is torch.strided else as_tensor(item))
        return _as_mask(array) if item.dtype is torch.uint8 else array
    return _from_list(item, as_numbers=True) if isinstance(item, list | tuple) else item


def _from_list(items: list[Any] | tuple[Any, ...], *, as_numbers: bool) -> Any:
    array = _as_array(_without_tensors(items, as_numbers=as_numbers))
    is_uint8 = isinstance(array, np.ndarray) and array.dtype == np.uint8
    return _as_mask(array) if is_uint8 and _holds_a_tensor(items) else array


def _as_mask(array: Array) -> Array:
    warn(
        "An index of dtype torch.uint8 is a mask, as in torch, where that is deprecated. "
        "Write index.bool() for a mask, or index.long() for row numbers."
    )
    return array.astype(bool)


def _as_array(items: Any) -> Any:
    """A list that is not made of integers is left as it is, so that the error can name the item at fault."""
    try:
        array = np.asarray(items)
    except (ValueError, TypeError, RuntimeError):
        raise BadIndexError(
            "Rows must be integers, and nested lists of them must have equal lengths. "
            "For one index in each dimension, write table[a, b] and not table[[a, b]]."
        ) from None
    if not array.size:
        return array.astype(np.int64)
    return array if array.dtype.kind in "biu" else list(items)


def _without_tensors(item: Any, *, as_numbers: bool, depth: int = 0) -> Any:
    """With `as_numbers`, a tensor with one value counts as a number, as it does where torch converts a list."""
    if isinstance(item, list | tuple):
        if depth > _DEEPEST or _NUMBERS.issuperset(map(type, item)):
            return item
        return [_without_tensors(inner, as_numbers=as_numbers, depth=depth + 1) for inner in item]
    item = real(item)
    if not isinstance(item, torch.Tensor):
        return item
    array = to_array(item if item.layout is torch.strided else as_tensor(item))
    return array.reshape(()) if as_numbers and array.size == 1 else array


def _holds_a_tensor(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_holds_a_tensor, item))
    return isinstance(item, torch.Tensor | Operators)
