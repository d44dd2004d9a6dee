"""The locks in a saved tensor's folder. They keep saves apart, and keep parts that are being loaded in place."""

import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from gpumuster_core.errors import FileError
from gpumuster_core.link.connection import LOOKS
from gpumuster_core.rows.io import manifest
from gpumuster_core.rows.io.files import File
from gpumuster_core.system import threads
from gpumuster_core.system.forks import closed_in_children

_POLL_SECONDS = 0.05


@contextmanager
def saving(folder: Path, silence_timeout: float) -> Iterator[None]:
    """One save at a time, or one would sweep away the other's parts. The holder shows life by touching the lock."""
    path, touched, since = folder / ".lock", None, time.monotonic()
    while True:
        # It is opened afresh each time, which makes a network file system look up its time again.
        with closed_in_children(io.FileIO(path, "a")) as lock:
            if _try_lock(lock):
                with threads.heartbeat(silence_timeout / LOOKS, partial(os.utime, path)):
                    yield
                return
            modified = os.fstat(lock.fileno()).st_mtime_ns
        if modified != touched:
            touched, since = modified, time.monotonic()
        if time.monotonic() > since + silence_timeout:
            raise FileError(
                f"Another process is saving to {folder}, and seems to be stopped. Continue or end it, or choose "
                f"another folder. It may be silent for {silence_timeout:g} s, and GPUMUSTER_SILENCE_TIMEOUT sets that."
            )
        time.sleep(_POLL_SECONDS)


@contextmanager
def keeping(files: Iterable[File]) -> Iterator[None]:
    """A load shares a lock on the first part of each save. It never waits: if the parts go, it notices that."""
    with ExitStack() as stack:
        parts = (file for file in files if manifest.PART.fullmatch(file.name))
        for first in {Path(part.path).with_name(manifest.first_part_beside(part.name)) for part in parts}:
            with suppress(OSError):
                _try_lock(stack.enter_context(closed_in_children(io.FileIO(first))), shared=True)
        yield


def remove_unless_kept(folder: Path, names: list[str]) -> None:
    """Remove the parts of one save. Those that are being loaded are left for the next save to remove."""
    with ExitStack() as stack:
        with suppress(OSError):
            first = io.FileIO(folder / manifest.first_part_beside(names[0]), "r+")
            if not _try_lock(stack.enter_context(closed_in_children(first))):
                return
        for name in names:
            (folder / name).unlink(missing_ok=True)


def _try_lock(file: io.FileIO, *, shared: bool = False) -> bool:
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):  # Windows and some network file systems have no such locks.
        pass
    return True
