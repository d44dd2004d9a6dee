"""The last lines that a group's ranks printed."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from gpumuster_core import limits
from gpumuster_core.models import LogLine
from gpumuster_workers.node.output import Line


class Logs:
    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.current_run: str | None = None
        self._lines: deque[LogLine] = deque(maxlen=limits.LOG_LINES)

    def begin_run(self, run: str, *, resumed: bool) -> None:
        """The lines so far belong to a run that is `resumed`, since it printed them while no service was there."""
        self.current_run = run
        if resumed:
            self._lines = deque((replace(line, run=run) for line in self._lines), limits.LOG_LINES)

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.count += 1
            self._lines.append(LogLine(self.count, line.rank, line.stream, line.text, self.current_run))

    def after(self, number: int, run: str | None = None) -> tuple[LogLine, ...]:
        """The lines with a higher number, of one run if it is given."""
        newest = list(islice(reversed(self._lines), max(0, self.count - number)))
        return tuple(line for line in reversed(newest) if run in (None, line.run))
