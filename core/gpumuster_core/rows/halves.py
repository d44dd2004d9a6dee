"""The 16-bit floats to float32 and back, without torch. core/compiled/halves.h gives the same results."""

from typing import Any

import numpy as np

from gpumuster_core.serialization.arrays import DTYPES, Array

HALVES = (DTYPES["float16"], DTYPES["bfloat16"])


def widened(halves: Array) -> Array:
    if halves.dtype == np.float16:
        return halves.astype(np.float32)
    return (halves.view(np.uint16).astype(np.uint32) << 16).view(np.float32)  # A bfloat16 is its upper half.


def rounded(values: Array, half: np.dtype[Any]) -> Array:
    """Ties go to even."""
    if half == np.float16:
        with np.errstate(over="ignore"):
            return values.astype(np.float16)
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(half)
