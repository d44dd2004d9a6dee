"""Saves a replay buffer and loads it again, in a folder or in a dictionary. docs/formats.md describes both.

A saved row is the item's row with its priority in place of its generation. Rows are saved by slot, so a load can write
each to its place on any number of ranks, and several processes may load the same save at once.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpumuster_core import codec
from gpumuster_core.errors import FileError, InvalidError, MismatchError, UnavailableError, VersionError
from gpumuster_core.replay import priorities
from gpumuster_core.replay.client import Replay
from gpumuster_core.replay.layout import HEADER_BYTES, header
from gpumuster_core.rows.client.table import steps
from gpumuster_core.rows.io import loading, manifest, save_locks, saving
from gpumuster_core.rows.io.files import File, explaining
from gpumuster_core.rows.io.formats.json_indexes import saved_source
from gpumuster_core.rows.io.manifest import ListedPart, ReplayState, SavedReplay, SavedTensor
from gpumuster_core.rows.progress import showing
from gpumuster_core.serialization import specs
from gpumuster_core.serialization.arrays import Array, Spec

_VERSION = manifest.FORMATS[SavedReplay].version


def save(replay: Replay, folder: Path) -> None:
    def write(names: Iterator[str]) -> SavedReplay:
        state, spec = _describe(replay)
        part = ListedPart(next(names), 0, spec.rows)
        (folder / part.file).touch()
        with showing(f"Saving {replay.name!r}", spec.nbytes) as progress:
            written = saving.write_part(folder, part, spec, partial(_read, replay, state), progress)
        return SavedReplay(state, SavedTensor(spec.shape, spec.dtype, (written,)))

    saving.save_in(folder, SavedReplay, replay.link.access.silence_timeout, write)


def load(replay: Replay, folder: Path, when_checked: Callable[[], None]) -> None:
    """The rows are read twice, so that a damaged save changes nothing. `when_checked` comes before the first change."""

    def read(files: list[File]) -> None:
        (index,) = files
        saved = manifest.read(index)
        if not isinstance(saved, SavedReplay):
            raise MismatchError(f"{folder} holds {manifest.FORMATS[type(saved)].holds}, and no replay buffer.")
        spec = saved.items.spec
        _check(replay, saved.replay, spec, f"The save in {folder}", FileError)
        with explaining(index.path):
            source = saved_source(index, saved.items)

        def fill(only_check: bool, start: int, stop: int, read: Callable[[Array], None]) -> None:
            rows = spec.with_rows(stop - start).empty()
            read(rows)
            if not only_check:
                _write(replay, start, rows)

        with save_locks.keeping(source.files), showing(f"Loading {replay.name!r}", 2 * spec.nbytes) as progress:
            loading.read_here(source, partial(fill, True), progress)
            when_checked()
            with _overwriting(replay, saved.replay, spec.rows):
                loading.read_here(source, partial(fill, False), progress)

    loading.beside_saves([str(folder / manifest.FILE)], read)


def to_values(replay: Replay) -> tuple[dict[str, Any], Array]:
    """Plain values that describe the rows, and those."""
    state, spec = _describe(replay)
    rows = spec.empty()
    for start, stop in steps(0, spec.rows, spec.row_bytes):
        rows[start:stop] = _read(replay, state, start, stop)
    return {"version": _VERSION, "replay": json.loads(codec.encode(state))}, rows


def from_values(replay: Replay, values: dict[str, Any], rows: Array, when_checked: Callable[[], None]) -> None:
    if values["version"] != _VERSION:
        raise VersionError(
            f"This state_dict has format {values['version']!r}, and this gpumuster reads {_VERSION}. Upgrade it."
        )
    state, rows = codec.decode(ReplayState, values["replay"]), np.ascontiguousarray(rows)
    _check(replay, state, Spec.of(rows), "The state_dict", InvalidError)
    priorities.check(header(rows, np.float64))
    when_checked()
    with _overwriting(replay, state, len(rows)):
        _write(replay, 0, rows)


def _describe(replay: Replay) -> tuple[ReplayState, Spec]:
    description, counts = replay.description, replay.counts()
    most = replay.weighting().max_priority if description.prioritization else 1.0
    state = ReplayState(description.capacity, counts.cursor, counts.write_count, most, description.fields)
    return state, description.spec.with_rows(counts.length)


def _read(replay: Replay, state: ReplayState, start: int, stop: int) -> Array:
    """An item that is being added right now has no priority yet, and is saved with that of a new one."""
    rows = replay.slots.read(np.arange(start, stop, dtype=np.int64))
    if replay.description.prioritization:
        values, generations = replay.read_priorities(start, stop)
        header(rows, np.float64)[:] = np.where(generations == header(rows), values, state.max_priority)
    else:
        header(rows, np.float64)[:] = state.max_priority
    return rows


def _write(replay: Replay, start: int, rows: Array) -> None:
    replay.load(start, rows[:, HEADER_BYTES:], header(rows, np.float64))


@contextmanager
def _overwriting(replay: Replay, state: ReplayState, length: int) -> Iterator[None]:
    """The block writes the saved rows. After that they count, and the cursor is the saved one."""
    try:
        yield
        replay.restart(length, state.cursor, state.write_count, state.max_priority)
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} The load has not ended, so the buffer may have old items beside loaded ones. Load it again."
        ) from error.__cause__


def _check(replay: Replay, state: ReplayState, rows: Spec, subject: str, damaged: type[InvalidError]) -> None:
    description, buffer = replay.description, f"the replay buffer {replay.name!r}"
    specs.require_same(specs.by_key(state.fields), subject, specs.by_key(description.fields), buffer)
    if state.capacity != description.capacity:
        raise MismatchError(
            f"{subject} has the capacity {state.capacity:,}, and {buffer} has {description.capacity:,}. "
            "Nothing has changed. Load it into a buffer of its own capacity, and extend this one from there."
        )
    cursors = range(state.capacity) if rows.rows == state.capacity else [rows.rows]
    if not (
        rows == description.spec.with_rows(min(rows.rows, state.capacity))
        and state.cursor in cursors
        and 0 <= state.write_count < 1 << 62
        and 0 <= state.max_priority < np.inf
    ):
        raise damaged(f"{subject} is damaged: its rows, its cursor and its counts do not fit each other.")
