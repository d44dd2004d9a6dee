"""The client's side of the row protocol: gathers and writes, on NumPy arrays."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from gpumuster_core import limits, recycling, text
from gpumuster_core.arrays import DTYPES, Array, raw
from gpumuster_core.errors import InvalidError, LimitError, NotFoundError, UnavailableError
from gpumuster_core.link import Link, Peer
from gpumuster_core.models import Shard, TensorInfo
from gpumuster_core.names import TensorEntry, listing
from gpumuster_core.rows.layout import Layout, Share
from gpumuster_core.rows.segment import Segment, cell_dtype
from gpumuster_core.rows.store import CHUNK_BYTES
from gpumuster_core.wire.frames import HEAD, Connection, Frame, Kind
from gpumuster_core.wire.operations import request

_FILL_BYTES = 8 << 20
_GATHER, _ROWS = int(Kind.GATHER), int(Kind.ROWS)


class Table:
    """Reads this node's rows from shared memory, and asks each other node once."""

    def __init__(self, link: Link, entry: TensorEntry) -> None:
        self.link = link
        self.entry = entry
        self.layout = Layout(entry.shard_rows, link.access.rank_nodes)
        self._dtype = DTYPES[entry.spec.dtype]
        self._row_shape = entry.spec.shape[1:]
        self._row_bytes = entry.spec.row_bytes
        self._cell = cell_dtype(self._row_bytes)
        self._most_rows = min(limits.ROWS_PER_REQUEST, limits.RESULT_BYTES // (self._row_bytes or 1))
        self._chunk_rows = CHUNK_BYTES // (self._row_bytes or 1) or 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.link, self.entry)

    @property
    def info(self) -> TensorInfo:
        nodes, spec = self.link.access.nodes, self.entry.spec
        shards = (Shard(rank, nodes[s.node].id, s.start, s.stop) for rank, s in enumerate(self.layout.shards))
        return TensorInfo(self.entry.name, spec.shape, spec.dtype, tuple(shards))

    def gather(self, rows: Array, out: Array | None = None) -> Array:
        """The rows with these int64 numbers, in an array of shape `(*rows.shape, *row_shape)`."""
        count = rows.size
        if count > self._most_rows:
            self.check_count(count)
        if out is None:
            size = count * self._row_bytes
            memory = recycling.block(size) if size in recycling.SIZES else None
            out = np.ndarray(rows.shape + self._row_shape, self._dtype, memory)
        if not self._row_bytes:
            self.layout.split(rows.ravel())  # There is nothing to fetch, but the rows must exist.
            return out
        cells = np.ndarray(count, self._cell, out)
        try:
            self._gather(self.layout.deal(rows.ravel(), self._home), cells, self._home)
        except UnavailableError as error:
            if not isinstance(error.__cause__, ConnectionError):
                raise
            # An idle connection had gone stale, or the tensor was dropped meanwhile.
            self._gather(self.layout.deal(rows.ravel(), self._home), cells, self._home)
        return out

    def _gather(self, shares: Iterable[Share], cells: Array, home: int | None) -> None:
        """Ask all other nodes, then take a chunk from each source in turn, so that no node waits for room to send."""
        link, step = self.link, self._chunk_rows
        sources: list[tuple[Peer, Connection | None, Share]] = []
        spoiled: list[Share] = []
        peer, longest = "", 0
        try:
            for share in shares:
                peer, longest = link.nodes[share[0]], max(longest, len(share[2]))
                if share[0] == home:
                    sources.insert(0, (peer, None, share))
                else:
                    sources.append((peer, asked := link.take(peer), share))
                    asked.stream.sendall(
                        HEAD.pack(_GATHER, 0, self.entry.generation, 8 * len(share[2])) + share[2].data
                    )
            chunk = np.empty(min(step, longest), self._cell) if len(sources) > 1 or home is None else cells
            for start in range(0, longest, step):
                for peer, connection, (node, positions, rows) in sources:  # noqa: B007 - `peer` is blamed below
                    if not len(wanted := rows[start : start + step]):
                        continue
                    into = cells[start : start + step] if positions is None else chunk[: len(wanted)]
                    if connection:
                        self._receive(connection, into, first=not start)
                    elif not self._segment.try_take(wanted, into):
                        places = np.arange(start, start + len(wanted))
                        spoiled.append((node, places if positions is None else positions[places], wanted))
                    if positions is not None:
                        cells.put(positions[start : start + step], into)
        except BaseException as error:
            for _, connection, _ in sources:
                if connection:
                    connection.close()  # Its reply is unread, and must not answer a later request.
            if isinstance(error, OSError) and not isinstance(error, UnavailableError):
                raise link.explain(peer, error) from error
            raise
        for peer, connection, _ in sources:
            if connection:
                link.give_back(peer, connection)
        if spoiled:
            nodes, targets, again = zip(*spoiled, strict=True)
            self._gather([(nodes[0], np.concatenate(targets), np.concatenate(again))], cells, None)

    def _receive(self, connection: Connection, into: Array, *, first: bool) -> None:
        if first and (head := connection.receive_head())[0] != _ROWS:
            connection.receive_rest(*head).json()
            raise InvalidError("The node server did not reply with rows.")
        connection.fill(into.view(np.uint8), into.nbytes)

    def write(self, rows: Array, values: Array, *, add: bool = False) -> None:
        """Set or add to rows. `values` has the tensor's dtype and one row for each number in `rows`."""
        self.check_count(rows.size)
        shares = self.layout.split(rows.ravel())
        if not self._row_bytes:
            return
        cells = raw(values).view(self._cell)
        by_node: dict[Peer, list[tuple[Array, Array]]] = {}
        for node, positions, theirs in shares:
            part = cells if positions is None else cells.take(positions)
            by_node.setdefault(self.link.nodes[node], []).append((theirs, part))
        frames = {}
        for peer, parts in by_node.items():
            theirs, part = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            frames[peer] = Frame(Kind.ADD if add else Kind.WRITE, theirs, [part.view(np.uint8)], self.entry.generation)
        self.link.exchange(frames)

    def fill(self, read: Callable[[int, int], Array]) -> None:
        """Write every row, a few MiB at a time, from a function that returns rows `start` to `stop`."""
        step = _FILL_BYTES // max(self._row_bytes, 8) or 1
        for span in self.layout.spans if self._row_bytes else []:
            for start in range(span.start, span.stop, step):
                stop = min(start + step, span.stop)
                self.write(np.arange(start, stop, dtype=np.int64), read(start, stop))

    def shard(self, rank: int) -> Array:
        """A rank's shard as a writable view of the segment. Only for that rank."""
        span = self.layout.shards[rank]
        spec = self.entry.spec.with_rows(span.stop - span.start)
        if not spec.nbytes:
            return np.empty(spec.shape, self._dtype)
        if self._writable_segment.dropped:
            self._map(writable=True)  # The node server says why.
        return spec.view(self._writable_segment.cells[span.offset : span.offset + spec.rows].view(np.uint8))

    def require_listed(self) -> None:
        if self.entry not in listing(self.link, TensorEntry, self.entry.name):
            raise NotFoundError(f"The tensor {self.entry.name!r} has been dropped.")

    def check_count(self, rows: int) -> None:
        if rows > self._most_rows:
            raise LimitError(
                f"{rows:,} rows of {self.entry.name!r} are {text.size(rows * self._row_bytes)}, and one request is "
                f"limited to {text.size(limits.RESULT_BYTES)} and {limits.ROWS_PER_REQUEST:,} rows. Work in batches."
            )

    @cached_property
    def _home(self) -> int | None:
        return None if self.link.home is None else self.link.nodes.index(self.link.home)

    @cached_property
    def _segment(self) -> Segment:
        return self._map(writable=False)

    @cached_property
    def _writable_segment(self) -> Segment:
        return self._map(writable=True)

    def _map(self, *, writable: bool) -> Segment:
        assert self.link.home
        with self.link.talking_to(self.link.home) as connection:
            connection.send(request("share_memory", generation=self.entry.generation))
            descriptors = connection.receive_descriptors(1)
        try:
            return Segment(descriptors[0], self.entry.generation, self._row_bytes, writable=writable)
        finally:
            os.close(descriptors[0])
