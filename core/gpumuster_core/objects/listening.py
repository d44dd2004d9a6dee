"""The caller's side of showing what a method prints, which arrives ahead of the reply."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from gpumuster_core.debugging import client as debugging
from gpumuster_core.debugging.protocol import is_notice
from gpumuster_core.link.connection import Lost, PeerConnection, has_passed
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import printing
from gpumuster_core.objects.lock import current_call
from gpumuster_core.system.console import Console, Line, Stream
from gpumuster_core.system.screen import Screen
from gpumuster_core.wire.frames import Frame, Kind

_OUTPUT = Kind.OUTPUT  # An enum is slow to give its members.
_STREAMS: dict[int, Stream] = {1: "stdout", 2: "stderr"}
_MOST_UNDRAWN = 500  # Pieces of output. A screen keeps only so many lines.
_REDRAW_SECONDS = 0.05  # This also hides an ordinary line that is written in pieces.


class Listener:
    """Reads one call's replies, and the output before them. A method that is the caller passes that on to its own."""

    __slots__ = ("_connections", "_link", "_quiet", "_replies", "_shown")

    def __init__(self, link: Link, connections: Sequence[PeerConnection], *, quiet: bool) -> None:
        self._link = link
        self._connections = connections
        self._quiet = quiet
        self._replies: dict[PeerConnection, Frame] = {}
        self._shown: _Shown | None = None

    def replies(self, first: Frame | None = None) -> list[Frame]:
        """In the order of the connections. `first` has been read from the first one already."""
        replies, read_the_others = [], self._read_the_others
        try:
            for connection in self._connections:
                # The rank that is waited for may itself be waiting for one that has something to say.
                connection.while_waiting = read_the_others
                frame = first or self._replies.get(connection) or connection.receive()
                while frame.kind == _OUTPUT:
                    self._show(connection, frame)
                    if not connection.has_read_ahead:  # What has come together is drawn together.
                        self._read_the_others(connection)
                    if has_passed(connection.deadline):
                        raise Lost(connection.peer, "deadline")
                    frame = connection.receive()
                connection.while_waiting = first = None
                self._replies[connection] = frame
                replies.append(frame)
        except BaseException:
            for notice in self._shown.held if self._shown else ():
                debugging.give_up(self._link, int(notice.rank), notice.text)
            raise
        finally:
            if self._shown:
                self._shown.close()
        return replies

    def _read_the_others(self, waited_for: PeerConnection) -> None:
        others = [other for other in self._connections if other is not waited_for]
        has_read = True
        while has_read:
            has_read = False
            for other in others:
                if other not in self._replies and other.has_input():
                    frame, has_read = other.receive(), True
                    if frame.kind == _OUTPUT:
                        self._show(other, frame)
                    else:
                        self._replies[other] = frame
            has_read = has_read and not (waited_for.has_input() or has_passed(waited_for.deadline))
        if self._shown:
            self._shown.update()
            self._shown.debug(self._link, waited_for.deadline)

    def _show(self, connection: PeerConnection, output: Frame) -> None:
        call = current_call()
        if call.listener:
            printing.send(call, output)
        elif self._link.own_rank is None:
            self._shown = self._shown or _Shown(quiet=self._quiet)
            self._shown.add(output)


class _Shown:
    def __init__(self, *, quiet: bool) -> None:
        self._console = None if quiet else Console()
        self._screens: defaultdict[tuple[int, int], Screen] = defaultdict(Screen)
        self._live: dict[tuple[int, int], str] = {}
        self._redraw_at = time.monotonic() + _REDRAW_SECONDS
        self._undrawn = 0
        self._notices: list[Line] = []
        self.held: list[Line] = []
        """The notices of ranks that may still be at a breakpoint."""

    def add(self, output: Frame) -> None:
        self._screens[printing.source_of(output)].write(bytes(output.body), time.monotonic())
        self._undrawn += 1
        if self._undrawn >= _MOST_UNDRAWN:
            self.update()

    def update(self, *, flush: bool = False) -> None:
        now, lines, self._undrawn = time.monotonic(), [], 0
        is_due = now >= self._redraw_at
        for source, screen in self._screens.items():
            rank, stream = source[0], _STREAMS[source[1]]
            finished = [Line(rank, stream, text) for text in screen.take(now, flush=flush)]
            had_live = bool(self._live.get(source))
            lines += finished
            self._notices += [line for line in finished if is_notice(line.text)]
            if (finished and had_live) or (is_due and screen.live != self._live.get(source, "")):
                self._live[source] = screen.live
                lines.append(Line(rank, stream, screen.live, finished=False))
        if is_due:
            self._redraw_at = now + _REDRAW_SECONDS
        if lines and self._console:
            with suppress(OSError, ValueError):  # The call has worked, even if this process's output is closed.
                self._console.show_all(lines)

    def debug(self, link: Link, deadline: float | None) -> None:
        """Open pdb on the ranks that have said that they are at a breakpoint."""
        while self._notices:
            notice = self._notices.pop(0)
            self.held.append(notice)
            if self._console:
                self._console.close()
            if not debugging.on_line(link, int(notice.rank), notice.text, deadline=deadline, quiet=not self._console):
                self.held.pop()

    def close(self) -> None:
        self.update(flush=True)
        if self._console:
            self._console.close()
