"""Saves a tensor. New parts are written beside the old, and replacing the manifest switches over in one step."""

import io
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gpumuster_core import codec
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import Error, FileError
from gpumuster_core.link import fanout
from gpumuster_core.link.connection import LOOKS
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.rows.holder import Store
from gpumuster_core.rows.io import formats, manifest
from gpumuster_core.rows.io.manifest import ListedPart, Manifest
from gpumuster_core.rows.progress import showing
from gpumuster_core.rows.reader import Table, steps
from gpumuster_core.serialization.arrays import Array, Spec, raw
from gpumuster_core.system import threads
from gpumuster_core.system.forks import closed_in_children
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session

_LOCK_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class WriteParts(Request[bool]):
    """The client has made the files, empty. The reply is False if the holder does not see them, or may not write."""

    is_long = True
    generation: int
    folder: str
    parts: list[ListedPart]


@dataclass(frozen=True)
class SaveOnNode(Request[bool]):
    """Take the client's part, for a folder that only the cluster has. The reply is False if this node lacks it too."""

    is_long = True
    access: Access
    entry: TensorEntry
    folder: str


class Saver:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @answers
    def write_parts(self, session: Session, request: WriteParts) -> bool:
        folder, parts = request.folder, request.parts
        if not all(os.access(Path(folder, part.file), os.W_OK) for part in parts):
            return False
        held = self._store.find(request.generation)
        shifts = {span.start: span.start - span.offset for span in held.spans}
        for part in parts:

            def take(start: int, stop: int, shift: int = shifts[part.start]) -> Array:
                out = np.empty(stop - start, held.cell)
                if not held.rows.take(np.arange(start - shift, stop - shift), out):
                    raise self._store.missing()
                return out

            with _writing(Path(folder)):
                _write_part(Path(folder), part, held.entry.spec, take, session.report)
        return True

    @answers
    def save_here(self, session: Session, request: SaveOnNode) -> bool:
        folder = Path(request.folder)
        if not _has_parent(folder):
            return False
        _save(Table(Link.to(request.access), request.entry), folder, session.report)
        return True


def save(table: Table, folder: Path, *, quiet: bool = False) -> None:
    """On this machine, unless the folder above is missing here and the first node has it."""
    link = table.link
    with showing(f"Saving {table.entry.name!r}", table.entry.spec.nbytes, quiet=quiet) as progress:
        if not _has_parent(folder):
            request = SaveOnNode(link.access, table.entry, str(folder))
            if fanout.ask_all(link, {link.nodes[0]: request}, progress=progress)[link.nodes[0]]:
                return
        _save(table, folder, progress)


def _has_parent(folder: Path) -> bool:
    return os.path.isdir(folder.parent)  # noqa: PTH112 - this one accepts any text


def _save(table: Table, folder: Path, progress: Progress) -> None:
    table.require_listed()
    spec, mark = table.entry.spec, secrets.token_hex(6)
    parts = {
        ListedPart(f"part-{mark}-{number:05}.safetensors", span.start, span.stop): table.holders[span.node]
        for number, span in enumerate(table.layout.spans)
    }
    with _writing(folder), _locked(folder, table.link.access.silence_timeout):
        _sweep(folder)  # What an interrupted save has left may be taking the room.
        try:
            for part in parts:
                (folder / part.file).touch()
            requests = {
                holder: WriteParts(
                    table.entry.generation, str(folder), [part for part in parts if parts[part] == holder]
                )
                for holder in parts.values()
            }
            written = fanout.ask_all(table.link, requests if spec.nbytes else {}, progress=progress)
            for part in (part for part, holder in parts.items() if not written.get(holder)):
                _write_part(folder, part, spec, lambda start, stop: table.gather(np.arange(start, stop)), progress)
            listing = Manifest(manifest.FORMAT, manifest.VERSION, spec.shape, spec.dtype, tuple(parts))
            draft = folder / f".{manifest.FILE}.new"
            with draft.open("wb") as file:
                file.write(codec.encode(listing) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / manifest.FILE)
            _sync(folder)
        finally:
            _sweep(folder)


def _write_part(
    folder: Path, part: ListedPart, spec: Spec, take: Callable[[int, int], Array], progress: Progress
) -> None:
    with (folder / part.file).open("r+b") as file:  # If the save has been given up, its file is not made again.
        file.write(formats.safetensors_header(manifest.KEY, manifest.stored_as(spec.with_rows(part.stop - part.start))))
        for start, stop in steps(part.start, part.stop, spec.row_bytes) if spec.row_bytes else ():
            progress(file.write(raw(take(start, stop)).data))
        file.flush()
        os.fsync(file.fileno())


def _sweep(folder: Path) -> None:
    """Remove the parts that the manifest does not list. Somebody else's manifest, or a newer one, is an error."""
    path = folder / manifest.FILE
    try:
        listed = manifest.read(str(path)).parts if path.exists() else ()
    except FileError as error:
        raise FileError(f"{error} Saving would replace it, so remove it first or choose another folder.") from None
    for name in {path.name for path in folder.iterdir()} - {part.file for part in listed}:
        if manifest.PART.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path, silence_timeout: float) -> Iterator[None]:
    """One save at a time, or one would sweep away the other's parts. The holder shows life by touching the lock."""
    if folder.is_file():
        raise FileError(f"{folder} is a file, and a tensor is saved as a folder. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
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
        time.sleep(_LOCK_POLL_SECONDS)


def _try_lock(file: io.FileIO) -> bool:
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):  # Windows and some network file systems have no such locks.
        pass
    return True


def _sync(folder: Path) -> None:
    """The new manifest must be on the disk before the old parts leave it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (Error, ConnectionError):
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"Cannot save to {folder} on {socket.gethostname()}: {reason}.") from None
