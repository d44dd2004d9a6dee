"""Background threads, in a process that may have no room for another."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpumuster_core.errors import LimitError


def start(name: str, work: Callable[..., object], *args: object) -> None:
    """Start a daemon thread. Raises `LimitError` if the system, or an interpreter that is exiting, refuses."""
    try:
        threading.Thread(target=work, args=args, name=f"gpumuster-{name}", daemon=True).start()
    except (RuntimeError, MemoryError) as error:
        raise LimitError(f"This process cannot start a thread ({error}). Use fewer, or raise `ulimit -u`.") from None


@contextmanager
def heartbeat(seconds: float, beat: Callable[[], object]) -> Iterator[None]:
    """Call `beat` at this interval while the block runs, to show others that this process has not been stopped."""
    running = threading.Lock()
    running.acquire()

    def keep_beating() -> None:
        while not running.acquire(timeout=seconds):
            with suppress(Exception):  # The block finds out by itself what has gone wrong.
                beat()

    try:
        with suppress(LimitError):  # The block is still right without it. It can only be taken for stopped.
            start("heartbeat", keep_beating)
        yield
    finally:
        running.release()
