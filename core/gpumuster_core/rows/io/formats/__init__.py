"""Finds a tensor in files, by their content and not by their names.

Each format is a module with two functions. `recognises` takes a file's first bytes. `inspect` takes the file, its
stream and the user's key, and returns a `Source`, which says where the values lie. It reads as little as it can.
"""

from collections.abc import Sequence
from typing import Protocol

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, Stream, reading
from gpumuster_core.rows.io.formats import (
    arrow_files,
    distributed_checkpoints,
    json_indexes,
    npy_files,
    npz_files,
    safetensors_files,
    torch_files,
    unreadable,
)
from gpumuster_core.rows.io.source import Key, Source, join

_START_BYTES = 1024


class Format(Protocol):
    def recognises(self, start: bytes) -> bool: ...
    def inspect(self, file: File, stream: Stream, key: Key) -> Source: ...


SELF_CONTAINED: tuple[Format, ...] = (npy_files, safetensors_files, torch_files, npz_files, arrow_files)
"""The others list files beside them."""

JSON: Format = json_indexes
_ALL: tuple[Format, ...] = (*SELF_CONTAINED, distributed_checkpoints, JSON)


def format_of(stream: Stream) -> Format | None:
    start = stream.read(_START_BYTES)
    stream.seek(0)
    return next((format for format in _ALL if format.recognises(start)), None)


def inspect(files: Sequence[File], key: Key, dtype: str | None) -> Source:
    """The tensor that these files make up together."""
    return join([(file.path, _inspect(file, key)) for file in files], dtype)


def _inspect(file: File, key: Key) -> Source:
    with reading(file) as stream:
        format = format_of(stream)
        if format is None:
            raise unreadable.refusal(file.path, stream.read(_START_BYTES))
        source = format.inspect(file, stream, key)
    if not source.spec.shape:
        what = file.path if key is None else f"The key {key!r} of {file.path}"
        raise FileError(f"{what} holds a scalar, which has no rows to split.")
    return source
