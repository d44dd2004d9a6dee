"""Collects what ranks print. The node server holds the pipes, so the last words of a rank that crashes are kept."""

import fcntl
import os
import select
import sys
import termios
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from gpumuster_core import limits
from gpumuster_core.system import threads

Stream = Literal["stdout", "stderr"]


class Line(NamedTuple):
    rank: int
    stream: Stream
    text: str


class Pipe:
    """One stream of one rank, cut into lines. A rank that prints faster than they are fetched loses the oldest.

    `wake` is set when there is something to take. `read_signal` is an eventfd for the rank's `OutputGauge`.
    """

    def __init__(
        self, rank: int, stream: Stream, wake: threading.Event | None = None, read_signal: int | None = None
    ) -> None:
        self._wake = wake or threading.Event()
        self._read_signal = os.eventfd(0) if read_signal is None else os.dup(read_signal)
        self._rank = rank
        self._stream = stream
        self._lines: deque[bytes] = deque(maxlen=limits.LOG_LINES)
        self._count = 0
        self._partial = b""
        self._lock = threading.Lock()
        self._reader, self.writer = os.pipe()
        self._open = True
        threads.start("output", self._follow)

    def take(self, *, flush: bool) -> list[Line]:
        """The lines since the last call. With `flush`, a last line that has not been ended comes too."""
        with self._lock:
            self._read()
            lines, dropped = list(self._lines), self._count - len(self._lines)
            self._lines.clear()
            self._count = 0
            if self._partial and (flush or not self._open):
                lines.append(self._partial)
                self._partial = b""
        if dropped:
            lines.insert(0, f"[{dropped:,} lines were dropped]".encode())
        # Of a progress bar that redraws itself, the last state is kept.
        shown = (line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines)
        return [Line(self._rank, self._stream, text) for text in shown]

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while self._open:
            ((_, happened),) = poll.poll()
            with self._lock:
                self._open = self._read() or not happened & select.POLLHUP
            self._wake.set()
        os.close(self._reader)
        os.close(self._read_signal)

    def _read(self) -> bool:
        """Whether there was anything."""
        size = _unread_bytes(self._reader) if self._open else 0
        if size:
            os.eventfd_write(self._read_signal, 1)
            lines = (self._partial + os.read(self._reader, size)).split(b"\n")
            *ended, self._partial = (piece for line in lines for piece in _cut(line))
            self._lines += ended
            self._count += len(ended)
        return size > 0


class OutputGauge:
    """The rank's side. It tells whether anything has been printed, by whatever means, without asking the node."""

    def __init__(self, pipes: Sequence[int], read_signal: int) -> None:
        self._pipes = pipes
        self._read_signal = read_signal
        for descriptor in (*pipes, read_signal):
            os.set_inheritable(descriptor, False)

    def has_grown(self) -> bool:
        """Since the last call. Output is in a pipe, or else the node has signalled before it took it out."""
        try:
            is_unread = any(map(_unread_bytes, self._pipes))
            with suppress(BlockingIOError):
                return os.eventfd_read(self._read_signal) > 0
        except OSError:  # The user's code has closed them.
            return True
        return is_unread


def _unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def _cut(line: bytes) -> Iterator[bytes]:
    """A line in pieces that are not too long, cut between UTF-8 characters."""
    most = limits.LOG_LINE_BYTES
    while len(line) > most:
        end = next((end for end in range(most, most - 4, -1) if line[end] & 0xC0 != 0x80), most)
        yield line[:end]
        line = line[end:]
    yield line
