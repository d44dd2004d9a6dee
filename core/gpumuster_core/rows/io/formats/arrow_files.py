"""Parquet files, and Arrow's own files and streams. Feather and Hugging Face's datasets use the latter two."""

import socket
from collections.abc import Iterator
from typing import Any

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.source import Columns, Container, Key, Part, Source
from gpumuster_core.serialization.arrays import Array

_CONTAINERS: dict[bytes, Container] = {b"PAR1": "parquet", b"ARRO": "arrow file", b"\xff\xff\xff\xff": "arrow stream"}
_BUFFER_BYTES = 2 << 20  # Without a buffer, pyarrow reads a column of a whole row group at once.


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
    schema, rows = _schema_and_rows(stream, container)

    def first_row(name: str) -> Any:
        batches = (batch for batch in _batches(stream, container, [name], 0, 1) if len(batch))
        return next(batches).column(name)[:1]

    spec, names, lengths = arrow_columns.describe(file.path, schema, rows, key, first_row)
    return Source.whole(file, spec, Columns(container, names, lengths))


class ColumnReader:
    """Unpacks about `step` rows at a time. An Arrow file is unpacked in the batches in which it was written."""

    summed: Checksum | None = None

    def __init__(self, stream: Stream, part: Part, encoding: Columns, step: int) -> None:
        self._stream = stream
        self._path = part.file.path
        self._encoding = encoding
        self._step = step
        self._batches: Iterator[Any] | None = None
        self._left: Any = ()

    def read(self, skipped: int, out: Array) -> None:
        from gpumuster_core.rows.io import arrow_columns

        container, names, lengths = self._encoding.container, self._encoding.names, self._encoding.lengths
        self._batches = self._batches or _batches(self._stream, container, list(names), skipped, self._step)
        while len(out):
            while not len(self._left):
                self._left = next(self._batches, None)
                if self._left is None:
                    raise EOFError("it ends before its last row")
            batch, self._left = self._left[: len(out)], self._left[len(out) :]
            arrow_columns.copy_rows(self._path, batch, names, lengths, skipped, out[: len(batch)])
            out, skipped = out[len(batch) :], skipped + len(batch)


def _schema_and_rows(stream: Stream, container: Container) -> tuple[Any, int]:
    """No values are unpacked for this."""
    import pyarrow as pa

    stream.seek(0)
    if container == "parquet":
        parquet = _parquet(stream)
        return parquet.schema_arrow, parquet.metadata.num_rows
    if container == "arrow file":
        reader = pa.ipc.open_file(stream)
        return reader.schema, reader.count_rows()
    schema = pa.ipc.open_stream(stream).schema
    stream.seek(0)
    batches = (message for message in pa.ipc.MessageReader.open_stream(stream) if message.type == "record batch")
    return schema, sum(pa.ipc.read_record_batch(message, pa.schema([])).num_rows for message in batches)


def _batches(stream: Stream, container: Container, names: list[str], skipped: int, step: int) -> Iterator[Any]:
    """The rows after the first `skipped`."""
    import pyarrow as pa

    stream.seek(0)
    if container == "parquet":
        parquet = _parquet(stream)
        groups = list(range(parquet.num_row_groups))
        while groups and parquet.metadata.row_group(groups[0]).num_rows <= skipped:
            skipped -= parquet.metadata.row_group(groups.pop(0)).num_rows
        # A reader of several row groups keeps those that it has finished in memory.
        batches = (batch for group in groups for batch in parquet.iter_batches(step, [group], names, use_threads=False))
    else:
        open_reader = pa.ipc.open_file if container == "arrow file" else pa.ipc.open_stream
        schema = open_reader(stream).schema
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=[*map(schema.get_field_index, names)], use_threads=False)
        batches = reader = open_reader(stream, options=options)
        if container == "arrow file":
            batches = (reader.get_batch(number) for number in range(reader.num_record_batches))
    for batch in batches:
        if container != "parquet":
            batch.validate(full=True)  # These are read as they lie, and a wrong offset in them would crash us.
        yield batch[skipped:]
        skipped = max(0, skipped - len(batch))


def _parquet(stream: Stream) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
