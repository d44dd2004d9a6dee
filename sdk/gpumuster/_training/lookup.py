"""Fetches the distinct rows of a batch, now or ahead of time."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import BadIndexError
from gpumuster_core.rows.tensor import ShardedTensor, Where
from gpumuster_core.rows.training.sparse import Repeats, as_index, empty_rows
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import to_array

_MOST_AHEAD = 16


@dataclass(eq=False)
class _Ahead:
    numbers: Array
    repeats: Repeats
    rows: Future[torch.Tensor]
    has_missed_a_step: bool = False


class Lookups:
    """One embedding's way to its table."""

    def __init__(self, table: ShardedTensor) -> None:
        self.table = table
        self._ahead: list[_Ahead] = []

    def fetch(self, ids: torch.Tensor, *, spread: bool) -> tuple[Repeats, torch.Tensor]:
        """The distinct rows, or with `spread` a row for each of `ids`, on their device."""
        numbers = _numbers(ids)
        ahead = next((ahead for ahead in self._ahead if np.array_equal(ahead.numbers, numbers)), None)
        repeats = ahead.repeats if ahead else self._checked(numbers)
        if ahead:
            self._ahead.remove(ahead)
            rows = ahead.rows.result().to(ids.device)
        elif spread and ids.is_cpu:
            return repeats, self._gather_into_place(numbers, repeats)
        else:
            rows = self.table.gather(torch.from_numpy(repeats.distinct), device=ids.device)
        return repeats, rows.index_select(0, as_index(repeats.places, ids.device)) if spread else rows

    def _gather_into_place(self, numbers: Array, repeats: Repeats) -> torch.Tensor:
        """Gathers the distinct rows into the start of the result, where most are in place and need no second copy.

        Those whose place is further on are gathered into the gaps that repeats leave, and then moved.
        """
        count, cpu = len(repeats.distinct), torch.device("cpu")
        gaps, late = repeats.others[repeats.others < count], repeats.firsts >= count
        slots, wanted = repeats.firsts.copy(), numbers[:count].copy()
        slots[late], wanted[gaps] = gaps, repeats.distinct[late]
        rows = empty_rows(len(numbers), self.table.shape[1], self.table.dtype, cpu)
        self.table.gather(wanted, out=rows[:count])
        if count < len(numbers):
            torch.index_select(rows[:count], 0, as_index(slots[repeats.places[count:]], cpu), out=rows[count:])
            rows.index_copy_(0, as_index(gaps, cpu), rows.index_select(0, as_index(slots[repeats.places[gaps]], cpu)))
        return rows

    def prefetch(self, ids: torch.Tensor, device: Where) -> None:
        numbers = _numbers(ids)
        repeats = self._checked(numbers)
        rows = self.table.gather_future(repeats.distinct, device=ids.device if device is None else device)
        self._ahead = [*self._ahead, _Ahead(numbers, repeats, rows)][-_MOST_AHEAD:]

    def note_step(self) -> None:
        """Rows that would miss a second step are fetched again when they are needed."""
        self._ahead = [ahead for ahead in self._ahead if not ahead.has_missed_a_step]
        for ahead in self._ahead:
            ahead.has_missed_a_step = True

    def forget(self) -> None:
        self._ahead = []

    def _checked(self, numbers: Array) -> Repeats:
        repeats, rows = Repeats.of(numbers), len(self.table)
        for row in repeats.distinct[[0, -1]].tolist() if len(numbers) else ():
            if not 0 <= row < rows:
                raise BadIndexError(
                    f"Index {row} is out of range for the embedding {self.table.name!r}, which has {rows:,} rows. "
                    "As in torch, an embedding takes no negative index."
                )
        return repeats

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookups, (self.table,)


def _numbers(ids: torch.Tensor) -> Array:
    """A flat copy, since the caller's may change while they are in use."""
    is_tensor = isinstance(ids, torch.Tensor)
    if not is_tensor or ids.dtype not in (torch.int64, torch.int32) or ids.is_nested or ids.layout != torch.strided:
        given = f"a tensor of {ids.dtype}" if is_tensor else f"a {type(ids).__name__}"
        raise BadIndexError(f"An embedding takes a dense tensor of int64 or int32 that is not nested, and got {given}.")
    return to_array(ids).ravel().astype(np.int64)
