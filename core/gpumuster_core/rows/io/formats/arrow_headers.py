"""What the record batches of an Arrow file or stream say of their own size.

pyarrow tells that only by unpacking a batch, which may be far too large. So their headers are read here. Those are
FlatBuffers, whose fields are known by their place in Arrow's Message.fbs and File.fbs.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from gpumuster_core.rows.io.files import Stream

_FOOTER_BATCHES = 3
_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_BYTES = 1, 2, 3
_BATCH_ROWS, _BATCH_ARRAYS = 0, 1
_RECORD_BATCH = 3  # Other messages hold the schema or a dictionary.

_CONTINUATION = b"\xff\xff\xff\xff"
_END = struct.Struct("<I6s")  # The length of a file's footer, and the magic word.


@dataclass(frozen=True)
class BatchHeader:
    """`lengths` has the length of each column, followed by those of the arrays that are nested in it."""

    rows: int
    lengths: list[int]


def in_file(stream: Stream) -> list[BatchHeader]:
    end = stream.seek(-_END.size, os.SEEK_END)
    length, _ = _END.unpack(stream.read(_END.size))
    stream.seek(end - length)
    offsets = [offset for offset, *_ in _Table(stream.read(length)).structs(_FOOTER_BATCHES, "<3q")]
    return [_batch(_message_at(stream, offset)) for offset in offsets]


def in_stream(stream: Stream) -> list[BatchHeader]:
    return [_batch(message) for message in _messages(stream) if message.number(_MESSAGE_KIND, "B") == _RECORD_BATCH]


class _Table:
    """A table of a FlatBuffer: the one that the offset at `pointer` leads to."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._read("<I", pointer)

    def number(self, field: int, form: str) -> int:
        place = self._place(field)
        return self._read(form, place) if place else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._place(field))

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        place = self._place(field)
        if not place:
            return []
        start = place + self._read("<I", place)
        size = self._read("<I", start) * struct.calcsize(form)
        return list(struct.iter_unpack(form, self._data[start + 4 : start + 4 + size]))

    def _place(self, field: int) -> int:
        """0 for a field that has its default."""
        places, slot = self._start - self._read("<i", self._start), 4 + 2 * field
        offset = self._read("<H", places + slot) if slot < self._read("<H", places) else 0
        return self._start + offset if offset else 0

    def _read(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self._data, place)[0])


def _messages(stream: Stream) -> Iterator[_Table]:
    size, offset = stream.seek(0, os.SEEK_END), 0
    while offset < size:
        message = _message_at(stream, offset)
        if message is None:
            return
        offset = stream.tell() + message.number(_MESSAGE_BODY_BYTES, "<Q")
        if offset > size:
            raise EOFError("it ends inside a record batch")
        yield message


def _message_at(stream: Stream, offset: int) -> _Table | None:
    """None for the mark that ends a stream."""
    stream.seek(offset)
    first = stream.read(4)
    (length,) = struct.unpack("<I", stream.read(4) if first == _CONTINUATION else first)
    return _Table(stream.read(length)) if length else None


def _batch(message: _Table | None) -> BatchHeader:
    if message is None:
        raise ValueError("a record batch is missing")
    header = message.table(_MESSAGE_HEADER)
    rows, lengths = header.number(_BATCH_ROWS, "<Q"), [length for length, _ in header.structs(_BATCH_ARRAYS, "<2Q")]
    if lengths and lengths[0] != rows:
        raise ValueError(f"a record batch has {rows:,} rows, but its first column {lengths[0]:,}")
    return BatchHeader(rows, lengths)
