"""The gradient that an embedding has collected since the last step."""

import threading
from typing import Any

import numpy as np
import torch

from gpumuster_core.rows.training.sparse import SparseRows, added

_adding = threading.Lock()


class Gradient:
    """Its values are the dense `grad` of a `stand_in`, which has one row for each row that has been looked up.

    The stand-in is what an optimizer lists as its parameter, so torch's own code can unscale and clip the gradient. It
    takes no memory, and is no parameter of the model, so DDP and the model's optimizer never see it. As a
    `Parameter`, it leaves its gradient out of copies, which would otherwise apply it a second time.
    """

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self.stand_in: torch.Tensor = torch.nn.Parameter(
            torch.zeros(0, width, dtype=dtype, device="cpu"), requires_grad=False
        )
        self.has_optimizer = False
        self.lookups = 0
        """How many lookups' gradients it holds."""
        self._numbers = np.empty(0, np.int64)

    @property
    def rows(self) -> SparseRows | None:
        values = self.stand_in.grad
        return None if values is None else SparseRows(self._numbers, values)

    def add(self, rows: SparseRows) -> None:
        with _adding:
            earlier = self.rows
            total = added([rows, earlier]) if earlier else rows
            self.lookups = self.lookups + 1 if earlier else 1
            self.stand_in.grad = None
            self.stand_in.data = total.values.new_zeros(()).expand_as(total.values)
            self._numbers, self.stand_in.grad = total

    def take(self) -> SparseRows | None:
        """It is None afterwards."""
        with _adding:
            rows, self.stand_in.grad = self.rows, None
            self.stand_in.data = self.stand_in.data[:0]  # A deep copy would give each row memory of its own.
        return rows

    def __getstate__(self) -> dict[str, Any]:
        """If the optimizer is copied too, it says so again."""
        return vars(self) | {"has_optimizer": False}
