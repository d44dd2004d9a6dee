"""Makes a tensor from a file. Each holder reads its own rows, and one that cannot see the file is sent them."""

import os
from collections.abc import Collection
from functools import partial

import numpy as np

from gpumuster_core import codec, limits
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
from gpumuster_core.wire.messages import operation, request
from gpumuster_core.wire.server import Session


class Loader:
    """The holder's side."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def inspect_file(self, session: Session, path: str, key: str | None) -> Source:
        return formats.inspect(path, key)

    @operation
    def load_file(self, session: Session, generation: int, source: Source, only_the_same: bool) -> bool:
        """False if the client's very file was asked for, and this machine does not have it."""
        if (held := self._store.held.get(generation)) is None:
            return True
        parts = {part for span in held.spans for part in source.parts_for(span.start, span.stop)}
        if only_the_same and not all(part.is_here() for part in parts):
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
    found = link.ask(link.nodes[0], "inspect_file", limits.SLOW_SECONDS, path=path, key=key)
    return _load(link, name, codec.decode(Source, found), device, from_here=False, quiet=quiet)


def send(table: Table, source: Source, holders: Collection[Peer], progress: Progress = bool) -> None:
    """Read rows here for holders that cannot."""
    read = formats.reader(source)

    def rows(start: int, stop: int) -> Array:
        read(start, out := np.empty((stop - start, *source.spec.shape[1:]), DTYPES[source.spec.dtype]))
        return out

    table.fill(rows, progress, holders)


def _load(link: Link, name: str, source: Source, device: Device, *, from_here: bool, quiet: bool) -> Table:
    with (
        creating(link, name, source.spec, device) as table,
        showing(f"Loading {name!r}", source.spec.nbytes, quiet=quiet) as progress,
    ):
        asking = request("load_file", generation=table.entry.generation, source=source, only_the_same=from_here)
        loaded = link.follow(dict.fromkeys(table.holders, asking), progress)
        if lacking := [holder for holder, done in loaded.items() if not done]:
            send(table, source, lacking, progress)
    return table
