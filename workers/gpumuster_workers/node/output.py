"""Collects what ranks print. The node server holds the pipes, so the last words of a rank that crashes are kept."""

import fcntl
import os
import select
import sys
import termios
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpumuster_core import limits
from gpumuster_core.system import threads
from gpumuster_core.system.console import Stream
from gpumuster_core.system.screen import Screen

# After the last write, lines that are held back become due by time alone.
_REMINDER_SECONDS, _REMINDERS = 0.1, 5


class Line(NamedTuple):
    """One that is not `finished` is live, and the next of its rank and stream takes its place."""

    rank: int
    stream: Stream
    text: str
    finished: bool = True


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
        self._screen = Screen()
        self._sent_live = ""
        self._live_due: float | None = None
        self._lock = threading.Lock()
        self._reader, self.writer = os.pipe()
        self._open = True
        threads.start("output", self._follow)

    def take(self, *, flush: bool) -> list[Line]:
        """The lines since the last call, and then the live one if it is due. With `flush`, that is finished too."""
        with self._lock:
            self._read()
            is_end = flush or not self._open
            texts = self._screen.take(time.monotonic(), flush=is_end)
            lines = [Line(self._rank, self._stream, text) for text in texts]
            live = self._take_live(is_replaced=bool(lines), is_end=is_end)
        return lines if live is None else [*lines, Line(self._rank, self._stream, live, finished=False)]

    def _take_live(self, *, is_replaced: bool, is_end: bool) -> str | None:
        """A change waits a moment. That limits the rate, and hides ordinary lines that are written in pieces."""
        live, now = self._screen.live, time.monotonic()
        is_urgent = is_end or (is_replaced and bool(self._sent_live))  # A bar must not flicker as lines go by.
        if is_replaced:
            self._sent_live, self._live_due = "", None
        if live == self._sent_live:
            self._live_due = None
            return None
        self._live_due = self._live_due or now + limits.LIVE_LINE_SECONDS
        if not is_urgent and now < self._live_due:
            return None
        self._sent_live, self._live_due = live, None
        return live

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        reminders = 0
        while self._open:
            events = poll.poll(1000 * _REMINDER_SECONDS if reminders else None)
            reminders = _REMINDERS if events else reminders - 1
            with self._lock:
                self._open = self._read() or not any(happened & select.POLLHUP for _, happened in events)
                has_news = bool(events or self._sent_live or not self._screen.is_clear)
            if has_news:
                self._wake.set()
        os.close(self._reader)
        os.close(self._read_signal)

    def _read(self) -> bool:
        """Whether there was anything."""
        size = _unread_bytes(self._reader) if self._open else 0
        if size:
            os.eventfd_write(self._read_signal, 1)
            self._screen.write(os.read(self._reader, size), time.monotonic())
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
