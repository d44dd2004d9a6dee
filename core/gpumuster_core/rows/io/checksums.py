"""CRC-32, as zlib computes it. The sums of neighbouring ranges combine, so each node sums only what it reads."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, reading

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # In a CRC, the highest bit stands for the lowest power of x.
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Checksum:
    """The sum of a file's bytes `start` to `stop`."""

    start: int
    stop: int
    crc32: int


def verify(file: File, expected: Checksum, pieces: Iterable[Checksum]) -> None:
    """Compare with the sums of what has been read. Bytes that none of those covers are read here."""
    position, crc32 = expected.start, 0
    for piece in [*sorted(pieces, key=lambda piece: piece.start), Checksum(expected.stop, expected.stop, 0)]:
        if piece.start < position:  # The file has been loaded more than once.
            continue
        if piece.start > position:
            crc32 = _continued(crc32, file, position, piece.start)
        position, crc32 = piece.stop, combine(crc32, piece.crc32, piece.stop - piece.start)
    if crc32 != expected.crc32:
        raise FileError(f"{file.path} is damaged: its values do not match the checksum that was saved with them.")


def combine(first: int, second: int, second_bytes: int) -> int:
    """The sum of two ranges together. Bytes that follow a range multiply its sum by x to the number of their bits."""
    power = _ONE >> 8
    while second_bytes:
        if second_bytes & 1:
            first = _product(first, power)
        power, second_bytes = _product(power, power), second_bytes >> 1
    return first ^ second


def _product(left: int, right: int) -> int:
    """Of two polynomials, modulo the CRC's own."""
    result = 0
    for power in range(32):
        if left & (_ONE >> power):
            result ^= right
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return result


def _continued(crc32: int, file: File, start: int, stop: int) -> int:
    with reading(file) as stream:
        stream.seek(start)
        for position in range(start, stop, _CHUNK_BYTES):
            crc32 = zlib.crc32(stream.read(min(_CHUNK_BYTES, stop - position)), crc32)
    return crc32
