"""Where a replay buffer's items lie. Each is one row of bytes, so a reader never sees a part of one.

    generation: int64 | the values of each field, in the order of the sorted keys ...

An item's generation is a number that no other item of the buffer has had.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.serialization.arrays import Array, Spec
from gpumuster_core.serialization.specs import Field

HEADER_BYTES = 8

_COUNTS = Spec((1, 3), "int64")
_UNLISTED = 1 << 52  # `names.new_generation` gives no listed tensor a generation above this.


@dataclass(frozen=True)
class Level:
    """One of the nested dictionaries of an item, with its batch size. The outermost has the empty key."""

    key: tuple[str, ...]
    batch_size: tuple[int, ...]


@dataclass(frozen=True)
class Prioritization:
    """An item is drawn in proportion to `(priority + eps) ** alpha`."""

    alpha: float
    eps: float


@dataclass(frozen=True)
class Description:
    """What is fixed when a buffer is made."""

    capacity: int
    fields: tuple[Field, ...]
    levels: tuple[Level, ...]
    prioritization: Prioritization | None

    @property
    def spec(self) -> Spec:
        return Spec((self.capacity, HEADER_BYTES + sum(field.spec.nbytes for field in self.fields)), "uint8")

    def columns(self) -> dict[tuple[str, ...], slice]:
        """Each field's bytes in a row."""
        fields = sorted(self.fields, key=lambda field: field.key)
        starts = accumulate((field.spec.nbytes for field in fields), initial=HEADER_BYTES)
        return {field.key: slice(at, at + field.spec.nbytes) for field, at in zip(fields, starts, strict=False)}


class Slots:
    """A buffer's rows by slot. Slots are dealt out to the shards in turn, so a young buffer uses all nodes too."""

    def __init__(self, link: Link, entry: TensorEntry) -> None:
        self.table = Table(link, entry)
        self.capacity, self.row_bytes = entry.spec.shape
        self._starts = np.array([shard.start for shard in self.table.layout.shards], np.int64)

    @cached_property
    def counts(self) -> Table:
        """The length, the cursor and the write count. The first node keeps them in a row that no directory lists."""
        link, entry = self.table.link, self.table.entry
        return Table(
            link, TensorEntry(entry.name, entry.generation + _UNLISTED, _COUNTS, create.on_first_node(link, 1))
        )

    def following(self, first: int, count: int) -> Array:
        return np.arange(first, first + count, dtype=np.int64) % self.capacity

    def read(self, slots: Array) -> Array:
        return self.table.gather(self._rows(slots))

    def write(self, slots: Array, rows: Array) -> None:
        self.table.write(self._rows(slots), rows)

    def _rows(self, slots: Array) -> Array:
        turns, shards = np.divmod(slots, len(self._starts))
        rows: Array = self._starts.take(shards) + turns
        return rows


def header(rows: Array, dtype: type = np.int64) -> Array:
    """The first eight bytes of each row, as a view."""
    return rows[:, :HEADER_BYTES].view(dtype)[:, 0]
