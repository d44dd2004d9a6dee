"""The rank's side of showing what a method prints. It goes to the logs as all output does, and also to the caller."""

import io
import sys
from contextlib import suppress

from gpumuster_core.objects.lock import Call, served_call
from gpumuster_core.wire.frames import Frame, Kind

_PATIENCE_MILLISECONDS = 250  # A caller that waits for several ranks takes a moment to come round to this one.
_MOST_UNSENT_BYTES = 256 << 10


def copy_to_callers(rank: int) -> None:
    """From now on, what is written to this process's standard streams during a call is sent to its caller too."""
    sys.stdout, sys.stderr = _Stream(rank, 1), _Stream(rank, 2)


def send(call: Call, output: Frame) -> None:
    """A caller that does not read holds the method up only for a moment, and then misses output."""
    session = call.listener
    if session:
        with session.sending, suppress(OSError):
            if call.listener and len(session.unsent) < _MOST_UNSENT_BYTES:
                session.send_promptly(output, 0 if session.unsent else _PATIENCE_MILLISECONDS)


def stop(call: Call) -> None:
    """Before the reply is sent. A task that the method has started may print later."""
    if call.listener:
        with call.listener.sending:
            call.listener = None


def source_of(output: Frame) -> tuple[int, int]:
    """The rank that has printed it, and the stream's descriptor."""
    return divmod(output.key, 4)


class _Stream(io.TextIOWrapper):
    def __init__(self, rank: int, descriptor: int) -> None:
        file = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        super().__init__(file, "utf-8", "backslashreplace", line_buffering=True)
        self.mode = "w"  # type: ignore[misc]
        self._key = 4 * rank + descriptor

    def write(self, text: str, /) -> int:
        count, call = super().write(text), served_call.get()
        if call and call.listener and text:
            send(call, Frame(Kind.OUTPUT, text.encode("utf-8", "backslashreplace"), (), self._key))
        return count
