"""Finishes a node's writes to a replay buffer, however long another node is away.

A write that was merely given up could leave a gap below the length, or land later on a newer item.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from gpumuster_core.errors import LimitError, NotFoundError, UnavailableError
from gpumuster_core.replay.ring import dropped
from gpumuster_core.system import threads

T = TypeVar("T")

_RETRY_SECONDS = 0.2


class Finisher:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._failures: dict[Callable[[], object], str] = {}  # Why each write that is being tried again last failed.
        self._is_closed = False
        self._changed = threading.Condition()

    def await_earlier(self) -> None:
        """Call this before a write begins, so that writes do not pile up while a node is away."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._failures, self._patience):
                raise not_written(next(iter(self._failures.values())))

    def carry_out(self, write: Callable[[], T]) -> T:
        """If `write` fails, this raises, and it is called again in the background until it succeeds."""
        try:
            return write()
        except NotFoundError:
            raise dropped() from None
        except Exception as error:
            with self._changed:
                self._failures[write] = str(error)
            try:
                threads.start("replay", self._repeat, write)
            except LimitError:
                self._repeat(write)
            raise UnavailableError(f"{error} These items will still be written if all nodes answer again.") from None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _repeat(self, write: Callable[[], object]) -> None:
        while not self._is_closed:
            try:
                write()
                break
            except NotFoundError:
                break
            except Exception as error:
                with self._changed:
                    self._failures[write] = str(error)
                    self._changed.wait(_RETRY_SECONDS)
        with self._changed:
            del self._failures[write]
            self._changed.notify_all()


def not_written(cause: object) -> UnavailableError:
    return UnavailableError(f"{cause} These items have not been written.")
