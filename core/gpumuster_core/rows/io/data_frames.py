"""Turns pandas' DataFrames and Series into rows, without pyarrow. The index is left out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.io import columns
from gpumuster_core.rows.io.columns import Column
from gpumuster_core.serialization.arrays import Array, Spec, dtype_name

_NUMBERS = "biufc"  # NumPy's kinds of dtype.


def rows_of(given: Any) -> tuple[Spec, Callable[[int, int], Array]]:
    what = f"this {type(given).__name__}"
    frame = given.to_frame() if given.ndim == 1 else given
    series = [_typed(frame.iloc[:, place]) for place in range(frame.shape[1])]
    found = [Column(str(one.name), str(one.dtype), _holds(one)) for one in series]
    chosen, side_by_side = columns.choose(what, found, None, "select some first, as in frame[['a', 'b']]")
    series = series if side_by_side else [series[found.index(chosen[0])]]
    for one in series:
        # In NumPy's own floats, NaN is a value like any other.
        if not (isinstance(one.dtype, np.dtype) and one.dtype.kind in _NUMBERS) and one.isna().any():
            raise _refusal(what, one, int(one.isna().to_numpy().argmax()), "a null. Fill the nulls, or drop their rows")
    if not side_by_side:
        return _rows_of_lists(what, series[0])
    arrays = [np.asarray(one) for one in series]
    for one, array in zip(series, arrays, strict=True):
        if array.dtype.kind not in _NUMBERS:
            odd = (row for row, cell in enumerate(array) if not isinstance(cell, int | float | np.number))
            raise _refusal(what, one, next(odd, 0), "a value that does not fit with the other numbers")
    dtype = dtype_name(columns.common_dtype([array.dtype for array in arrays]))
    if given.ndim == 1:
        return Spec.of(arrays[0]), lambda start, stop: arrays[0][start:stop]
    return Spec((len(frame), len(arrays)), dtype), lambda a, b: np.stack([array[a:b] for array in arrays], 1)


def _typed(series: Any) -> Any:
    """Numbers may be kept as objects. None among them must not turn into NaN."""
    return series.infer_objects() if series.dtype == object and not series.isna().any() else series


def _holds(series: Any) -> Any:
    dtype = getattr(series.dtype, "categories", series).dtype
    if dtype.kind in _NUMBERS:
        return "numbers"
    first = inner = next(iter(series.dropna()), "")
    while _is_list(inner) and len(inner):
        inner = inner[0]
    if not (inner is None or _is_list(inner) or _as_array(inner).dtype.kind in _NUMBERS):
        return "other"
    return "lists" if _is_list(first) else "numbers"


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _rows_of_lists(what: str, series: Any) -> tuple[Spec, Callable[[int, int], Array]]:
    """All rows are checked first, since the last may be the one that needs a wider dtype."""
    cells, shape, dtypes = series.array, None, set()
    for row, cell in enumerate(cells):
        try:
            values = _as_array(cell)
        except InvalidError:
            raise
        except (ValueError, TypeError):
            raise _refusal(what, series, row, "lists of different lengths. Pad the ragged lists") from None
        if values.dtype.kind not in _NUMBERS:
            raise _refusal(what, series, row, "a null, or something else that is not a number")
        shape = values.shape if shape is None else shape
        if values.shape != shape:
            raise _refusal(what, series, row, f"the shape {values.shape}, and the first {shape}. Pad the ragged lists")
        dtypes.add(values.dtype)
    spec = Spec((len(cells), *(shape or ())), dtype_name(columns.common_dtype(list(dtypes))))
    return spec, lambda start, stop: np.array(list(map(_as_array, cells[start:stop])), spec.dtype)


def _as_array(cell: Any) -> Array:
    """Nested lists come back from Parquet as arrays of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim:
        return np.array([_as_array(inner) for inner in cell])
    if not hasattr(cell, "detach"):
        return np.asarray(cell)
    try:
        return np.asarray(cell.detach().cpu())
    except TypeError:
        raise InvalidError(f"A DataFrame cannot hand over {cell.dtype}. Pass torch.stack(list(column)).") from None


def _refusal(what: str, series: Any, row: int, fault: str) -> InvalidError:
    return InvalidError(f"In {what}, row {row} of the column {str(series.name)!r} has {fault}.")
