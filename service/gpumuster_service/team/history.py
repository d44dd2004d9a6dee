"""The groups and runs that have ended. They are written in the background, and stay in memory while that fails."""

import asyncio
import logging
import sqlite3
from collections import deque
from pathlib import Path

from gpumuster_core import limits
from gpumuster_core.errors import UnavailableError
from gpumuster_core.team import HistoryEntry
from gpumuster_service.tasks import Changes, Threads, in_background
from gpumuster_service.team import history_table
from gpumuster_service.team.history_table import Query

log = logging.getLogger("gpumuster")

_PAUSE_SECONDS = 0.25  # Between two transactions, so that a loop of short runs makes few of them.
_DISK_SECONDS = 1


class History:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: deque[HistoryEntry] = deque(maxlen=limits.HISTORY_ENTRIES)
        self._writing: list[HistoryEntry] = []
        self._is_awaited = self._has_failed = False
        self._changes = Changes()
        self._thread = Threads(1)
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> str | None:
        """A warning, if the file was damaged."""
        return await self._thread.run(history_table.check, self._folder)

    def add(self, entry: HistoryEntry) -> None:
        self._unwritten.append(entry)
        if self._task is None or self._task.done():
            self._task = in_background(self._keep_writing())

    async def settle(self) -> None:
        """Wait until the next service would know all entries so far. A full or slow disk holds nobody up."""
        last = [*self._writing, *self._unwritten][-1:]
        self._is_awaited = bool(self._unwritten)
        self._changes.announce()

        def is_written() -> bool:
            return not any(entry is last[0] for entry in (*self._writing, *self._unwritten))

        await self._changes.until(lambda: not last or self._has_failed or is_written(), _DISK_SECONDS)

    async def find(self, query: Query) -> list[HistoryEntry]:
        """Newest first."""
        await self.settle()
        recent = list(filter(query.matches, [*self._writing, *self._unwritten]))
        try:
            stored = await self._thread.run(history_table.select, self._folder, query)
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"Cannot read {self._folder / history_table.FILE}: {error}.") from None
        distinct = {(entry.group_id, entry.kind, entry.id): entry for entry in recent + stored}
        return sorted(distinct.values(), key=lambda entry: -entry.ended)[: query.limit]

    async def _keep_writing(self) -> None:
        while self._unwritten:
            self._writing, self._is_awaited = list(self._unwritten), False
            self._unwritten.clear()
            try:
                await self._thread.run(history_table.insert, self._folder, self._writing)
                self._has_failed = False
            except (sqlite3.Error, OSError, RuntimeError) as error:  # The last, if no thread can be started.
                if not self._has_failed:
                    path = self._folder / history_table.FILE
                    log.warning("Cannot write %s: %s. New entries stay in memory until it can.", path, error)
                self._has_failed = True
                self._unwritten = deque([*self._writing, *self._unwritten], limits.HISTORY_ENTRIES)
            self._writing = []
            self._changes.announce()
            await self._changes.until(lambda: self._is_awaited and not self._has_failed, _PAUSE_SECONDS)
