"""Background tasks, work in threads, and waiting for a change."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

import anyio.to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_running: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that runs to its end even if nobody waits for it, and whose crash is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_note_end)
    return task


def _note_end(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        logging.getLogger("gpumuster").error("A background task failed.", exc_info=task.exception())


class Threads:
    """Runs blocking work, up to `most` at once. Each kind of work has its own, so that none can starve another."""

    def __init__(self, most: int) -> None:
        self._limiter = anyio.CapacityLimiter(most)

    @property
    def are_all_busy(self) -> bool:
        return not self._limiter.available_tokens

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=self._limiter)


class Changes:
    def __init__(self) -> None:
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    def announce(self) -> None:
        for condition, waiter in self._waiters:
            if not waiter.done() and condition():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Whether the condition came true in time. It is tested at each announcement."""
        if condition():
            return True
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append((condition, waiter))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await waiter
                    return True
        finally:
            self._waiters.remove((condition, waiter))
        return bool(condition())
