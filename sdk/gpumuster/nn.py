"""torch's embedding modules, with their rows in a sharded tensor. The optimizers of `gpumuster.optim` train them."""

from functools import partial

import torch

from gpumuster._training.module import TableModule
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.rows.training.sparse import as_index

__all__ = ["Embedding", "EmbeddingBag"]


class Embedding(TableModule):
    """Like `torch.nn.Embedding(sparse=True)`. A call gathers each distinct row once, to the device of its input.

    The rows are no parameter of the model, so `to`, DDP, the model's optimizer and `state_dict` leave them alone. A
    copy of the module uses the same table.

    Args:
        table: A sharded tensor of floats, with 2 dimensions.
        padding_idx: A row that gets no gradient. It keeps the values that it has.
        freeze: Collect no gradient.
        max_norm: Not supported. Neither are other values than the defaults of `norm_type`, `scale_grad_by_freq` and
            `sparse`.

    Attributes:
        num_embeddings: The table's number of rows.
        embedding_dim: Their length.
        padding_idx: As given, counted from the first row.
        freeze: As given. It may be changed.

    Raises:
        InvalidError: The table or an argument is not supported.
        BadIndexError: In a call, a row is negative or out of range.

    Example:
        >>> embedding = gm.nn.Embedding(group.put("words", torch.randn(1000, 16)))
        >>> embedding(torch.tensor([[1, 2, 1]])).shape
        torch.Size([1, 3, 16])
    """

    def __init__(
        self,
        table: ShardedTensor,
        padding_idx: int | None = None,
        *,
        freeze: bool = False,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
    ) -> None:
        super().__init__(
            table,
            padding_idx,
            freeze,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows with these numbers, in shape `(*input.shape, embedding_dim)` and the table's dtype."""
        repeats, rows = self._lookups.fetch(input, spread=True)

        def collect(gradient: torch.Tensor) -> None:
            values = gradient.reshape(len(repeats.places), self.embedding_dim)
            self._collect(repeats, repeats.sum(values.to(self._working_dtype)))

        return self._tracked(rows.view(*input.shape, self.embedding_dim), collect)


class EmbeddingBag(TableModule):
    """Like `torch.nn.EmbeddingBag(sparse=True)`: the sum, mean or maximum of each bag of rows. See `Embedding`.

    Args:
        table: A sharded tensor of floats, with 2 dimensions.
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` also has the end of the last bag.
        padding_idx: A row that counts in no bag, and gets no gradient.
        freeze: Collect no gradient.
        max_norm: Not supported. Neither are other values than the defaults of `norm_type`, `scale_grad_by_freq` and
            `sparse`.

    Attributes:
        mode: As given.
        include_last_offset: As given.

    Raises:
        InvalidError: The table or an argument is not supported.
        BadIndexError: In a call, a row is negative or out of range.

    Example:
        >>> bags = gm.nn.EmbeddingBag(group.put("clicks", torch.randn(1000, 16)), mode="sum")
        >>> bags(torch.tensor([1, 2, 4, 5, 4]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        table: ShardedTensor,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
    ) -> None:
        super().__init__(
            table,
            padding_idx,
            freeze,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )
        if mode not in ("sum", "mean", "max"):
            raise InvalidError(f'mode must be "sum", "mean" or "max", but is {mode!r:.80}.')
        self.mode = mode
        self.include_last_offset = bool(include_last_offset)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One row for each bag, in the table's dtype. The arguments are those of torch's module."""
        repeats, fetched = self._lookups.fetch(input, spread=False)
        # Bags and gradients are summed in float32 at least. Nothing else gets this gradient, so it needs no copy.
        rows = self._tracked(fetched.to(self._working_dtype), partial(self._collect, repeats))
        bags = torch.nn.functional.embedding_bag(
            as_index(repeats.places, rows.device).view(input.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows.dtype),
            include_last_offset=self.include_last_offset,
            padding_idx=self._padding_place(repeats),
        )
        return bags.to(self.table.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
