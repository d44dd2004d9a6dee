"""Cuts what a program prints into lines, and tells those that are finished from those that it still redraws."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from gpumuster_core import limits

HOLD_SECONDS = 0.25
"""How long the cursor must stay below a bar for that to be finished. tqdm goes down to a nested bar with newlines."""

_MOST_ROWS = 32

_MOVE = re.compile(rb"(\r|\x1b\[\d{0,4}[AFK])")  # To the line's start, up, up to the start, and erasing.
_HALF_A_MOVE = re.compile(rb"\x1b(\[\d{0,4})?\Z")
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BAR_AND_MORE = re.compile(rb"(?P<bar>.* \[\d+:[\d:]+[<,][^\[\]]*\]) *(?!\x1b\[0?m *$)(?P<more>[^\s,].*)")


def without_controls(text: str) -> str:
    """Text that cannot move a terminal's cursor, except to the next line, nor change its colours."""
    return _CONTROL.sub("", text).replace("\t", " ")


@dataclass
class _Row:
    """A bar is text that was written after a return. `drawn` orders the rows by when they were last written."""

    text: bytes = b""
    is_bar: bool = False
    ends_in_bracket: bool = True  # As far as its last drawing shows.
    drawn: int = 0
    left_at: float = 0


class Screen:
    """One stream, as a terminal would show it. Of more than `LOG_LINES` that are not taken, the oldest are lost.

    It reads no clock: `now` is in seconds from any fixed moment. It is not safe across threads.
    """

    def __init__(self) -> None:
        self._finished: deque[bytes] = deque(maxlen=limits.LOG_LINES)
        self._count = 0
        self._rows = [_Row()]
        self._cursor = 0
        self._is_at_start = True
        self._has_returned = False
        self._drawings = 0
        self._unparsed = b""

    @property
    def live(self) -> str:
        """The lines that are not finished, without control codes."""
        shown = (without_controls(row.text.decode(errors="ignore")).rstrip() for row in self._rows)
        return "\n".join(filter(None, shown))

    @property
    def is_clear(self) -> bool:
        """Whether all that has been written is finished."""
        return len(self._rows) == 1 and not self._rows[0].text and not self._has_returned

    def write(self, data: bytes, now: float) -> None:
        data = self._unparsed + data
        half = _HALF_A_MOVE.search(data, max(0, len(data) - 6))
        data, self._unparsed = (data[: half.start()], half[0]) if half else (data, b"")
        for position, part in enumerate(_MOVE.split(data)):
            if position % 2:
                self._move(part)
                continue
            *ended, rest = part.split(b"\n")
            for text in ended:
                if text and self.is_clear:  # Most output, which needs no rows.
                    self._add(text)
                else:
                    self._put(text)
                    self._go_down(now)
            self._put(rest)

    def take(self, now: float, *, flush: bool = False) -> list[str]:
        """The lines that have been finished since the last call. With `flush`, all are finished as they stand."""
        while self._cursor and (flush or now - self._rows[0].left_at >= HOLD_SECONDS):
            self._finish_top()
        if flush:
            self._put(self._unparsed)
            for row in self._rows:
                if row.text:
                    self._add_row(row)
            self._rows, self._unparsed, self._is_at_start, self._has_returned = [_Row()], b"", True, False
        lines = [line.decode(errors="replace") for line in self._finished]
        dropped = self._count - len(lines)
        self._finished.clear()
        self._count = 0
        return [f"[{dropped:,} lines were dropped]", *lines] if dropped else lines

    def _move(self, code: bytes) -> None:
        if code.endswith(b"K"):
            if self._is_at_start or code == b"\x1b[2K":
                self._rows[self._cursor].text = b""
            return
        if code != b"\r":
            self._cursor = max(0, self._cursor - int(code[2:-1] or 1))
        if not code.endswith(b"A"):
            self._is_at_start = self._has_returned = True

    def _put(self, text: bytes) -> None:
        if not text:
            return
        row = self._rows[self._cursor]
        if self._is_at_start:
            row.ends_in_bracket = row.text.rstrip()[-1:] in (b"]", b"")
            row.text, row.is_bar = b"", self._has_returned
        self._is_at_start = False
        self._drawings += 1
        row.drawn = self._drawings
        *full, row.text = _cut(row.text + text)
        for piece in full:
            self._finish_above()
            self._add(piece)

    def _go_down(self, now: float) -> None:
        row = self._rows[self._cursor]
        # A message that was printed while a bar was showing has landed at the bar's end.
        glued = row.is_bar and row.ends_in_bracket and not self._is_at_start and _BAR_AND_MORE.fullmatch(row.text)
        self._is_at_start, self._has_returned = True, False
        if glued:
            self._finish_above()
            self._add(glued["more"])
            row.text = glued["bar"]
            return
        row.left_at = now
        self._cursor += 1
        is_last = self._cursor == len(self._rows)
        if is_last:
            self._rows.append(_Row())
        # A bar that is full is not held back, or what is printed next on the other stream would overtake it.
        if (row.text and not row.is_bar) or (is_last and b"100%" in row.text):
            self._finish_above()
        elif len(self._rows) > _MOST_ROWS:
            self._finish_top()

    def _finish_above(self) -> None:
        while self._cursor:
            self._finish_top()

    def _finish_top(self) -> None:
        """The bars below move down a row, so what they have left behind is blanked until they are drawn again."""
        top = self._rows.pop(0)
        self._cursor -= 1
        self._add_row(top)
        for row in self._rows[self._cursor :]:
            if row.drawn < top.drawn:
                row.text = b""

    def _add_row(self, row: _Row) -> None:
        if not row.is_bar:
            self._add(row.text)
        elif row.text.strip():
            self._add(row.text.rstrip(b" \b"))

    def _add(self, line: bytes) -> None:
        for piece in _cut(line):
            self._finished.append(piece)
            self._count += 1


def _cut(line: bytes) -> Iterator[bytes]:
    """A line in pieces that are not too long, cut between UTF-8 characters."""
    most = limits.LOG_LINE_BYTES
    while len(line) > most:
        end = next((end for end in range(most, most - 4, -1) if line[end] & 0xC0 != 0x80), most)
        yield line[:end]
        line = line[end:]
    yield line
