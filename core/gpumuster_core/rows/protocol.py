"""The row protocol: the requests that a holder of rows answers, and the bytes of gathers and writes at both ends.

The key of each frame is the tensor's generation. Row numbers are int64, and count within the holder's own rows.

    GATHER         numbers             ->  ROWS  the rows' bytes, in that order
    WRITE, ADD     numbers, then rows  ->  ROWS  with no body
    PATCH          numbers of single values, counted through all rows, then those values  ->  ROWS  with no body
    UPDATE         an `Update`, rising numbers, then their rows' gradients  ->  ROWS  with no body

Any of them may be answered with an ERROR instead. core/compiled has both ends once more, in C.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.updates import WORKING_DTYPES, Update
from gpumuster_core.serialization.arrays import Array, Spec
from gpumuster_core.wire.frames import HEAD, Buffer, Connection, Frame, Kind
from gpumuster_core.wire.messages import Descriptors, Request

CHUNK_BYTES = 256 << 10
"""Rows move in chunks of this size, so that gathering and sending overlap and stay in the cache."""

WRITE_BYTES = 512 << 10
"""A write goes in requests that have this much of values."""

WRITTEN = Frame(Kind.ROWS).to_bytes()

# Plain integers are packed and compared faster.
_GATHER, _ROWS, _ERROR = int(Kind.GATHER), int(Kind.ROWS), int(Kind.ERROR)
_NUMBER_BYTES = 8
_UPDATE = struct.Struct("<4Q4d")


@dataclass(frozen=True)
class Allocate(Request[None]):
    """Make this holder's rows of a tensor, all zeros. They are freed again if the client goes before publishing.

    With `gradually`, a node takes the memory only as staged rows move in, so that it never has them twice.
    """

    is_long = True
    entry: TensorEntry
    gradually: bool = False


@dataclass(frozen=True)
class ConfirmHeld(Request[None]):
    """Fails, and says why, unless the holder has its rows of this tensor."""

    generation: int


@dataclass(frozen=True)
class ShareMemory(Request[Descriptors]):
    """Asks a node server on this machine for the descriptors of a tensor's segment, and of the group's read mark."""

    generation: int


class Served(NamedTuple):
    rows: int
    nbytes: int


@dataclass(frozen=True)
class CountServed(Request[Served]):
    """How much a holder has sent in reply to gathers."""


def pack_gather(generation: int, numbers: Array) -> bytes:
    return HEAD.pack(_GATHER, 0, generation, _NUMBER_BYTES * len(numbers)) + numbers.data


def unpack_gather(request: Frame, rows_held: int) -> Array | None:
    """The numbers, or None unless they fit a holder that has this many rows."""
    count, spare = divmod(len(request.body), _NUMBER_BYTES)
    unsigned = np.frombuffer(request.body, np.uint64, count)  # Seen so, a negative number is too large.
    if spare or (count and unsigned[unsigned.argmax()] >= rows_held):
        return None
    return unsigned.view(np.int64)


def pack_write(kind: Kind, generation: int, numbers: Array, values: Array, at: Array | slice) -> Array:
    """A whole frame, with `values[at]` copied straight into it."""
    start = HEAD.size + numbers.nbytes
    message = np.empty(start + len(numbers) * (values.nbytes // len(values)), np.uint8)
    HEAD.pack_into(message.data, 0, kind, 0, generation, len(message) - HEAD.size)
    np.ndarray(len(numbers), np.int64, message, HEAD.size)[:] = numbers
    part = np.ndarray((len(numbers), *values.shape[1:]), values.dtype, message, start)
    if isinstance(at, slice) or not values.flags.c_contiguous:  # `take` would first copy all of a broadcast array.
        part[:] = values[at]
    else:
        values.take(at, 0, part, "clip")
    return message


def unpack_write(request: Frame, cell: np.dtype[np.void], cells_held: int) -> tuple[Array, Array] | None:
    """The numbers and their cells, or None unless they fit a holder that has this many cells."""
    count, spare = divmod(len(request.body), _NUMBER_BYTES + cell.itemsize)
    unsigned = np.frombuffer(request.body, np.uint64, count)  # Seen so, a negative number is too large.
    if spare or not count or unsigned[unsigned.argmax()] >= cells_held:
        return None
    return unsigned.view(np.int64), np.frombuffer(request.body, cell, count, _NUMBER_BYTES * count)


def pack_update(generation: int, update: Update, numbers: Array, gradients: Array) -> bytes:
    """The frame as far as the gradients, which are sent from where they lie."""
    size = _UPDATE.size + numbers.nbytes + gradients.nbytes
    return HEAD.pack(Kind.UPDATE, 0, generation, size) + _UPDATE.pack(*update) + numbers.data


def unpack_update(request: Frame, held: Spec) -> tuple[Update, Array, Array] | None:
    """The update with its numbers and gradients, or None unless they fit a holder that has these rows."""
    if held.dtype not in WORKING_DTYPES:
        return None
    working = Spec(held.shape, WORKING_DTYPES[held.dtype])
    count, spare = divmod(len(request.body) - _UPDATE.size, _NUMBER_BYTES + working.row_bytes)
    if spare or count < 1:
        return None
    unsigned = np.frombuffer(request.body, np.uint64, count, _UPDATE.size)
    if unsigned[-1] >= held.rows or (unsigned[1:] <= unsigned[:-1]).any():
        return None
    gradients = working.with_rows(count).view(memoryview(request.body)[_UPDATE.size + unsigned.nbytes :])
    return Update(*_UPDATE.unpack_from(request.body)), unsigned.view(np.int64), gradients


def pack_rows_head(outbox: Buffer, generation: int, nbytes: int) -> None:
    """Put the head of a gather's reply at the start of `outbox`."""
    HEAD.pack_into(outbox, 0, _ROWS, 0, generation, nbytes)


def receive_rows_head(connection: Connection, nbytes: int = 0) -> None:
    """Read the head of a reply that has this many bytes of rows, or raise the error that has come instead."""
    kind, buffers, key, size = connection.receive_head()
    if kind == _ERROR:
        connection.receive_rest(kind, buffers, key, size).json()
    if kind != _ROWS or buffers or size != nbytes:
        raise wrong_reply()


def wrong_reply() -> InvalidError:
    return InvalidError("The holder did not reply with the rows that were asked for. Is it the same version?")
