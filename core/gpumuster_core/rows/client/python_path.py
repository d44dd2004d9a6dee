"""The client's side of the row protocol in Python: the reference for the compiled path, and the fallback from it."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.link.pool import Exchange
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.rows import protocol, segment
from gpumuster_core.rows.client.holders import Holders
from gpumuster_core.rows.layout import Layout, Share
from gpumuster_core.rows.protocol import CHUNK_BYTES, WRITE_BYTES
from gpumuster_core.rows.updates import Update
from gpumuster_core.serialization.arrays import Array, raw
from gpumuster_core.wire.frames import Kind


class PythonPath:
    """Each method takes some flat int64 row numbers, and checks their range."""

    def __init__(self, holders: Holders, layout: Layout) -> None:
        self._holders = holders
        self._layout = layout
        self._generation = holders.entry.generation

    def gather(self, rows: Array, cells: Array) -> None:
        home = None if segment.NEEDS_FENCES else self._holders.home
        self._gather(self._layout.partition(rows, home), cells, home)

    def write(self, rows: Array, values: Array, *, add: bool) -> None:
        shares = _one_for_each_node(self._layout.partition(rows, self._holders.home))
        step = WRITE_BYTES // max(values.nbytes // len(values), 8) or 1
        self._write(Kind.ADD if add else Kind.WRITE, shares, values, step)

    def patch(self, rows: Array, columns: Array, values: Array) -> None:
        """Set single values. Each holder gets one request, because a reader must not come between those of a row."""
        width = math.prod(self._holders.entry.spec.shape[1:])
        shares = [
            Share(node, at, theirs * width + (columns if at is None else columns[at]))
            for node, at, theirs in self._layout.partition(rows, self._holders.home)
        ]
        self._write(Kind.PATCH, shares, values, len(values))

    def update(self, update: Update, rows: Array, gradients: Array) -> None:
        """The rows rise, so each holder's gradients lie side by side and need no copy. Both paths use this."""
        self._layout.check_range(int(rows[0]), int(rows[-1]))
        step = WRITE_BYTES // gradients[0].nbytes or 1
        chunks: dict[int, list[tuple[Array, Array]]] = {}
        stops = rows.searchsorted([span.stop for span in self._layout.spans]).tolist()
        for span, first, last in zip(self._layout.spans, [0, *stops], stops, strict=False):
            for start in range(first, last, step):
                at = slice(start, min(start + step, last))
                chunks.setdefault(span.node, []).append((rows[at] - (span.start - span.offset), gradients[at]))
        with WriteExchange(self._holders.link) as exchange:
            connections = self._holders.connect_for_write(exchange, list(chunks))
            for turn, round in enumerate(itertools.zip_longest(*chunks.values())):
                for connection, chunk in zip(connections, round, strict=True):
                    if chunk:
                        if turn:
                            protocol.receive_rows_head(connection)
                        connection.write(protocol.pack_update(self._generation, update, *chunk))
                        connection.write(raw(chunk[1]))
            for connection in connections:
                protocol.receive_rows_head(connection)

    def _gather(self, shares: Iterable[Share], cells: Array, home: int | None) -> None:
        """Ask all other nodes, then take a chunk from each source in turn, so that no node waits for room to send.

        The node `home` is read from shared memory, so its source has no connection. A share without `positions` is
        the whole batch, and goes straight into `cells`.
        """
        step, longest = CHUNK_BYTES // cells.itemsize or 1, 0
        sources: list[tuple[PeerConnection | None, Share]] = []
        spoiled: list[Share] = []
        with Exchange(self._holders.link) as exchange:
            for share in shares:
                longest = max(longest, len(share.rows))
                if share.node == home:
                    sources.insert(0, (None, share))
                else:
                    asked = exchange.take(self._holders.peers[share.node])
                    asked.write(protocol.pack_gather(self._generation, share.rows))
                    sources.append((asked, share))
            needs_chunk = len(sources) > 1 or home is None  # Otherwise the one share is the whole batch.
            chunk = np.empty(min(step, longest), cells.dtype) if needs_chunk else cells
            for start in range(0, longest, step):
                for connection, (node, positions, rows) in sources:
                    wanted = rows[start : start + step]
                    if not len(wanted):
                        continue
                    into = cells[start : start + step] if positions is None else chunk[: len(wanted)]
                    if connection:
                        if not start:
                            protocol.receive_rows_head(connection, len(rows) * cells.itemsize)
                        connection.fill(into.view(np.uint8), into.nbytes)
                    else:
                        again = self._holders.segment(writable=False).try_take(wanted, into)
                        if again is not None:
                            places = start + again
                            spoiled.append(
                                Share(node, places if positions is None else positions[places], rows[places])
                            )
                    if positions is not None:
                        cells.put(positions[start : start + step], into)
        if spoiled:  # A write came between, so the node server is asked for these.
            nodes, targets, numbers = zip(*spoiled, strict=True)
            self._gather([Share(nodes[0], np.concatenate(targets), np.concatenate(numbers))], cells, None)

    def _write(self, kind: Kind, shares: list[Share], values: Array, step: int) -> None:
        """A chunk to each holder in turn, the next while it applies the last. So none needs room for all of it."""
        with WriteExchange(self._holders.link) as exchange:
            connections = self._holders.connect_for_write(exchange, [share.node for share in shares])
            for start in range(0, max(len(share.rows) for share in shares), step):
                for connection, (_, positions, numbers) in zip(connections, shares, strict=True):
                    some = numbers[start : start + step]
                    if len(some):
                        at = slice(start, start + step) if positions is None else positions[start : start + step]
                        message = protocol.pack_write(kind, self._generation, some, values, at)
                        if start:
                            protocol.receive_rows_head(connection)
                        connection.write(message)
            for connection in connections:
                protocol.receive_rows_head(connection)


def _one_for_each_node(shares: Iterable[Share]) -> list[Share]:
    """As the compiled path has them. 16-bit sums are rounded for each request, so both must send the same ones."""
    joined: dict[int, Share] = {}
    for share in shares:
        earlier = joined.setdefault(share.node, share)
        if earlier is not share:
            assert earlier.positions is not None and share.positions is not None
            positions = np.concatenate((earlier.positions, share.positions))
            order = positions.argsort(kind="stable")
            joined[share.node] = Share(share.node, positions[order], np.concatenate((earlier.rows, share.rows))[order])
    return list(joined.values())
