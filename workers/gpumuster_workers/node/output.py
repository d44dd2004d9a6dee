"""Collects what ranks print. The node server holds the pipes, so the last words of a rank that crashes are kept."""

import os
import select
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from gpumuster_core import limits

Stream = Literal["stdout", "stderr"]


class Line(NamedTuple):
    rank: int
    stream: Stream
    text: str


class Pipe:
    """One stream of one rank, cut into lines. A rank that prints faster than they are fetched loses the oldest."""

    def __init__(self, rank: int, stream: Stream) -> None:
        self._rank = rank
        self._stream = stream
        self._lines: deque[bytes] = deque(maxlen=limits.LOG_LINES)
        self._count = self._size = 0
        self._partial = b""
        self._lock = threading.Lock()
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._open = True
        threading.Thread(target=self._follow, name="gpumuster-output", daemon=True).start()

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

    def size(self) -> int:
        """How many bytes have ever been written to it."""
        with self._lock:
            self._read()
            return self._size

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while self._open:
            poll.poll()
            with self._lock:
                self._read()
        os.close(self._reader)

    def _read(self) -> None:
        if not self._open:
            return
        with suppress(BlockingIOError):
            data = os.read(self._reader, 1 << 18)  # More than a pipe holds, so this empties it.
            self._open, self._size = bool(data), self._size + len(data)
            lines = (self._partial + data).split(b"\n")
            *ended, self._partial = (piece for line in lines for piece in _cut(line))
            self._lines += ended
            self._count += len(ended)


def _cut(line: bytes) -> Iterator[bytes]:
    """A line in pieces that are not too long, cut between UTF-8 characters."""
    most = limits.LOG_LINE_BYTES
    while len(line) > most:
        end = next((end for end in range(most, most - 4, -1) if line[end] & 0xC0 != 0x80), most)
        yield line[:end]
        line = line[end:]
    yield line
