"""Memory for large results. Fresh pages cost as much as a gather, so blocks that nobody uses are used again."""

import sys
import threading
from collections import deque

import numpy as np

from gpumuster_core.serialization.arrays import Array

SIZES = range(512 << 10, (64 << 20) + 1)
"""Below these, the allocator reuses memory by itself. Above them, keeping blocks would hold too much."""

_blocks: deque[Array] = deque([np.empty(0, np.uint8)], maxlen=3)
_UNUSED = sys.getrefcount(_blocks[0])
_lock = threading.Lock()


def block(size: int) -> Array:
    """At least `size` bytes. Every view and tensor of a block refers to it, so its count shows when it is free."""
    if not _lock.acquire(blocking=False):
        return np.empty(size, np.uint8)
    try:
        for position in range(len(_blocks)):
            if size <= len(_blocks[position]) <= 2 * size and sys.getrefcount(_blocks[position]) == _UNUSED:
                return _blocks[position]
        _blocks.append(np.empty(size, np.uint8))
        return _blocks[-1]
    finally:
        _lock.release()
