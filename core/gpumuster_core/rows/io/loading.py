"""Makes a tensor from a file. Each holder reads its own rows, and one that cannot see the file is sent them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.models import Device
from gpumuster_core.rows.create import creating
from gpumuster_core.rows.holder import Store
from gpumuster_core.rows.io import formats
from gpumuster_core.rows.io.files import Source
from gpumuster_core.rows.progress import showing
from gpumuster_core.rows.reader import Table, steps
from gpumuster_core.serialization.arrays import DTYPES, Array
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session


@dataclass(frozen=True)
class InspectFile(Request[Source]):
    is_long = True
    path: str
    key: str | None


@dataclass(frozen=True)
class LoadFile(Request[bool]):
    """The reply is False if the client's very file was asked for, and the holder's machine does not have it."""

    is_long = True
    generation: int
    source: Source
    only_the_same: bool


class Loader:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @answers
    def inspect_file(self, session: Session, request: InspectFile) -> Source:
        return formats.inspect(request.path, request.key)

    @answers
    def load_file(self, session: Session, request: LoadFile) -> bool:
        held, source = self._store.held.get(request.generation), request.source
        if held is None:
            return True
        parts = {part for span in held.spans for part in source.parts_for(span.start, span.stop)}
        if request.only_the_same and not all(part.is_here() for part in parts):
            return False
        read, row_bytes = formats.reader(source), source.spec.row_bytes
        for span in held.spans:
            shift = span.start - span.offset
            for start, stop in steps(span.start, span.stop, row_bytes):
                held.rows.fill(start - shift, stop - shift, partial(read, start))
                session.report((stop - start) * row_bytes)
        return True


def load(link: Link, name: str, path: str, key: str | None, device: Device, *, quiet: bool = False) -> Table:
    """The file at this path here, or if there is none, the one that the nodes have."""
    if not os.path.exists(path):  # noqa: PTH110 - this one accepts any text
        return load_on_nodes(link, name, path, key, device, quiet=quiet)
    return _load(link, name, formats.inspect(path, key), device, from_here=True, quiet=quiet)


def load_on_nodes(link: Link, name: str, path: str, key: str | None, device: Device, *, quiet: bool = True) -> Table:
    source = link.ask(link.nodes[0], InspectFile(path, key))
    return _load(link, name, source, device, from_here=False, quiet=quiet)


def send(table: Table, source: Source, holders: Collection[Peer], progress: Progress | None = None) -> None:
    """Read rows here for holders that cannot."""
    read = formats.reader(source)

    def rows(start: int, stop: int) -> Array:
        out = np.empty((stop - start, *source.spec.shape[1:]), DTYPES[source.spec.dtype])
        read(start, out)
        return out

    table.fill(rows, progress, holders)


def _load(link: Link, name: str, source: Source, device: Device, *, from_here: bool, quiet: bool) -> Table:
    with (
        creating(link, name, source.spec, device) as table,
        showing(f"Loading {name!r}", source.spec.nbytes, quiet=quiet) as progress,
    ):
        request = LoadFile(table.entry.generation, source, only_the_same=from_here)
        loaded = fanout.ask_all(link, dict.fromkeys(table.holders, request), progress=progress)
        lacking = [holder for holder, done in loaded.items() if not done]
        if lacking:
            send(table, source, lacking, progress)
    return table
