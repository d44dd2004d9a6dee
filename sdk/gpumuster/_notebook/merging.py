"""Shows once what several ranks say alike."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from gpumuster._output import Printer
from gpumuster_core.models import LogLine
from gpumuster_core.system.console import Line, Stream

_HOLD_SECONDS = 0.5  # How long a line waits for the same from the other ranks.
_LOOK_AHEAD = 20


def label(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0,2-4`."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [rank for _, rank in pairs]
        spans.append(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]))
    return f"rank{'s' if len(ordered) > 1 else ''} {','.join(spans)}"


def merged_values(texts: Mapping[int, str | None]) -> str:
    """Each distinct text after its ranks. One with several lines begins on a new line, so that they stay aligned."""
    ranks_by_text = defaultdict(list)
    for rank, text in texts.items():
        if text is not None:
            ranks_by_text[text].append(rank)
    return "\n".join(
        f"[{label(ranks)}]" + ("\n" if "\n" in text else " ") + text for text, ranks in ranks_by_text.items()
    )


class _Held(NamedTuple):
    said: tuple[Stream, str]
    since: float


class Merger:
    """Holds a line back until all ranks have said it, or it has waited enough. A rank's lines keep their order."""

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._queues: dict[int, deque[_Held]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, line: LogLine, now: float) -> None:
        self._queues.setdefault(line.rank, deque()).append(_Held((line.stream, line.text), now))

    def take(self, older_than: float) -> list[Line]:
        lines = []
        while self._queues:
            ranks_by_head = defaultdict(list)
            for rank, queue in sorted(self._queues.items(), key=lambda item: (item[1][0].since, item[0])):
                ranks_by_head[queue[0].said].append(rank)
            is_unanimous = len(ranks_by_head) == 1 and len(self._queues) >= self._rank_count
            if not is_unanimous and min(queue[0].since for queue in self._queues.values()) >= older_than:
                break
            oldest = next(iter(ranks_by_head))
            said = next((said for said in ranks_by_head if not self._is_coming(said)), oldest)
            lines.append(Line(label(ranks_by_head[said]), *said))
            for rank in ranks_by_head[said]:
                self._queues[rank].popleft()
                if not self._queues[rank]:
                    del self._queues[rank]
        return lines

    def _is_coming(self, said: tuple[Stream, str]) -> bool:
        """Whether another rank says it after some lines of its own, which should then go first."""
        others = (queue for queue in self._queues.values() if queue[0].said != said)
        return any(held.said == said for queue in others for held in islice(queue, _LOOK_AHEAD))


class MergingPrinter(Printer):
    """Progress bars are drawn at once, each for its own rank."""

    def __init__(self, rank_count: int) -> None:
        super().__init__()
        self._merger = Merger(rank_count)
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def show(self, lines: Sequence[LogLine]) -> None:
        with self._lock:
            now = time.monotonic()
            for line in lines:
                if line.finished:
                    self._merger.add(line, now)
            bars = {(line.rank, line.stream): "" if line.finished else line.text for line in lines}
            self._release([Line(*source, text, finished=False) for source, text in bars.items()])

    def close(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self.console.show_all(self._merger.take(older_than=float("inf")))
            super().close()

    def _release(self, bars: list[Line]) -> None:
        self.console.show_all([*self._merger.take(time.monotonic() - _HOLD_SECONDS), *bars])
        if self._merger and not self._timer:  # The run's thread hears nothing until a rank prints again.
            self._timer = threading.Timer(_HOLD_SECONDS / 4, self._on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._timer = None
                self._release([])
