"""Files that hold a token: alone, or with a server's URL as a connection file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpumuster_core.config.state_dir import StateDir, is_listening
from gpumuster_core.errors import Error, FileError, UnavailableError

GROUP_TOKEN_VARIABLE, GROUP_URL_VARIABLE = "GPUMUSTER_GROUP_TOKEN", "GPUMUSTER_GROUP_URL"
"""Set on the ranks of a named user's group."""


def is_connection_file(given: str | os.PathLike[str]) -> bool:
    """A URL has a scheme, or is a bare host."""
    return not isinstance(given, str) or ("://" not in given and (given.endswith(".json") or "/" in given.rstrip("/")))


def read_connection(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The URL and the token."""
    try:
        match json.loads(Path(path).expanduser().read_bytes()):
            case {"url": str(url), "token": str(token)}:
                return url, token
    except FileNotFoundError:
        raise UnavailableError(f"There is no connection file {path}. It exists only while its server runs.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        pass
    raise FileError(f'{path} is not a connection file, which is JSON with "url" and "token".')


def require_vacant(path: Path) -> None:
    """Only an empty file, or one that a dead server has left, may be replaced."""
    if not path.exists() or not path.stat().st_size:
        return
    url, _ = read_connection(path)
    if is_listening(url):
        raise FileError(f"{path} belongs to the server at {url}, which is running. Choose another --connection-file.")


@contextmanager
def connection_file(path: Path, url: str, token: str) -> Iterator[None]:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        StateDir(path.parent).write(path.name, json.dumps({"url": url, "token": token}))
    except OSError as error:
        raise FileError(f"Cannot write the connection file {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(Error):
            if read_connection(path) == (url, token):
                path.unlink()


def read_token(path: str | os.PathLike[str]) -> str:
    try:
        token = Path(path).expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise FileError(f"Cannot read the token in {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    if not (token and token.isascii() and token.isprintable()) or " " in token:
        raise FileError(f"{path} must hold the token and nothing else: printable ASCII with no spaces.")
    return token
