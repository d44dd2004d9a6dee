"""Reads ranges of rows from files, once `formats` has found where they lie."""

import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from gpumuster_core.errors import Error, FileError, NotFoundError
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec

Reader = Callable[[int, Array], None]
"""Fills an array with the rows from a given one on."""


@dataclass(frozen=True)
class Part:
    """Rows `start` to `stop` lie from byte `offset` on. Size and time tell the file from another at the same path."""

    path: str
    start: int
    stop: int
    offset: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str, start: int, stop: int, offset: int) -> "Part":
        about = Path(path).stat()
        return cls(path, start, stop, offset, about.st_size, about.st_mtime_ns)

    def is_here(self) -> bool:
        try:
            with opened(self.path):
                return self == Part.of(self.path, self.start, self.stop, self.offset)
        except Error:
            return False


@dataclass(frozen=True)
class Source:
    """Where the values of a tensor lie. In a file of torch's, only torch can find them, by `key`."""

    spec: Spec
    parts: tuple[Part, ...]
    order: Literal["rows", "columns", "torch"] = "rows"
    big_endian: bool = False
    key: str = ""

    def parts_for(self, start: int, stop: int) -> list[Part]:
        return [part for part in self.parts if part.start < stop and start < part.stop]


def reader(source: Source) -> Reader:
    """For files in which the values lie as they are. `formats.reader` takes any."""

    def read(start: int, out: Array) -> None:
        for part in source.parts_for(start, start + len(out)):
            first = max(start, part.start)
            _read(source, part, first - part.start, out[first - start : part.stop - start])
        if source.big_endian:
            out.byteswap(inplace=True)

    return read


def _read(source: Source, part: Part, skipped: int, out: Array) -> None:
    spec = source.spec
    with opened(part.path) as file:
        size = file.seek(0, 2)
        if size != part.size:
            raise FileError(
                f"{part.path} has {size:,} bytes on {socket.gethostname()}, where {part.size:,} were expected. "
                "It is being changed, or the nodes have different files under this name."
            )
        if source.order == "columns":
            out[...] = np.memmap(file, DTYPES[spec.dtype], "r", part.offset, spec.shape, "F")[skipped:][: len(out)]
        else:
            file.seek(part.offset + skipped * spec.row_bytes)
            if file.readinto(out.reshape(-1).view(np.uint8)) != out.nbytes:  # type: ignore[attr-defined]
                raise FileError(f"{part.path} became shorter while it was being read.")


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """Whatever goes wrong inside is told as an error that names the file."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise FileError(f"{path} is not a regular file.")
        with Path(path).open("rb") as file:
            yield file
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"There is no file {path} on {socket.gethostname()}. Check the path.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path} on {socket.gethostname()}: {error.strerror or error}.") from None
    except Exception as error:  # Parsers raise all kinds.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise FileError(f"{path} is damaged or cut short: {reason:.300}") from None
