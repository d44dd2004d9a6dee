"""The holder's side of the row protocol. A node server holds segments in shared memory, and a rank on its GPU."""

import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from gpumuster_core.compiled import core
from gpumuster_core.coordination.names import Directory, TensorEntry
from gpumuster_core.errors import BadIndexError, CapacityError, InvalidError, NotFoundError
from gpumuster_core.rows import protocol
from gpumuster_core.rows.layout import Layout, Span
from gpumuster_core.rows.protocol import CHUNK_BYTES, Allocate, ConfirmHeld, CountServed, Served, ShareMemory
from gpumuster_core.rows.segment import OwnedSegment, cell_dtype
from gpumuster_core.rows.updates import Update
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec, raw
from gpumuster_core.system import mappings
from gpumuster_core.system.memory import Budget
from gpumuster_core.wire.frames import HEAD, Frame, Kind
from gpumuster_core.wire.messages import Descriptors, answers
from gpumuster_core.wire.server import Handler, Session


class Rows(Protocol):
    """One holder's part of a tensor. `OwnedSegment` says what each method does."""

    spec: Spec

    def take(self, rows: Array, out: Array) -> bool: ...
    def change(self, numbers: Array, cells: Array, *, add: bool) -> bool: ...
    def update(self, update: Update, numbers: Array, gradients: Array, states: Sequence[Any]) -> bool: ...
    def warm_up_update(self, update: Update) -> None: ...
    def fill(self, start: int, stop: int, read: Callable[[Array], None]) -> None: ...
    def drop(self) -> None: ...


class Attachment(Protocol):
    """What a holder keeps beside a tensor that has a role."""

    def close(self) -> None: ...


A = TypeVar("A", bound=Attachment)


@dataclass(frozen=True)
class Held:
    entry: TensorEntry
    rows: Rows
    spans: list[Span]
    cell: np.dtype[np.void]

    def own_number(self, row: int) -> int:
        """Where one of the tensor's rows lies among the holder's own."""
        span = next(span for span in self.spans if span.start <= row < span.stop)
        return row - span.start + span.offset

    def fill(self, start: int, stop: int, read: Callable[[Array], None]) -> None:
        """Have these of the tensor's rows, which lie in one span, read into place."""
        first = self.own_number(start)
        self.rows.fill(first, first + stop - start, read)

    def overwrite(self, start: int, stop: int, read: Callable[[Array], None]) -> None:
        """Like `fill`, for a tensor that others may be reading."""
        values = self.rows.spec.with_rows(stop - start).empty()
        read(values)
        if not self.rows.change(
            self.own_number(start) + np.arange(stop - start), raw(values).view(self.cell), add=False
        ):
            raise NotFoundError(f"The tensor {self.entry.name!r} has been dropped.")


class Store(ABC):
    """Tensors by generation. `holders` says which holder has each rank's shard, and this one is `holder`."""

    def __init__(self, holder: int, holders: Sequence[int]) -> None:
        self.directory = Directory(on_remove=self.free)
        self.held: dict[int, Held] = {}
        self.rows_served = self.bytes_served = 0
        self._attachments: dict[int, Attachment] = {}
        self._holder = holder
        self._holders = holders

    def handlers(self) -> dict[int, Handler]:
        return {Kind.GATHER: self._gather, Kind.WRITE: self._write, Kind.ADD: self._write, Kind.PATCH: self._write}

    @answers
    def allocate(self, session: Session, request: Allocate) -> None:
        if self.hold_zeros(request.entry, gradually=request.gradually):
            session.cleanup.callback(self._free_unless_listed, request.entry)

    def hold_zeros(self, entry: TensorEntry, *, gradually: bool = False) -> bool:
        """False if this holder has none of the tensor's values."""
        layout = Layout(entry.shard_rows, self._holders)
        spec = entry.spec.with_rows(layout.node_rows[self._holder])
        if spec.nbytes:
            spans = [span for span in layout.spans if span.node == self._holder]
            self._hold(Held(entry, self._make(entry, spec, gradually), spans, cell_dtype(spec.row_bytes)))
        return bool(spec.nbytes)

    def attach(self, session: Session, entry: TensorEntry, attachment: Attachment) -> None:
        """It is closed when the tensor is dropped, or when this client goes without having published that."""
        self._attachments[entry.generation] = attachment
        session.cleanup.callback(self._free_unless_listed, entry)

    def attached(self, generation: int, kind: type[A]) -> A | None:
        found = self._attachments.get(generation)
        return found if isinstance(found, kind) else None

    @answers
    def confirm(self, session: Session, request: ConfirmHeld) -> None:
        self.find(request.generation)

    @answers
    def served(self, session: Session, request: CountServed) -> Served:
        return self.count_served()

    def count_served(self) -> Served:
        return Served(self.rows_served, self.bytes_served)

    def find(self, generation: int) -> Held:
        try:
            return self.held[generation]
        except KeyError:
            raise self.missing() from None

    @abstractmethod
    def make_room(self, held: Held, start: int, stop: int) -> None:
        """Take the memory for these rows of a tensor that was allocated `gradually`."""

    def missing(self) -> NotFoundError:
        return NotFoundError(
            "The tensor has been dropped. If its name is in use again, ask the group for a new handle."
        )

    def close(self) -> None:
        for generation in [*self._attachments, *self.held]:
            self.free(generation)

    def free(self, generation: int) -> None:
        attachment = self._attachments.pop(generation, None)
        if attachment:
            attachment.close()
        self._free_rows(generation)

    @abstractmethod
    def _make(self, entry: TensorEntry, spec: Spec, gradually: bool) -> Rows:
        """Zeros of this shape, which are this holder's part of the tensor."""

    def _hold(self, held: Held) -> None:
        self.held[held.entry.generation] = held

    def _free_rows(self, generation: int) -> None:
        held = self.held.pop(generation, None)
        if held:
            held.rows.drop()

    def _free_unless_listed(self, entry: TensorEntry) -> None:
        if not self.directory.lists(entry):
            self.free(entry.generation)

    def _gather(self, session: Session, request: Frame) -> None:
        held = self.find(request.key)
        rows = protocol.unpack_gather(request, held.rows.spec.rows)
        if rows is None:
            raise BadIndexError(f"The gather names rows of {held.entry.name!r} that this holder does not have.")
        row_bytes = held.cell.itemsize
        step = CHUNK_BYTES // row_bytes or 1
        outbox, chunk = _outbox(session, request.key, step, held.cell)
        protocol.pack_rows_head(outbox, request.key, len(rows) * row_bytes)
        for start in range(0, len(rows) or 1, step):
            wanted = rows[start : start + step]
            try:
                taken = held.rows.take(wanted, chunk[: len(wanted)])
            except Exception:
                if not start:
                    raise
                taken = False  # An error sent now would be read as rows.
            if not taken:
                # Part of the reply may have gone out. The client asks again, and then hears why.
                raise ConnectionAbortedError
            self.rows_served += len(wanted)  # Before the reply, so that whoever has it finds it counted.
            self.bytes_served += len(wanted) * row_bytes
            session.socket.sendall(outbox[HEAD.size if start else 0 : HEAD.size + len(wanted) * row_bytes])

    def _write(self, session: Session, request: Frame) -> None:
        """The whole request has arrived by now, so a writer that dies leaves no row half-written."""
        held = self.find(request.key)
        spec = held.rows.spec
        cell = cell_dtype(DTYPES[spec.dtype].itemsize) if request.kind == Kind.PATCH else held.cell
        write = protocol.unpack_write(request, cell, spec.rows * (held.cell.itemsize // cell.itemsize))
        if write is None or (request.kind == Kind.ADD and spec.dtype.startswith("float8")):
            raise InvalidError(f"The write does not fit the tensor {held.entry.name!r}.")
        if not held.rows.change(*write, add=request.kind == Kind.ADD):
            raise self.missing()
        session.socket.sendall(protocol.WRITTEN)


class NodeStore(Store):
    """On the compiled path, the node server's loops answer gathers and writes from its `segments`."""

    def __init__(self, node: int, rank_nodes: Sequence[int], budget: Budget) -> None:
        super().__init__(node, rank_nodes)
        self._budget = budget
        self._serving = threading.Lock()  # `segments` must never have one that `held` does not keep alive.
        self.segments = core.new_segments() if core else None
        self._use_seen = 0, 0
        self._mark_file = os.fdopen(os.memfd_create("read-mark"), "r+b", 0)
        self._mark_file.truncate(1)
        self._read_mark = mappings.map_file(self._mark_file.fileno(), 1, writable=True, populate=True).data
        """Those who read through a mapping set this byte."""

    def close(self) -> None:
        super().close()  # From here on `share_memory` finds no segment, and so does not need the file.
        self._mark_file.close()

    def take_use(self) -> bool:
        """Whether any rows have been read or written since this was last asked."""
        was_read = bool(self._read_mark[0])
        if was_read:
            self._read_mark[0] = 0
        versions = sum(held.rows.version for held in list(self.held.values()) if isinstance(held.rows, OwnedSegment))
        before, self._use_seen = self._use_seen, (self.count_served().rows, versions)
        return was_read or before != self._use_seen

    def count_served(self) -> Served:
        rows, nbytes = core.count_served(self.segments) if core and self.segments else (0, 0)
        return Served(self.rows_served + rows, self.bytes_served + nbytes)

    @answers
    def share_memory(self, session: Session, request: ShareMemory) -> Descriptors:
        segment = self.find(request.generation).rows
        assert isinstance(segment, OwnedSegment)
        if session.socket.family != socket.AF_UNIX:
            raise InvalidError("Memory is handed over only on the node's own socket.")
        with segment.lock:
            if segment.dropped:
                raise self.missing()
            return Descriptors([os.dup(segment.descriptor), os.dup(self._mark_file.fileno())])

    def make_room(self, held: Held, start: int, stop: int) -> None:
        segment = held.rows
        assert isinstance(segment, OwnedSegment)
        with self._budget.spending((stop - start) * held.cell.itemsize, f"The rest of the tensor {held.entry.name!r}"):
            first = held.own_number(start)
            try:
                if not segment.reserve(first, first + stop - start):
                    raise self.missing()
            except OSError as error:
                raise CapacityError(f"{socket.gethostname()} has no room for the rows: {error.strerror}.") from None

    def _make(self, entry: TensorEntry, spec: Spec, gradually: bool) -> Rows:
        with self._budget.spending(0 if gradually else spec.nbytes, f"The tensor {entry.name!r}"):
            try:
                return OwnedSegment(entry.generation, spec, gradually=gradually)
            except OSError as error:
                raise CapacityError(
                    f"The node server on {socket.gethostname()} cannot make {entry.name!r}: {error.strerror}. "
                    f"It holds {len(self.held):,} tensors of this group, with one open file each. Drop some."
                ) from None

    def _hold(self, held: Held) -> None:
        with self._serving:
            is_new = held.entry.generation not in self.held
            if is_new:
                self._set_served(held, is_served=True)
                super()._hold(held)
        if not is_new:
            self._release(held)
            raise InvalidError(f"The tensor {held.entry.name!r} has been allocated already.")

    def _free_rows(self, generation: int) -> None:
        with self._serving:
            held = self.held.pop(generation, None)
            if held:
                self._set_served(held, is_served=False)
        if held:
            self._release(held)

    def _release(self, held: Held) -> None:
        assert isinstance(held.rows, OwnedSegment)
        held.rows.drop()
        self._budget.refund(held.rows.reserved)

    def _set_served(self, held: Held, *, is_served: bool) -> None:
        assert isinstance(held.rows, OwnedSegment)
        if core and self.segments and held.rows.compiled:
            core.set_served(self.segments, held.rows.compiled, is_served)


def _outbox(session: Session, generation: int, rows: int, cell: np.dtype[np.void]) -> tuple[memoryview, Array]:
    """Room for a head with a chunk right behind it, so that a small reply is one system call."""
    if session.memo is None or session.memo[0] != generation:
        outbox = np.empty(HEAD.size + rows * cell.itemsize, np.uint8).data
        memo = generation, (outbox, np.frombuffer(outbox, cell, rows, HEAD.size))
        if len(outbox) > 2 * CHUNK_BYTES:
            return memo[1]
        session.memo = memo
    return session.memo[1]  # type: ignore[no-any-return]
