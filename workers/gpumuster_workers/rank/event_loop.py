"""The event loop on which a rank's main thread runs `async def` functions."""

import asyncio
from collections.abc import Coroutine, Iterator
from traceback import StackSummary
from types import FrameType
from typing import Any, TypeVar

from gpumuster_core.objects.interrupts import Interrupted
from gpumuster_workers.rank.interruption import Interruption

T = TypeVar("T")


class EventLoop:
    """It lasts, since connections, locks and tasks belong to the loop that made them. It turns only in async runs.

    It is never the thread's current loop in between, so a plain function may call `asyncio.run`.
    """

    def __init__(self, interruption: Interruption) -> None:
        self._interruption = interruption
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Any] | None = None

    def complete(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """If it fails or is interrupted, the tasks that it has started are cancelled, and waited for."""
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        loop = self._loop
        earlier = asyncio.all_tasks(loop)
        main = loop.create_task(coroutine)
        self._task = main

        def stop() -> None:
            at_work = asyncio.current_task(loop)
            if at_work is not main:
                loop.call_soon_threadsafe(main.cancel)
            # No cancellation reaches a task in a call that blocks. The loop's own code and earlier tasks are spared.
            if at_work and at_work not in earlier:
                raise Interrupted

        try:
            with self._interruption.handled_by(stop):
                return loop.run_until_complete(main)
        except BaseException:
            left = asyncio.all_tasks(loop) - earlier
            for task in left:
                if not task.cancelling():  # A second cancellation would cut its cleaning up short.
                    task.cancel()
            if left:
                loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
            raise
        finally:
            self._task = None

    def awaiting(self) -> str:
        """Where the run waits, as a stack. Empty while a task is at work, which the thread's own stack shows."""
        task = self._task
        if task is None or asyncio.current_task(task.get_loop()):
            return ""
        return "".join(StackSummary.extract(_suspended_frames(task.get_coro())).format())


def _suspended_frames(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    frame = getattr(coroutine, "cr_frame", None)
    if frame:
        yield frame, frame.f_lineno
        yield from _suspended_frames(coroutine.cr_await)
