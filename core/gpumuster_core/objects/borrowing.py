"""Lets an object's thread read the sockets of its callers, because a hand-over between threads costs more than a call.

A session's own thread lends it, and sleeps until it is given back. That happens at the first request which is not a
small call to this object, and when the object is slow or idle. So the object never holds up anything but its own calls.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpumuster_core.compiled import core
from gpumuster_core.errors import Error, LimitError
from gpumuster_core.system import threads
from gpumuster_core.wire.frames import HEAD, Buffer, Frame, Kind
from gpumuster_core.wire.server import Session, error_reply

Serve = Callable[[Session, int, memoryview, Sequence[Buffer]], bool]
"""Answers a call from its frame's key, body and buffers. The body may be overwritten afterwards.

It returns False, and does nothing, if the session's own thread has to.
"""

SMALL_BYTES = 16 << 10
"""A call of up to this size arrives in one piece."""

_CALL = Kind.CALL  # An enum is slow to give its members.
_HEAD_BYTES = HEAD.size
_IDLE_MILLISECONDS = 250
_WATCH_SECONDS = 0.001  # After one or two of these in a single call, the other sessions are given back.


@dataclass(frozen=True, slots=True)
class _Loan:
    session: Session
    generation: int
    serve: Serve
    borrowed: "threading.Lock"


class _Poll:
    """It is open only while there are sessions to read, so that an idle object takes no descriptors."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.bell = os.eventfd(0)
        self.epoll.register(self.bell, select.EPOLLIN)
        self.inbox = memoryview(bytearray(4 * SMALL_BYTES))

    def close(self) -> None:
        self.epoll.close()
        os.close(self.bell)


class BorrowedSessions:
    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}
        self._poll: _Poll | None = None
        self._busy_with: object = None
        self._begun = 0
        self._is_watched = self._is_closed = False
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._busy_with is not None

    def add(self, session: Session, generation: int, serve: Serve) -> "threading.Lock | None":
        """Returns a lock that is released when the session is given back, or None if it has not been taken."""
        loan, descriptor = _Loan(session, generation, serve, threading.Lock()), session.socket.fileno()
        loan.borrowed.acquire()
        with self._lock:
            if self._is_closed:
                return None
            self._loans[descriptor] = loan  # First, because the object's thread may read the socket at once.
            try:
                self._poll = self._poll or _Poll()
                self._poll.epoll.register(descriptor, select.EPOLLIN)
            except OSError:  # Out of descriptors.
                del self._loans[descriptor]
                return None
            if self.is_busy:
                self._watch()
        return loan.borrowed

    def wake(self) -> None:
        with self._lock:
            if self._poll:
                os.eventfd_write(self._poll.bell, 1)

    # The rest is for the object's thread.

    def begin(self, work: object) -> None:
        """Until `end`, the thread reads no socket."""
        with self._lock:
            self._busy_with = work
            self._begun += 1
            if not self._is_watched and self._has_others():
                self._watch()

    def end(self) -> None:
        with self._lock:
            self._busy_with = None

    def serve_until_woken(self) -> bool:
        """False at once if there are no sessions to read."""
        poll = self._poll
        if poll is None:
            return False
        epoll, inbox = poll.epoll.fileno(), poll.inbox
        while not self._is_closed:
            descriptor, size = core.receive_any(epoll, inbox, _IDLE_MILLISECONDS) if core else self._receive_any(poll)
            loan = self._loans.get(descriptor)
            if loan is None:
                break
            self._busy_with = loan  # Without the lock: `add` lists its session first, and then looks at this.
            self._begun += 1
            if len(self._loans) > 1 and not self._is_watched:
                with self._lock:
                    self._watch()
            kind, buffers, key, body_size = HEAD.unpack_from(inbox)
            try:
                if kind != _CALL or key != loan.generation:
                    is_served = False
                elif size == _HEAD_BYTES + body_size and not buffers:
                    is_served = loan.serve(loan.session, key, inbox[_HEAD_BYTES:size], ())
                else:
                    is_served = _serve_with_buffers(loan, inbox[:size])
            except Exception as error:
                is_served = True
                with suppress(OSError):
                    loan.session.send_promptly(error_reply(error))
            with self._lock:
                self._busy_with = None
                if not is_served:
                    loan.session.unread(bytes(inbox[:size]))
                if not is_served or loan.session.unsent:
                    self._give_back(descriptor)
        else:
            descriptor = -1
        if descriptor == poll.bell:
            os.eventfd_read(poll.bell)
        else:
            with self._lock:
                self._give_back_others()
                self._poll = None
            poll.close()
        return True

    def close(self) -> None:
        """Give the sessions back, and take no more. One whose call is being served follows when that has ended."""
        with self._lock:
            self._is_closed = True
            self._give_back_others()
            if self._poll and not isinstance(self._busy_with, _Loan):
                self._poll.close()
                self._poll = None

    def _receive_any(self, poll: _Poll) -> tuple[int, int]:
        """As `Core.receive_any`."""
        ready = poll.epoll.poll(_IDLE_MILLISECONDS / 1000, 1)
        descriptor = ready[0][0] if ready else -1
        with suppress(KeyError, OSError):
            return descriptor, self._loans[descriptor].session.socket.recv_into(poll.inbox, 0, socket.MSG_DONTWAIT)
        return descriptor, 0

    def _keep_watching(self) -> None:
        """A session that nobody reads may bring a request for something else, or a callback that the call waits for."""
        while True:
            begun = self._begun
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if self.is_busy and self._begun == begun:
                    self._give_back_others()
                if len(self._loans) < 2 and not (self.is_busy and self._has_others()):
                    self._is_watched = False
                    return

    # These need the lock.

    def _has_others(self) -> bool:
        return len(self._loans) > isinstance(self._busy_with, _Loan)

    def _give_back(self, descriptor: int) -> None:
        assert self._poll
        self._poll.epoll.unregister(descriptor)
        self._loans.pop(descriptor).borrowed.release()

    def _give_back_others(self) -> None:
        for descriptor, loan in list(self._loans.items()):
            if loan is not self._busy_with:
                self._give_back(descriptor)

    def _watch(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            try:
                threads.start("watch", self._keep_watching)
            except LimitError:
                self._is_watched = False
                self._give_back_others()


def _serve_with_buffers(loan: _Loan, received: memoryview) -> bool:
    try:
        call = Frame.from_bytes(received)
    except Error:  # It is less than one frame, or more.
        return False
    return loan.serve(loan.session, call.key, memoryview(call.body), call.buffers)
