"""Turns whatever was given as rows into int64 row numbers."""

import operator
from typing import Any

import numpy as np

from gpumuster_core import limits
from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.client.table import Table, check_row_count
from gpumuster_core.serialization.arrays import Array

_INT64 = np.dtype(np.int64)


def row_numbers(index: Any, table: Table) -> Array:
    """From an integer, a slice, a range, nested lists, an array or a mask. The range is checked later."""
    rows = table.layout.rows
    if isinstance(index, slice):
        index = _slice_as_range(index, rows)
    if isinstance(index, range):
        if index:
            table.layout.check_range(index[0], index[-1])
        check_row_count(len(index))
        return np.arange(index.start, index.stop, index.step, dtype=np.int64)
    try:
        numbers = np.asarray(index)
    except (ValueError, TypeError, RuntimeError):
        raise BadIndexError("Rows must be integers, and nested lists of them must have equal lengths.") from None
    if numbers.ndim > limits.DIMENSIONS:
        raise BadIndexError(f"An index has {limits.DIMENSIONS} dimensions at most, not {numbers.ndim}.")
    if numbers.dtype == _INT64:
        return numbers
    if numbers.dtype.kind == "b":
        if numbers.shape != (rows,):
            raise BadIndexError(f"A mask needs one value for each of the {rows} rows, but has shape {numbers.shape}.")
        check_row_count(int(np.count_nonzero(numbers)))
        return np.flatnonzero(numbers)
    if numbers.dtype.kind in "iu" or (not numbers.size and isinstance(index, list | tuple)):
        check_row_count(numbers.size)
        largest = int(numbers.max()) if numbers.size else -1
        if largest >= rows:
            raise table.layout.out_of_range(largest)  # Before the conversion wraps it round.
        return numbers.astype(_INT64)
    for item in np.asarray(index, object).flat:
        if not isinstance(item, int):
            raise BadIndexError(f"Rows must be integers, but got {item!r:.80}. Convert them first.")
        table.layout.check_range(item)
    raise BadIndexError(f"Rows must be integers, but got {numbers.dtype}. Convert them first.")


def _slice_as_range(index: slice, rows: int) -> range:
    try:
        if index.step is not None and operator.index(index.step) <= 0:
            raise BadIndexError(f"The step of a slice must be positive, as in torch, but is {index.step}.")
        return range(*index.indices(rows))
    except TypeError:
        raise BadIndexError(f"A slice of rows takes integers, but got {index}.") from None
