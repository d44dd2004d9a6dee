"""Chooses among each node's edges, knowing only how many it has. The work does not grow with a node's degree."""

import numpy as np

from gpumuster_core.serialization.arrays import Array


def choose(degrees: Array, count: int, replace: bool, random: np.random.Generator) -> tuple[Array, Array]:
    """For each chosen edge: its node's position in `degrees`, and its own position among that node's edges.

    The nodes keep their order. A `count` of -1 takes every edge once.
    """
    if replace and count >= 0:
        owners = np.repeat(np.flatnonzero(degrees), count)
        return owners, random.integers(degrees[owners])
    most = int(degrees.max(initial=0))
    count = most if count < 0 else min(count, most)
    taken = np.minimum(degrees, count)
    owners = np.repeat(np.arange(len(degrees)), taken)
    positions = np.arange(len(owners)) - (taken.cumsum() - taken)[owners]  # Right for nodes that give all they have.
    has_many = degrees > 2 * count
    has_few = (degrees > count) & ~has_many
    for which, draw in ((has_few, _by_shuffling), (has_many, _by_redrawing)):
        if count and which.any():
            positions[which[owners]] = draw(degrees[which], count, random).ravel()
    return owners, positions


def _by_shuffling(degrees: Array, count: int, random: np.random.Generator) -> Array:
    """Gives every edge a random key, and takes those with the smallest."""
    width = int(degrees.max())
    keys = random.random((len(degrees), width))
    keys[np.arange(width) >= degrees[:, None]] = np.inf
    return keys.argpartition(count - 1, axis=1)[:, :count]


def _by_redrawing(degrees: Array, count: int, random: np.random.Generator) -> Array:
    """Draws again in place of repeats. That favours no edge, and more than half of the draws succeed."""
    drawn: Array = random.integers(degrees[:, None], size=(len(degrees), count))
    unsettled = np.arange(len(degrees))
    while len(unsettled):
        ordered = np.sort(drawn[unsettled], axis=1)
        rows, columns = np.nonzero(ordered[:, 1:] == ordered[:, :-1])
        ordered[rows, columns] = random.integers(degrees[unsettled[rows]])
        drawn[unsettled] = ordered
        unsettled = unsettled[np.unique(rows)]
    return drawn
