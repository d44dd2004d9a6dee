"""The small JSON files in which the administrator's decisions are kept. docs/formats.md describes them."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from types import GenericAlias
from typing import Generic, TypeVar

from pydantic import ValidationError

from gpumuster_core import codec
from gpumuster_core.errors import FileError
from gpumuster_service.disk import Writer

T = TypeVar("T")

VERSION = 1

_DISK_SECONDS = 5


@dataclass(frozen=True)
class _Header:
    version: int


class StoredList(Generic[T]):
    """The file `NAME.json`, which has the items under the key `NAME`.

    A file that cannot be read raises `FileError`. Going on without it would lock users out, and release their groups.
    `check` raises `ValueError` if the items that were read make no sense.
    """

    def __init__(
        self, folder: Path, name: str, kind: type[T], check: Callable[[list[T]], None] = lambda _: None
    ) -> None:
        self._name, self._path = name, folder / f"{name}.json"
        self._writer = Writer(folder, durably=True)
        self.items = self._read(kind, check)

    def replace(self, items: Iterable[T]) -> None:
        self.items = list(items)
        self._writer.write(self._path.name, lambda: [codec.encode({"version": VERSION, self._name: self.items}), b"\n"])

    async def settle(self) -> None:
        """Wait until the next service would know what a client is about to be told."""
        await self._writer.settle(self._path.name, _DISK_SECONDS)

    def _read(self, kind: type[T], check: Callable[[list[T]], None]) -> list[T]:
        try:
            saved = json.loads(self._path.read_bytes())
            version = codec.decode(_Header, saved).version
            if version <= VERSION:
                whole = make_dataclass("File", [(self._name, GenericAlias(list, kind))])
                items: list[T] = getattr(codec.decode(whole, saved), self._name)
                check(items)
                return items
        except FileNotFoundError:
            return []
        except (ValueError, RecursionError, OSError) as error:
            raise FileError(
                f"Cannot read {self._path} ({_cause(error)}). Restore it, or remove it to go on with no {self._name}."
            ) from None
        raise FileError(f"{self._path} has format {version}, and this gpumuster reads up to {VERSION}. Upgrade it.")


def _cause(error: Exception) -> str:
    """Pydantic's own text would quote the value, which may be a token."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first["loc"] else "it is not a JSON object"
