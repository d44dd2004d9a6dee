"""The shared memory that holds one node's shards of one tensor."""

import mmap
import os
import threading
from collections.abc import Callable

import numpy as np

from gpumuster_core.serialization.arrays import DTYPES, Array, Spec
from gpumuster_core.system import mappings

_HEADER_BYTES = mmap.PAGESIZE
_GENERATION, _WRITES = 0, 1  # The header's two uint64. A dropped segment has generation 0. Odd: a write is under way.

# A fresh mapping gathers twelve times slower until its pages have been touched. Populating costs each reader about
# 0.1 s and 2 MiB of page tables for every GiB, so beyond this size readers take the faults as they come.
_POPULATE_UP_TO = 16 << 30


def cell_dtype(row_bytes: int) -> np.dtype[np.void]:
    """A whole row as one opaque item, which NumPy moves with one `memcpy` whatever it holds."""
    return np.dtype((np.void, row_bytes))


class Segment:
    """A mapping of a segment: a header page, then the rows."""

    def __init__(
        self, descriptor: int, generation: int, row_bytes: int, *, writable: bool, populate: bool = True
    ) -> None:
        size = os.fstat(descriptor).st_size
        memory = mappings.map_file(descriptor, size, writable=writable, populate=populate and size <= _POPULATE_UP_TO)
        self._header = memory[:16].data.cast("Q")
        self._generation = generation
        self._bytes = memory[_HEADER_BYTES:]
        self.cells = self._bytes.view(cell_dtype(row_bytes))

    @property
    def dropped(self) -> bool:
        return self._header[_GENERATION] != self._generation

    def try_take(self, rows: Array, out: Array) -> bool:
        """Copy rows that are known to be in range. False if a write or a drop may have spoiled the copy."""
        header = self._header
        writes = header[_WRITES]
        if writes & 1:
            return False
        self.cells.take(rows, None, out, "clip")  # The default mode would go through a buffer.
        return header[_WRITES] == writes


class OwnedSegment(Segment):
    """The node server's mapping. Only it changes the header, so a client that dies blocks nobody."""

    def __init__(self, generation: int, spec: Spec, *, gradually: bool = False) -> None:
        self.spec = spec
        self.reserved = 0 if gradually else spec.nbytes
        """For how many bytes of rows the memory has been taken."""
        self.descriptor = os.memfd_create(f"gpumuster-{generation}")
        try:
            os.ftruncate(self.descriptor, _HEADER_BYTES + spec.nbytes)
            os.posix_fallocate(self.descriptor, 0, _HEADER_BYTES + self.reserved)
            super().__init__(self.descriptor, generation, spec.row_bytes, writable=True, populate=not gradually)
        except BaseException:
            os.close(self.descriptor)
            raise
        self._header[_GENERATION] = generation
        self._values = spec.view(self._bytes)
        self.lock = threading.Lock()

    def take(self, rows: Array, out: Array) -> bool:
        """Like `try_take`, but waits for a write to end. False if the segment has been dropped."""
        if self.try_take(rows, out):
            return True
        with self.lock:
            return self.try_take(rows, out)

    def change(self, numbers: Array, cells: Array, *, add: bool) -> bool:
        """Set or add to rows, or set single values if `cells` are that small. False if the segment has been dropped."""
        with self.lock:
            if self.dropped:
                return False
            self._header[_WRITES] += 1  # This warns readers off.
            try:
                if add:
                    _add(self._values, numbers, self.spec.with_rows(len(numbers)).view(cells.view(np.uint8)))
                else:
                    self._bytes.view(cells.dtype).put(numbers, cells)
            finally:
                self._header[_WRITES] += 1
        return True

    def fill(self, start: int, stop: int, read: Callable[[Array], None]) -> None:
        """Have rows read straight into the segment, which nobody else knows yet.

        It takes no lock, so a slow disk delays no drop. What it writes after one is freed with this mapping.
        """
        if not self.dropped:
            read(self._values[start:stop])

    def reserve(self, start: int, stop: int) -> bool:
        """Take the memory for these rows. False if the segment has been dropped."""
        row_bytes = self.spec.row_bytes
        with self.lock:
            if self.dropped:
                return False
            os.posix_fallocate(self.descriptor, _HEADER_BYTES + start * row_bytes, (stop - start) * row_bytes)
            self.reserved += (stop - start) * row_bytes
        mappings.populate(self._bytes[start * row_bytes : stop * row_bytes])
        return True

    def drop(self) -> None:
        """Free the memory. Closing would free nothing while anyone maps it, so a hole is punched."""
        with self.lock:
            self._header[_WRITES] += 1  # It stays odd, so that readers need only look at this one number.
            self._header[_GENERATION] = 0
            mappings.punch_hole(self._bytes)
            os.close(self.descriptor)


def _add(target: Array, rows: Array, values: Array) -> None:
    """`np.add.at`, several times faster: each round adds to every row once, in the order given."""
    if target.dtype == DTYPES["bfloat16"]:  # It is the upper half of a float32.
        unique, places = np.unique(rows, return_inverse=True)
        sums, terms = (
            (part.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for part in (target[unique], values)
        )
        _add(sums, places, terms)
        exact = sums.view(np.uint32)
        rounded = np.where(np.isnan(sums), 0x7FC0, (exact + 0x7FFF + (exact >> 16 & 1)) >> 16)  # Ties go to even.
        target.view(np.uint16)[unique] = rounded
        return
    if target.dtype == np.float16:  # Summed in float16, ones would stop adding up at 2,048.
        unique, places = np.unique(rows, return_inverse=True)
        sums = target[unique].astype(np.float32)
        _add(sums, places, values.astype(np.float32))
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
