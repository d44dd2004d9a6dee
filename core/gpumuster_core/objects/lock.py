"""Lets calls into an object one at a time, and lets a waiting method be called back by what it waits for."""

import itertools
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any

Chain = tuple[int, ...]
"""The ids of the calls that led to a call."""


class Call:
    """A method that is being served."""

    __slots__ = ("chain", "executors", "id", "lock", "waits")

    def __init__(self, lock: "ReentrantLock | None", causes: Chain) -> None:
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

    def enter(self, call: Call, has_left: Callable[[], bool]) -> None:
        """Wait until the call may go in. If its caller has left by then, it is not carried out."""
        with self._lock:
            while self._inside and not (self._inside[-1].waits and self._inside[-1].id in call.chain):
                self._sleep()
                if has_left():
                    raise ConnectionResetError
            self._inside.append(call)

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


class _Context(threading.local):
    """The call that this thread serves. A thread that serves none has a stand-in, with no causes and no lock."""

    def __init__(self) -> None:
        self.call = Call(None, ())
        self.call.chain = ()


def new_call_id() -> int:
    return next(_ids)


def _start_afresh() -> None:
    global _ids
    _ids = itertools.count(secrets.randbits(62))


def _forget_after_fork() -> None:
    _start_afresh()
    inherited = context.call.chain  # A child that a method waits for may call it back.
    context.call = Call(None, ())
    context.call.chain = inherited


_ids = itertools.count()
_start_afresh()
context = _Context()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
