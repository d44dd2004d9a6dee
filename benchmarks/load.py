"""Keeps CPUs busy with pure Python, in ranks or in processes that have nothing to do with them."""

import mmap
import os
import signal
import subprocess
import sys
import threading
import time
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


_COUNTER = """
import mmap, sys
count = memoryview(mmap.mmap(int(sys.argv[1]), 8)).cast("Q")
while True:
    count[0] += 1
"""


@contextmanager
def counting(processes: int) -> Iterator[Callable[[], int]]:
    """Unrelated processes that count as fast as they can. Yields a function that gives the sum of their counts."""
    counts = []
    with ExitStack() as stack:
        for _ in range(processes):
            memory = os.memfd_create("count")
            stack.callback(os.close, memory)
            os.ftruncate(memory, 8)
            counts.append(memoryview(mmap.mmap(memory, 8)).cast("Q"))
            process = subprocess.Popen([sys.executable, "-c", _COUNTER, str(memory)], pass_fds=[memory])
            stack.callback(process.wait)
            stack.callback(process.kill)
        while not all(count[0] for count in counts):
            time.sleep(0.01)
        yield lambda: sum(count[0] for count in counts)
