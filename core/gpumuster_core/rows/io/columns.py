"""Which columns of a table make up a tensor. The rules are the same for Parquet, Arrow and DataFrames."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpumuster_core import text
from gpumuster_core.errors import InvalidError, NotFoundError
from gpumuster_core.rows.io.source import Key

COLUMNS_AT_ONCE = 16
"""So many columns are turned into rows together. That is a cache line of float32, and faster than 8 or 32."""


@dataclass(frozen=True)
class Column:
    """`type` is as its library names it. `is_index` if pandas has stored a DataFrame's index in it."""

    name: str
    type: str
    holds: Literal["numbers", "lists", "other"]
    is_index: bool = False

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type:.60})"


def choose(what: str, columns: Sequence[Column], key: Key, remedy: str) -> tuple[list[Column], bool]:
    """The columns, and whether they stand side by side in a matrix. Otherwise the one column is the tensor.

    Without a key, no column of numbers is ever left out, and none but the index stays out of a matrix.
    """
    subject = _as_subject(what)
    listing = f"Its columns: {text.some(columns, 50)}."
    if key is None:
        data = [column for column in columns if not column.is_index]
        usable = [column for column in data if column.holds != "other"]
        if not usable:
            raise InvalidError(f"{subject} has no column of numbers, or of lists of numbers. {listing}")
        if len(usable) == 1 and usable[0].holds == "lists":
            return usable, False
        if any(column.holds != "numbers" for column in data):
            raise InvalidError(f"{subject} has columns of different kinds, so {remedy}. {listing}")
        return data, True
    by_name = {column.name: column for column in columns}
    names = [key] if isinstance(key, str) else key
    require_unique(what, columns, names)
    for name in names:
        if name not in by_name:
            raise NotFoundError(f"{subject} has no column {name!r}. {listing}")
        if by_name[name].holds == "other":
            raise InvalidError(f"In {what}, the column {by_name[name]} does not hold numbers. {listing}")
        if by_name[name].holds == "lists" and len(names) > 1:
            raise InvalidError(f"In {what}, the column {name!r} holds lists, so it can be loaded only by itself.")
    chosen = [by_name[name] for name in names]
    return chosen, not isinstance(key, str) and chosen[0].holds == "numbers"


def require_unique(what: str, columns: Sequence[Column], names: Sequence[str]) -> None:
    counts = Counter(column.name for column in columns)
    for name in names:
        if counts[name] > 1:
            raise InvalidError(f"{_as_subject(what)} has {counts[name]} columns named {name!r}. Rename them.")


def _as_subject(what: str) -> str:
    return f"T{what[1:]}" if what.startswith("this ") else what


def common_dtype(dtypes: Sequence[np.dtype[np.generic]]) -> np.dtype[np.generic]:
    """NumPy's. So int64 beside float32 is float64, as in `DataFrame.to_numpy`."""
    return np.result_type(*set(dtypes))
