"""Stops a method on the thread that serves it, when its caller has pressed Ctrl-C."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Interrupted(BaseException):
    """Not an `Exception`, so that the user's `except Exception` lets it through."""


class Interrupts:
    """Calls are known by ids that their callers choose.

    Only the main thread gets signals. Any other raises at its next line of Python, so not during one long sleep.
    """

    def __init__(self) -> None:
        self._threads: dict[int, int] = {}
        self._interrupted: deque[int] = deque(maxlen=64)
        self._lock = threading.Lock()

    def run(self, call: int, method: Callable[[*Args], T], *args: *Args) -> T:
        """Raises `Interrupted` if the call is interrupted, even beforehand. Nothing is raised after this has ended."""
        try:
            self._threads[call] = threading.get_ident()
            if call in self._interrupted:
                raise Interrupted
            return method(*args)
        finally:
            if self._threads.pop(call, None) is None:
                self._take_delivery()

    def interrupt(self, call: int) -> None:
        with self._lock:
            self._interrupted.append(call)
            thread = self._threads.pop(call, None)
            if thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))

    def _take_delivery(self) -> None:
        """Once `interrupt` has let go of the lock, the exception is pending, and Python raises it after any call."""
        with self._lock:
            threading.get_ident()
