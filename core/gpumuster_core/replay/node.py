"""A node server's answers to the requests about replay buffers."""

from contextlib import ExitStack

import numpy as np

from gpumuster_core.errors import InvalidError, UnavailableError
from gpumuster_core.link.pool import Link
from gpumuster_core.replay import priorities, protocol
from gpumuster_core.replay.appending import Appending
from gpumuster_core.replay.finisher import Finisher, not_written
from gpumuster_core.replay.layout import HEADER_BYTES, Description, Slots, header
from gpumuster_core.replay.protocol import Weighting, taken
from gpumuster_core.replay.ring import Counts, Reserved, Ring, dropped, require_below
from gpumuster_core.rows.holder import Store
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.system.memory import Budget
from gpumuster_core.wire.frames import Buffer, Frame, Kind
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Handler, Session


class OpenedBuffer:
    """What one node keeps beside a buffer's table. Only the first has the ring."""

    def __init__(self, request: protocol.OpenBuffer, store: Store, node: int, budget: Budget) -> None:
        self.description = request.description
        self.slots = Slots(Link.of_node(request.access, node), request.entry)
        self._node = node
        self._finisher = Finisher(request.access.silence_timeout)
        with ExitStack() as stack:
            self._ring = None if node else self._open_ring(store, budget, stack)
            stack.callback(self._finisher.close)
            self.close = stack.pop_all().close

    @property
    def ring(self) -> Ring:
        if self._ring is None:
            raise InvalidError("Only the group's first node answers this request.")
        return self._ring

    def append(self, rows: Array, priorities: Array | None) -> Reserved:
        self._finisher.await_earlier()
        return self._finisher.carry_out(Appending(self.slots, self._node, self._ring, rows, priorities).go_on)

    def assign(self, request: protocol.Assign) -> None:
        slots = np.frombuffer(request.slots, np.int64)
        self._finisher.await_earlier()
        with ExitStack() as stack:
            try:
                counts = stack.enter_context(self.ring.alone())
                require_below(slots, self.slots.capacity if request.is_load else counts.length)
                rows = self._assigned_rows(slots, request)
            except UnavailableError as error:
                raise not_written(error) from None
            being_alone = stack.pop_all()  # It lasts until the rows are in place, also if that takes more tries.

        def write() -> None:
            self.slots.write(slots, rows)
            being_alone.close()

        self._finisher.carry_out(write)

    def _assigned_rows(self, slots: Array, request: protocol.Assign) -> Array:
        values = np.frombuffer(request.values, np.uint8).reshape(len(slots), -1)
        if request.columns:
            rows = self.slots.read(slots)
            for start, stop in request.columns:
                rows[:, start:stop], values = values[:, : stop - start], values[:, stop - start :]
        else:
            rows = np.empty((len(slots), self.slots.row_bytes), np.uint8)
            rows[:, HEADER_BYTES:] = values
            header(rows)[:] = self.ring.replace(slots, _priorities(request.priorities, len(slots)))
        return rows

    def _open_ring(self, store: Store, budget: Budget, stack: ExitStack) -> Ring:
        entry, description = self.slots.counts.entry, self.description
        store.hold_zeros(entry)
        stack.callback(store.free, entry.generation)
        held = store.find(entry.generation)

        def show(counts: Counts) -> None:
            held.rows.change(np.zeros(1, np.int64), np.array(counts, np.int64).view(held.cell), add=False)

        nbytes = priorities.BYTES_A_SLOT * description.capacity if description.prioritization else 0
        with budget.spending(nbytes, f"Keeping the priorities of {entry.name!r}"):
            ring = Ring(description, show, self.slots.table.link.access.silence_timeout / 2)
        stack.callback(budget.refund, nbytes)
        stack.callback(ring.close)
        return ring


class ReplayServer:
    def __init__(self, store: Store, node: int, budget: Budget) -> None:
        self._store = store
        self._node = node
        self._budget = budget

    def handlers(self) -> dict[int, Handler]:
        return {Kind.DRAW: self._draw}

    @answers
    def open_buffer(self, session: Session, request: protocol.OpenBuffer) -> None:
        self._store.attach(session, request.entry, OpenedBuffer(request, self._store, self._node, self._budget))

    @answers
    def describe_buffer(self, session: Session, request: protocol.DescribeBuffer) -> Description:
        return self._find(session, request.table).description

    @answers
    def append(self, session: Session, request: protocol.Append) -> Reserved:
        buffer = self._find(session, request.table)
        rows = np.frombuffer(request.rows, np.uint8).reshape(-1, buffer.slots.row_bytes)
        if not 0 < len(rows) <= buffer.slots.capacity:
            raise InvalidError(f"{len(rows):,} items do not fit the replay buffer at once.")
        return buffer.append(rows, _priorities(request.priorities, len(rows)))

    @answers
    def reserve(self, session: Session, request: protocol.Reserve) -> Reserved:
        buffer = self._find(session, request.table)
        link = buffer.slots.table.link
        return buffer.ring.reserve(request.id, request.count, link.describe(link.nodes[request.node]))

    @answers
    def commit(self, session: Session, request: protocol.Commit) -> None:
        self._find(session, request.table).ring.commit(request.id, taken(request.priorities, np.float64))

    def _draw(self, session: Session, request: Frame) -> Frame:
        buffer = self._find(session, request.key)
        depth = priorities.depth_for(buffer.description.capacity)
        drawn = buffer.ring.draw(np.frombuffer(request.body, np.float64).reshape(depth, -1))
        return Frame(Kind.ROWS, drawn[0].tobytes() + drawn[1].tobytes() if drawn else b"")

    @answers
    def set_priorities(self, session: Session, request: protocol.SetPriorities) -> None:
        ring, slots = self._find(session, request.table).ring, np.frombuffer(request.slots, np.int64)
        ring.set_priorities(slots, taken(request.generations, np.int64), _priorities(request.priorities, len(slots)))

    @answers
    def read_priorities(self, session: Session, request: protocol.ReadPriorities) -> Frame:
        ring = self._find(session, request.table).ring
        return Frame(Kind.ROWS, buffers=ring.read_priorities(request.start, request.stop))

    @answers
    def reweigh(self, session: Session, request: protocol.Reweigh) -> Weighting:
        return Weighting(*self._find(session, request.table).ring.weighting(request.alpha))

    @answers
    def assign(self, session: Session, request: protocol.Assign) -> None:
        self._find(session, request.table).assign(request)

    @answers
    def restart(self, session: Session, request: protocol.Restart) -> None:
        ring = self._find(session, request.table).ring
        with ring.alone() as counts:
            write_count = counts.write_count if request.write_count is None else request.write_count
            ring.restart(Counts(request.length, request.cursor, write_count), request.max_priority)

    def _find(self, session: Session, table: int) -> OpenedBuffer:
        session.keeps_thread = True
        buffer = self._store.attached(table, OpenedBuffer)
        if buffer is None:
            raise dropped()
        return buffer


def _priorities(buffer: Buffer, count: int) -> Array | None:
    values = taken(buffer, np.float64)
    if values is not None and len(values) != count:
        raise InvalidError(f"There are {len(values):,} priorities for {count:,} items.")
    return values
