"""Stops a method on the thread that serves it, when its caller has pressed Ctrl-C."""

import asyncio
import ctypes
import sys
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, TypeVarTuple

from gpumuster_core.system import threads

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Interrupted(BaseException):
    """Not an `Exception`, so that the user's `except Exception` lets it through."""


def outside_imports(thread: int | None, interrupt: Callable[[], None]) -> None:
    """Call `interrupt` now, or if this thread is importing an installed library, as soon as it has finished.

    A library that is left half-imported stays broken, and torch imports much of itself at the first training step.
    """

    def later() -> None:
        while _is_importing(thread):
            time.sleep(0.005)
        interrupt()

    if _is_importing(thread):
        threads.start("interrupt", later)
    else:
        interrupt()


def _is_importing(thread: int | None) -> bool:
    frame = sys._current_frames().get(thread or 0)
    while frame and frame.f_back:
        is_import = frame.f_code.co_name == "<module>" and "importlib" in frame.f_back.f_code.co_filename
        if is_import and "-packages/" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


class Interrupts:
    """Calls are known by ids that their callers choose.

    Only the main thread gets signals. Any other raises at its next line of Python, so not during one long sleep.
    """

    def __init__(self) -> None:
        self._threads: dict[int, int] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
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

    def complete(
        self, call: int, coroutine: Coroutine[Any, Any, T], complete: Callable[[Coroutine[Any, Any, T]], T]
    ) -> T:
        """Within `run`, pass a method's coroutine to `complete`, which runs it on an event loop.

        The loop itself would swallow `Interrupted`. So while the coroutine waits, its task is cancelled instead.
        """
        if self._threads.pop(call, None) is None:
            self._take_delivery()
        return complete(self._as_task(call, coroutine))

    async def _as_task(self, call: int, coroutine: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._tasks[call] = task
        try:
            if call in self._interrupted:
                coroutine.close()
                raise Interrupted
            return await self._step_through(call, coroutine)
        finally:
            with self._lock:
                del self._tasks[call]

    @types.coroutine
    def _step_through(self, call: int, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        step: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            try:
                self._threads[call] = threading.get_ident()
                awaited = step(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                if self._threads.pop(call, None) is None:
                    self._take_delivery()
            try:
                step, value = coroutine.send, (yield awaited)
            except BaseException as error:
                step, value = coroutine.throw, error

    def interrupt(self, call: int) -> None:
        outside_imports(self._threads.get(call), lambda: self._interrupt(call))

    def _interrupt(self, call: int) -> None:
        with self._lock:
            self._interrupted.append(call)
            thread = self._threads.pop(call, None)
            if thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
            elif call in self._tasks:
                self._tasks[call].get_loop().call_soon_threadsafe(self._tasks[call].cancel)

    def _take_delivery(self) -> None:
        """Once `interrupt` has let go of the lock, the exception is pending, and Python raises it after any call."""
        with self._lock:
            threading.get_ident()
