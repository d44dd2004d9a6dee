"""The handle to a sharded tensor that users hold."""

from typing import Any

import torch

from gpumuster_core import text
from gpumuster_core.arrays import Array
from gpumuster_core.errors import BadIndexError, MismatchError, StateError
from gpumuster_core.models import Shard
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.table import Table
from gpumuster_core.tensors import TORCH_DTYPES, as_tensor, to_array, to_tensor

own_ranks: dict[str, int] = {}
"""The rank that this process has in a group, by the group's id."""


class ShardedTensor:
    """A tensor whose rows are spread over the ranks of a group. Any process can index it, without the others' help.

    >>> table = group.put("table", torch.rand(80, 5))
    >>> table[[0, 20, 30]].shape
    torch.Size([3, 5])
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.name = table.entry.name
        self.shape = torch.Size(table.entry.spec.shape)
        self.dtype = TORCH_DTYPES[table.entry.spec.dtype]

    @property
    def shards(self) -> tuple[Shard, ...]:
        """Which rows each rank owns."""
        return self._table.info.shards

    @property
    def local(self) -> torch.Tensor:
        """This rank's shard, without a copy. Readers are not warned of writes to it: fence those with a barrier."""
        rank = own_ranks.get(self._table.link.access.group)
        if rank is None:
            raise StateError(f"Only the ranks of its group have a shard of {self.name!r}. From here, index it instead.")
        return to_tensor(self._table.shard(rank))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return to_tensor(self._table.gather(self._numbers(rows)))

    def gather(
        self, rows: Any, out: torch.Tensor | None = None, device: torch.device | str | int | None = None
    ) -> torch.Tensor:
        """The given rows, in memory of the caller's own: in `out` if that is given, else on `device`."""
        numbers = self._numbers(rows)
        if out is None:
            return to_tensor(self._table.gather(numbers)).to(device or "cpu")
        shape = (*numbers.shape, *self.shape[1:])
        if out.shape != shape or out.dtype != self.dtype:
            raise MismatchError(f"out must be {shape} {self.dtype}, but is {tuple(out.shape)} {out.dtype}.")
        return out.copy_(to_tensor(self._table.gather(numbers)))

    def __setitem__(self, rows: Any, values: Any) -> None:
        numbers = self._numbers(rows)
        self._table.write(numbers, self._values(numbers, values))

    def _numbers(self, rows: Any) -> Array:
        if isinstance(rows, torch.Tensor):
            if rows.dtype is torch.int64:
                return rows.numpy(force=True)
            rows = to_array(rows)
        elif isinstance(rows, tuple):
            raise BadIndexError("Give the rows as a list, and index the result for further dimensions.")
        return row_numbers(rows, self._table)

    def _values(self, numbers: Array, values: Any) -> Array:
        shape = (*numbers.shape, *self.shape[1:])
        given = as_tensor(values)
        try:
            return to_array(given.to("cpu", self.dtype).broadcast_to(shape))
        except RuntimeError:
            raise MismatchError(f"Values of shape {tuple(given.shape)} do not fit rows of shape {shape}.") from None

    def __repr__(self) -> str:
        access = self._table.link.access
        return (
            f"<ShardedTensor {self.name!r} {tuple(self.shape)} {self.dtype}, {text.size(self._table.entry.spec.nbytes)}"
            f" in {text.count(len(access.rank_nodes), 'shard')} on {text.count(len(access.nodes), 'node')}>"
        )
