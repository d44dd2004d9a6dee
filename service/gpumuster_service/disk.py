"""Writes the state folder's files in the background, and keeps trying while the disk is full."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpumuster_core.wire.frames import Buffer
from gpumuster_service.tasks import Changes, Threads, in_background

log = logging.getLogger("gpumuster")

_RETRY_SECONDS = 0.5

Content = Callable[[], Sequence[Buffer]]
"""Is asked for a file's pieces just before they are written, so that many changes make one write."""


class Writer:
    """Files are written and removed one at a time, in the order of their last changes.

    One that is written `durably` also survives a power cut.
    """

    def __init__(self, folder: Path, on_written: Callable[[str], None] | None = None, *, durably: bool = False) -> None:
        self._durably = durably
        self._folder = folder
        self._on_written = on_written
        self._pending: dict[str, Content | None] = {}
        self._in_hand: str | None = None
        self._failed: set[str] = set()
        self._changes = Changes()
        self._thread = Threads(1)
        self._task: asyncio.Task[None] | None = None

    def write(self, name: str, content: Content | None) -> None:
        """With None, remove the file."""
        self._pending.pop(name, None)
        self._pending[name] = content
        if self._task is None or self._task.done():
            self._task = in_background(self._work())

    async def settle(self, name: str, seconds: float) -> None:
        """Wait until the file is as it should be. A disk that is full or slower than this holds nobody up."""
        await self._changes.until(
            lambda: name in self._failed or (name not in self._pending and name != self._in_hand), seconds
        )

    async def settle_all(self, seconds: float) -> None:
        await self._changes.until(lambda: self._pending.keys() <= self._failed and not self._in_hand, seconds)

    async def _work(self) -> None:
        while self._pending:
            for name in list(self._pending):
                await self._try(name)
            if self._pending and self._pending.keys() <= self._failed:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _try(self, name: str) -> None:
        content, self._in_hand = self._pending.pop(name), name
        try:
            await self._thread.run(_replace, self._folder / name, content() if content else None, self._durably)
        except (OSError, RuntimeError) as error:  # The latter, if no thread can be started.
            if not self._failed:
                log.warning("Cannot write %s: %s. It stays in memory until it can.", self._folder / name, error)
            self._failed.add(name)
            self._pending.setdefault(name, content)
        else:
            self._failed.discard(name)
            if content and self._on_written and name not in self._pending:
                self._on_written(name)
        self._in_hand = None
        self._changes.announce()


def _replace(path: Path, pieces: Sequence[Buffer] | None, durably: bool) -> None:
    """In one step. Only the owner can read the file."""
    if pieces is None:
        path.unlink(missing_ok=True)
        return
    draft = path.with_name(f".{path.name}.new")
    path.parent.mkdir(0o700, exist_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines(pieces)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
