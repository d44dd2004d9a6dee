"""Shows on standard error how far a long transfer has come. A short one shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpumuster_core import text

SILENT_SECONDS = 2.0


@contextmanager
def showing(doing: str, total: int | None, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more bytes are done. A terminal gets one line that is redrawn."""
    redraws = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    began = time.monotonic()
    done, due, shown = 0, began + SILENT_SECONDS, False

    def show(end: str) -> None:
        speed = text.size(done / max(time.monotonic() - began, 1e-6))
        amount = text.size(done) if total is None else f"{done / (total or 1):.0%} of {text.size(total)}"
        line = f"{doing}: {amount}, {speed}/s"
        print(f"\r{line}   " if redraws else line, end=end, file=sys.stderr, flush=True)

    def advance(nbytes: int) -> None:
        nonlocal done, due, shown
        done += nbytes
        if not quiet and time.monotonic() >= due:
            due, shown = time.monotonic() + (0.2 if redraws else 10), True
            show("" if redraws else "\n")

    try:
        yield advance
    finally:
        if shown:
            show("\n")
