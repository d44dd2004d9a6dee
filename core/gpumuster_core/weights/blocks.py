"""The shared memory in which one node keeps the versions of one set of weights. Each block holds one version.

A block is written again only when nobody uses it. So a publisher never waits for a reader: it takes another block.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpumuster_core.coordination.names import new_generation
from gpumuster_core.errors import CapacityError
from gpumuster_core.system import mappings
from gpumuster_core.system.memory import Budget
from gpumuster_core.weights.versions import dropped

_KEPT = 3
"""The newest version, the one before it that a reader still has, and the next. Fresh memory costs as much as a copy."""

_SIZE_STEP = 64 << 10  # So that a block fits the next version too, whose pickled values may be a little longer.


class Block:
    def __init__(self, size: int) -> None:
        self.id = new_generation()
        self.size = size
        self.nbytes = self.version = 0
        self.users = 1
        self.is_abandoned = False
        """A user went without a word. It may still be alive and copying, so the memory must stay as it is."""
        self.descriptor = os.memfd_create(f"gpumuster-weights-{self.id}")
        try:
            os.ftruncate(self.descriptor, size)
            self.memory = mappings.map_file(self.descriptor, size, writable=True, populate=False)
            mappings.allocate(self.descriptor, self.memory, 0, size)
        except BaseException:
            os.close(self.descriptor)
            raise

    def free(self) -> None:
        """The memory of an abandoned block is freed when the last process has unmapped it."""
        if not self.is_abandoned:
            mappings.punch_hole(self.memory)
        os.close(self.descriptor)
        del self.memory


class Blocks:
    """Being the newest version counts as one use of a block."""

    def __init__(self, name: str, budget: Budget) -> None:
        self._name = name
        self._budget = budget
        self._blocks: list[Block] = []
        self._newest: Block | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def version(self) -> int:
        newest = self._newest
        return newest.version if newest else 0

    def ids(self) -> list[int]:
        with self._lock:
            return [block.id for block in self._blocks]

    @contextmanager
    def writing(self, nbytes: int) -> Iterator[Block]:
        block = self._spare(nbytes) or self._new(nbytes)
        block.nbytes, block.version = nbytes, 0
        try:
            yield block
        finally:
            self.release(block)

    @contextmanager
    def reading(self) -> Iterator[Block]:
        """The newest version."""
        with self._lock:
            block = self._newest
            if block is None:
                raise dropped()
            self.use(block)
        try:
            yield block
        finally:
            self.release(block)

    def offer(self, block: Block, version: int) -> None:
        """Make a block that has been written the newest, unless there is a later version."""
        with self._lock:
            if self._is_closed or version <= self.version:
                return
            self.use(block)
            block.version = version
            earlier, self._newest = self._newest, block
        if earlier:
            self.release(earlier)

    def use(self, block: Block) -> None:
        with self._lock:
            block.users += 1

    def release(self, block: Block) -> None:
        with self._lock:
            block.users -= 1
        self._trim()

    def close(self) -> None:
        """Blocks that are in use stay whole until they are released."""
        with self._lock:
            self._is_closed = True
            newest, self._newest = self._newest, None
        if newest:
            self.release(newest)
        self._trim()

    def _spare(self, nbytes: int) -> Block | None:
        with self._lock:
            for block in self._blocks:
                if not (block.users or block.is_abandoned) and block.size == _size_for(nbytes):
                    self.use(block)
                    return block
        return None

    def _new(self, nbytes: int) -> Block:
        self._trim(kept=0)  # Any idle block has another size, and may be taking the room.
        size = _size_for(nbytes)
        with self._budget.spending(size, f"A version of the weights {self._name!r}"):
            try:
                block = Block(size)
            except OSError as error:
                raise CapacityError(
                    f"{socket.gethostname()} has no room for a version of the weights {self._name!r}: {error.strerror}."
                ) from None
        with self._lock:
            self._blocks.append(block)
        return block

    def _trim(self, kept: int = _KEPT) -> None:
        freed = []
        with self._lock:
            for block in [block for block in self._blocks if not block.users]:
                if block.is_abandoned or self._is_closed or len(self._blocks) > kept:
                    self._blocks.remove(block)
                    freed.append(block)
        for block in freed:
            block.free()
            self._budget.refund(block.size)


def _size_for(nbytes: int) -> int:
    return nbytes + -nbytes % _SIZE_STEP
