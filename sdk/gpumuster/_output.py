"""Prints what the ranks print, for a client that waits for a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumuster_core.models import LogLine
from gpumuster_core.system.console import Console, Line


class Printer:
    """Each `Run` that is not quiet holds one. A subclass may hold lines back, and show them on `console` later."""

    def __init__(self) -> None:
        self.console = Console()

    def show(self, lines: Sequence[LogLine]) -> None:
        """Lines that are new, as they came in one answer. Those that are not `finished` come last."""
        self.console.show_all(Line(line.rank, line.stream, line.text, line.finished) for line in lines)

    def close(self) -> None:
        """The client has stopped waiting, for whatever reason. More lines may come if it waits again."""
        self.console.close()


@dataclass
class LogPosition:
    """The last numbers that a reader has seen. Finished lines and live ones are counted apart."""

    after: int = 0
    live: int = 0

    def advance(self, lines: Sequence[LogLine]) -> list[LogLine]:
        """Move past these lines, and return those that are new."""
        new = [line for line in lines if line.number > (self.after if line.finished else self.live)]
        self.after = max((line.number for line in new if line.finished), default=self.after)
        self.live = max((line.number for line in new if not line.finished), default=self.live)
        return new
