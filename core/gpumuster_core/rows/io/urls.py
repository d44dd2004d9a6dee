"""Files at URLs, through fsspec. Each process uses its own settings and credentials, and none are sent to another."""

import io
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from gpumuster_core.errors import Error, FileError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]*://")
_READ_AHEAD_BYTES = 2 << 20
# What the stores call the things that change with a file's content.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest", "CRC"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def size_and_version(url: str) -> tuple[int, str]:
    with _visiting(url) as (system, path):
        about = system.info(path)
    if about["type"] != "file":
        raise FileError(f"{url} is not a regular file.")
    if about["size"] is None:
        raise FileError(f"The server does not tell the size of {url}, so it cannot be read in parts. Download it.")
    return about["size"], " ".join(str(about[field]) for field in _VERSION_FIELDS if field in about)


def kind_of(url: str) -> str | None:
    """ "file", "directory", or None if there is nothing."""
    try:
        with _visiting(url) as (system, path):
            return str(system.info(path)["type"])
    except FileNotFoundError:
        return None


def names_in(url: str) -> list[str]:
    with _visiting(url) as (system, path):
        inside = (entry.rstrip("/") for entry in system.ls(path, detail=False))
        return [entry.rpartition("/")[2] for entry in inside if entry != path.rstrip("/")]


def matches(pattern: str) -> list[str]:
    with _visiting(pattern) as (system, path):
        found = [match for match in system.glob(path) if not match.rpartition("/")[2].startswith(".")]
    # What precedes the pattern may be more than a protocol, such as a host, which the matches leave out.
    fixed = re.split(r"[*?[]", path)[0]
    first, separator, outer = pattern.partition("::")  # As in zip://*.npy::s3://bucket/all.zip.
    after = separator + outer if re.search(r"[*?[]", first) else ""
    return [re.split(r"[*?[]", pattern)[0] + match.removeprefix(fixed) + after for match in found]


def open_stream(url: str) -> IO[bytes]:
    with _visiting(url) as (system, path):
        return io.BufferedReader(_Remote(url, system, system.open(path, "rb", block_size=_READ_AHEAD_BYTES)))


class _Remote(io.RawIOBase):
    """Tells a failure of the store as such, since a parser above it would take that for damage to the file."""

    def __init__(self, url: str, system: Any, file: Any) -> None:
        self._url = url
        self._system = system  # That of an archive closes its file when it is collected.
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with _explaining(self._url):
            if whence == os.SEEK_END:  # zipfile looks before the start of a short file.
                offset = max(offset, -self._file.seek(0, os.SEEK_END))
            return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _explaining(self._url):
            return int(self._file.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _visiting(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    with _explaining(url):
        system, path = fsspec.url_to_fs(url)
        system.invalidate_cache()  # Or it would list the files as they once were.
        try:
            yield system, path
        except FileNotFoundError as error:
            if error.__cause__ and url.startswith("http") and getattr(error.__cause__, "status", None) != 404:
                raise ConnectionError(str(error.__cause__)) from None  # Over HTTP, fsspec calls every failure so.
            raise
        except Exception:
            system.clear_instance_cache()  # The next try reads the credentials again.
            raise


@contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except (Error, FileNotFoundError):
        raise
    except ImportError as error:
        remedy = 'Install s3fs: pip install "gpumuster[s3]"' if re.search("s3a?://", url) else error
        raise FileError(f"{url} needs a package that {socket.gethostname()} lacks. {remedy}") from None
    except Exception as error:  # Each store has exceptions of its own.
        raise FileError(f"Cannot read {url} from {socket.gethostname()}: {str(error) or repr(error):.300}") from None
