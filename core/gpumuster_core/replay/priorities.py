"""Draws slots in proportion to their priorities, a whole batch at a time. It does no I/O."""

import numpy as np

from gpumuster_core.errors import InvalidError
from gpumuster_core.replay.layout import Prioritization
from gpumuster_core.serialization.arrays import Array

BYTES_A_SLOT = 36
"""About what `Priorities` takes."""

# Each level costs a few calls of NumPy, whatever its width. So the tree is wide and flat.
_WIDTH, _TOP = 16, 8192

_LEAST_MASS, _MOST_MASS = 1e-150, 1e150  # No item has the mass 0, and no sum or ratio overflows.


def check(priorities: Array, subject: str = "A priority") -> None:
    is_valid = (priorities >= 0) & (priorities < np.inf)
    if not is_valid.all():
        raise InvalidError(
            f"{subject} must be finite and not negative, but one is {priorities[~is_valid][0]}. Nothing has changed."
        )


def depth_for(size: int) -> int:
    """The number of levels in a tree with this many leaves."""
    return 1 if size <= _TOP else 1 + depth_for(-(-size // _WIDTH))


class SumTree:
    """A level's masses lie in groups, and each group is one mass of the level above. The top level is one group.

    A draw chooses within one group of each level, with a random number for each. Sums are always made afresh from
    their parts, so rounding errors do not add up.
    """

    def __init__(self, size: int) -> None:
        self._masses: list[Array] = []  # From the leaves up.
        for _ in range(depth_for(size) - 1):
            size = -(-size // _WIDTH)
            self._masses.append(np.full((size, _WIDTH), 0.0))
        self._masses.append(np.full((1, size), 0.0))
        self._shares = [np.full(level.shape, 0.0) for level in self._masses]  # Running sums, which end with 1.
        self._least = [np.full(level.shape, np.inf) for level in self._masses[1:]]  # The least leaf below each mass.
        self._least_of_all = np.inf

    def set(self, leaves: Array, masses: Array) -> None:
        """A leaf with the mass 0 is never drawn. Of two masses for one leaf, the later counts."""
        if not len(leaves):
            return
        self._masses[0].put(leaves, masses)
        changed = leaves
        for height, level in enumerate(self._masses):
            changed = np.unique(changed // level.shape[1])
            groups = level.take(changed, 0)
            sums = groups.cumsum(1)
            self._shares[height][changed] = sums / np.maximum(sums[:, -1:], _LEAST_MASS)
            least = self._least[height - 1].take(changed, 0) if height else np.where(groups > 0, groups, np.inf)
            if level is self._masses[-1]:
                self._least_of_all = least.min()
            else:
                self._masses[height + 1].put(changed, sums[:, -1])
                self._least[height].put(changed, least.min(1))

    def draw(self, uniforms: Array) -> tuple[Array, Array]:
        """Leaves, and their masses as multiples of the least one. Some leaf must have a mass.

        `uniforms` are in [0, 1), with a row for each level and a column for each leaf that is to be drawn.
        """
        chosen = self._shares[-1][0].searchsorted(uniforms[-1], "right")
        for height in reversed(range(len(self._shares) - 1)):
            within = (self._shares[height].take(chosen, 0) > uniforms[height, :, None]).argmax(1)
            chosen = chosen * _WIDTH + within
        return chosen, self._masses[0].take(chosen) / self._least_of_all


class Priorities:
    """The priority and the generation of the item in each slot. Slots from `length` on are never drawn."""

    def __init__(self, capacity: int, prioritization: Prioritization) -> None:
        self.alpha = prioritization.alpha
        self.most = 1.0
        """The highest priority so far. As in TorchRL, an item that comes without one gets this."""
        self.values = np.full(capacity, 0.0)
        self.generations = np.full(capacity, -1, np.int64)
        self._eps = prioritization.eps
        self._tree = SumTree(capacity)
        self.draw = self._tree.draw

    def set(self, slots: Array, values: Array | None, length: int) -> None:
        if values is not None:
            self.most = float(values.max(initial=self.most))
        self.values[slots] = self.most if values is None else values
        self._weigh(slots, length)

    def reweigh(self, stop: int, length: int) -> None:
        """The slots below `stop`, after alpha or the length has changed."""
        step = 1 << 20
        for start in range(0, stop, step):
            self._weigh(np.arange(start, min(start + step, stop)), length)

    def _weigh(self, slots: Array, length: int) -> None:
        with np.errstate(over="ignore", under="ignore"):
            masses = ((self.values.take(slots) + self._eps) ** self.alpha).clip(_LEAST_MASS, _MOST_MASS)
        self._tree.set(slots, np.where(slots < length, masses, 0))
