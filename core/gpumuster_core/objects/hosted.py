"""What a rank keeps for each object."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import NotFoundError
from gpumuster_core.objects.lock import ReentrantLock
from gpumuster_core.objects.thread import ObjectThread
from gpumuster_core.serialization import scopes
from gpumuster_core.serialization.scopes import Scope
from gpumuster_core.system.streams import ObjectStreams

T = TypeVar("T")


@dataclass(frozen=True)
class ThreadState:
    """What the constructor has left on its thread, as far as another thread can be given it."""

    grad_enabled: bool = True
    default_device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cuda_device: int | None = None


@dataclass
class Hosted:
    """An object on its rank. A concurrent one has no lock, and neither has one that is still being made."""

    streams: ObjectStreams
    thread: ObjectThread = field(default_factory=ObjectThread)
    scope: Scope = field(default_factory=Scope)
    state: ThreadState = field(default_factory=ThreadState)
    entry: ObjectEntry | None = None
    instance: Any = None
    lock: ReentrantLock | None = None

    def note_thread_state(self) -> None:
        self.state = ThreadState(torch.is_grad_enabled(), torch.get_default_device(), self.streams.current_device())

    @contextmanager
    def on_another_thread(self) -> Iterator[None]:
        """For callbacks, and for the calls of a concurrent object."""
        state = self.state
        self.scope.enter()
        self.streams.enter(state.cuda_device)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(state.grad_enabled))
            if state.default_device.type != "cpu":
                stack.enter_context(state.default_device)
            stack.callback(scopes.default.enter)  # The thread must not keep the object's code alive.
            yield

    def is_called_back(self) -> bool:
        """Whether the call that this thread serves is a callback."""
        return self.lock is not None and threading.get_ident() != self.thread.ident

    def complete(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """A callback cannot use the object's event loop, since the method that waits for it may be blocking that."""
        return asyncio.run(coroutine) if self.is_called_back() else self.thread.complete(coroutine)

    def let_go(self) -> None:
        """On the object's thread, so that `__del__` runs there too."""
        self.instance = None


def instance_missing(rank: int) -> NotFoundError:
    return NotFoundError(
        f"The object is no longer on rank {rank}: it has been dropped, or was lost when that rank was replaced. "
        "Make it again. For a spawn, gm.respawn makes only the instances that are missing."
    )
