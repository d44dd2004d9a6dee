"""What `Embedding` and `EmbeddingBag` have in common."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from gpumuster._training.gradient import Gradient
from gpumuster._training.lookup import Lookups
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.tensor import ShardedTensor, Where
from gpumuster_core.rows.training.sparse import Repeats, SparseRows
from gpumuster_core.rows.updates import WORKING_DTYPES
from gpumuster_core.serialization.arrays import dtype_name
from gpumuster_core.serialization.tensors import TORCH_DTYPES
from gpumuster_core.system.warning import warn

_UNSUPPORTED = {
    "max_norm": (None, "It would make a lookup write to the table. Normalize the rows that you get."),
    "norm_type": (2.0, "It belongs to max_norm."),
    "scale_grad_by_freq": (False, "torch does not have it for sparse gradients either."),
    "sparse": (True, "A table's gradients are always sparse."),
}
_MOST_LOOKUPS_WITHOUT_OPTIMIZER = 100


class TableModule(torch.nn.Module):
    """It has no parameters. Its gradient waits here until an optimizer of `gm.optim` takes it."""

    def __init__(self, table: ShardedTensor, padding_idx: int | None, freeze: bool, **torch_arguments: object) -> None:
        super().__init__()
        for name, value in torch_arguments.items():
            only, why = _UNSUPPORTED[name]
            if value != only:
                raise InvalidError(f"{name}={value!r:.80} is not supported. {why}")
        _check_table(table)
        self.num_embeddings, self.embedding_dim = table.shape
        self.padding_idx = None if padding_idx is None else _row(padding_idx, len(table))
        self.freeze = bool(freeze)
        self._working_dtype = TORCH_DTYPES[WORKING_DTYPES[dtype_name(table.dtype)]]
        self._lookups = Lookups(table)
        self._gradient = Gradient(self.embedding_dim, self._working_dtype)

    @property
    def table(self) -> ShardedTensor:
        """The rows."""
        return self._lookups.table

    @property
    def grad(self) -> torch.Tensor | None:
        """A copy of what the next step would take, as a sparse tensor on the CPU. None before a backward pass.

        `clip_grad_norm_` moves all of a table's gradient to the first module that uses the table. If it is collective,
        that module then has the sum of all ranks' gradients, for this rank's range of rows.
        """
        rows = self._gradient.rows
        if rows is None:
            return None
        numbers, values = torch.from_numpy(rows.numbers.copy())[None], rows.values.to("cpu", copy=True)
        return torch.sparse_coo_tensor(
            numbers, values, self.table.shape, device="cpu", check_invariants=False, is_coalesced=True
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, input: torch.Tensor, device: Where = None) -> None:
        """Start to fetch a later batch's rows, and return at once. The next call with equal `input` uses them.

        They may lack the next step of this module's optimizer, but never two: then they are fetched again. So
        prefetch only what will be used before the step after next.

        Args:
            input: The row numbers that the module will be called with.
            device: Where the rows are to go, if not to the device of `input`.

        Raises:
            BadIndexError: A row is out of range, or `input` is not a tensor of integers.

        Example:
            >>> embedding.prefetch(next_ids)
            >>> embedding(ids).sum().backward()
        """
        self._lookups.prefetch(input, device)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `freeze`. The same call on a model does not come here, because it only goes through parameters."""
        self.freeze = not requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradient. With `set_to_none=False`, the next step still counts, as in torch."""
        rows = self._gradient.take()
        if rows and not set_to_none:
            self._gradient.add(SparseRows(rows.numbers[:0], rows.values[:0].clone()))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return (
            f"{self.table.name!r}, {self.num_embeddings}, {self.embedding_dim}{padding}{', freeze=True' * self.freeze}"
        )

    def _tracked(self, rows: torch.Tensor, collect: Callable[[torch.Tensor], None]) -> torch.Tensor:
        """The same rows, whose gradient goes to `collect` if one is wanted."""
        rows = rows.detach()  # autograd forbids some changes in place to a view.
        if self.freeze or not torch.is_grad_enabled():
            return rows
        anchor = torch.empty(0, device=rows.device, requires_grad=True)
        own = rows.clone() if rows.is_inference() else rows
        tracked: torch.Tensor = _Tracked.apply(anchor, lambda: own, collect)  # type: ignore[no-untyped-call]
        return tracked

    def _padding_place(self, repeats: Repeats) -> int | None:
        """Where the padding row is among a batch's distinct rows."""
        if self.padding_idx is None:
            return None
        place = int(repeats.distinct.searchsorted(self.padding_idx))
        return place if place < len(repeats.distinct) and repeats.distinct[place] == self.padding_idx else None

    def _collect(self, repeats: Repeats, values: torch.Tensor) -> None:
        """Takes over the gradient of a batch's distinct rows."""
        numbers = repeats.distinct
        padding = self._padding_place(repeats)
        if padding is not None:
            numbers, values = np.delete(numbers, padding), torch.cat([values[:padding], values[padding + 1 :]])
        self._gradient.add(SparseRows(numbers, values))
        if self._gradient.lookups == _MOST_LOOKUPS_WITHOUT_OPTIMIZER and not self._gradient.has_optimizer:
            warn(
                f"No optimizer takes the gradient of the embedding {self.table.name!r}, so its rows do not learn and "
                "the gradient keeps growing. Give the module to an optimizer of gm.optim, or make it with freeze=True."
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "weight":
                raise
        raise AttributeError(f"This {type(self).__name__} has no weight. Its rows are in its attribute `table`.")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        warn(
            f"A state_dict holds no rows of the table {self.table.name!r}. Save them with optimizer.save(folder), "
            "which also saves their optimizer's state, or alone with table.save(folder)."
        )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **named: Any) -> None:
        weight = prefix + "weight"
        copy = f"Copy them with table[:] = state_dict.pop({weight!r})." if weight in state_dict else ""
        warn(
            f"load_state_dict leaves the rows of the table {self.table.name!r} as they are. "
            + (copy or "Load what optimizer.save has written with optimizer.load(folder).")
        )
        super()._load_from_state_dict(state_dict, prefix, *others, **named)


class _Tracked(torch.autograd.Function):
    """Brings rows into autograd's graph.

    The `anchor` makes the result need a gradient. It is on the rows' device, because a backward pass ends by waiting
    for the CUDA streams of its leaves, and for no others.
    """

    @staticmethod
    def forward(
        context: Any, anchor: torch.Tensor, rows: Callable[[], torch.Tensor], collect: Callable[[torch.Tensor], None]
    ) -> torch.Tensor:
        context.set_materialize_grads(False)
        context.collect = collect
        return rows()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            context.collect(gradient.detach())
        return None, None, None


def _check_table(table: object) -> None:
    if not isinstance(table, ShardedTensor):
        raise InvalidError(
            f"An embedding takes a sharded tensor, and got {table!r:.80}. Make one with put, zeros, load or stitch."
        )
    if table.ndim != 2 or dtype_name(table.dtype) not in WORKING_DTYPES:
        raise InvalidError(
            f"An embedding needs a table with 2 dimensions, of {', '.join(WORKING_DTYPES)}. "
            f"{table.name!r} is {tuple(table.shape)} {table.dtype}."
        )


def _row(padding_idx: Any, rows: int) -> int:
    if not (hasattr(padding_idx, "__index__") and -rows <= operator.index(padding_idx) < rows):
        raise InvalidError(f"padding_idx must be one of the table's {rows:,} rows, but is {padding_idx!r:.80}.")
    return operator.index(padding_idx) % rows
