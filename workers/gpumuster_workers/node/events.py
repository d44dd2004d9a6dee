"""What a node tells the service over its one stream, and the node's end of that stream.

The service connects to the node server as the tenant `SERVICE`, and sends any frame. From then on the node sends frames
that each hold a JSON list of events, at least one frame a second. The service sends only `Flush`.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from gpumuster_core import codec
from gpumuster_core.system import processes, threads
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.server import Session
from gpumuster_workers.node.output import Line

SERVICE = "service"
READING_SECONDS = 1.0

_BATCH_SECONDS = 0.02  # After a frame, so that a rank that prints fast makes few of them.

GpuReading = tuple[float | None, int | None]
"""How busy a GPU is, from 0 to 1, and the bytes in use on it."""


@dataclass(frozen=True)
class GroupEvent:
    group: str


@dataclass(frozen=True)
class Output(GroupEvent):
    lines: list[Line]
    kind: Literal["output"] = "output"


@dataclass(frozen=True)
class NamesChanged(GroupEvent):
    """A tensor or an object has been made or dropped."""

    kind: Literal["names"] = "names"


@dataclass(frozen=True)
class Used(GroupEvent):
    """Since the last reading, its rows have been read or written on this node, or its objects have been called."""

    kind: Literal["used"] = "used"


@dataclass(frozen=True)
class RankEvent(GroupEvent):
    """`actor` tells the process from earlier and later ones of the same rank."""

    rank: int
    actor: str


@dataclass(frozen=True)
class RankExited(RankEvent):
    """With its exit code if the kernel tells it. A `cause` says more, as the rest of a sentence about the rank."""

    exit_code: int | None
    cause: str | None
    kind: Literal["exited"] = "exited"

    def describe(self) -> str:
        if self.cause:
            return self.cause
        return "died" if self.exit_code is None else processes.describe_exit(self.exit_code)


@dataclass(frozen=True)
class RankSignalled(RankEvent):
    """It has been stopped, or continued."""

    stopped: bool
    kind: Literal["signalled"] = "signalled"


@dataclass(frozen=True)
class Reading:
    """By UUID. It comes every second even if there is no GPU, which shows that the node server is not stopped."""

    gpus: dict[str, GpuReading]
    faults: dict[str, str]
    kind: Literal["reading"] = "reading"


@dataclass(frozen=True)
class Flush:
    """Asks for all of a group's events so far, and then for `Flushed`."""

    number: int
    group: str
    unfinished_lines: bool


@dataclass(frozen=True)
class Flushed:
    number: int
    kind: Literal["flushed"] = "flushed"


NodeEvent = Output | NamesChanged | Used | RankExited | RankSignalled | Reading | Flushed

decode: Callable[[bytes], list[NodeEvent]] = TypeAdapter(
    list[Annotated[NodeEvent, Field(discriminator="kind")]]
).validate_json

Collect = Callable[[Flush | None, bool], list[NodeEvent]]
"""The events of the node's groups, or with a `Flush` of one. With True, they are for a new stream."""


class Publisher:
    """Set `wake` when there may be news. While no service listens, output waits in the ranks' pipes."""

    def __init__(self, collect: Collect, wake: threading.Event, take_use: Callable[[], list[Used]] = list) -> None:
        self.readings: dict[str, GpuReading] = {}
        self.faults: dict[str, str] = {}
        self._take_use = take_use
        self._collect = collect
        self._wake = wake
        self._session: Session | None = None
        self._sending = threading.Lock()

    def serve(self, session: Session, _: Frame) -> None:
        """For as long as the connection lasts. A new one takes the place of the last."""
        if self._session:
            with suppress(OSError):
                self._session.socket.shutdown(socket.SHUT_RDWR)
        with self._sending:
            self._session = session
        try:
            threads.start("events", self._keep_sending, session)
            while True:
                flush = codec.decode(Flush, session.receive().json())
                self._send(session, flush, [Flushed(flush.number)], afresh=False)
        finally:
            with suppress(OSError):
                session.socket.shutdown(socket.SHUT_RDWR)
            with self._sending:
                if self._session is session:
                    self._session = None

    def _keep_sending(self, session: Session) -> None:
        reading_due = 0.0
        with suppress(OSError), ExitStack() as stack:
            stack.callback(session.socket.shutdown, socket.SHUT_RDWR)  # After any failure, the service dials again.
            while self._session is session:
                self._wake.clear()
                is_due, is_first = time.monotonic() >= reading_due, not reading_due
                if is_due:
                    reading_due = time.monotonic() + READING_SECONDS
                due: list[NodeEvent] = [*self._take_use(), Reading(self.readings, self.faults)] if is_due else []
                self._send(session, None, due, afresh=is_first)
                time.sleep(_BATCH_SECONDS)
                self._wake.wait(reading_due - time.monotonic())

    def _send(self, session: Session, flush: Flush | None, last: list[NodeEvent], *, afresh: bool) -> None:
        with self._sending:
            events = [*self._collect(flush, afresh), *last] if self._session is session else []
            if events:
                session.send(Frame.of_json(events))
