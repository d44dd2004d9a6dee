"""Copies rows out of the parts of a source, several parts at a time."""

import os
import threading
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Protocol

from gpumuster_core.errors import Error
from gpumuster_core.link.pool import Progress
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import Stream, explaining, reading
from gpumuster_core.rows.io.formats.arrow_files import ColumnReader, has_many_columns, release_memory
from gpumuster_core.rows.io.source import Part, Source, Strided
from gpumuster_core.rows.io.strided import StridedReader, least_rows_at_once
from gpumuster_core.rows.layout import Span
from gpumuster_core.serialization.arrays import Array

_STEP_BYTES = 8 << 20
_LONG_STEP_BYTES = 1 << 30
_MOST_THREADS = 8

Fill = Callable[[int, int, Callable[[Array], None]], None]
"""Takes rows `start` to `stop`, and a function that reads them into an array."""


class Reader(Protocol):
    """Reads one part from front to back, and converts its values to the dtype of `out`."""

    summed: Checksum | None

    def read(self, skipped: int, out: Array) -> None: ...


@dataclass(frozen=True)
class Band:
    """Rows that lie in the same parts: in one, unless the tensor was also split by columns."""

    start: int
    stop: int
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Summed:
    path: str
    checksum: Checksum


def bands(source: Source, spans: Iterable[Span]) -> list[list[Band]]:
    """The bands of each span."""
    spans, parts = list(spans), [part for part in source.parts if part.spec.nbytes]
    pieces: list[Part | Span] = [*parts, *spans]
    cuts = sorted({row for piece in pieces for row in (piece.start, piece.stop)})
    inside: list[list[Part]] = [[] for _ in cuts[1:]]
    for part in parts:
        for band in inside[bisect_left(cuts, part.start) : bisect_left(cuts, part.stop)]:
            band.append(part)
    found = [Band(*rows, tuple(parts)) for rows, parts in zip(pairwise(cuts), inside, strict=True)]
    return [found[bisect_left(cuts, span.start) : bisect_left(cuts, span.stop)] for span in spans]


def copy(wanted: list[Band], row_bytes: int, fill: Fill, progress: Progress, *, in_place: bool) -> list[Summed]:
    """Returns the checksums of what it has read. After a failure or Ctrl-C, the other threads end with their step.

    If `fill` has the rows read `in_place`, a large step takes no more memory than a small one.
    """
    given_up, reporting = threading.Event(), threading.Lock()

    def report(nbytes: int) -> None:
        with reporting:
            if not given_up.is_set():
                progress(nbytes)

    def copy_one(band: Band) -> list[Summed]:
        try:
            step = _rows_in_a_step(band, row_bytes, in_place=in_place)
            return [] if given_up.is_set() else _copy_band(band, step, row_bytes, fill, report, given_up)
        except BaseException as error:
            given_up.set()
            if isinstance(error, Error):
                traceback.clear_frames(error.__traceback__)  # They hold the values that were being unpacked.
            raise
        finally:
            release_memory()

    if len(wanted) == 1:
        return copy_one(wanted[0])
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "gpumuster-load")
    try:
        return [summed for found in pool.map(copy_one, wanted) for summed in found]
    finally:
        with reporting:  # No report may follow the reply.
            given_up.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _rows_in_a_step(band: Band, row_bytes: int, *, in_place: bool) -> int:
    step = max(_STEP_BYTES // max(row_bytes, *(part.spec.row_bytes for part in band.parts)), 1)
    for part in band.parts:
        if isinstance(part.encoding, Strided):
            step = max(step, least_rows_at_once(part, part.encoding))
        elif in_place and has_many_columns(part.encoding):
            step = max(step, _LONG_STEP_BYTES // row_bytes)
    return step


def _copy_band(
    band: Band, step: int, row_bytes: int, fill: Fill, progress: Progress, given_up: threading.Event
) -> list[Summed]:
    with ExitStack() as stack:
        readers = [(part, _reader(stack.enter_context(reading(part.file)), part, band, step)) for part in band.parts]

        def read(start: int, out: Array) -> None:
            for part, reader in readers:
                columns = [slice(at, at + n) for at, n in zip(part.corner[1:], part.spec.shape[1:], strict=True)]
                with explaining(part.file.path):
                    reader.read(start - part.start, out[:, *columns])

        for start in range(band.start, band.stop, step):
            if given_up.is_set():
                break
            stop = min(start + step, band.stop)
            fill(start, stop, partial(read, start))
            progress((stop - start) * row_bytes)
    return [Summed(part.file.path, reader.summed) for part, reader in readers if reader.summed]


def _reader(stream: Stream, part: Part, band: Band, step: int) -> Reader:
    if isinstance(part.encoding, Strided):
        return StridedReader(stream, part, part.encoding)
    return ColumnReader(stream, part, part.encoding, step, resumes=band.stop - band.start > step)
