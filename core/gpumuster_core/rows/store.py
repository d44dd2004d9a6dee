"""The node server's side of the row protocol: it holds the segments of one group and serves their rows."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from gpumuster_core.arrays import DTYPES, Array
from gpumuster_core.errors import InvalidError, NotFoundError
from gpumuster_core.memory import Budget
from gpumuster_core.names import TensorEntry
from gpumuster_core.rows import files
from gpumuster_core.rows.layout import Layout, Span
from gpumuster_core.rows.segment import OwnedSegment
from gpumuster_core.wire.frames import HEAD, Frame, Kind
from gpumuster_core.wire.operations import operation
from gpumuster_core.wire.server import Session

CHUNK_BYTES = 256 << 10
"""Rows move in chunks of this size, so that gathering and sending overlap and stay in the cache."""


@dataclass(frozen=True)
class _Held:
    entry: TensorEntry
    segment: OwnedSegment
    spans: list[Span]

    def values(self) -> Array:
        return self.entry.spec.with_rows(len(self.segment.cells)).view(self.segment.cells.view(np.uint8))


class Store:
    """Segments by generation."""

    def __init__(
        self, node: int, rank_nodes: tuple[int, ...], budget: Budget, is_published: Callable[[TensorEntry], bool]
    ) -> None:
        self._node = node
        self._rank_nodes = rank_nodes
        self._budget = budget
        self._is_published = is_published
        self._held: dict[int, _Held] = {}

    @operation
    def allocate(self, session: Session, entry: TensorEntry) -> None:
        """Make this node's rows of a tensor, all zeros. They are freed again if the client goes before publishing."""
        layout = Layout(entry.shard_rows, self._rank_nodes)
        rows, row_bytes = layout.node_rows[self._node], entry.spec.row_bytes
        if rows * row_bytes:
            with self._budget.spending(rows * row_bytes, f"The tensor {entry.name!r}"):
                segment = OwnedSegment(entry.generation, rows, row_bytes)
            self._held[entry.generation] = _Held(entry, segment, [s for s in layout.spans if s.node == self._node])
            session.cleanup.callback(self._free_unless_published, entry)

    def free(self, generation: int) -> None:
        if held := self._held.pop(generation, None):
            held.segment.drop()
            self._budget.refund(held.segment.cells.nbytes)

    def _free_unless_published(self, entry: TensorEntry) -> None:
        if not self._is_published(entry):
            self.free(entry.generation)

    def close(self) -> None:
        for generation in list(self._held):
            self.free(generation)

    @operation
    def share_memory(self, session: Session, generation: int) -> EllipsisType:
        """Hand a segment's descriptor to a client on this machine."""
        segment = self._find(generation).segment
        if session.socket.family != socket.AF_UNIX:
            raise InvalidError("Memory is handed over only on the node's own socket.")
        with segment.lock:
            if segment.dropped:
                raise _dropped()
            descriptor = os.dup(segment.descriptor)
        try:
            session.send_descriptors([descriptor])
        finally:
            os.close(descriptor)
        return ...

    @operation
    def inspect_file(self, session: Session, path: str, key: str | None) -> files.Source:
        return files.inspect(path, key)

    @operation
    def load_file(self, session: Session, generation: int, source: files.Source) -> None:
        """Read this node's rows, and no others, straight into the segment."""
        if held := self._held.get(generation):
            for span in held.spans:
                files.read(source, span.start, held.values()[span.offset : span.offset + span.stop - span.start])

    def gather(self, session: Session, request: Frame) -> None:
        segment = self._find(request.key).segment
        rows = np.frombuffer(request.body, np.int64)
        row_bytes = segment.cells.itemsize
        step = CHUNK_BYTES // row_bytes or 1
        outbox, chunk = self._outbox(session, request.key, step, segment)
        HEAD.pack_into(outbox, 0, Kind.ROWS, 0, request.key, len(rows) * row_bytes)
        for start in range(0, len(rows) or 1, step):
            wanted = rows[start : start + step]
            if not segment.take(wanted, chunk[: len(wanted)]):
                # Part of the reply may have gone out. The client asks again, and then hears why.
                raise ConnectionAbortedError
            session.socket.sendall(outbox[HEAD.size if start else 0 : HEAD.size + len(wanted) * row_bytes])

    def _outbox(self, session: Session, generation: int, rows: int, segment: OwnedSegment) -> tuple[memoryview, Array]:
        """Room for a head with a chunk right behind it, so that a small reply is one system call."""
        if session.memo is None or session.memo[0] != generation:
            outbox = np.empty(HEAD.size + rows * segment.cells.itemsize, np.uint8).data
            memo = generation, (outbox, np.frombuffer(outbox, segment.cells.dtype, rows, HEAD.size))
            if len(outbox) > 2 * CHUNK_BYTES:
                return memo[1]
            session.memo = memo
        return session.memo[1]  # type: ignore[no-any-return]

    def write(self, session: Session, request: Frame) -> Frame:
        """Set or add to rows. The whole request has arrived by now, so a writer that dies changes nothing."""
        held = self._find(request.key)
        cells = held.segment.cells
        rows = np.frombuffer(request.body, np.int64)
        sizes = [len(buffer) for buffer in request.buffers]
        if sizes != [len(rows) * cells.itemsize] or rows.view(np.uint64).max(initial=0) >= len(cells):
            raise InvalidError(f"The write does not fit the tensor {held.entry.name!r}.")
        with held.segment.writing() as alive:
            if not alive:
                raise _dropped()
            if request.kind == Kind.WRITE:
                cells.put(rows, np.frombuffer(request.buffers[0], cells.dtype))
            else:
                _add(held.values(), rows, held.entry.spec.with_rows(len(rows)).view(request.buffers[0]))
        return Frame.of_json(None)

    def _find(self, generation: int) -> _Held:
        try:
            return self._held[generation]
        except KeyError:
            raise _dropped() from None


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
    left = np.arange(len(rows))
    with np.errstate(all="ignore"):
        while len(left):
            unique, first = np.unique(rows[left], return_index=True)
            if len(unique) * 16 < len(left):
                np.add.at(target, rows[left], values[left])
                return
            target[unique] += values[left[first]]
            left = np.delete(left, first)


def _dropped() -> NotFoundError:
    return NotFoundError("The tensor has been dropped. If its name is in use again, ask the group for a new handle.")
