"""The client's side of the row protocol: gathers and writes, on NumPy arrays."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from gpumuster_core import limits, text
from gpumuster_core.coordination.names import TensorEntry, listing
from gpumuster_core.errors import InvalidError, LimitError, NotFoundError, UnavailableError
from gpumuster_core.link.connection import Lost, PeerConnection
from gpumuster_core.link.pool import Exchange, Link, Progress
from gpumuster_core.models import Shard, TensorInfo
from gpumuster_core.rows import protocol, recycling
from gpumuster_core.rows.layout import Layout, Share
from gpumuster_core.rows.protocol import CHUNK_BYTES, ConfirmHeld, ShareMemory
from gpumuster_core.rows.segment import Segment, cell_dtype
from gpumuster_core.serialization.arrays import DTYPES, Array, raw
from gpumuster_core.wire.frames import Kind

_FILL_BYTES = 8 << 20
_WRITE_BYTES = 512 << 10

# Looking for repeated rows costs a sort. It pays once this much would cross the network, in rows that are not tiny.
_REPEATS_FROM_BYTES, _REPEATS_FROM_ROW_BYTES = 1 << 20, 256
_MIXER = np.int64(0x61C8864680B583EB)

_mapped: weakref.WeakKeyDictionary[Link, dict[tuple[int, bool], Segment]] = weakref.WeakKeyDictionary()
"""Segments by generation and by whether they are writable. Mapping takes long, so all handles share these, and a
handle holds none itself, so that one to a dropped tensor keeps nothing mapped."""


class Table:
    """Reads this node's rows from shared memory, and asks each other node once."""

    def __init__(self, link: Link, entry: TensorEntry) -> None:
        self.link = link
        self.entry = entry
        self.on_gpus = entry.device == "cuda"
        self.holders = link.shards if self.on_gpus else link.nodes
        self.layout = Layout(entry.shard_rows, range(len(link.shards)) if self.on_gpus else link.access.rank_nodes)
        self._mapped = _mapped.setdefault(link, {})
        self._dtype = DTYPES[entry.spec.dtype]
        self._row_shape = entry.spec.shape[1:]
        self._row_bytes = entry.spec.row_bytes
        self._cell = cell_dtype(self._row_bytes)
        self._most_rows = min(limits.ROWS_PER_REQUEST, limits.RESULT_BYTES // (self._row_bytes or 1))
        self._chunk_rows = CHUNK_BYTES // (self._row_bytes or 1) or 1

    @property
    def info(self) -> TensorInfo:
        access, entry = self.link.access, self.entry
        nodes = [access.nodes[position].id for position in access.rank_nodes]
        shards = (Shard(rank, nodes[rank], span.start, span.stop) for rank, span in enumerate(self.layout.shards))
        return TensorInfo(entry.name, entry.spec.shape, entry.spec.dtype, tuple(shards), entry.device)

    def gather(self, rows: Array, out: Array | None = None) -> Array:
        """The rows with these int64 numbers, in an array of shape `(*rows.shape, *row_shape)`."""
        count = rows.size
        if count > self._most_rows:
            self.check_count(count)
        size = count * self._row_bytes
        if out is None:
            memory = recycling.block(size) if size in recycling.SIZES else None
            out = np.ndarray(rows.shape + self._row_shape, self._dtype, memory)
        if not size:
            self.layout.split(rows.ravel())  # There is nothing to fetch, but the rows and the tensor must exist.
            self.require_listed()
            return out
        rows, cells = rows.ravel(), np.ndarray(count, self._cell, out)
        if size >= _REPEATS_FROM_BYTES and self._mostly_repeats(rows):
            distinct, places = np.unique(self.layout.wrap(rows), return_inverse=True)
            if len(distinct) < count:
                raw(self.gather(distinct)).view(self._cell).take(places, None, cells, "clip")
                return out
        try:
            self._gather(self.layout.partition(rows, self._home), cells, self._home)
        except UnavailableError as error:
            if not (isinstance(error.__cause__, Lost) and error.__cause__.why == "closed"):
                raise
            # An idle connection had gone stale, or the tensor was dropped meanwhile.
            self._gather(self.layout.partition(rows, self._home), cells, self._home)
        return out

    def _mostly_repeats(self, rows: Array) -> bool:
        if self._row_bytes < _REPEATS_FROM_ROW_BYTES or all(span.node == self._home for span in self.layout.spans):
            return False
        # All copies of one row in sixteen, which tell as much as all rows and sort faster. The mixing defeats strides.
        sample = np.sort(rows[rows * _MIXER >> 60 == 0] if len(rows) > 1024 else rows)
        return bool(np.count_nonzero(sample[1:] == sample[:-1]) * 2 >= len(sample))

    def _gather(self, shares: Iterable[Share], cells: Array, home: int | None) -> None:
        """Ask all other nodes, then take a chunk from each source in turn, so that no node waits for room to send.

        The node `home` is read from shared memory, so its source has no connection. A share without `positions` is
        the whole batch, and goes straight into `cells`.
        """
        step, longest = self._chunk_rows, 0
        sources: list[tuple[PeerConnection | None, Share]] = []
        spoiled: list[Share] = []
        with Exchange(self.link) as exchange:
            for share in shares:
                longest = max(longest, len(share.rows))
                if share.node == home:
                    sources.insert(0, (None, share))
                else:
                    asked = exchange.take(self.holders[share.node])
                    asked.write(protocol.pack_gather(self.entry.generation, share.rows))
                    sources.append((asked, share))
            needs_chunk = len(sources) > 1 or home is None  # Otherwise the one share is the whole batch.
            chunk = np.empty(min(step, longest), self._cell) if needs_chunk else cells
            for start in range(0, longest, step):
                for connection, (node, positions, rows) in sources:
                    wanted = rows[start : start + step]
                    if not len(wanted):
                        continue
                    into = cells[start : start + step] if positions is None else chunk[: len(wanted)]
                    if connection:
                        if not start:
                            protocol.receive_rows_head(connection)
                        connection.fill(into.view(np.uint8), into.nbytes)
                    elif not self._segment(writable=False).try_take(wanted, into):
                        places = np.arange(start, start + len(wanted))
                        spoiled.append(Share(node, places if positions is None else positions[places], wanted))
                    if positions is not None:
                        cells.put(positions[start : start + step], into)
        if spoiled:  # A write came between, so the node server is asked for these.
            nodes, targets, again = zip(*spoiled, strict=True)
            self._gather([Share(nodes[0], np.concatenate(targets), np.concatenate(again))], cells, None)

    def write(self, rows: Array, values: Array, *, add: bool = False, columns: Array | None = None) -> None:
        """Set or add to rows. `values` has the tensor's dtype and one row, perhaps broadcast, for each of `rows`.

        With `columns`, which count through a row, single values are set and the rest of each row is left alone.
        """
        if add and self.entry.spec.dtype.startswith("float8"):
            raise InvalidError(f"{self.entry.spec.dtype} is for storage and cannot be added to. Use bfloat16.")
        if columns is None:
            check_row_count(rows.size)
        rows = rows.ravel()
        shares = list(self.layout.partition(rows, self._home))
        if not (shares and self._row_bytes):
            return self.require_listed()
        kind, shape = (Kind.ADD if add else Kind.WRITE, self._row_shape) if columns is None else (Kind.PATCH, ())
        if columns is not None:
            within, width = columns.ravel(), math.prod(self._row_shape)
            shares = [
                Share(node, at, theirs * width + (within if at is None else within[at])) for node, at, theirs in shares
            ]
        self._write(kind, shares, values.reshape(len(rows), *shape))
        return None

    def _write(self, kind: Kind, shares: list[Share], values: Array) -> None:
        """A chunk to each holder in turn, the next while it applies the last. So none needs room for all of it."""
        link, step = self.link, _WRITE_BYTES // max(values.nbytes // len(values), 8) or 1
        if kind == Kind.PATCH:  # A reader must not come between the values of one row.
            step = len(values)
        generation = self.entry.generation
        with Exchange(link) as exchange:
            for share in shares:  # Nothing is written unless every holder is there.
                if len(shares) > 1 and share.node != self._home:
                    link.prune(self.holders[share.node])
                exchange.take(self.holders[share.node])
            connections = exchange.connections
            if self.on_gpus and len(shares) > 1:  # A rank that has been replaced is there, but its shard is not.
                confirm = ConfirmHeld(generation)
                for connection in connections:
                    connection.send(confirm.to_frame())
                for connection in connections:
                    confirm.read_reply(connection.receive())
            for start in range(0, max(len(share.rows) for share in shares), step):
                for connection, (_, positions, numbers) in zip(connections, shares, strict=True):
                    some = numbers[start : start + step]
                    if len(some):
                        at = slice(start, start + step) if positions is None else positions[start : start + step]
                        message = protocol.pack_write(kind, generation, some, values, at)
                        if start:
                            protocol.receive_rows_head(connection)
                        connection.write(message)
            for connection in connections:
                protocol.receive_rows_head(connection)

    def fill(self, read: Callable[[int, int], Array], progress: Progress | None = None) -> None:
        """Write every row, from a function that returns rows `start` to `stop`."""
        for span in self.layout.spans if self._row_bytes else []:
            for start, stop in steps(span.start, span.stop, self._row_bytes):
                self.write(np.arange(start, stop, dtype=np.int64), read(start, stop))
                if progress:
                    progress((stop - start) * self._row_bytes)

    def shard(self, rank: int) -> Array:
        """A rank's shard as a writable view of the segment. Only for that rank, and for shards in host memory."""
        span = self.layout.shards[rank]
        spec = self.entry.spec.with_rows(span.stop - span.start)
        if not spec.nbytes:
            return np.empty(spec.shape, self._dtype)
        segment = self._segment(writable=True)
        if segment.dropped:
            assert self.link.home
            self.link.ask(self.link.home, ConfirmHeld(self.entry.generation))  # It says why.
        return spec.view(segment.cells[span.offset : span.offset + spec.rows].view(np.uint8))

    def require_listed(self) -> None:
        if self.entry not in listing(self.link, TensorEntry, self.entry.name):
            raise NotFoundError(f"The tensor {self.entry.name!r} has been dropped.")

    def check_count(self, rows: int) -> None:
        check_row_count(rows)
        check_size(rows * self._row_bytes, f"A batch of {rows:,} rows of {self.entry.name!r}")

    @cached_property
    def _home(self) -> int | None:
        return None if self.on_gpus or self.link.home is None else self.link.nodes.index(self.link.home)

    def _segment(self, *, writable: bool) -> Segment:
        key = self.entry.generation, writable
        segment = self._mapped.get(key)
        if segment is None:
            for age, (other, known) in enumerate(reversed(list(self._mapped.items())), 1):
                if known.dropped or age >= limits.MAPPED_TENSORS:
                    self._mapped.pop(other, None)
            segment = self._mapped[key] = self._map(writable=writable)
        return segment

    def _map(self, *, writable: bool) -> Segment:
        assert self.link.home
        self.link.prune(self.link.home)
        with Exchange(self.link) as exchange:
            connection = exchange.take(self.link.home)
            connection.send(ShareMemory(self.entry.generation).to_frame())
            descriptors = connection.receive_descriptors(1)
        try:
            return Segment(descriptors[0], self.entry.generation, self._row_bytes, writable=writable)
        except OSError as error:
            raise LimitError(f"This process cannot map the tensor {self.entry.name!r}: {error.strerror}.") from None
        finally:
            os.close(descriptors[0])


def check_row_count(rows: int) -> None:
    """The limit of gathers and writes alike. Row numbers take room even when their rows or values take none."""
    if rows > limits.ROWS_PER_REQUEST:
        raise LimitError(f"{rows:,} rows are over the limit of {limits.ROWS_PER_REQUEST:,} at once. Work in batches.")


def check_size(nbytes: int, what: str) -> None:
    if nbytes > limits.RESULT_BYTES:
        limit = text.size(limits.RESULT_BYTES)
        raise LimitError(f"{what} is {text.size(nbytes)}, and a result is limited to {limit}. Work in batches.")


def steps(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """A range of rows in pieces of a few MiB."""
    step = _FILL_BYTES // max(row_bytes, 8) or 1
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
