"""The client's side of the row protocol on the compiled path. Python opens the connections, and words the errors."""

import errno
from functools import partial
from typing import NoReturn

import numpy as np

from gpumuster_core.compiled import Core, Failure, Plan, Segment
from gpumuster_core.link.pool import Exchange
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.rows import protocol
from gpumuster_core.rows.client.holders import Holders
from gpumuster_core.rows.layout import Layout
from gpumuster_core.serialization.arrays import Array

_COPY_UP_TO = 8 << 20  # Strided values are copied whole up to this size. The Python path copies a chunk at a time.


class CompiledPath:
    """A method returns False, with nothing done, where the Python path is needed: for a bad row, or for the relay."""

    def __init__(self, core: Core, holders: Holders, layout: Layout) -> None:
        self._core = core
        self._holders = holders
        self._link = holders.link
        spans = np.array(
            [(span.start, span.stop, span.start - span.offset, span.node) for span in layout.spans], np.uint64
        )
        silence = int(min(self._link.access.silence_timeout, 10**9) * 10**9)
        self._plan = Plan(holders.entry.generation, holders.entry.spec.row_bytes, silence, spans.tobytes())

    def gather(self, rows: Array, out: Array) -> bool:
        if self._link.relayed:
            return False
        with Exchange(self._link) as exchange:
            outcome = self._core.gather(self._plan, rows, out, partial(self._sources, exchange))
            return outcome if isinstance(outcome, bool) else self._fail(exchange, outcome)

    def write(self, rows: Array, values: Array, *, add: bool) -> bool:
        if not values.flags.c_contiguous:
            values = values if values.strides[0] else values[:1]
            if values.nbytes > _COPY_UP_TO:
                return False
            values = np.ascontiguousarray(values)
        if self._link.relayed:
            return False
        with WriteExchange(self._link) as exchange:
            outcome = self._core.write(self._plan, rows, values, add, partial(self._targets, exchange))
            return outcome if isinstance(outcome, bool) else self._fail(exchange, outcome)

    def _sources(self, exchange: Exchange, wanted: list[int], may_map: bool) -> list[int | Segment] | None:
        holders = self._holders
        sources: list[int | Segment] = []
        for holder in wanted:
            mapped = holders.segment(writable=False).compiled if may_map and holder == holders.home else None
            if mapped:
                sources.append(mapped)
                continue
            connection = exchange.take(holders.peers[holder])
            if connection.is_relayed:
                return None
            sources.append(connection.descriptor())
        return sources

    def _targets(self, exchange: WriteExchange, wanted: list[int], may_map: bool) -> list[int] | None:
        sockets = []
        for connection in self._holders.connect_for_write(exchange, wanted):
            if connection.is_relayed:
                return None
            sockets.append(connection.descriptor())
        return sockets

    def _fail(self, exchange: Exchange, failure: Failure) -> NoReturn:
        holder, number, reply = failure
        peer = self._holders.peers[holder]
        connection = next(connection for connection in exchange.connections if connection.peer == peer)
        if number != errno.EPROTO:
            raise connection.lost(number)
        connection.unread(reply)
        protocol.receive_rows_head(connection)  # If the holder has sent an error, this raises it.
        raise protocol.wrong_reply()
