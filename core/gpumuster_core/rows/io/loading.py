"""Makes a tensor from files. Each holder reads its own rows, and one that cannot see the files is sent them.

One process leads a load: the client, or the first node if only the cluster has the files. It notes each file's version
before reading anything from it, and publishes the tensor only if all are still the same afterwards.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from gpumuster_core import text
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import CapacityError, FileError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.models import Device
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.create import creating
from gpumuster_core.rows.holder import Store
from gpumuster_core.rows.io import checksums, copying, formats, manifest, paths, save_locks
from gpumuster_core.rows.io.copying import Band, Summed
from gpumuster_core.rows.io.files import File
from gpumuster_core.rows.io.formats.arrow_files import release_memory
from gpumuster_core.rows.io.source import Columns, Key, Source
from gpumuster_core.rows.layout import Span
from gpumuster_core.rows.progress import showing
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session

_TRIES_BESIDE_SAVES = 20

T = TypeVar("T")

Show = Callable[[int], AbstractContextManager[Progress]]
"""Takes the size of the tensor."""


@dataclass(frozen=True)
class LoadSpec:
    name: str
    paths: tuple[str, ...]
    key: Key = None
    dtype: str | None = None
    device: Device = "cpu"
    replace: bool = False


@dataclass(frozen=True)
class LeadLoad(Request[TensorEntry]):
    """Take the client's part. The first report of progress is the size of the tensor."""

    is_long = True
    access: Access
    spec: LoadSpec


@dataclass(frozen=True)
class ReadBands(Request[list[Summed] | None]):
    """The reply is None if the holder's machine cannot read these very files."""

    is_long = True
    generation: int
    bands: list[Band]


class Loader:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @answers
    def lead_load(self, session: Session, request: LeadLoad) -> TensorEntry:
        def show(nbytes: int) -> AbstractContextManager[Progress]:
            session.report(nbytes)
            return nullcontext(session.report)

        try:
            return _lead(Link.to(request.access), request.spec, show).entry
        finally:
            release_memory()

    @answers
    def read_bands(self, session: Session, request: ReadBands) -> list[Summed] | None:
        held = self._store.find(request.generation)
        if not can_read(request.bands):
            return None
        in_place = held.entry.device == "cpu"
        return copying.copy(request.bands, held.cell.itemsize, held.fill, session.report, in_place=in_place)


def can_read(bands: list[Band]) -> bool:
    """Whether this machine has these very files, and what it takes to read them."""
    parts = [part for band in bands for part in band.parts]
    if any(isinstance(part.encoding, Columns) for part in parts) and not importlib.util.find_spec("pyarrow"):
        return False
    return all(file.is_here() for file in dict.fromkeys(part.file for part in parts))


def load(link: Link, spec: LoadSpec, *, quiet: bool = False) -> Table:
    """From the files at these paths here, or if there are none, from those that the first node has."""
    if not any(map(paths.is_here, spec.paths)):
        return load_on_nodes(link, spec, quiet=quiet)
    return _lead(link, spec, partial(showing, f"Loading {spec.name!r}", quiet=quiet))


def load_on_nodes(link: Link, spec: LoadSpec, *, quiet: bool = True) -> Table:
    with ExitStack() as stack:
        advance: Progress | None = None

        def progress(nbytes: int) -> None:
            nonlocal advance
            if advance:
                advance(nbytes)
            else:
                advance = stack.enter_context(showing(f"Loading {spec.name!r}", nbytes, quiet=quiet))

        first = link.nodes[0]
        return Table(link, fanout.ask_all(link, {first: LeadLoad(link.access, spec)}, progress=progress)[first])


def from_source(link: Link, spec: LoadSpec, source: Source, progress: Progress, *, ask_holders: bool = True) -> Table:
    """Without `ask_holders`, all rows are read here."""
    with creating(link, spec.name, source.spec, spec.device, replace=spec.replace) as table:
        ask = partial(ReadBands, table.entry.generation) if ask_holders else None
        read_into(table, source, ask, partial(send, table), progress)
    return table


def read_into(
    table: Table,
    source: Source,
    ask: Callable[[list[Band]], Request[list[Summed] | None]] | None,
    fill: copying.Fill,
    progress: Progress,
) -> None:
    """`ask` each holder to read its own rows. Those of one that cannot are read here, and go to `fill`."""
    spans = table.layout.spans if source.spec.nbytes else []
    wanted: defaultdict[Peer, list[Band]] = defaultdict(list)
    for span, bands in zip(spans, copying.bands(source, spans), strict=True):
        wanted[table.holders[span.node]] += bands
    requests = {holder: ask(bands) for holder, bands in wanted.items()} if ask else {}
    replies = fanout.ask_all(table.link, requests, progress=progress)
    left = [band for holder, bands in wanted.items() if replies.get(holder) is None for band in bands]
    summed = copying.copy(left, source.spec.row_bytes, fill, progress, in_place=False)
    _verify(source, [*summed, *(piece for reply in replies.values() for piece in reply or ())])


def read_here(source: Source, fill: copying.Fill, progress: Progress) -> None:
    """Read all rows in this process, and then compare their checksums."""
    (bands,) = copying.bands(source, [Span(0, 0, source.spec.rows, 0)])
    _verify(source, copying.copy(bands, source.spec.row_bytes, fill, progress, in_place=False))


def beside_saves(where: Sequence[str], read: Callable[[list[File]], T]) -> T:
    """A save that replaces the one being read is no error. The reading begins again, with the later one."""
    tries_left = _TRIES_BESIDE_SAVES
    while True:
        files = paths.find(where)
        try:
            return read(files)
        except FileError:
            tries_left -= 1
            if not tries_left or all(file.is_current(exactly=True) for file in files if file.name == manifest.FILE):
                raise


def _lead(link: Link, spec: LoadSpec, show: Show) -> Table:
    def read(files: list[File]) -> Table:
        source = formats.inspect(files, spec.key, spec.dtype)
        with save_locks.keeping(source.files), show(source.spec.nbytes) as progress, _naming_files(spec, source):
            return from_source(link, spec, source, progress)

    return beside_saves(spec.paths, read)


@contextmanager
def _naming_files(spec: LoadSpec, source: Source) -> Iterator[None]:
    try:
        yield
    except CapacityError as error:
        raise CapacityError(f"The {source.spec} tensor in {text.some(spec.paths)} does not fit. {error}") from None


def send(table: Table, start: int, stop: int, read: Callable[[Array], None]) -> None:
    rows = table.entry.spec.with_rows(stop - start).empty()
    read(rows)
    table.write(np.arange(start, stop, dtype=np.int64), rows)


def _verify(source: Source, summed: list[Summed]) -> None:
    pieces = defaultdict(list)
    for piece in summed:
        pieces[piece.path].append(piece.checksum)
    try:
        for part in source.parts:
            if part.checksum:
                checksums.verify(part.file, part.checksum, pieces[part.file.path])
    finally:
        for file in source.files:
            file.require_unchanged(exactly=True)
