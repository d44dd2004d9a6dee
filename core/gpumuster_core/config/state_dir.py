"""The folder in which a server keeps its token, address and state, and how clients on that machine find it."""

import os
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from gpumuster_core.config.settings import DEFAULT_PORT
from gpumuster_core.system.network import is_loopback


@dataclass(frozen=True)
class StateDir:
    """The files of one server. `url` exists only while it runs."""

    path: Path

    @classmethod
    def for_port(cls, port: int) -> "StateDir":
        return cls(_root() / str(port))

    def read(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text(encoding="utf-8-sig").strip() or None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: str) -> None:
        """Replace a file in one step. Only its owner can read it."""
        descriptor, temporary = tempfile.mkstemp(dir=self.path, prefix=f".{name}.")
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(content + "\n")
        Path(temporary).replace(self.path / name)


def find_server(url: str | None = None) -> tuple[str, str] | None:
    """The URL and token of this user's server here."""
    home = find_home(url)
    address, token = (home.read("url"), home.read("token")) if home else (None, None)
    return (address, token) if address and token else None


def find_home(url: str | None = None) -> StateDir | None:
    """The folder of the server at `url`, else of the one on the default port, else of the newest."""
    chosen = os.environ.get("GPUMUSTER_STATE_DIR")
    found = []
    for file in [Path(chosen).expanduser() / "url"] if chosen else _root().glob("*/url"):
        folder = StateDir(file.parent)
        address = folder.read("url")
        if address and folder.read("token") and (_same_server(url, address) if url else is_listening(address)):
            with suppress(FileNotFoundError):
                found.append((urlsplit(address).port == DEFAULT_PORT, file.stat().st_mtime, file.parent))
    return StateDir(max(found)[2]) if found else None


def _root() -> Path:
    # Cluster machines often share one home folder, so each has a part of its own.
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_home) / "gpumuster" / socket.gethostname()


def _same_server(first: str, second: str) -> bool:
    a, b = urlsplit(first), urlsplit(second)
    return a.port == b.port and (a.hostname == b.hostname or (is_loopback(a.hostname) and is_loopback(b.hostname)))


def is_listening(url: str) -> bool:
    parts = urlsplit(url)
    with suppress(OSError), socket.create_connection((parts.hostname, parts.port or 80), timeout=1):
        return True
    return False
