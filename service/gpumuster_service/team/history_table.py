"""The history's SQLite database, which docs/formats.md describes. Every function here waits for the disk."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path

from gpumuster_core import limits
from gpumuster_core.errors import FileError
from gpumuster_core.team import HistoryEntry

FILE = "history.sqlite3"
VERSION = 1

# Another connection may make the table between our look at the version and this script.
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS history (
        kind TEXT NOT NULL, id TEXT NOT NULL, name TEXT NOT NULL, "group" TEXT NOT NULL, group_id TEXT NOT NULL,
        owner TEXT NOT NULL, gpus REAL NOT NULL, created REAL NOT NULL, started REAL, ended REAL NOT NULL,
        gpu_hours REAL NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL, logs TEXT NOT NULL,
        PRIMARY KEY (group_id, kind, id)
    );
    CREATE INDEX IF NOT EXISTS by_kind ON history (kind, ended);
    CREATE INDEX IF NOT EXISTS by_end ON history (ended);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_VALUES = ", ".join("?" for _ in fields(HistoryEntry))
_LOCK_SECONDS = 2  # Somebody may be reading it with another program.


@dataclass(frozen=True)
class Query:
    """`group` is a name or an id. Only entries that ended `before` that time are found."""

    limit: int
    kind: str | None = None
    owner: str | None = None
    group: str | None = None
    before: float | None = None

    def matches(self, entry: HistoryEntry) -> bool:
        return (
            self.kind in (None, entry.kind)
            and self.owner in (None, entry.owner)
            and self.group in (None, entry.group, entry.group_id)
            and (self.before is None or entry.ended < self.before)
        )


def check(folder: Path) -> str | None:
    """Set a damaged file aside, and return a warning about it. A newer format is an error."""
    path = folder / FILE
    if not path.exists():
        return None
    try:
        with _connection(folder) as database:
            (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
            if not _is_blank(database):
                database.execute("SELECT kind, logs FROM history LIMIT 1")
    except (sqlite3.DatabaseError, OSError) as error:
        if isinstance(error, FileError):
            raise
        is_damage = getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")
        verdict = str(error) if is_damage else "ok"  # A disk that is full, or a lock, may pass.
    if verdict == "ok":
        return None
    aside = path.with_name(f"{FILE}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    with suppress(OSError):
        path.rename(aside)
    return f"{path} is damaged ({verdict.splitlines()[-1]}), and is now {aside.name}. The history begins afresh."


def insert(folder: Path, entries: Sequence[HistoryEntry]) -> None:
    """A new service hears of the ranks' last run again, so of a run the first entry counts."""
    if not (folder / FILE).exists():
        (folder / FILE).touch(0o600)
    with _connection(folder) as database, database:
        if not _version(database):
            database.executescript(_SCHEMA)
        for kind, if_there in (("run", "IGNORE"), ("group", "REPLACE")):
            rows = [tuple(vars(entry).values()) for entry in entries if entry.kind == kind]
            database.executemany(f"INSERT OR {if_there} INTO history VALUES ({_VALUES})", rows)
        for group in {entry.group_id for entry in entries if entry.kind == "run"}:
            _trim(database, "group_id = ? AND +kind = 'run'", group, limits.HISTORY_RUNS_OF_A_GROUP)
        for kind in {entry.kind for entry in entries}:
            _trim(database, "kind = ?", kind, limits.HISTORY_ENTRIES)


def select(folder: Path, query: Query) -> list[HistoryEntry]:
    """Newest first."""
    if not (folder / FILE).exists():
        return []
    with _connection(folder) as database:
        if _is_blank(database):
            return []
        rows = database.execute(
            """
            SELECT * FROM history
            WHERE (:kind IS NULL OR kind = :kind) AND (:owner IS NULL OR owner = :owner)
                AND (:group IS NULL OR :group IN ("group", group_id)) AND (:before IS NULL OR ended < :before)
            ORDER BY ended DESC LIMIT :limit
            """,
            vars(query),
        )
        return [HistoryEntry(*row) for row in rows]


def _trim(database: sqlite3.Connection, condition: str, value: str, kept: int) -> None:
    oldest = f"SELECT rowid FROM history WHERE {condition} ORDER BY ended DESC LIMIT -1 OFFSET {kept}"
    database.execute(f"DELETE FROM history WHERE rowid IN ({oldest})", [value])


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _is_blank(database: sqlite3.Connection) -> bool:
    """Only `insert` makes the table, so that reading works while the disk is full."""
    return database.execute("SELECT 1 FROM sqlite_master").fetchone() is None


@contextmanager
def _connection(folder: Path) -> Iterator[sqlite3.Connection]:
    """With the rollback journal, since a write-ahead log does not work in a home folder on a network file system."""
    path = folder / FILE
    with closing(sqlite3.connect(path, _LOCK_SECONDS)) as database:
        if (version := _version(database)) > VERSION:
            raise FileError(f"{path} has format {version}, and this gpumuster reads up to {VERSION}. Upgrade it.")
        yield database
