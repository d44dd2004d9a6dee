"""Turns whatever is given to `put` into rows."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import Error, InvalidError, MismatchError
from gpumuster_core.rows.conversion import check_convertible
from gpumuster_core.rows.io import data_frames
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec, dtype_name
from gpumuster_core.serialization.tensors import TORCH_DTYPES, as_tensor, to_array


@dataclass(frozen=True)
class Values:
    """`read` returns rows `start` to `stop`."""

    spec: Spec
    read: Callable[[int, int], Array]


def are_batches(given: Any) -> bool:
    """An iterator, or something that can only be iterated over, such as a DataLoader."""
    if isinstance(given, Iterator | torch.utils.data.IterableDataset):
        return True
    return isinstance(given, Iterable) and not isinstance(given, Set) and not hasattr(given, "__getitem__")


def values_of(given: Any, dtype: str | None) -> Values:
    """They are converted a few rows at a time, since they may be a mapped file or larger than this machine."""
    stored, read = _stored(given, dtype)
    spec = Spec(stored.shape, dtype or stored.dtype)
    check_convertible(stored.dtype, spec.dtype, f"This {type(given).__name__}")
    return Values(spec, lambda start, stop: to_array(as_tensor(read(start, stop)).to(TORCH_DTYPES[spec.dtype])))


def batches_of(given: Iterable[Any], dtype: str | None) -> Iterator[Array]:
    """All have the dtype of the first, and rows of the same shape."""
    first: tuple[int, Spec] | None = None
    first_columns = None
    for number, batch in _with_rows(given):
        try:
            if isinstance(batch, list | tuple) and any(getattr(item, "ndim", 0) for item in batch):
                raise InvalidError(
                    f"It is a {type(batch).__name__} of tensors, as a DataLoader gives for features and labels. "
                    "Choose one, as in (batch[0] for batch in batches). If they are rows, stack them."
                )
            values = values_of(batch, dtype)
            if not values.spec.shape:
                raise InvalidError("It is a scalar, and batches are joined by rows. Give it a dimension.")
            columns = _column_names(batch)
            if columns and first_columns and columns != first_columns:
                raise InvalidError(f"It has the columns {columns}, and earlier ones have {first_columns}.")
            first_columns = first_columns or columns
            rows = values.read(0, values.spec.rows)
        except Error as error:
            raise Error.from_problem(error.to_problem() | {"detail": f"Batch {number}: {error}"}) from None
        first = first or (number, values.spec)
        _require_agreement(number, values.spec, *first)
        yield rows


def _with_rows(batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Numbered. An empty batch may not know the shape or dtype of its rows, so it counts only if there is no other."""
    has_rows, first_empty = False, None
    for number, batch in enumerate(batches):
        if isinstance(batch, Sized) and getattr(batch, "ndim", None) != 0 and not len(batch):
            first_empty = first_empty or (number, batch)
        else:
            has_rows = True
            yield number, batch
    if first_empty and not has_rows:
        yield first_empty


def _require_agreement(number: int, spec: Spec, first_number: int, first: Spec) -> None:
    if spec.with_rows(first.rows) != first:
        same_rows = spec.shape[1:] == first.shape[1:]
        remedy = "Pass dtype= to convert them." if same_rows else "They must agree in shape after dimension 0."
        raise MismatchError(f"Batch {number} is {spec}, but batch {first_number} is {first}. {remedy}")


def _stored(given: Any, wanted: str | None) -> tuple[Spec, Callable[[int, int], Any]]:
    if isinstance(given, str | bytes) or hasattr(given, "__fspath__"):
        raise InvalidError(f"put takes values, and {given!r:.80} looks like a path. Use load for a file.")
    if isinstance(given, Mapping):
        raise InvalidError(f"put takes one tensor, and this is a dictionary with the keys {list(given)!r:.200}.")
    if _is_a(given, "pandas", "DataFrame", "Series"):
        return data_frames.rows_of(given)
    if hasattr(given, "__arrow_c_stream__") or _is_a(given, "pyarrow", "Array"):
        from gpumuster_core.rows.io import arrow_columns

        return arrow_columns.rows_of(given)
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise InvalidError(f"Row {np.argwhere(np.atleast_1d(given.mask))[0, 0]} is masked. Call .filled() first.")
    if isinstance(given, np.ndarray) and given.dtype.names and given.dtype not in DTYPES.values():
        raise InvalidError(f"This array is structured, with the fields {given.dtype.names}. Pass one: array[field].")
    # Such as an HDF5 dataset or a Zarr array, which read the rows that a slice asks for.
    is_array = isinstance(getattr(given, "dtype", None), np.dtype) and hasattr(given, "shape")
    if not (isinstance(given, torch.Tensor | ShardedTensor) or is_array) or hasattr(given, "nnz"):
        # Python's numbers go straight to the dtype. By way of float32 they would lose digits.
        given = as_tensor(given, TORCH_DTYPES[wanted] if wanted else None)
    if isinstance(given, torch.Tensor):
        tensor = as_tensor(given)
        return Spec(tuple(tensor.shape), dtype_name(tensor.dtype)), lambda start, stop: tensor[start:stop]
    return Spec(tuple(given.shape), dtype_name(given.dtype)), lambda start, stop: given[start:stop]


def _column_names(batch: Any) -> list[str] | None:
    if _is_a(batch, "pandas", "DataFrame"):
        return list(map(str, batch.columns))
    return list(batch.schema.names) if _is_a(batch, "pyarrow", "Table", "RecordBatch") else None


def _is_a(given: Any, library: str, *classes: str) -> bool:
    """Without importing the library, which the user has done if it is."""
    module = sys.modules.get(library)
    return module is not None and isinstance(given, tuple(getattr(module, name) for name in classes))
