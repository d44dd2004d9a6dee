"""The last lines that a group's ranks printed, and the live lines that they are still drawing."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from gpumuster_core import limits
from gpumuster_core.models import LogLine
from gpumuster_core.system.console import Stream
from gpumuster_workers.node.output import Line


class Logs:
    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.live_count = count
        self.current_run: str | None = None
        self._lines: deque[LogLine] = deque(maxlen=limits.LOG_LINES)
        self._live: dict[tuple[int, Stream], LogLine] = {}

    def begin_run(self, run: str, *, resumed: bool) -> None:
        """The lines so far belong to a run that is `resumed`, since it printed them while no service was there."""
        self.current_run = run
        if resumed:
            self._lines = deque((replace(line, run=run) for line in self._lines), limits.LOG_LINES)
            self._live = {source: replace(line, run=run) for source, line in self._live.items()}

    def end_run(self, run: str) -> None:
        """Its bars have been finished by now, unless their node was lost."""
        if self.current_run == run:
            for rank, stream in self._live:
                self._set_live(rank, stream, "")
            self.current_run = None

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            if line.finished:
                self.count += 1
                self._lines.append(LogLine(self.count, line.rank, line.stream, line.text, self.current_run))
            self._set_live(line.rank, line.stream, "" if line.finished else line.text)

    def live_after(self, number: int | None, run: str | None = None) -> tuple[LogLine, ...]:
        """The live lines that have changed since that one, with no text if they have gone. With None, none."""
        if number is None or number >= self.live_count:
            return ()
        return tuple(line for line in self._live.values() if line.number > number and run in (None, line.run))

    def after(self, number: int, run: str | None = None) -> tuple[LogLine, ...]:
        """The lines with a higher number, of one run if it is given."""
        newest = list(islice(reversed(self._lines), max(0, self.count - number)))
        return tuple(line for line in reversed(newest) if run in (None, line.run))

    def tail(self, after: int = 0, run: str | None = None) -> str:
        """For the history: the last of the lines that `after` would give, as text."""
        newest = (line for line in islice(reversed(self._lines), max(0, self.count - after)) if run in (None, line.run))
        kept, room = [], limits.HISTORY_TEXT_BYTES
        for line in islice(newest, limits.HISTORY_LOG_LINES):
            kept.append(f"{line}\n")
            room -= len(kept[-1])
            if room <= 0:
                break
        return "".join(reversed(kept[:-1] if room < 0 and len(kept) > 1 else kept))

    def _set_live(self, rank: int, stream: Stream, text: str) -> None:
        before = self._live.get((rank, stream))
        if text or (before and before.text):
            self.live_count += 1
            self._live[rank, stream] = LogLine(self.live_count, rank, stream, text, self.current_run, finished=False)
