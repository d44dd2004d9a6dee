"""Adds values to rows on the Python path. core/compiled/addition.c gives the same results."""

import numpy as np

from gpumuster_core.serialization.arrays import DTYPES, Array


def add_at(target: Array, rows: Array, values: Array) -> None:
    """`np.add.at`, several times faster: each round adds to every row once, in the order given."""
    if target.dtype == DTYPES["bfloat16"]:  # It is the upper half of a float32.
        unique, places = np.unique(rows, return_inverse=True)
        sums, terms = (
            (part.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for part in (target[unique], values)
        )
        add_at(sums, places, terms)
        exact = sums.view(np.uint32)
        rounded = np.where(np.isnan(sums), 0x7FC0, (exact + 0x7FFF + (exact >> 16 & 1)) >> 16)  # Ties go to even.
        target.view(np.uint16)[unique] = rounded
        return
    if target.dtype == np.float16:  # Summed in float16, ones would stop adding up at 2,048.
        unique, places = np.unique(rows, return_inverse=True)
        sums = target[unique].astype(np.float32)
        add_at(sums, places, values.astype(np.float32))
        with np.errstate(over="ignore"):
            target[unique] = sums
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
