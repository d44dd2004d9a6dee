"""The gradient of a table, which is zero in all but some rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpumuster_core.rows import recycling
from gpumuster_core.serialization.arrays import DTYPES, Array, dtype_name
from gpumuster_core.serialization.tensors import to_tensor


class SparseRows(NamedTuple):
    """Distinct row numbers in rising order, in host memory, and a row of `values` for each, on any device."""

    numbers: Array
    values: torch.Tensor


class Repeats(NamedTuple):
    """A batch of row numbers. It equals `distinct[places]`, and `distinct` equals the batch at `firsts`."""

    distinct: Array
    places: Array
    firsts: Array
    others: Array
    """The positions in the batch that are not among `firsts`."""

    @classmethod
    def of(cls, numbers: Array) -> "Repeats":
        """`np.unique` would take a stable sort for this, which is several times slower."""
        order = numbers.argsort()
        rising = numbers[order]
        is_first = np.ones(len(numbers), bool)
        np.not_equal(rising[1:], rising[:-1], out=is_first[1:])
        places = np.empty(len(numbers), np.int64)
        places[order] = is_first.cumsum() - 1
        return cls(rising[is_first], places, order[is_first], order[~is_first])

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """For each distinct row, the sum of the batch's `values` for it."""
        sums = empty_rows(len(self.firsts), values.shape[1], values.dtype, values.device)
        torch.index_select(values, 0, as_index(self.firsts, values.device), out=sums)
        if len(self.others):
            repeated = values.index_select(0, as_index(self.others, values.device))
            sums.index_add_(0, as_index(self.places[self.others], values.device), repeated)
        return sums


def empty_rows(count: int, width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = count * width * dtype.itemsize
    if device.type == "cpu" and size in recycling.SIZES:
        return to_tensor(np.ndarray((count, width), DTYPES[dtype_name(dtype)], recycling.block(size)))
    return torch.empty(count, width, dtype=dtype, device=device)


def as_index(numbers: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(numbers).to(device)


def coalesced(numbers: Array, values: torch.Tensor) -> SparseRows:
    repeats = Repeats.of(numbers)
    return SparseRows(repeats.distinct, repeats.sum(values))


def added(terms: Sequence[SparseRows]) -> SparseRows:
    """Their sum, on the device of the first."""
    if len(terms) == 1:
        return terms[0]
    device = terms[0].values.device
    values = torch.cat([term.values.to(device) for term in terms])
    return coalesced(np.concatenate([term.numbers for term in terms]), values)
