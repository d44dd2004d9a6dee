"""Parquet files, and Arrow's own files and streams. Feather and Hugging Face's datasets use the latter two."""

import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from gpumuster_core import text
from gpumuster_core.errors import CapacityError, FileError
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.columns import COLUMNS_AT_ONCE
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.formats import arrow_headers
from gpumuster_core.rows.io.formats.arrow_headers import BatchHeader
from gpumuster_core.rows.io.source import Columns, Container, Key, Part, Source
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.system import memory

_CONTAINERS: dict[bytes, Container] = {b"PAR1": "parquet", b"ARRO": "arrow file", b"\xff\xff\xff\xff": "arrow stream"}
_BUFFER_BYTES = 64 << 10  # Without a buffer, pyarrow reads a column of a whole row group at once.
_MOST_ROWS_OF_MANY_COLUMNS = 1 << 18
_MOST_VALUES_OF_LISTS = 4 << 20
_RELEASE_SECONDS = 5

_releasing = threading.Lock()

_Batches = Callable[[list[str], int, int], Iterator[Any]]
"""Takes the names of columns, how many rows to skip, and about how many to unpack at a time."""


def recognises(start: bytes) -> bool:
    if start.startswith(b"\xff\xff\xff\xff"):  # Raw values may begin so too. In a stream, a schema's length follows.
        return 0 < int.from_bytes(start[4:8], "little") < 1 << 28 and start[4] % 8 == 0
    return start.startswith((b"PAR1", b"ARROW1"))


def inspect(file: File, stream: Stream, key: Key) -> Source:
    container = _CONTAINERS[stream.read(4)]
    try:
        from gpumuster_core.rows.io import arrow_columns
    except ImportError:
        raise FileError(
            f"{file.path} is {'Parquet' if container == 'parquet' else 'Arrow'}, which needs pyarrow on "
            f'{socket.gethostname()}. Install it: pip install "gpumuster[arrow]"'
        ) from None
    schema, rows, headers = _outline(stream, container)

    def require_room(names: Sequence[str]) -> None:
        needed = max((arrow_columns.unpacked_bytes(schema, names, header.lengths) for header in headers), default=0)
        if needed > memory.room():
            raise CapacityError(
                f"{file.path} has a record batch that needs {text.size(needed)} when it is unpacked, and "
                f"{socket.gethostname()} has room for {text.size(memory.room())}. Write it in smaller batches."
            )

    def chunks(name: str, step: int) -> Iterator[Any]:
        require_room([name])
        return (batch.column(name) for batch in _batches_in(stream, container)([name], 0, step))

    spec, names, lengths = arrow_columns.describe(file.path, schema, rows, key, chunks)
    require_room(names)
    return Source.whole(file, spec, Columns(container, names, lengths))


class ColumnReader:
    """Unpacks about `step` rows at a time. An Arrow file is unpacked in the batches in which it was written.

    Each Parquet column that is being read takes a few MiB for its pages and its dictionary. So a few are read at a
    time, and unless the reader `resumes` with further rows, they are closed before the next ones are opened.
    """

    summed: Checksum | None = None

    def __init__(self, stream: Stream, part: Part, encoding: Columns, step: int, *, resumes: bool) -> None:
        self._path = part.file.path
        self._encoding = encoding
        self._batches = _batches_in(stream, encoding.container)
        self._width = COLUMNS_AT_ONCE if has_many_columns(encoding) else len(encoding.names)
        self._step = min(step, _MOST_ROWS_OF_MANY_COLUMNS) if has_many_columns(encoding) else step
        self._resumes = resumes
        self._cursors: dict[int, _Cursor] = {}  # By their first column.

    def read(self, skipped: int, out: Array) -> None:
        from gpumuster_core.rows.io import arrow_columns

        lengths = self._encoding.lengths
        for first in range(0, len(self._encoding.names), self._width):
            names = self._encoding.names[first : first + self._width]
            target = out if lengths is not None else out[:, first : first + self._width]
            cursor = self._cursors.get(first) or _Cursor(self._batches(list(names), skipped, self._step))
            done = 0
            while done < len(target):
                batch = cursor.take(len(target) - done)
                rows = target[done : done + len(batch)]
                arrow_columns.copy_rows(self._path, batch, names, lengths, skipped + done, rows)
                done += len(batch)
            if self._resumes:
                self._cursors[first] = cursor


def has_many_columns(encoding: Columns) -> bool:
    """Such a part takes far less memory if all of its rows are read in one step."""
    return encoding.container == "parquet" and len(encoding.names) > COLUMNS_AT_ONCE


class _Cursor:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._left: Any = ()

    def take(self, most: int) -> Any:
        """The next rows: at least one."""
        while not len(self._left):
            self._left = next(self._batches, None)
            if self._left is None:
                raise EOFError("it ends before its last row")
        batch, self._left = self._left[:most], self._left[most:]
        return batch


def release_memory() -> None:
    """pyarrow keeps the memory that it has freed, for later. A node server has better uses for it."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow:
        # Its allocator skips a release while another thread's is under way. A forked child may never get the lock.
        is_alone = _releasing.acquire(timeout=_RELEASE_SECONDS)
        try:
            pyarrow.default_memory_pool().release_unused()
        finally:
            if is_alone:
                _releasing.release()


def _outline(stream: Stream, container: Container) -> tuple[Any, int, list[BatchHeader]]:
    """The schema, the number of rows, and the headers of Arrow's record batches. No values are unpacked for this."""
    import pyarrow as pa

    stream.seek(0)
    if container == "parquet":
        parquet = _parquet(stream)
        return parquet.schema_arrow, parquet.metadata.num_rows, []
    if container == "arrow file":
        schema, headers = pa.ipc.open_file(stream).schema, arrow_headers.in_file(stream)
    else:
        schema, headers = pa.ipc.open_stream(stream).schema, arrow_headers.in_stream(stream)
    return schema, sum(header.rows for header in headers), headers


def _batches_in(stream: Stream, container: Container) -> _Batches:
    stream.seek(0)
    if container == "parquet":
        return partial(_parquet_batches, _parquet(stream))
    return partial(_arrow_batches, stream, container)


def _parquet_batches(parquet: Any, names: list[str], skipped: int, step: int) -> Iterator[Any]:
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if skipped < group.num_rows:  # A reader of several row groups would keep those that it has finished in memory.
            rows = min(step, _rows_that_fit(group, names[0])) if len(names) == 1 else step
            yield from _after(skipped, parquet.iter_batches(rows, [number], names, use_threads=False))
        skipped = max(0, skipped - group.num_rows)


def _rows_that_fit(group: Any, name: str) -> int:
    """Lists that turn out to be ragged may be far longer than the first, by which the step was chosen."""
    columns = map(group.column, range(group.num_columns))
    values = sum(column.num_values for column in columns if column.path_in_schema.startswith(f"{name}."))
    return int(max(1, _MOST_VALUES_OF_LISTS * group.num_rows // max(1, values)))


def _arrow_batches(stream: Stream, container: Container, names: list[str], skipped: int, step: int) -> Iterator[Any]:
    import pyarrow as pa

    open_reader = pa.ipc.open_file if container == "arrow file" else pa.ipc.open_stream
    stream.seek(0)
    schema = open_reader(stream).schema
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=[*map(schema.get_field_index, names)], use_threads=False)
    batches = reader = open_reader(stream, options=options)
    if container == "arrow file":
        batches = (reader.get_batch(number) for number in range(reader.num_record_batches))
    return _after(skipped, map(_validated, batches))


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # Arrow's batches are used as they lie, and a wrong offset in one would crash us.
    return batch


def _after(skipped: int, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield batch[skipped:]
        skipped = max(0, skipped - len(batch))


def _parquet(stream: Stream) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
