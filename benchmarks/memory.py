"""Watches how much memory a cluster on this machine and its client take."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Use:
    """In bytes."""

    before: int
    peak: int


def memory_in_use() -> int:
    """The private memory and page tables of this process and all below it, and the machine's shared memory."""
    total = psutil.virtual_memory().shared
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "VmPTE")))
    return total


@contextmanager
def watching() -> Iterator[Use]:
    use, done = Use(*[memory_in_use()] * 2), threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            use.peak = max(use.peak, memory_in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield use
    finally:
        done.set()
        watcher.join()
    use.peak = max(use.peak, memory_in_use())
