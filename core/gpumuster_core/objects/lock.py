"""Lets calls into an object one at a time, and lets a waiting method be called back by what it waits for."""

import itertools
import os
import secrets
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from gpumuster_core.wire.server import Session

Chain = tuple[int, ...]
"""The ids of the calls that led to a call."""


class Call:
    """A method that is being served. What it prints is sent to its `listener`."""

    __slots__ = ("chain", "executors", "id", "listener", "lock", "waits")

    def __init__(self, lock: "ReentrantLock | None", causes: Chain, listener: Session | None = None) -> None:
        self.listener = listener
        self.id = next(_ids)
        self.chain = (*causes, self.id)
        self.lock = lock
        self.waits = 0
        self.executors: dict[Any, Any] = {}

    def begin_waiting(self) -> None:
        if self.lock:
            self.lock.open_for(self)

    def end_waiting(self) -> None:
        if self.lock:
            self.lock.close_for(self)


class ReentrantLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside: list[Call] = []  # All but the last are waiting.
        self._sleepers = 0

    def enter(self, call: Call) -> None:
        """For the object's own thread. It has to wait only for a callback that has outlasted its cause."""
        if self._inside:  # While nobody is, no callback can come in either, so the usual case takes no lock.
            with self._lock:
                while self._inside:
                    self._sleep()
        self._inside.append(call)

    def enter_as_callback(self, call: Call, has_left: Callable[[], bool]) -> bool:
        """Go in while the call's cause waits. False if no cause of it is inside, or that leaves without waiting."""
        with self._lock:
            while any(other.id in call.chain for other in self._inside):
                if self._inside[-1].waits and self._inside[-1].id in call.chain:
                    self._inside.append(call)
                    return True
                self._sleep()
                if has_left():
                    raise ConnectionResetError
            return False

    def leave(self, call: Call) -> None:
        with self._lock:
            self._inside.remove(call)
            if self._sleepers:
                self._changed.notify_all()

    def open_for(self, call: Call) -> None:
        with self._lock:
            call.waits += 1
            if self._sleepers:
                self._changed.notify_all()

    def close_for(self, call: Call) -> None:
        """The method goes on only after a callback that is inside has ended."""
        with self._lock:
            call.waits -= 1
            while not call.waits and call in self._inside[:-1]:
                self._sleep()

    def _sleep(self) -> None:
        self._sleepers += 1
        try:
            self._changed.wait(1)
        finally:
            self._sleepers -= 1


class _Outside(threading.local):
    """A thread that serves no call has a stand-in, with no causes and no lock."""

    def __init__(self) -> None:
        self.call = Call(None, ())
        self.call.chain = ()


served_call: ContextVar[Call | None] = ContextVar("served_call", default=None)
"""It goes by context and not by thread, because the async methods of a concurrent object share a thread."""


def current_call() -> Call:
    return served_call.get() or _outside.call


def new_call_id() -> int:
    return next(_ids)


def _start_afresh() -> None:
    global _ids
    _ids = itertools.count(secrets.randbits(62))


def _forget_after_fork() -> None:
    _start_afresh()
    inherited = current_call().chain  # A child that a method waits for may call it back.
    served_call.set(None)
    _outside.call = Call(None, ())
    _outside.call.chain = inherited


_ids = itertools.count()
_start_afresh()
_outside = _Outside()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
