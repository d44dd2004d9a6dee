"""Loads a checkpoint into tables that exist, so that every trainer's handles stay good.

There may be no room for a second copy, and a damaged checkpoint must change nothing. So the files are read twice:
first only for their checksums, and then into the tables.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gpumuster_core import text
from gpumuster_core.errors import FileError, InvalidError, MismatchError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.holder import Store
from gpumuster_core.rows.io import copying, loading, manifest, paths, save_locks
from gpumuster_core.rows.io.copying import Band, Summed
from gpumuster_core.rows.io.files import File, explaining
from gpumuster_core.rows.io.formats.json_indexes import saved_source
from gpumuster_core.rows.io.manifest import Checkpoint, SavedOptimizer, SavedTensor
from gpumuster_core.rows.io.saving import Contents
from gpumuster_core.rows.progress import showing
from gpumuster_core.rows.training import settings
from gpumuster_core.serialization.arrays import Array, Spec
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session


@dataclass(frozen=True)
class LeadRestore(Request[SavedOptimizer]):
    """Take the client's part, for a folder that only the cluster has."""

    is_long = True
    access: Access
    contents: Contents
    path: str


@dataclass(frozen=True)
class RestoreBands(Request[list[Summed] | None]):
    """Like `ReadBands`, for a tensor that is in use."""

    is_long = True
    generation: int
    only_check: bool
    bands: list[Band]


class Restorer:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._under_way: dict[object, Future[list[Summed]]] = {}
        self._lock = threading.Lock()

    @answers
    def lead_restore(self, session: Session, request: LeadRestore) -> SavedOptimizer:
        return _lead(Link.to(request.access), request.contents, request.path, session.report)

    @answers
    def restore_bands(self, session: Session, request: RestoreBands) -> list[Summed] | None:
        held = self._store.find(request.generation)
        if not loading.can_read(request.bands):
            return None
        fill = partial(_discard, held.entry.spec) if request.only_check else held.overwrite
        read = partial(copying.copy, request.bands, held.cell.itemsize, fill, session.report, in_place=False)
        return self._once((request.generation, request.only_check, *request.bands), read)

    def _once(self, key: object, read: Callable[[], list[Summed]]) -> list[Summed]:
        """All ranks of a job usually load at once. Whoever asks for a read that is under way waits for that one."""
        own: Future[list[Summed]] = Future()
        while True:
            with self._lock:
                first = self._under_way.setdefault(key, own)
            if first is own:
                break
            with suppress(ConnectionError):  # The client of that read has gone.
                return first.result()
        try:
            summed = read()
        except BaseException as error:
            del self._under_way[key]
            own.set_exception(error)
            raise
        del self._under_way[key]
        own.set_result(summed)
        return summed


def restore(link: Link, contents: Contents, path: str) -> SavedOptimizer:
    """From the folder here, or if there is none, from the one that the first node has. Returns the saved settings."""
    nbytes = 2 * sum(entry.spec.nbytes for entry in contents.entries.values())
    with showing(f"Checking and loading {next(iter(contents.entries))!r}", nbytes, quiet=False) as progress:
        if paths.is_here(path):
            return _lead(link, contents, path, progress)
        first = link.nodes[0]
        return fanout.ask_all(link, {first: LeadRestore(link.access, contents, path)}, progress=progress)[first]


def _lead(link: Link, contents: Contents, path: str, progress: Progress) -> SavedOptimizer:
    def read(files: list[File]) -> SavedOptimizer:
        if [file.name for file in files] != [manifest.FILE]:
            raise FileError(
                f"{path} is not a checkpoint, which is a folder with a {manifest.FILE} from optimizer.save."
            )
        (index,) = files
        saved = manifest.read(index)
        if isinstance(saved, SavedTensor):
            raise MismatchError(f"{path} holds one tensor and no optimizer. Open it with group.load(name, path).")
        if not isinstance(saved, Checkpoint):
            raise MismatchError(f"{path} holds a replay buffer and no optimizer.")
        with explaining(index.path):
            sources = [saved_source(index, tensor) for tensor in _matching(saved, contents, path)]
        _check_settings(saved.optimizer, index)
        tables = [Table(link, entry) for entry in contents.entries.values()]
        for table in tables:
            table.require_listed()
        with save_locks.keeping(file for source in sources for file in source.files):
            for only_check in (True, False):
                for table, source in zip(tables, sources, strict=True):
                    fill = partial(_discard, source.spec) if only_check else partial(loading.send, table)
                    ask = partial(RestoreBands, table.entry.generation, only_check)
                    loading.read_into(table, source, ask, fill, progress)
        return saved.optimizer

    return loading.beside_saves([path], read)


def _check_settings(saved: SavedOptimizer, index: File) -> None:
    try:
        for group in saved.param_groups:
            settings.check(group.settings)
    except InvalidError as error:
        raise FileError(f"{index.path} has a setting that cannot be used: {error}") from None


def _matching(saved: Checkpoint, contents: Contents, path: str) -> list[SavedTensor]:
    """The saved tensor for each of the entries. As in torch, tables are matched by their order and not by name."""
    assert contents.optimizer
    theirs, ours = saved.optimizer, contents.optimizer

    def misfit(has: str, needs: str, advice: str = "") -> MismatchError:
        return MismatchError(
            f"The checkpoint {path} has {has}, but this optimizer has {needs}. Nothing was loaded.{advice}"
        )

    if theirs.kind != ours.kind:
        raise misfit(f"the state of {theirs.kind}", f"that of {ours.kind}")
    groups = [[list(group.tables) for group in optimizer.param_groups] for optimizer in (theirs, ours)]
    has_moved = any(old != new and new in theirs.tables for old, new in zip(theirs.tables, ours.tables, strict=False))
    if list(map(len, groups[0])) != list(map(len, groups[1])) or has_moved:
        raise misfit(f"the groups of tables {groups[0]}", f"{groups[1]}")
    renamed = dict(zip(ours.tables, theirs.tables, strict=True))
    found = {}
    for key, entry in contents.entries.items():
        table, slash, state = key.partition("/")
        old_key = renamed[table] + slash + state
        tensor = found[old_key] = saved.tensors.get(old_key)
        if tensor and tensor.spec != entry.spec:
            raise misfit(f"{old_key!r} as {tensor.spec}", f"{key!r} as {entry.spec}")
    differing = found.keys() ^ saved.tensors.keys()
    if differing and all(key.endswith("/master_weights") for key in differing):
        has_them = differing <= saved.tensors.keys()
        has, needs = ("master weights", "none") if has_them else ("no master weights", "them")
        raise misfit(has, needs, f" Make the optimizer with master_weights={has_them}.")
    if differing:
        raise misfit(text.some(map(repr, saved.tensors)), text.some(map(repr, contents.entries)))
    return [saved.tensors[key] for key in found]


def _discard(spec: Spec, start: int, stop: int, read: Callable[[Array], None]) -> None:
    read(spec.with_rows(stop - start).empty())
