"""The ranks that step together. Each becomes the owner of a range of rows, and gets all ranks' gradients for those."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist

from gpumuster_core import text
from gpumuster_core.errors import MismatchError, RankError, StateError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.device import own_stores
from gpumuster_core.rows.layout import split_evenly
from gpumuster_core.rows.training.sparse import SparseRows, as_index, coalesced
from gpumuster_core.rows.updates import WORKING_DTYPES
from gpumuster_core.serialization.tensors import TORCH_DTYPES, to_array


class Trainers:
    """The ranks of the default process group, which need not be those that hold the tables. All make the same calls."""

    def __init__(self, group: str) -> None:
        if not dist.is_initialized():
            raise StateError(
                "An optimizer with collective=True steps with the ranks of its process group, and this process has "
                "none. Use it inside group.run() or a torchrun job, or leave out collective=True."
            )
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._wire = torch.device("cpu")  # gloo would copy a GPU's tensors there anyway.
        if "cuda:nccl" in dist.get_backend_config() and torch.cuda.is_available():
            store = own_stores.get(group)
            self._wire = store.device if store and store.device else torch.device("cuda", torch.cuda.current_device())

    def share(self, work: Callable[[], Sequence[float]], length: int) -> list[list[float]]:
        """Each rank's `length` numbers. If `work` fails on any rank, all raise, so that none is left waiting."""
        failure, own = None, [0.0] * (1 + length)
        try:
            own = [1.0, *work()]
        except Exception as error:
            failure = error
        sent = torch.tensor([own] * self.count, dtype=torch.float64, device=self._wire)
        heard = torch.zeros_like(sent)  # Zeros stand for failure, and an aborted NCCL collective leaves them so.
        dist.all_to_all_single(heard, sent)
        shared: list[list[float]] = heard.cpu().tolist()
        if failure:
            raise failure
        failed = [rank for rank, numbers in enumerate(shared) if numbers[0] != 1]
        if failed:
            raise RankError(
                f"The collective step lost a peer: it failed on {text.numbered('rank', failed)}.", failed[0]
            )
        return [numbers[1:] for numbers in shared]

    def run_everywhere(self, work: Callable[[], None]) -> None:
        """Return when all ranks have done their `work`. If it fails on any, all raise."""

        def with_nothing_to_share() -> Sequence[float]:
            work()
            return ()

        self.share(with_nothing_to_share, 0)

    def exchange(self, table: Table, gradient: SparseRows | None) -> SparseRows | None:
        """The sum of all ranks' gradients, for the rows that this rank owns. None if no rank has a gradient."""
        shard_rows = table.entry.shard_rows
        owned = shard_rows if len(shard_rows) == self.count else split_evenly(sum(shard_rows), self.count)
        dtype, width = TORCH_DTYPES[WORKING_DTYPES[table.entry.spec.dtype]], table.entry.spec.shape[1]
        numbers, values = gradient or (np.empty(0, np.int64), torch.empty(0, width, dtype=dtype, device="cpu"))
        giving = np.diff(numbers.searchsorted(np.cumsum(owned)), prepend=0).tolist()
        told = torch.tensor(giving if gradient else [-1] * self.count, device=self._wire)
        heard = torch.zeros_like(told)
        dist.all_to_all_single(heard, told)
        counts = heard.cpu().tolist()
        if max(counts) < 0:
            return None
        getting = [max(count, 0) for count in counts]
        own_numbers, own_values = told.new_zeros(sum(getting)), told.new_zeros(sum(getting), width, dtype=dtype)
        dist.all_to_all_single(own_numbers, as_index(numbers, self._wire), getting, giving)
        dist.all_to_all_single(own_values, values.to(self._wire).contiguous(), getting, giving)
        return coalesced(to_array(own_numbers), own_values)


def require_agreement(marks: Sequence[float]) -> None:
    others = [rank for rank, mark in enumerate(marks) if mark != marks[0]]
    if others:
        raise MismatchError(
            f"The optimizer of {text.numbered('rank', others)} differs from that of rank 0 in its tables or in a "
            "setting such as lr, or not all have called load, or one is clipping while another steps. "
            "With collective=True, all must do the same."
        )
