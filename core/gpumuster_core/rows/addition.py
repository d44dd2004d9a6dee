"""Adds values to rows on the Python path. core/compiled/addition.c gives the same results."""

import numpy as np

from gpumuster_core.rows.halves import HALVES, rounded, widened
from gpumuster_core.serialization.arrays import Array


def add_at(target: Array, rows: Array, values: Array) -> None:
    """`np.add.at`, several times faster: each round adds to every row once, in the order given."""
    if target.dtype in HALVES:  # Summed in float16, ones would stop adding up at 2,048.
        unique, places = np.unique(rows, return_inverse=True)
        sums = widened(target[unique])
        add_at(sums, places, widened(values))
        target[unique] = rounded(sums, target.dtype)
        return
    left = np.arange(len(rows))
    with np.errstate(all="ignore"):
        while len(left):
            unique, first = np.unique(rows[left], return_index=True)
            if len(unique) * 16 < len(left):
                np.add.at(target, rows[left], values[left])
                return
            target[unique] += values[left[first]]
            left = np.delete(left, first)
