"""The small JSON files in which the administrator's decisions are kept. docs/formats.md describes them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

from gpumuster_core import codec
from gpumuster_core.errors import FileError
from gpumuster_service.disk import Writer

T = TypeVar("T")

VERSION = 1

_DISK_SECONDS = 5


class StoredList(Generic[T]):
    """The file `NAME.json`, which has the items under the key `NAME`.

    A file that cannot be read raises `FileError`. Going on without it would lock users out, and release their groups.
    """

    def __init__(self, folder: Path, name: str, kind: type[T]) -> None:
        self._name, self._path = name, folder / f"{name}.json"
        self._writer = Writer(folder, durably=True)
        self.items = self._read(kind)

    def replace(self, items: Iterable[T]) -> None:
        self.items = list(items)
        self._writer.write(self._path.name, lambda: [codec.encode({"version": VERSION, self._name: self.items}), b"\n"])

    async def settle(self) -> None:
        """Wait until the next service would know what a client is about to be told."""
        await self._writer.settle(self._path.name, _DISK_SECONDS)

    def _read(self, kind: type[T]) -> list[T]:
        try:
            saved = json.loads(self._path.read_bytes())
            if saved["version"] <= VERSION:
                return [codec.decode(kind, item) for item in saved[self._name]]
        except FileNotFoundError:
            return []
        except (ValueError, TypeError, LookupError, RecursionError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise FileError(
                f"Cannot read {self._path} ({cause}). Restore it, or remove it to go on with no {self._name}."
            ) from None
        raise FileError(
            f"{self._path} has format {saved['version']}, and this gpumuster reads up to {VERSION}. Upgrade it."
        )
