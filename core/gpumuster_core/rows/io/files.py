"""Files on this machine and at URLs, each known together with its version.

No file is ever mapped: a process that touches a mapped page of a file that has since been cut short is killed.
"""

import io
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from gpumuster_core.errors import Error, FileError, NotFoundError
from gpumuster_core.rows.io import urls

Stream = IO[bytes]


@dataclass(frozen=True)
class File:
    """One version of a file.

    `size` and `version` are the same on every machine that has the file or a faithful copy. `identity` also tells it
    from a replacement with the same size and time, but means something only on the machine that looked.
    """

    path: str
    size: int
    version: str
    identity: str = ""

    @classmethod
    def at(cls, path: str) -> "File":
        with explaining(path):
            if urls.is_url(path):
                return cls(path, *urls.size_and_version(path))
            about = Path(path).stat()
        if not stat.S_ISREG(about.st_mode):
            raise FileError(f"{path} is not a regular file.")
        return cls(path, about.st_size, str(about.st_mtime_ns), f"{about.st_ino} {about.st_ctime_ns}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    def beside(self, name: str) -> "File":
        """A file that this one lists."""
        if Path(name).is_absolute() or ".." in Path(name).parts or "::" in name:
            raise FileError(f"{self.path} names the file {name!r}, which is outside its folder.")
        folder = self.path.removesuffix(self.name)
        try:
            return File.at(folder + name)
        except NotFoundError:
            raise FileError(f"The part {name} is missing from {folder or '.'}. {self.name} lists it.") from None

    def is_here(self) -> bool:
        """Whether this machine can read this version."""
        try:
            with explaining(self.path), open_stream(self.path):
                return self.is_current(exactly=False)
        except Error:
            return False

    def require_unchanged(self, *, exactly: bool = False) -> None:
        """Only the machine that made this object may ask `exactly`."""
        if not self.is_current(exactly=exactly):
            raise FileError(f"{self.path} changed while it was being loaded. Load it again when its writer is done.")

    def is_current(self, *, exactly: bool) -> bool:
        try:
            now = File.at(self.path)
        except NotFoundError:
            return False
        return now == self if exactly else (now.size, now.version) == (self.size, self.version)


@contextmanager
def reading(file: File) -> Iterator[Stream]:
    """Whatever goes wrong inside is told as an error that names the file. A change to it is the likeliest cause."""
    try:
        with explaining(file.path), open_stream(file.path) as stream:
            yield stream
    except Error:
        file.require_unchanged()
        raise
    file.require_unchanged()


def open_stream(path: str) -> Stream:
    return urls.open_stream(path) if urls.is_url(path) else Path(path).open("rb")


@contextmanager
def explaining(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        place = "" if urls.is_url(path) else f" on {socket.gethostname()}"
        raise NotFoundError(f"There is no file {path}{place}. Check the path.") from None
    except ImportError as error:
        raise FileError(f"Cannot read {path} on {socket.gethostname()}: {error}. Install it.") from None
    except MemoryError:
        raise FileError(f"{path} needs more memory than {socket.gethostname()} has, or is damaged.") from None
    except Exception as error:  # Parsers raise all kinds, and an OSError of theirs has no number.
        if isinstance(error, OSError) and error.errno:
            raise FileError(f"Cannot read {path} on {socket.gethostname()}: {error.strerror}.") from None
        reason = " ".join(str(error).split()) or type(error).__name__
        raise FileError(f"{path} is damaged or cut short: {reason:.300}") from None


class Window(io.RawIOBase):
    """A range of a stream, as a stream of its own."""

    def __init__(self, stream: Stream, start: int, length: int) -> None:
        self._stream = stream
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        data = self._stream.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
