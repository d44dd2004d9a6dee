"""The compiled core of the data path, from the C files in core/compiled. Without it, Python does the same work."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, NewType, Protocol

from gpumuster_core.errors import InvalidError

Segment = NewType("Segment", object)
Segments = NewType("Segments", object)
Loops = NewType("Loops", object)


class Plan(NamedTuple):
    """What a client needs to know of a tensor. `spans` has four uint64 for each, as `Span` in batch.h says."""

    generation: int
    row_bytes: int
    silence_nanoseconds: int
    spans: bytes


Failure = tuple[int, int, bytes]
"""The holder at fault and an errno, which is EAGAIN for silence. With EPROTO come the first bytes of its reply."""

Connect = Callable[[list[int], bool], Sequence[int | Segment] | None]


class Core(Protocol):
    """The functions of the C module. Whatever may wait or copy does so without the GIL. Arrays must be contiguous."""

    def new_segment(
        self, header: object, rows: object, generation: int, row_bytes: int, value_bytes: int, dtype: str, /
    ) -> Segment:
        """It keeps both buffers alive."""

    def take(self, segment: Segment, numbers: object, out: object, /) -> bool:
        """As `OwnedSegment.take`."""

    def change(self, segment: Segment, kind: int, numbers: bytes, cells: object, /) -> bool:
        """Apply a WRITE, ADD or PATCH. False if it does not fit, or the segment has been dropped."""

    def new_segments(self) -> Segments:
        """An empty set, for the segments of one group."""

    def set_served(self, segments: Segments, segment: Segment, is_served: bool, /) -> None:
        """Add a segment or remove it. The caller must keep it alive in between."""

    def update(self, segments: Segments, table: int, body: object, /) -> bool:
        """Apply the body of an UPDATE, which nothing may change meanwhile. False if it does not fit the segments."""

    def count_served(self, segments: Segments, /) -> tuple[int, int]:
        """The rows and the bytes that the loops have sent."""

    def new_loops(self, count: int, /) -> Loops:
        """Each needs a thread that calls `run_loop`."""

    def run_loop(self, loops: Loops, number: int, /) -> None:
        """It never returns."""

    def adopt(self, loops: Loops, socket: int, segments: Segments, /) -> None:
        """Have a loop serve a connection. The caller must keep both alive until `next_returned` gives it back."""

    def next_returned(self, loops: Loops, /) -> tuple[int, bytes | None]:
        """Wait for a socket that needs Python, and give what has been read from it. That is None if it has ended."""

    def gather(self, plan: Plan, rows: object, out: object, connect: Connect, /) -> bool | Failure:
        """`connect` gets the holders that have rows, and whether segments will do. It gives their sockets or segments.

        False, with nothing under way, if a row is out of range or `connect` gives None.
        """

    def write(self, plan: Plan, rows: object, values: object, add: bool, connect: Connect, /) -> bool | Failure:
        """Like `gather`. `values` has a row for each of `rows`, or one for all."""

    def receive_into(self, socket: int, buffer: object, /) -> int:
        """`recv_into` for a blocking socket, which spins before it blocks."""

    def round_trip(self, sockets: list[Any], request: bytes, buffer: object, /) -> tuple[list[bytes], int, bytes, int]:
        """Send the request on each socket, and then read a PICKLE frame without buffers from each.

        It stops at the first socket that is full, is silent for some milliseconds, or brings anything else. It gives
        the frames' bodies, the number of bytes sent in all, what it has read from the socket at which it stopped, and
        an errno or 0.
        """

    def receive_any(self, epoll: int, buffer: object, milliseconds: int, /) -> tuple[int, int]:
        """Wait for a descriptor of the epoll, spinning at first, and read from it if it is a socket.

        Gives the descriptor, or -1 if none was ready in time, and the number of bytes.
        """

    def set_spin(self, microseconds: int, /) -> None:
        """For how long any wait of this process may spin."""


def _spin_microseconds() -> int:
    given = os.environ.get("GPUMUSTER_SPIN_MICROSECONDS") or "500"
    if not (given.isdecimal() and int(given) <= 10_000):
        raise InvalidError(f"GPUMUSTER_SPIN_MICROSECONDS is {given!r}, and must be a whole number from 0 to 10000.")
    return int(given)


def _load() -> tuple[Core | None, str]:
    if os.environ.get("GPUMUSTER_COMPILED") == "0":
        return None, "Python (GPUMUSTER_COMPILED=0)"
    try:
        return import_module("gpumuster_core._compiled"), "compiled"
    except ModuleNotFoundError:
        return None, "Python (not built)"
    except ImportError as error:  # It was built for another processor, or for a newer C library.
        return None, f"Python ({error})"


def describe() -> str:
    """The path that this process uses, and why."""
    return _description


SPIN_MICROSECONDS = _spin_microseconds()

core, _description = _load()
if core:
    core.set_spin(SPIN_MICROSECONDS)
