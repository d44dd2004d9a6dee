"""Saves a tensor or a checkpoint. New parts are written beside the old, and replacing the manifest switches over."""

import itertools
import os
import secrets
import socket
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import Error, FileError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.rows.client.table import Table, steps
from gpumuster_core.rows.holder import Store
from gpumuster_core.rows.io import manifest, save_locks
from gpumuster_core.rows.io.files import File
from gpumuster_core.rows.io.formats import safetensors_files
from gpumuster_core.rows.io.manifest import Checkpoint, ListedPart, Saved, SavedOptimizer, SavedTensor
from gpumuster_core.rows.progress import showing
from gpumuster_core.serialization.arrays import Array, Spec, raw
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session


@dataclass(frozen=True)
class WriteParts(Request[list[ListedPart]]):
    """The client has made the files, empty. The reply lists the parts with their checksums.

    It lists none if the holder does not see the files, or may not write.
    """

    is_long = True
    generation: int
    folder: str
    parts: list[ListedPart]


@dataclass(frozen=True)
class Contents:
    """One tensor, or with `optimizer` the tensors of a checkpoint by their keys."""

    entries: dict[str, TensorEntry]
    optimizer: SavedOptimizer | None = None


@dataclass(frozen=True)
class SaveOnNode(Request[bool]):
    """Take the client's part, for a folder that only the cluster has. The reply is False if this node lacks it too."""

    is_long = True
    access: Access
    contents: Contents
    folder: str


class Saver:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @answers
    def write_parts(self, session: Session, request: WriteParts) -> list[ListedPart]:
        folder, parts = request.folder, request.parts
        if not all(os.access(Path(folder, part.file), os.W_OK) for part in parts):
            return []
        held = self._store.find(request.generation)

        def take(start: int, stop: int) -> Array:
            out = np.empty(stop - start, held.cell)
            if not held.rows.take(held.own_number(start) + np.arange(stop - start), out):
                raise self._store.missing()
            return out

        with writing(Path(folder)):
            return [write_part(Path(folder), part, held.entry.spec, take, session.report) for part in parts]

    @answers
    def save_here(self, session: Session, request: SaveOnNode) -> bool:
        folder = Path(request.folder)
        if not _has_parent(folder):
            return False
        _save(Link.to(request.access), request.contents, folder, session.report)
        return True


def save(table: Table, folder: Path, *, quiet: bool = False) -> None:
    save_contents(table.link, Contents({table.entry.name: table.entry}), folder, quiet=quiet)


def save_contents(link: Link, contents: Contents, folder: Path, *, quiet: bool = False) -> None:
    """On this machine, unless the folder above is missing here and the first node has it."""
    nbytes = sum(entry.spec.nbytes for entry in contents.entries.values())
    with showing(f"Saving {next(iter(contents.entries))!r}", nbytes, quiet=quiet) as progress:
        if not _has_parent(folder):
            request = SaveOnNode(link.access, contents, str(folder))
            if fanout.ask_all(link, {link.nodes[0]: request}, progress=progress)[link.nodes[0]]:
                return
        _save(link, contents, folder, progress)


def _has_parent(folder: Path) -> bool:
    return os.path.isdir(folder.parent)  # noqa: PTH112 - this one accepts any text


def _save(link: Link, contents: Contents, folder: Path, progress: Progress) -> None:
    tables = {key: Table(link, entry) for key, entry in contents.entries.items()}
    for table in tables.values():
        table.require_listed()

    def write(names: Iterator[str]) -> Saved:
        saved = {key: _write_tensor(table, folder, names, progress) for key, table in tables.items()}
        return Checkpoint(contents.optimizer, saved) if contents.optimizer else saved.popitem()[1]

    save_in(folder, Checkpoint if contents.optimizer else SavedTensor, link.access.silence_timeout, write)


def save_in(folder: Path, kind: type[Saved], silence_timeout: float, write: Callable[[Iterator[str]], Saved]) -> None:
    """`write` gets names for its parts, and returns the manifest that then takes the place of the folder's."""
    mark = secrets.token_hex(6)
    names = (manifest.part_name(mark, number) for number in itertools.count())
    with writing(folder):
        if folder.is_file():
            raise FileError(f"{folder} is a file, and a tensor is saved as a folder. Choose another path.")
        folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), save_locks.saving(folder, silence_timeout):
        _sweep(folder, kind)  # What an interrupted save has left may be taking the room.
        try:
            replace_file(folder / manifest.FILE, manifest.encode(write(names)))
        finally:
            _sweep(folder, kind)


def replace_file(path: Path, contents: bytes) -> None:
    """Whatever fails, the file is either the old one or the new one. Only one process at a time may do this."""
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    _sync(path.parent)


def _write_tensor(table: Table, folder: Path, names: Iterator[str], progress: Progress) -> SavedTensor:
    spec = table.entry.spec
    parts = {ListedPart(next(names), span.start, span.stop): table.holders[span.node] for span in table.layout.spans}
    for part in parts:
        (folder / part.file).touch()
    requests = {
        holder: WriteParts(table.entry.generation, str(folder), [part for part in parts if parts[part] == holder])
        for holder in parts.values()
    }
    replies = fanout.ask_all(table.link, requests if spec.nbytes else {}, progress=progress)
    written = {part.file: part for reply in replies.values() for part in reply}
    listed = tuple(
        written.get(part.file)
        or write_part(folder, part, spec, lambda start, stop: table.gather(np.arange(start, stop)), progress)
        for part in parts
    )
    return SavedTensor(spec.shape, spec.dtype, listed)


def write_part(
    folder: Path, part: ListedPart, spec: Spec, take: Callable[[int, int], Array], progress: Progress
) -> ListedPart:
    """Returns the part with its checksum."""
    crc32, stored = 0, manifest.stored_as(spec.with_rows(part.stop - part.start))
    with (folder / part.file).open("r+b") as file:  # If the save has been given up, its file is not made again.
        file.write(safetensors_files.header_for(manifest.KEY, stored))
        for start, stop in steps(part.start, part.stop, spec.row_bytes) if spec.row_bytes else ():
            values = raw(take(start, stop)).data
            crc32 = zlib.crc32(values, crc32)
            progress(file.write(values))
        file.flush()
        os.fsync(file.fileno())
    return replace(part, crc32=crc32)


def _sweep(folder: Path, kind: type[Saved]) -> None:
    """Remove the parts that the manifest does not list. One of another kind, or a newer one, is an error."""
    path = folder / manifest.FILE
    try:
        saved = manifest.read(File.at(str(path))) if path.exists() else None
        if saved and not isinstance(saved, kind):
            raise FileError(f"{folder} holds {manifest.FORMATS[type(saved)].holds}.")
    except FileError as error:
        raise FileError(f"{error} Saving would replace it, so remove it first or choose another folder.") from None
    saves = defaultdict(list)
    for name in {path.name for path in folder.iterdir()} - {part.file for part in (saved.parts if saved else ())}:
        if manifest.PART.fullmatch(name):
            saves[manifest.first_part_beside(name)].append(name)
    for names in saves.values():
        save_locks.remove_unless_kept(folder, names)


def _sync(folder: Path) -> None:
    """The new manifest must be on the disk before the old parts leave it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (Error, ConnectionError):
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"Cannot save to {folder} on {socket.gethostname()}: {reason}.") from None
