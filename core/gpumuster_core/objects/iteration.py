"""The rank's side of a cursor: a generator or iterator that one connection steps through."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from gpumuster_core.objects.cursor import END
from gpumuster_core.objects.hosted import Hosted
from gpumuster_core.objects.lock import Call, served_call
from gpumuster_core.objects.thread import ThreadEnded

Complete = Callable[[Coroutine[Any, Any, Any]], Any]


class Iteration:
    """A generator keeps its own grad mode. One that rests inside `no_grad` must not change it for other callers."""

    def __init__(self, hosted: Hosted, items: Iterator[Any] | AsyncGenerator[Any, Any]) -> None:
        self._hosted = hosted
        self._items: Any = items
        self._grad_enabled = torch.is_grad_enabled()
        # A loop that ends closes its async generators, so a callback's has to last from step to step.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop) if hosted.is_called_back() else None

    def advance(self) -> Any:
        """The next item, or `END`."""
        with self._in_its_grad_mode():
            if isinstance(self._items, Iterator):
                return next(self._items, END)
            complete: Complete = self._runner.run if self._runner else self._hosted.complete
            return complete(_next_of(self._items))

    def close(self) -> None:
        """A generator's `finally` is the object's code. It runs on the thread of its steps, and as a call would."""
        if self._hosted.lock:
            with suppress(ThreadEnded):
                self._hosted.thread.submit(self._close)
                return
        self._close()

    def _close(self) -> None:
        lock = self._hosted.lock
        call = Call(lock, ())
        outer = served_call.set(call)
        if lock:
            lock.enter(call)
        try:
            with self._in_its_grad_mode():
                if self._runner:
                    self._runner.close()
                self._items = None
        finally:
            served_call.reset(outer)
            if lock:
                lock.leave(call)

    @contextmanager
    def _in_its_grad_mode(self) -> Iterator[None]:
        with torch.set_grad_enabled(self._grad_enabled):
            yield
            self._grad_enabled = torch.is_grad_enabled()


async def _next_of(items: AsyncGenerator[Any, Any]) -> Any:
    return await anext(items, END)
