"""Stops the job on a rank's main thread from another thread, and never anything before or after that job."""

import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SIGNAL = signal.SIGRTMIN + 7  # Users' code has its own uses for the well-known ones.


class Interrupted(BaseException):
    """Not an `Exception`, so that the user's `except Exception` lets it through."""


class Interruption:
    def __init__(self) -> None:
        self._turn: str | None = None
        self._called_off: deque[str] = deque(maxlen=16)

    def guard(self, turn: str, job: Callable[[], T]) -> T:
        """Run a job on the main thread. It raises `Interrupted` if its turn is called off, even beforehand."""
        signal.signal(_SIGNAL, self._on_signal)
        try:
            self._turn = turn
            self._on_signal()
            return job()
        finally:
            self._turn = None

    def call_off(self, turn: str) -> bool:
        """Returns whether the job of that turn was running."""
        self._called_off.append(turn)
        if running := self._turn == turn:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        return running

    def _on_signal(self, *_: object) -> None:
        if self._turn in self._called_off:
            self._turn = None
            raise Interrupted
