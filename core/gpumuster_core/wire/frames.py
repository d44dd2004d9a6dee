"""Frames: a fixed head, the sizes of the buffers, a body, and raw buffers."""

import enum
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpumuster_core import codec, limits, text
from gpumuster_core.compiled import core
from gpumuster_core.errors import Error, InvalidError, LimitError

MEDIA_TYPE = "application/vnd.gpumuster.frame"

HEAD = struct.Struct("<IIQQ")  # kind, number of buffers, key, size of the body
_HEAD_BYTES = HEAD.size
_INBOX_BYTES = 64 << 10
_JOIN_BELOW = 32 << 10  # Copying this much costs less than a second system call and a second packet.

Buffer = Any  # Anything contiguous that has the buffer protocol.


class Kind(enum.IntEnum):
    """What the body of a frame holds."""

    JSON = 1
    PICKLE = 2
    ERROR = 3  # Problem details, as JSON.
    GATHER = 4  # See rows/protocol.py. The key is the tensor's generation.
    ROWS = 5  # The reply to GATHER, and with no body to a write.
    WRITE = 6  # Row numbers as int64, and then their values.
    ADD = 7
    CALL = 8  # See objects/protocol.py. The key is the object's generation.
    RAISED = 9  # The reply to a call that raised: JSON, with the pickled exception in a buffer.
    REFERENCE = 10  # The result stays on its rank. JSON: the path to it, and its methods, or null if it is one.
    CURSOR = 11  # The result is an iterator that this connection now steps through, or that iterator has ended.
    LEASE = 12  # Rank 0 grants a spawn's sequencer lease with it, and the caller gives the lease back.
    PATCH = 13  # Like WRITE, for single values: they are numbered through the segment.
    PROGRESS = 14  # Comes before the reply to a long request. The key is the number of bytes done since the last.
    STAGE = 15  # See rows/staging.py. The key is the number of a block of rows.
    UNSTAGE = 16
    SETTLE = 17  # See link/writes.py. The ids of sessions that the server is to end. The reply is JSON.
    OUTPUT = 18  # Comes before the reply to a call: text that the method has printed. See objects/printing.py.
    UPDATE = 19  # A step of an optimizer. See rows/protocol.py.
    DRAW = 20  # Slots of a replay buffer, by their priorities. See replay/protocol.py.


class Frame(NamedTuple):
    kind: int
    body: Buffer = b""
    buffers: Sequence[Buffer] = ()
    key: int = 0

    @classmethod
    def of_json(cls, value: object, buffers: Sequence[Buffer] = ()) -> "Frame":
        return cls(Kind.JSON, codec.encode(value), buffers)

    @classmethod
    def of_error(cls, error: Error) -> "Frame":
        return cls(Kind.ERROR, codec.encode(error.to_problem()))

    def json(self) -> Any:
        """The body as JSON. An error frame raises its error."""
        if self.kind not in (Kind.JSON, Kind.ERROR):
            raise InvalidError(f"Expected a frame that holds JSON, but got one of kind {self.kind}.")
        try:
            value = json.loads(bytes(self.body))
        except (ValueError, RecursionError) as error:
            raise InvalidError(f"The frame does not hold valid JSON: {error}") from None
        if self.kind == Kind.ERROR:
            raise Error.from_problem(value if isinstance(value, dict) else {})
        return value

    def pieces(self) -> list[Buffer]:
        """What to send, in order. Small neighbours are joined."""
        kind, body, buffers, key = self
        if type(body) is bytes and len(body) < _JOIN_BELOW and not buffers:
            return [HEAD.pack(kind, 0, key, len(body)) + body]
        size = memoryview(body).nbytes
        head = HEAD.pack(kind, len(buffers), key, size)
        sizes = [memoryview(buffer).nbytes for buffer in buffers]
        _check_size(len(sizes), size + sum(sizes))
        pieces, small = [], [head, struct.pack(f"<{len(sizes)}Q", *sizes)]
        for piece, length in zip((body, *buffers), (size, *sizes), strict=True):
            if length < _JOIN_BELOW:
                small.append(piece)
            else:
                pieces += [b"".join(small), piece] if small else [piece]
                small = []
        return [*pieces, b"".join(small)] if small else pieces

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())

    @staticmethod
    def from_bytes(data: Buffer) -> "Frame":
        """The one frame that these bytes hold, in writable and aligned memory of its own."""
        return _Replay(data, copies=True).only_frame()

    @staticmethod
    def view(data: Buffer) -> "Frame":
        """Like `from_bytes`, but body and buffers are memoryviews of `data`, so they may be read-only and unaligned."""
        return _Replay(data, copies=False).only_frame()


class Stream(Protocol):
    """The part of a socket that a connection needs."""

    def sendall(self, data: Buffer, /) -> None: ...
    def recv_into(self, buffer: Buffer, /) -> int: ...
    def settimeout(self, seconds: float | None, /) -> None: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class Connection:
    """Sends and receives frames. One thread uses it at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.inbox = np.empty(_INBOX_BYTES, np.uint8).data  # Its pages take no memory until they are used.
        self._ahead = self.inbox[:0]

    def send(self, frame: Frame) -> None:
        for piece in frame.pieces():
            self.write(piece)

    def write(self, data: Buffer) -> None:
        self.stream.sendall(data)

    def receive(self) -> Frame:
        if not self._ahead:
            inbox = self.inbox
            received = self._receive_some(inbox)
            kind, buffers, key, size = HEAD.unpack_from(inbox)
            if received == _HEAD_BYTES + size and not buffers:  # Most calls and replies come so: small, and whole.
                return tuple.__new__(Frame, (kind, bytearray(inbox[_HEAD_BYTES:received]), (), key))
            self._ahead = inbox[:received]
        return self.receive_rest(*self.receive_head())

    def receive_head(self) -> tuple[int, int, int, int]:
        """This reads ahead, so that a small frame takes one system call, and one wait for a busy interpreter."""
        ahead = self._ahead or self.inbox[: self._receive_some(self.inbox)]
        if len(ahead) < HEAD.size:
            self._ahead = ahead
            return HEAD.unpack(self.read(HEAD.size))
        self._ahead = ahead[HEAD.size :]
        return HEAD.unpack_from(ahead)

    def receive_rest(self, kind: int, buffers: int, key: int, size: int) -> Frame:
        _check_size(buffers, size)
        if not buffers:
            return Frame(kind, self.read(size), (), key)
        sizes = struct.unpack(f"<{buffers}Q", self.read(8 * buffers))
        _check_size(buffers, size + sum(sizes))
        return Frame(kind, self.read(size), [self.read(length) for length in sizes], key)

    def read(self, size: int) -> Buffer:
        """The next bytes, in writable and aligned memory of their own."""
        buffer = _allocate(size)
        self.fill(buffer, size)
        return buffer

    def fill(self, buffer: Buffer, size: int) -> None:
        """Read `size` bytes into a buffer of bytes of exactly that size."""
        if not size:
            return
        view, ahead = memoryview(buffer), self._ahead
        done = min(size, len(ahead))
        if done:
            view[:done] = ahead[:done]
            self._ahead = ahead[done:]
        while done < size:
            done += self._receive_some(view[done:])

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._ahead)

    def unread(self, data: bytes) -> None:
        """Go on from these bytes, which the compiled core has read from the socket."""
        self._ahead = memoryview(data)

    def close(self) -> None:
        self.stream.close()

    def _receive_some(self, buffer: Buffer) -> int:
        received = receive_into(self.stream, buffer)
        if not received:
            raise ConnectionResetError("the connection was closed")
        return received


def receive_into(stream: Stream, buffer: Buffer) -> int:
    """On the compiled path a blocking socket spins for a moment first, which spares a quick peer from waking us."""
    if core and type(stream) is socket.socket and stream.gettimeout() is None:
        return core.receive_into(stream.fileno(), buffer)
    return stream.recv_into(buffer)


def socket_options(patience: float) -> list[tuple[int, int, int]]:
    """Send at once, and notice when the other machine has gone, even with data under way if `patience` is not 0."""
    wanted = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6}
    wanted["TCP_USER_TIMEOUT"] = int(patience * 1000)
    known = [
        (socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in wanted.items() if hasattr(socket, name)
    ]
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *known]


def tune(sock: socket.socket, patience: float = 0) -> None:
    for option in socket_options(patience) if sock.family in (socket.AF_INET, socket.AF_INET6) else ():
        sock.setsockopt(*option)


def _check_size(buffers: int, size: int) -> None:
    if size > limits.FRAME_BYTES or buffers > limits.FRAME_BUFFERS:
        raise LimitError(
            f"A message of {text.size(size)} in {text.count(buffers, 'buffer')} is over the limit of "
            f"{text.size(limits.FRAME_BYTES)} in {limits.FRAME_BUFFERS:,}. Send it in parts."
        )


def _allocate(size: int) -> Buffer:
    # np.empty touches no page, so a false size costs nothing, and it asks for huge pages.
    try:
        return bytearray(size) if size < 4096 else np.empty(size, np.uint8)
    except MemoryError:
        raise LimitError(f"There is no memory for a message of {text.size(size)}. Send it in parts.") from None


class _Replay(Connection):
    """Reads bytes that are all there, so it knows a false size before it allocates."""

    def __init__(self, data: Buffer, *, copies: bool) -> None:
        self._left = np.frombuffer(data, np.uint8).data
        self._copies = copies

    def only_frame(self) -> Frame:
        frame = self.receive_rest(*HEAD.unpack(self.read(HEAD.size)))
        if self._left:
            raise InvalidError(f"The frame is followed by {text.count(len(self._left), 'byte')} too many.")
        return frame

    def read(self, size: int) -> Buffer:
        if size > len(self._left):
            raise InvalidError("The frame is cut short.")
        piece, self._left = self._left[:size], self._left[size:]
        if not self._copies:
            return piece
        copy = _allocate(size)
        memoryview(copy)[:] = piece
        return copy
