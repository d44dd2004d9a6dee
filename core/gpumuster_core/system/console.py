"""Shows what ranks print, with their progress bars redrawn in place: on a terminal, in a notebook, or in a file."""

import os
import sys
import threading
import time
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple, TextIO

from gpumuster_core.system.screen import without_controls

Stream = Literal["stdout", "stderr"]

# A file gets a bar's state after the first of these, and then at intervals that double up to the second.
_FIRST_REPORT_SECONDS, _LAST_REPORT_SECONDS = 2.0, 60.0


class Line(NamedTuple):
    """`rank` may be a label, such as "ranks 0-3".

    A line that is not `finished` is live: the next one of its rank and stream takes its place. Its text has a row for
    each of several bars, and is empty once they have gone.
    """

    rank: int | str
    stream: Stream
    text: str
    finished: bool = True


_Source = tuple[int | str, Stream]


class Console:
    """The output of one run or call. Any number may be in use at once, from any threads.

    Finished lines go to their own streams, or with `all_to_stdout` to that. Live lines always go to standard error.
    """

    def __init__(self, *, all_to_stdout: bool = False) -> None:
        self._all_to_stdout = all_to_stdout
        self._live: dict[_Source, str] = {}
        self._reports: dict[_Source, tuple[float, float]] = {}
        self._display: _NotebookDisplay | None = None

    def show(self, rank: int | str, stream: Stream, text: str, finished: bool = True) -> None:
        self.show_all([Line(rank, stream, text, finished)])

    def show_all(self, lines: Iterable[Line]) -> None:
        """The bars are drawn once for all of these."""
        with _terminal.lock:
            finished, updated = [], []
            for line in lines:
                source = line.rank, line.stream
                self._live.pop(source, None)
                if line.finished:
                    finished.append(line)
                elif line.text:
                    self._live[source] = without_controls(line.text)
                    updated.append(source)
            _terminal.erase()
            for stream, alike in groupby(finished, lambda line: "stdout" if self._all_to_stdout else line.stream):
                _write(getattr(sys, stream), "".join(f"{_label(line.rank)} {line.text}\n" for line in alike))
            self._draw(updated, has_printed=bool(finished))

    def close(self) -> None:
        """Take the bars away. It can be used again afterwards."""
        if self._live:
            self.show_all([Line(*source, "", finished=False) for source in list(self._live)])

    def _draw(self, updated: list[_Source], *, has_printed: bool) -> None:
        if _is_notebook():
            self._display = self._display or _NotebookDisplay()
            self._display.show(self._rows(self._live), has_printed=has_printed)
        elif _is_terminal():
            _terminal.draw(self, self._rows(self._live))
        else:
            due = [source for source in updated if source in self._live and self._is_due(source)]
            _write(sys.stderr, "".join(f"{row}\n" for row in self._rows(due)))

    def _rows(self, sources: Iterable[_Source]) -> list[str]:
        ordered = sorted(sources, key=lambda source: (isinstance(source[0], str), source))
        return [f"{_label(rank)} {row}" for rank, stream in ordered for row in self._live[rank, stream].split("\n")]

    def _is_due(self, source: _Source) -> bool:
        now = time.monotonic()
        last, interval = self._reports.setdefault(source, (now, _FIRST_REPORT_SECONDS))
        if now - last < interval:
            return False
        self._reports[source] = now, min(2 * interval, _LAST_REPORT_SECONDS)
        return True


class _Terminal:
    """The bars of all consoles, below everything else.

    The cursor rests on an empty row above them. So erasing them never takes away what the program itself has printed.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._rows: dict[Console, list[str]] = {}
        self._is_drawn = False

    def erase(self) -> None:
        if self._is_drawn:
            _write(sys.stderr, "\x1b[J")
            self._is_drawn = False

    def draw(self, console: Console, own_rows: list[str]) -> None:
        self._rows[console] = own_rows
        if not own_rows:
            del self._rows[console]
        rows = [row for rows in self._rows.values() for row in rows]
        if not rows:
            return
        # The cursor could not find its way back over a row that has wrapped, or has scrolled off the top.
        columns, height = _terminal_size()
        room = max(2, height - 2)
        if len(rows) > room:
            rows[room - 1 :] = [f"... and {len(rows) - room + 1} more"]
        self._is_drawn = True
        _write(sys.stderr, "".join(f"\r\n{_fit(row, columns - 1)}" for row in rows) + f"\r\x1b[{len(rows)}A")


class _NotebookDisplay:
    """A notebook cannot move a cursor up, but can replace an output that it has shown."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: list[str] = []
        self._cell: int | None = None

    def show(self, rows: list[str], *, has_printed: bool) -> None:
        ipython = sys.modules["IPython"]
        cell = getattr(ipython.get_ipython(), "execution_count", None)
        if not self._shown and (has_printed or cell != self._cell):  # New bars belong below what has come since.
            self._handle = None
        if rows != self._shown:
            output = {"text/plain": "\n".join(rows)}
            if self._handle:
                self._handle.update(output, raw=True)
            else:
                self._handle, self._cell = ipython.display.display(output, raw=True, display_id=True), cell
            self._shown = rows
        if has_printed and not rows:
            self._handle = None


def _label(rank: int | str) -> str:
    return f"[{rank}]" if isinstance(rank, str) else f"[rank {rank}]"


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # There is none, or it is closed.
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _terminal_size() -> tuple[int, int]:
    columns = height = 0
    with suppress(OSError, ValueError):
        columns, height = os.get_terminal_size(sys.stderr.fileno())
    return columns or 80, height or 24


def _fit(row: str, columns: int) -> str:
    widths = accumulate(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in row)
    return row[: sum(width <= columns for width in widths)]


def _write(file: TextIO | None, text: str) -> None:
    if text and file:
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode(file.encoding, "replace").decode(file.encoding))
        file.flush()


_terminal = _Terminal()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at a fork.
    os.register_at_fork(after_in_child=_terminal.reset)
