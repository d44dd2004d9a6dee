"""Turns Arrow's columns into rows. Importing this needs pyarrow."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpumuster_core.errors import FileError, InvalidError
from gpumuster_core.rows.conversion import convert_into
from gpumuster_core.rows.io import columns
from gpumuster_core.rows.io.columns import COLUMNS_AT_ONCE, Column
from gpumuster_core.rows.io.source import Key
from gpumuster_core.serialization.arrays import Array, Spec, dtype_name

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_TILE_ROWS = 1 << 14
_PADDING = 16  # Columns that lie a power of two apart push each other out of the cache.
_CHECKED_ROWS = 1 << 14
_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}

Chunks = Callable[[str, int], Iterable[Any]]
"""Takes the name of a column and a number of rows, and gives the column in pieces of about that length."""


@dataclass(frozen=True)
class _Place:
    """Where values come from, for errors: `per_row` of them make up each row from `first_row` on."""

    what: str
    column: str
    first_row: int
    per_row: int = 1

    def refusal(self, position: int, fault: str) -> FileError:
        row = self.first_row + position // self.per_row
        return FileError(f"In {self.what}, row {row} of the column {self.column!r} has {fault}")


def describe(
    what: str, schema: Any, rows: int, key: Key, chunks: Chunks, remedy: str = "say which with key="
) -> tuple[Spec, tuple[str, ...], tuple[int, ...] | None]:
    """The tensor's spec, and the `names` and `lengths` of `Columns`. Lists take their lengths from the first row."""
    untyped = [field.name for field in schema if pa.types.is_null(field.type)]
    if not rows and (key in untyped or (key is None and untyped)):  # As pandas writes empty columns of lists.
        return Spec((0, 0), "float32"), (), None
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    found = [Column(field.name, str(field.type), _holds(field.type), field.name in index) for field in schema]
    chosen, side_by_side = columns.choose(what, found, key, remedy)
    names = tuple(column.name for column in chosen)
    columns.require_unique(what, found, names)  # They are read by name.
    types = [schema.field(name).type for name in names]
    dtype = dtype_name(columns.common_dtype([_numpy_dtype(_innermost(kind)) for kind in types]))
    if side_by_side:
        return Spec((rows, len(names)), dtype), names, None
    lengths = _lengths(types[0], lambda: chunks(names[0], 1) if rows else (), _Place(what, names[0], 0))
    if rows and 0 in lengths:  # No rows will be copied, which is when ragged lists are otherwise found.
        checked = 0
        for chunk in chunks(names[0], _CHECKED_ROWS):
            checked += len(_values(chunk, lengths, _Place(what, names[0], checked)))
    return Spec((rows, *_shaped(np.empty((0, *lengths), bool), types[0]).shape[1:]), dtype), names, lengths


def unpacked_bytes(schema: Any, names: Sequence[str], lengths: Sequence[int]) -> int:
    """The size of these columns' values in a record batch whose arrays have these lengths."""
    wanted, arrays, total = set(names), 0, 0
    for field in schema:
        arrays += _count_arrays(field.type)
        if field.name in wanted:
            total += lengths[arrays - 1] * _numpy_dtype(_innermost(field.type)).itemsize
    return total


def copy_rows(
    what: str, batch: Any, names: tuple[str, ...], lengths: tuple[int, ...] | None, first_row: int, out: Array
) -> None:
    if lengths is not None:
        column = batch.column(names[0])
        return convert_into(out, _shaped(_values(column, lengths, _Place(what, names[0], first_row)), column.type))
    for first in range(0, len(names), COLUMNS_AT_ONCE):
        some = names[first : first + COLUMNS_AT_ONCE]
        found = [_values(batch.column(name), (), _Place(what, name, first_row)) for name in some]
        _side_by_side(found, out[:, first : first + len(some)])
    return None


def rows_of(given: Any) -> tuple[Spec, Callable[[int, int], Array]]:
    """For `put`: a table or one column, from pyarrow or a library that hands over Arrow's memory, like Polars."""
    what, key = f"this {type(given).__name__}", None
    table = pa.table(given) if isinstance(given, pa.Table | pa.RecordBatch) else None
    if table is None:
        column = pa.chunked_array([given] if isinstance(given, pa.Array) else given)
        is_table = pa.types.is_struct(column.type)
        table, key = (
            (pa.Table.from_struct_array(column), None) if is_table else (pa.table({"values": column}), "values")
        )
    spec, names, lengths = describe(
        what, table.schema, len(table), key, lambda name, _: table[name].chunks, "select some first"
    )

    def read(start: int, stop: int) -> Array:
        out, done = spec.with_rows(stop - start).empty(), 0
        for batch in table.select(names).slice(start, stop - start).to_batches() if out.size else []:
            try:
                copy_rows(what, batch, names, lengths, start + done, out[done : done + len(batch)])
            except FileError as error:
                raise InvalidError(str(error)) from None
            done += len(batch)
        return out

    return spec, read


def _side_by_side(found: list[Array], out: Array) -> None:
    """`np.stack`, by way of a tile that stays in the cache."""
    tile = np.empty((len(found), _TILE_ROWS + _PADDING), out.dtype)
    for start in range(0, len(out), _TILE_ROWS):
        rows = out[start : start + _TILE_ROWS]
        for line, column in zip(tile, found, strict=True):
            convert_into(line[: len(rows)], column[start : start + _TILE_ROWS])
        rows[...] = tile[:, : len(rows)].T


def _plain(kind: Any) -> Any:
    """Categories by their values, and tensors by the lists that they are stored as."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    is_tensor = isinstance(kind, pa.BaseExtensionType) and isinstance(kind.storage_type, _LISTS)
    return kind.storage_type if is_tensor else kind


def _innermost(kind: Any) -> Any:
    return _innermost(_plain(kind).value_type) if isinstance(_plain(kind), _LISTS) else _plain(kind)


def _count_arrays(kind: Any) -> int:
    """Of how many arrays a column consists. Its values are in the last."""
    kind = getattr(kind, "storage_type", kind)
    return 1 + sum(_count_arrays(kind.field(number).type) for number in range(kind.num_fields))


def _holds(kind: Any) -> Any:
    inner, types = _innermost(kind), pa.types
    if not (types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner) or types.is_null(inner)):
        return "other"
    return "lists" if isinstance(_plain(kind), _LISTS) else "numbers"


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    """Lists that are all empty have no type. `to_pandas_dtype` would need pandas."""
    return np.dtype(np.float32 if pa.types.is_null(kind) else _FLOATS.get(str(kind), str(kind)))


def _lengths(kind: Any, chunks: Callable[[], Iterable[Any]], place: _Place) -> tuple[int, ...]:
    """Those of the first row. It is read only if the type does not say them."""
    kinds = [_plain(kind)]
    while isinstance(kinds[-1], _LISTS):
        kinds.append(_plain(kinds[-1].value_type))
    fixed = [getattr(kind, "list_size", None) for kind in kinds[:-1]]
    array = next(filter(len, chunks()), None) if None in fixed else None
    if array is None:
        return tuple(length or 0 for length in fixed)
    lengths = []
    for length in fixed:
        array = _without_nulls(array[:1], place).flatten()
        lengths.append(len(array) if length is None else length)
    return tuple(lengths)


def _values(array: Any, lengths: tuple[int, ...], place: _Place) -> Array:
    rows = len(array)
    for length in lengths:
        array = _without_nulls(array, place)
        if not pa.types.is_fixed_size_list(array.type):
            found = _as_numpy(array.value_lengths())
            wrong = np.flatnonzero(found != length)
            if len(wrong):
                fault = f"a list of length {found[wrong[0]]}, and the first row one of {length}. Pad the ragged lists."
                raise place.refusal(int(wrong[0]), fault)
        array, place = array.flatten(), _Place(place.what, place.column, place.first_row, place.per_row * length)
    return _as_numpy(_without_nulls(array, place)).reshape(rows, *lengths)


def _without_nulls(array: Any, place: _Place) -> Any:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    elif isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.null_count:
        first = int(_as_numpy(array.is_null()).argmax())
        raise place.refusal(first, "a null, which is also how pandas stores NaN. Fill the nulls, or drop their rows.")
    return array


def _as_numpy(array: Any) -> Array:
    """`to_numpy` would import pandas, which takes a node server a second."""
    if not len(array):
        return np.empty(0, _numpy_dtype(array.type))
    start, stop = array.offset, array.offset + len(array)
    if pa.types.is_boolean(array.type):
        bits = np.frombuffer(array.buffers()[1], np.uint8)[start // 8 : stop // 8 + 1]
        return np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)].view(bool)
    return np.frombuffer(array.buffers()[1], _numpy_dtype(array.type), stop)[start:]


def _shaped(values: Array, kind: Any) -> Array:
    """A column of tensors stores each as one flat list, and its type has their shape and the order of their axes."""
    shape = getattr(kind, "shape", None)
    if not shape or None in shape or math.prod(shape) != math.prod(values.shape[1:]):
        return values
    order = getattr(kind, "permutation", None) or range(len(shape))
    return values.reshape(len(values), *shape).transpose(0, *(axis + 1 for axis in order))
