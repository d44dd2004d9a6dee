"""The shared memory that holds one node's shards of one tensor.

Readers use sequence locks: they compare a version before and after they copy, and it is odd while a write is under way.
Rows are dealt out in turn to the parts of the segment, and each part has a version, so a write disturbs only readers of
its own parts. The whole has one too, which spares the Python path from looking at the parts while nobody writes.

    generation: u64, which is 0 after a drop | version: u64 | ... | from byte 64, the version of each part: u32 ...

That works only if other cores see loads and stores in the order of the program. x86 keeps that order by itself, and
other processors need the fences that core/compiled/segment.c has and Python lacks.
"""

import mmap
import os
import platform
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np

from gpumuster_core.compiled import core
from gpumuster_core.rows import updates
from gpumuster_core.rows.addition import add_at
from gpumuster_core.rows.halves import HALVES, rounded, widened
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec
from gpumuster_core.system import mappings
from gpumuster_core.wire.frames import Kind

NEEDS_FENCES = platform.machine() != "x86_64"

_PARTS = 1024
_HEADER_BYTES = max(mmap.PAGESIZE, 8192)
_GENERATION, _VERSION = 0, 1
_PARTS_START = 64

# A fresh mapping gathers twelve times slower until its pages have been touched. Populating costs each reader about
# 0.1 s and 2 MiB of page tables for every GiB, so beyond this size readers take the faults as they come.
_POPULATE_UP_TO = 16 << 30


def cell_dtype(row_bytes: int) -> np.dtype[np.void]:
    """A whole row as one opaque item, which NumPy moves with one `memcpy` whatever it holds."""
    return np.dtype((np.void, row_bytes))


class Segment:
    """A mapping of a segment: the header, then the rows. `spec` gives their dtype and shape."""

    def __init__(self, descriptor: int, generation: int, spec: Spec, *, writable: bool, populate: bool = True) -> None:
        size = os.fstat(descriptor).st_size
        populate = populate and size <= _POPULATE_UP_TO
        self._memory = mappings.map_file(descriptor, size, writable=writable, populate=populate)
        header, self._bytes = self._memory[:_HEADER_BYTES], self._memory[_HEADER_BYTES:]
        self._header = header.data.cast("Q")
        self._part_versions = header[_PARTS_START:].view(np.uint32)[:_PARTS]
        self._generation = generation
        self.cells = self._bytes.view(cell_dtype(spec.row_bytes))
        sizes = spec.row_bytes, DTYPES[spec.dtype].itemsize
        self.compiled = core.new_segment(header, self._bytes, generation, *sizes, spec.dtype) if core else None

    @property
    def dropped(self) -> bool:
        return self._header[_GENERATION] != self._generation

    @property
    def version(self) -> int:
        """It changes with every write."""
        return self._header[_VERSION]

    def try_take(self, rows: Array, out: Array) -> Array | None:
        """Copy rows that are known to be in range. Gives the positions of any that a write or a drop has spoiled."""
        header = self._header
        version = header[_VERSION]
        if not version & 1:
            self.cells.take(rows, None, out, "clip")  # The default mode would go through a buffer.
            if header[_VERSION] == version:
                return None
        parts = rows % _PARTS
        before = self._part_versions.take(parts)
        was_being_written = (before & 1).astype(bool)
        if was_being_written.all():  # Reading a dropped segment would give it memory again.
            return np.arange(len(rows))
        self.cells.take(rows, None, out, "clip")
        spoiled = np.flatnonzero(was_being_written | (self._part_versions.take(parts) != before))
        return spoiled if len(spoiled) else None


class OwnedSegment(Segment):
    """The node server's mapping. Only it changes the header, so a client that dies blocks nobody."""

    def __init__(self, generation: int, spec: Spec, *, gradually: bool = False) -> None:
        self.spec = spec
        self.reserved = 0 if gradually else spec.nbytes
        """For how many bytes of rows the memory has been taken."""
        self.descriptor = os.memfd_create(f"gpumuster-{generation}")
        try:
            os.ftruncate(self.descriptor, _HEADER_BYTES + spec.nbytes)
            super().__init__(self.descriptor, generation, spec, writable=True, populate=False)
            mappings.allocate(self.descriptor, self._memory, 0, _HEADER_BYTES + self.reserved)
        except BaseException:
            os.close(self.descriptor)
            raise
        self._header[_GENERATION] = generation
        self._values = spec.view(self._bytes)
        self.lock = threading.Lock()
        self._keeps_readers_out = NEEDS_FENCES and not core
        if self._keeps_readers_out:
            self._begin_writing(slice(None))

    def take(self, rows: Array, out: Array) -> bool:
        """Like `try_take`, but waits for a write to end. False if the segment has been dropped."""
        if core and self.compiled:
            return core.take(self.compiled, rows, out)
        if self.try_take(rows, out) is None:
            return True
        with self.lock:
            if not self.dropped:
                self.cells.take(rows, None, out, "clip")
            return not self.dropped

    def change(self, numbers: Array, cells: Array, *, add: bool) -> bool:
        """Set or add to rows, or set single values if `cells` are that small. False if the segment has been dropped."""
        cells_in_a_row = self.cells.itemsize // cells.itemsize
        with self.lock:
            if self.dropped:
                return False
            if core and self.compiled:
                kind = Kind.ADD if add else Kind.WRITE if cells_in_a_row == 1 else Kind.PATCH
                if not core.change(self.compiled, kind, numbers.tobytes(), cells):
                    raise MemoryError  # The caller has ruled out every other cause.
                return True
            parts = (numbers if cells_in_a_row == 1 else numbers // cells_in_a_row) % _PARTS
            self._begin_writing(parts)
            try:
                if add:
                    add_at(self._values, numbers, self.spec.with_rows(len(numbers)).view(cells.view(np.uint8)))
                else:
                    self._bytes.view(cells.dtype).put(numbers, cells)
            finally:
                self._end_writing(parts)
        return True

    def update(self, update: updates.Update, numbers: Array, gradients: Array, states: Sequence[Self]) -> bool:
        """Step distinct rows and their `update.states`, on the Python path. False if one of them has been dropped."""
        segments = [self, *states]
        with ExitStack() as stack, np.errstate(all="ignore"):
            for segment in sorted(segments, key=lambda segment: segment._generation):  # So that no two deadlock.
                stack.enter_context(segment.lock)
            if any(segment.dropped for segment in segments):
                return False
            rows, *kept = (segment._values.take(numbers, 0) for segment in segments)
            is_half = rows.dtype in HALVES
            weights = widened(rows) if is_half else rows
            if update.master_weights:  # A value that is no longer its master's has been written since the last step.
                is_current = rounded(kept[-1], rows.dtype).view(np.uint16) == rows.view(np.uint16)
                weights = kept[-1] = np.where(is_current, kept[-1], weights)
            updates.apply(update, weights, gradients, kept[: update.state_count])
            rows = rounded(weights, rows.dtype) if is_half else weights
            for segment, values in zip(segments, [rows, *kept], strict=True):
                segment._begin_writing(numbers % _PARTS)
                segment._values[numbers] = values
                segment._end_writing(numbers % _PARTS)
        return True

    def warm_up_update(self, update: updates.Update) -> None:
        """Only a GPU has kernels to load."""

    def fill(self, start: int, stop: int, read: Callable[[Array], None]) -> None:
        """Have rows read straight into the segment, which nobody else knows yet.

        It takes no lock, so a slow disk delays no drop. What it writes after one is freed with this mapping.
        """
        if not self.dropped:
            read(self._values[start:stop])

    def reserve(self, start: int, stop: int) -> bool:
        """Take the memory for these rows. False if the segment has been dropped."""
        first, last = (_HEADER_BYTES + row * self.spec.row_bytes for row in (start, stop))
        with self.lock:
            if self.dropped:
                return False
            mappings.allocate(self.descriptor, self._memory, first, last)
            self.reserved += last - first
        return True

    def drop(self) -> None:
        """Free the memory. Closing would free nothing while anyone maps it, so a hole is punched."""
        with self.lock:
            self._begin_writing(slice(None))  # It never ends, so readers need only look at the versions.
            self._header[_GENERATION] = 0
            mappings.punch_hole(self._bytes)
            os.close(self.descriptor)

    def _begin_writing(self, parts: Array | slice) -> None:
        self._header[_VERSION] |= 1
        self._part_versions[parts] |= 1

    def _end_writing(self, parts: Array) -> None:
        if not self._keeps_readers_out:
            self._part_versions[parts] += 1  # Once, however often a part is named.
            self._header[_VERSION] += 1
