"""Keeps queued runs and unfetched results in the state folder: out of memory, and there for the next service."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpumuster_core import text
from gpumuster_core.errors import LimitError, UnavailableError
from gpumuster_core.wire.frames import HEAD, Frame
from gpumuster_service.disk import Writer
from gpumuster_service.tasks import Threads

FOLDER = "spool"

_BLOCK_BYTES = 4096  # What even the smallest file takes.


class Spool:
    """Each file holds one frame. It is in memory until it has been written, and counts against the limit either way."""

    def __init__(self, home: Path, limit: int) -> None:
        self._folder = home / FOLDER
        self._limit = limit
        self._sizes: dict[str, int] = {}
        self._used = 0
        self._unwritten: dict[str, Frame] = {}
        self._expendable: dict[str, None] = {}
        self._writer = Writer(self._folder, self._note_written)
        self._readers = Threads(8)

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    async def open(self) -> dict[str, Any]:
        """The JSON part of each file that an earlier service has left, by name, or None where it is damaged."""
        found = await self._readers.run(_scan, self._folder)
        for name, (size, _) in found.items():
            self._count(name, size)
        return {name: about for name, (_, about) in found.items()}

    def require_room(self, nbytes: int) -> None:
        while self._used + nbytes > self._limit and self._expendable:
            self.remove(next(iter(self._expendable)))
        if self._used + nbytes > self._limit:
            this = f", and this run would add {text.size(nbytes)}" if nbytes else ""
            raise LimitError(
                f"Queued runs and unfetched results take {text.size(self._used)}{this}. The limit is "
                f"{text.size(self._limit)}, which GPUMUSTER_SPOOL_LIMIT sets. Fetch results, let runs finish, or "
                "release their group."
            )

    def put(self, name: str, frame: Frame) -> None:
        self._count(name, sum(memoryview(part).nbytes for part in (frame.body, *frame.buffers)))
        self._unwritten[name] = frame
        self._writer.write(name, frame.pieces)

    async def get(self, name: str) -> Frame:
        if name in self._unwritten:
            return self._unwritten[name]
        try:
            return Frame.view(await self._readers.run(np.fromfile, self._folder / name, np.uint8))
        except (OSError, ValueError) as error:
            raise UnavailableError(f"Cannot read {self._folder / name} again: {error}") from None

    def mark_expendable(self, name: str) -> None:
        """It is kept only for as long as its room is not needed."""
        if name in self._sizes:
            self._expendable[name] = None

    def remove(self, name: str) -> None:
        if name in self._sizes:
            self._used -= self._sizes.pop(name)
            self._unwritten.pop(name, None)
            self._expendable.pop(name, None)
            self._writer.write(name, None)

    def remove_all(self, prefix: str) -> None:
        for name in [name for name in self._sizes if name.startswith(prefix)]:
            self.remove(name)

    async def settle(self, name: str, seconds: float) -> None:
        await self._writer.settle(name, seconds)

    async def settle_all(self, seconds: float) -> None:
        await self._writer.settle_all(seconds)

    def _count(self, name: str, size: int) -> None:
        size = max(size, _BLOCK_BYTES)
        self._used += size - self._sizes.get(name, 0)
        self._sizes[name] = size

    def _note_written(self, name: str) -> None:
        self._unwritten.pop(name, None)


def _scan(folder: Path) -> dict[str, tuple[int, Any]]:
    found: dict[str, tuple[int, Any]] = {}
    for path in folder.glob("*"):
        found[path.name] = 0, None
        with suppress(OSError, ValueError), path.open("rb") as file:
            size = path.stat().st_size
            _, buffers, _, body_size = HEAD.unpack(file.read(HEAD.size).ljust(HEAD.size))
            if HEAD.size + 8 * buffers + body_size <= size:
                file.seek(8 * buffers, 1)
                found[path.name] = size, json.loads(file.read(body_size))
    return found
