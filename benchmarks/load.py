"""Keeps CPUs busy with pure Python, in ranks or in processes that have nothing to do with them."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager


class Spinner:
    """A shared object that holds its rank's interpreter."""

    def start(self) -> None:
        self._going = True
        self._thread = threading.Thread(target=self._spin)
        self._thread.start()

    def stop(self) -> None:
        self._going = False
        self._thread.join()

    def _spin(self) -> None:
        while self._going:
            pass


@contextmanager
def spinning(spinners: Sequence[Spinner]) -> Iterator[None]:
    with ExitStack() as stack:
        for spinner in spinners:
            spinner.start()
            stack.callback(spinner.stop)
        yield


@contextmanager
def unauthenticated(count: int) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a context manager inside which they run."""

    def tell(how: signal.Signals) -> None:
        for process in processes:
            process.send_signal(how)

    @contextmanager
    def running() -> Iterator[None]:
        tell(signal.SIGCONT)
        yield
        tell(signal.SIGSTOP)

    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        tell(signal.SIGSTOP)
        yield running
    finally:
        tell(signal.SIGKILL)
