"""Calls in the background. Those of one caller to one object keep their order."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from gpumuster_core.objects.lock import context


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` enlist here, which is the only sign that a method waits in them."""

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        context.call.begin_waiting()

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        context.call.end_waiting()


class CallFuture(Future[Any]):
    """A method that waits for one of these can be called back meanwhile."""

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
        if context.call.lock and not super().done():
            with suppress(TimeoutError, CancelledError):
                self.exception(0.001)
        return super().done()

    def _wait(self, wait: Callable[[float | None], Any], timeout: float | None) -> Any:
        call = context.call
        call.begin_waiting()
        try:
            return wait(timeout)
        finally:
            call.end_waiting()


class _SerialExecutor:
    """Executors refuse work once a script has ended, but a rank goes on serving then. So this uses plain threads."""

    def __init__(self) -> None:
        self.last: CallFuture | None = None
        self._queue: deque[tuple[CallFuture, Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def add(self, work: Callable[[], Any]) -> CallFuture:
        future = self.last = CallFuture()
        with self._lock:
            self._queue.append((future, work))
            idle = len(self._queue) == 1
        if idle:
            threading.Thread(target=self._work, name="gpumuster-future", daemon=True).start()
        return future

    def _work(self) -> None:
        more = True
        while more:
            future, work = self._queue[0]
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            with self._lock:
                self._queue.popleft()
                more = bool(self._queue)
                if self.last is future:
                    self.last = None


def in_background(work: Callable[[], Any], order: Hashable | None) -> Future[Any]:
    """Work with the same `order` from the same caller is done in turn."""
    executor = _SerialExecutor() if order is None else context.call.executors.setdefault(order, _SerialExecutor())
    return executor.add(work)


def catch_up(order: Hashable, timeout: float | None) -> None:
    """Wait for this caller's earlier futures, so that a plain call does not overtake them."""
    if (executor := context.call.executors.get(order)) and executor.last:
        with suppress(TimeoutError):
            executor.add(lambda: None).result(timeout)
        if executor.last and not executor.last.done():
            raise TimeoutError
