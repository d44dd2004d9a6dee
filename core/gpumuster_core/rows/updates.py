"""What one step of a sparse optimizer does to a row and its state. core/compiled/update.c gives the same results."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpumuster_core.serialization.arrays import Spec

Values = Any
"""A NumPy array on a node server, and a torch tensor on a GPU."""

WORKING_DTYPES = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "float64": "float64"}
"""For each dtype of a table that can be trained, that of its gradients, its state and the arithmetic."""


class Rule(enum.IntEnum):
    """Each rule's number is also how many values of state it keeps for each value of the table."""

    SGD = 0
    ADAGRAD = 1
    ADAM = 2


class Update(NamedTuple):
    """All of a step but its rows and gradients. Tables of state are given by generation, and are 0 where there is none.

    Whatever depends on the step count is part of `step_size`. The rates are Adam's `1 - beta1` and `1 - beta2`.
    """

    rule: int
    first_state: int = 0
    second_state: int = 0
    master_weights: int = 0
    step_size: float = 0.0
    eps: float = 0.0
    first_rate: float = 0.0
    second_rate: float = 0.0

    @property
    def states(self) -> list[int]:
        """The rule's own state, and then the master weights if there are any."""
        return [state for state in (self.first_state, self.second_state, self.master_weights) if state]

    @property
    def state_count(self) -> int:
        """How many of `states` are the rule's own."""
        return self.rule

    def fits(self, table: Spec, states: Sequence[Spec]) -> bool:
        working = WORKING_DTYPES.get(table.dtype)
        return (
            working is not None
            and self.rule <= Rule.ADAM
            and (bool(self.first_state), bool(self.second_state)) == (self.rule > 0, self.rule > 1)
            and not (self.master_weights and working == table.dtype)
            and all(state == Spec(table.shape, working) for state in states)
        )


def apply(update: Update, weights: Values, gradients: Values, states: Sequence[Values]) -> None:
    """Change `weights` and `states` in place, with the operations of torch's sparse optimizers in torch's order."""
    move = gradients
    if update.rule == Rule.ADAGRAD:
        (squares,) = states
        squares += gradients * gradients
        move = gradients / (squares**0.5 + update.eps)
    elif update.rule == Rule.ADAM:
        mean, squares = states
        mean += (gradients - mean) * update.first_rate
        squares += (gradients * gradients - squares) * update.second_rate
        move = mean / (squares**0.5 + update.eps)
    weights -= move * update.step_size
