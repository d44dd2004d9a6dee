"""Calls in the background. Those of one caller to one object keep their order."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any

from gpumuster_core.objects.lock import current_call
from gpumuster_core.system import threads


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` enlist here, which is the only sign that a method waits in them."""

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        current_call().begin_waiting()

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        current_call().end_waiting()


class CallFuture(Future[Any]):
    """It can also be awaited. A method that waits for one of these can be called back meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._waiters = _Waiters()

    def result(self, timeout: float | None = None) -> Any:
        return self._wait(super().result, timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error: BaseException | None = self._wait(super().exception, timeout)
        return error

    def done(self) -> bool:
        """A method that polls this is waiting too, so callbacks get a moment."""
        if current_call().lock and not super().done():
            with suppress(TimeoutError, CancelledError):
                self.exception(0.001)
        return super().done()

    def __await__(self) -> Generator[Any, None, Any]:
        """If the task is cancelled, so is a call that has not been sent yet."""
        call, ended = current_call(), asyncio.wrap_future(self._when_done())
        call.begin_waiting()
        try:
            yield from ended
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            call.end_waiting()
        if self.cancelled():
            raise asyncio.CancelledError
        return super().result()

    def _when_done(self) -> Future[None]:
        """asyncio is not given the outcome, because it replaces some exceptions and hangs on StopIteration."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self.add_done_callback(lambda _: done.set_result(None))
        return done

    def _wait(self, wait: Callable[[float | None], Any], timeout: float | None) -> Any:
        call = current_call()
        call.begin_waiting()
        try:
            return wait(timeout)
        finally:
            call.end_waiting()


class _SerialExecutor:
    """Executors refuse work once a script has ended, but a rank goes on serving then. So this uses plain threads.

    Ctrl-C can strike between any two lines of `add`. So only a worker ever says that one is at work, and a worker
    that finds another there just ends.
    """

    def __init__(self) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self._has_worker = False
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self._queue or self._has_worker)

    def add(self, task: Callable[[], object]) -> None:
        with self._lock:
            self._queue.append(task)
            has_worker = self._has_worker
        if not has_worker:
            threads.start("future", self._work)

    def _work(self) -> None:
        with self._lock:
            if self._has_worker:
                return
            self._has_worker = True
        while True:
            with self._lock:
                if not self._queue:
                    self._has_worker = False
                    return
                task = self._queue.popleft()
            task()


def in_background(work: Callable[[], Any], order: Hashable | None) -> Future[Any]:
    """Work with the same `order` from the same caller is done one after another."""
    executor = _SerialExecutor() if order is None else current_call().executors.setdefault(order, _SerialExecutor())
    future = CallFuture()
    try:
        executor.add(partial(_fulfil, future, work, contextvars.copy_context()))
    except BaseException:
        future.cancel()  # It may be in the queue, and must not happen later, behind its caller's back.
        raise
    return future


def catch_up(order: Hashable, timeout: float | None) -> None:
    """Wait for this caller's earlier futures, so that a plain call does not overtake them."""
    executor = current_call().executors.get(order)
    if executor is None or executor.is_idle:
        return
    behind = threading.Lock()  # Unlike an event or a future, a bare lock cannot be left half-taken by Ctrl-C.
    behind.acquire()
    executor.add(behind.release)
    if not behind.acquire(timeout=-1 if timeout is None else timeout):
        raise TimeoutError


def _fulfil(future: CallFuture, work: Callable[[], Any], context: contextvars.Context) -> None:
    """The caller's context says whose classes the result has, and where the method's output goes."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)
