"""A client's connection to one peer, which tells a peer that is busy from one that has been stopped."""

import errno
import math
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from gpumuster_core.link.membership import Peer
from gpumuster_core.wire.frames import Buffer, Connection, Stream, receive_into

if TYPE_CHECKING:
    from gpumuster_core.wire.relay import RelayStream

LOOKS = 4
"""A wait wakes this often within one silence timeout. Counting these, and not reading a clock, keeps a client that
was itself stopped from blaming its peer when it is continued."""

_SHORTEST_WAIT_SECONDS = 0.01  # What has arrived is still read when the deadline has passed.

_WAKE_SECONDS = 0.1  # How often a wait for a rank lets its caller do something else.

Why = Literal["unreachable", "closed", "cut off", "stopped", "deadline"]
FindStopped = Callable[[Sequence[Peer], float | None], Collection[Peer]]
"""Gives those of the peers that are stopped right now, by a deadline."""


class Lost(Exception):
    """An exchange cannot go on because of `peer`. `Link.explain` makes a user's error of it."""

    def __init__(self, peer: Peer, why: Why, detail: object = "timed out") -> None:
        super().__init__(str(detail))
        self.peer = peer
        self.why = why


class Suspicion:
    """Counts for how many looks in a row each peer has seemed stopped."""

    def __init__(self) -> None:
        self.wakes = 0
        self._looks: dict[Peer, int] = {}

    def note(self, suspects: Collection[Peer]) -> None:
        self._looks = {peer: self._looks.get(peer, 0) + 1 for peer in suspects}
        for peer, looks in self._looks.items():
            if looks >= LOOKS:
                raise Lost(peer, "stopped")


class PeerConnection(Connection):
    """Every failure is raised as `Lost`.

    A wait ends at the `deadline`, if there is one. With `watched` peers it lasts for as long as none of those is
    stopped. With neither, it ends when the peer has been silent for the silence timeout. A connection to a rank
    watches that rank unless it is told otherwise, because a user's method may take any time. It calls `while_waiting`
    several times a second.
    """

    def __init__(self, stream: Stream, peer: Peer, silence_timeout: float, find_stopped: FindStopped) -> None:
        super().__init__(stream)
        self.peer = peer
        self.session_id = b""  # By which the peer knows this connection, from the handshake.
        self.socket = stream if isinstance(stream, socket.socket) else None
        self.is_relayed = self.socket is None
        self._find_stopped = find_stopped
        self.while_waiting: Callable[[PeerConnection], None] | None = None
        self._wakes_a_look = math.ceil(silence_timeout / LOOKS / _WAKE_SECONDS) if peer.kind == "ranks" else 1
        self._wake_seconds = silence_timeout / LOOKS / self._wakes_a_look
        self._usually_watched: Sequence[Peer] = (peer,) if peer.kind == "ranks" else ()
        self.watched: Sequence[Peer] = self._usually_watched
        self.deadline: float | None = None
        self._usual_timeout: float | None = self._wake_seconds
        if self.socket and sys.platform == "linux":
            # Python's own time-out would cost one more system call for each read and write.
            interval = struct.pack("ll", *divmod(round(self._wake_seconds * 1e6), 10**6))
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)
            self._usual_timeout = None
        stream.settimeout(self._usual_timeout)

    def reset(self) -> None:
        """Forget the deadline and the watched peers of the last exchange."""
        self.watched = self._usually_watched
        if self.deadline is not None:
            self.deadline = None
            with suppress(OSError):  # It has been closed.
                self.stream.settimeout(self._usual_timeout)

    def write(self, data: Buffer) -> None:
        suspicion = None
        while True:
            try:
                if self.deadline is not None:
                    self._wake_by(self.deadline)
                if self.socket is None:
                    return self.stream.sendall(data)
                sent = self.socket.send(data)
            except OSError as error:
                suspicion = self._wait_longer(error, suspicion)
                continue
            if sent == (len(data) if type(data) is bytes else memoryview(data).nbytes):
                return None
            data, suspicion = np.frombuffer(data, np.uint8)[sent:], None

    def _receive_some(self, buffer: Buffer) -> int:
        suspicion = None
        while True:
            try:
                if self.deadline is not None:
                    self._wake_by(self.deadline)
                received = receive_into(self.stream, buffer)
            except OSError as error:
                suspicion = self._wait_longer(error, suspicion)
                continue
            if not received:
                raise Lost(self.peer, "closed", "the connection was closed")
            return received

    def receive_descriptors(self, count: int) -> list[int]:
        """Read a reply of `Descriptors`. They are sent when asked for, or reading ahead would swallow them."""
        assert self.socket
        self.receive().json()
        self.write(b"\0")
        suspicion = None
        while True:
            try:
                marker, descriptors, _, _ = socket.recv_fds(self.socket, 1, count)
            except OSError as error:
                suspicion = self._wait_longer(error, suspicion)
                continue
            if not marker:
                raise Lost(self.peer, "closed", "the connection was closed")
            if len(descriptors) != count:  # The kernel drops those that this process has no room for.
                for descriptor in descriptors:
                    os.close(descriptor)
                raise OSError(errno.EMFILE, "Too many open files")
            return descriptors

    def descriptor(self) -> int:
        """For the compiled core, which cannot use the relay."""
        assert self.socket
        return self.socket.fileno()

    def lost(self, error_number: int) -> Lost:
        """What the compiled core means by this errno."""
        if error_number == errno.EAGAIN:
            return Lost(self.peer, "stopped")
        if error_number == errno.ETIMEDOUT:
            return Lost(self.peer, "cut off", OSError(error_number, os.strerror(error_number)))
        if error_number in (errno.EHOSTUNREACH, errno.ENETUNREACH):
            return Lost(self.peer, "closed", OSError(error_number, os.strerror(error_number)))
        return Lost(self.peer, "closed", "the connection was closed")

    def is_stale(self) -> bool:
        """An idle connection has nothing to read, unless its peer has hung up."""
        if self.socket is None:
            return bool(getattr(self.stream, "closed", False))
        return _is_readable(self.socket)

    def has_input(self) -> bool:
        """Whether a frame has begun to arrive, or the peer has hung up."""
        if self.has_read_ahead:
            return True
        return _is_readable(self.socket) if self.socket else cast("RelayStream", self.stream).has_input()

    def abort(self) -> None:
        """From any thread: end the wait of the thread that uses this connection, which then closes it."""
        with suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)

    def _wake_by(self, deadline: float) -> None:
        self.stream.settimeout(min(seconds_until(deadline), self._wake_seconds))

    def _wait_longer(self, error: OSError, suspicion: Suspicion | None) -> Suspicion:
        """Returns if the error only says that some time has passed, and there is reason to go on waiting."""
        if error.errno == errno.ETIMEDOUT:  # TCP has given up.
            raise Lost(self.peer, "cut off", error) from None
        if not isinstance(error, BlockingIOError | TimeoutError):
            raise Lost(self.peer, "closed", error) from None
        if has_passed(self.deadline):
            raise Lost(self.peer, "deadline") from None
        if self.while_waiting:
            self.while_waiting(self)
        suspicion = suspicion or Suspicion()
        suspicion.wakes += 1
        if suspicion.wakes % self._wakes_a_look:
            return suspicion
        if self.watched:
            suspicion.note(self._find_stopped(self.watched, self.deadline))
        elif self.deadline is None:
            suspicion.note([self.peer])
        return suspicion


def _is_readable(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([sock], [], [], 0)[0])
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))


def deadline_in(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), _SHORTEST_WAIT_SECONDS)


def sooner(deadline: float | None, seconds: float) -> float:
    """The deadline, or this many seconds from now if that comes first."""
    other = time.monotonic() + seconds
    return other if deadline is None else min(deadline, other)


def is_silence(error: BaseException) -> bool:
    """Whether an error is about a peer that did not answer in time, and not about one that is gone."""
    return isinstance(error.__cause__, Lost) and error.__cause__.why in ("stopped", "deadline")
