"""Reads values that lie in a file as they would in memory, in any order."""

import math
import zipfile
import zlib

import numpy as np

from gpumuster_core.rows.conversion import convert_into
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import Stream
from gpumuster_core.rows.io.source import Part, Strided, row_major
from gpumuster_core.serialization.arrays import DTYPES, Array, raw

_CHUNK_BYTES = 1 << 20  # What has been read is summed and converted while it is in the cache.
_SMALL_READ_BYTES = 16 << 10  # Reading this much costs about as much as reading one value.
_MOST_BYTES_AT_ONCE = 1 << 30


class StridedReader:
    """`summed` covers the bytes that it has read, if the part has a checksum and they lie in order."""

    def __init__(self, stream: Stream, part: Part, encoding: Strided) -> None:
        # A member needs no closing, since `stream` is what is open.
        self._stream = stream if encoding.member is None else zipfile.ZipFile(stream).open(encoding.member)  # noqa: SIM115
        self._encoding = encoding
        self._dtype = DTYPES[part.spec.dtype].newbyteorder(">" if encoding.big_endian else "<")
        steps = zip(part.spec.shape, encoding.strides, row_major(part.spec), strict=True)
        self._in_order = all(length == 1 or stride == usual for length, stride, usual in steps)
        self._sums = self._in_order and part.checksum is not None
        self.summed: Checksum | None = None

    def read(self, skipped: int, out: Array) -> None:
        """Fill `out` with the part's rows after the first `skipped`."""
        self._read(self._encoding.offset + skipped * self._encoding.strides[0], out)

    def _read(self, offset: int, out: Array) -> None:
        """A block that is spread too widely is halved, in such a way that the file is read from front to back."""
        encoding, strides = self._encoding, self._encoding.strides
        is_plain = out.dtype == self._dtype and not (encoding.conjugate or encoding.negate)
        if self._in_order and is_plain and out.flags.c_contiguous:
            return self._fill(offset, raw(out))
        span = extent(out.shape, strides, self._dtype.itemsize)
        if span > min(_CHUNK_BYTES, max(_SMALL_READ_BYTES, 2 * out.size * self._dtype.itemsize)):
            axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
            front, back = np.array_split(out, 2, axis)
            self._read(offset, front)
            return self._read(offset + front.shape[axis] * strides[axis], back)
        stored = np.empty(span, np.uint8)
        self._fill(offset, stored)
        values: Array = np.ndarray(out.shape, self._dtype, stored, 0, strides)
        values = values.conj() if encoding.conjugate else values
        return convert_into(out, -values if encoding.negate else values)

    def _fill(self, offset: int, buffer: Array) -> None:
        self._stream.seek(offset)
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk = buffer[start : start + _CHUNK_BYTES].data
            if self._stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise EOFError("it ends before its last row")
            if self._sums:
                so_far = self.summed or Checksum(offset, offset, 0)
                self.summed = Checksum(so_far.start, so_far.stop + len(chunk), zlib.crc32(chunk, so_far.crc32))


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """How many bytes lie from the start of a block's first value to the end of its last."""
    return itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if math.prod(shape) else 0


def least_rows_at_once(part: Part, encoding: Strided) -> int:
    """Where columns lie one after the other, each step takes a read for each column, or unpacks the whole file."""
    steps = [stride for length, stride in zip(part.spec.shape[1:], encoding.strides[1:], strict=True) if length > 1]
    if encoding.strides[0] >= max(steps, default=0):
        return 1
    most = min(part.spec.rows // 8, _MOST_BYTES_AT_ONCE // part.spec.row_bytes)
    return most if encoding.member else min(most, _SMALL_READ_BYTES // DTYPES[part.spec.dtype].itemsize)
