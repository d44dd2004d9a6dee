"""A tensor as a client uses it: gathers and writes on NumPy arrays, by the compiled path where that can do them."""

from collections.abc import Callable, Iterator

import numpy as np

from gpumuster_core import limits, text
from gpumuster_core.compiled import core
from gpumuster_core.coordination.names import TensorEntry, listing
from gpumuster_core.errors import InvalidError, LimitError, NotFoundError, UnavailableError
from gpumuster_core.link.connection import Lost
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.models import Shard, TensorInfo
from gpumuster_core.rows import recycling
from gpumuster_core.rows.client.compiled_path import CompiledPath
from gpumuster_core.rows.client.holders import Holders
from gpumuster_core.rows.client.python_path import PythonPath
from gpumuster_core.rows.layout import Layout
from gpumuster_core.rows.protocol import ConfirmHeld
from gpumuster_core.rows.segment import cell_dtype
from gpumuster_core.rows.updates import Update
from gpumuster_core.serialization.arrays import DTYPES, Array, raw

_FILL_BYTES = 8 << 20

# Looking for repeated rows costs a sort. It pays once this much would cross the network, in rows that are not tiny.
_REPEATS_FROM_BYTES, _REPEATS_FROM_ROW_BYTES = 1 << 20, 256
_MIXER = np.int64(0x61C8864680B583EB)


class Table:
    """Reads this node's rows from shared memory, and asks each other node once."""

    def __init__(self, link: Link, entry: TensorEntry, *, use_compiled: bool = True) -> None:
        self.link = link
        self.entry = entry
        self.on_gpus = entry.device == "cuda"
        self._holders = Holders(link, entry)
        self.holders = self._holders.peers
        self.layout = Layout(entry.shard_rows, range(len(link.shards)) if self.on_gpus else link.access.rank_nodes)
        self._python = PythonPath(self._holders, self.layout)
        self._compiled = CompiledPath(core, self._holders, self.layout) if core and use_compiled else None
        self._dtype = DTYPES[entry.spec.dtype]
        self._row_shape = entry.spec.shape[1:]
        self._row_bytes = entry.spec.row_bytes
        self._cell = cell_dtype(self._row_bytes)
        self._most_rows = min(limits.ROWS_PER_REQUEST, limits.RESULT_BYTES // (self._row_bytes or 1))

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
        rows = rows.ravel()
        if size >= _REPEATS_FROM_BYTES and self._mostly_repeats(rows):
            distinct, places = np.unique(self.layout.wrap(rows), return_inverse=True)
            if len(distinct) < count:
                raw(self.gather(distinct)).view(self._cell).take(
                    places, None, np.ndarray(count, self._cell, out), "clip"
                )
                return out
        try:
            self._gather(rows, out)
        except UnavailableError as error:
            if not (isinstance(error.__cause__, Lost) and error.__cause__.why == "closed"):
                raise
            self._gather(rows, out)  # An idle connection had gone stale, or the tensor was dropped meanwhile.
        return out

    def _gather(self, rows: Array, out: Array) -> None:
        if not (self._compiled and self._compiled.gather(rows, out)):
            self._python.gather(rows, np.ndarray(len(rows), self._cell, out))

    def _mostly_repeats(self, rows: Array) -> bool:
        home = self._holders.home
        if self._row_bytes < _REPEATS_FROM_ROW_BYTES or all(span.node == home for span in self.layout.spans):
            return False
        # All copies of one row in sixteen, which tell as much as all rows and sort faster. The mixing defeats strides.
        sample = np.sort(rows[rows * _MIXER >> 60 == 0] if len(rows) > 1024 else rows)
        return bool(np.count_nonzero(sample[1:] == sample[:-1]) * 2 >= len(sample))

    def write(self, rows: Array, values: Array, *, add: bool = False, columns: Array | None = None) -> None:
        """Set or add to rows. `values` has the tensor's dtype and one row, perhaps broadcast, for each of `rows`.

        With `columns`, which count through a row, single values are set and the rest of each row is left alone.
        """
        if add and self.entry.spec.dtype.startswith("float8"):
            raise InvalidError(f"{self.entry.spec.dtype} is for storage and cannot be added to. Use bfloat16.")
        if columns is None:
            check_row_count(rows.size)
        rows = rows.ravel()
        if not (len(rows) and self._row_bytes):
            self.layout.split(rows)
            self.require_listed()
        elif columns is not None:
            self._python.patch(rows, columns.ravel(), values.reshape(len(rows)))
        else:
            values = values.reshape(len(rows), *self._row_shape)
            if not (self._compiled and self._compiled.write(rows, values, add=add)):
                self._python.write(rows, values, add=add)

    def update(self, update: Update, rows: Array, gradients: Array) -> None:
        """Have the holders step these rows, which must be distinct, rising and not negative."""
        if gradients.size:
            self._python.update(update, rows, gradients)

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
        segment = self._holders.segment(writable=True)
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
