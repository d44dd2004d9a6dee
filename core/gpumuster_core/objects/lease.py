"""The caller's hold on a spawn's turn. Rank 0 grants it to one caller at a time, so all ranks see one order.

Asking for the turn and giving it back cost as much as two calls. So a caller that has the spawn to itself keeps the
turn for a moment, and its next calls go straight out.
"""

import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from gpumuster_core.objects.protocol import Epoch
from gpumuster_core.wire.frames import Connection, Frame, Kind

_GRANT = struct.Struct("<II?")
_KEEP_SECONDS = 0.02  # The longest that this keeps a second caller waiting.

_kept: dict[int, "SequencerLease"] = {}


def grant(epoch: Epoch, *, uncontested: bool) -> Frame:
    """Rank 0's answer to a caller whose turn has come. It is `uncontested` if no other caller has been seen lately."""
    return Frame(Kind.LEASE, _GRANT.pack(*epoch, uncontested))


@dataclass
class SequencerLease:
    """`connections` go by rank. `epoch` is None until the turn has been granted."""

    generation: int
    give_back: Callable[[int, Connection], None]
    connections: list[Connection] = field(default_factory=list)
    epoch: Epoch | None = None
    _until: float = 0
    _timed: bool = False

    @staticmethod
    def resume(generation: int) -> "SequencerLease | None":
        return _kept.pop(generation, None)

    def await_grant(self) -> None:
        reply = self.connections[0].receive()
        if reply.kind != Kind.LEASE:
            reply.json()
        number, port, uncontested = _GRANT.unpack(reply.body)
        self.epoch = Epoch(number, port)
        self._until = time.monotonic() + _KEEP_SECONDS if uncontested else 0

    def keep(self) -> None:
        """After a call that went well on every rank."""
        _kept[self.generation] = self
        if (left := self._until - time.monotonic()) <= 0:
            _end_kept(self.generation)
        elif not self._timed:
            self._timed = True
            timer = threading.Timer(left, _end_kept, (self.generation,))
            timer.daemon = False  # A caller that vanished with the turn would look as if it had died in a call.
            try:
                timer.start()
            except RuntimeError:  # The interpreter is shutting down.
                _end_kept(self.generation)

    def end(self) -> None:
        with suppress(OSError):
            self.connections[0].send(Frame(Kind.LEASE, key=self.generation))
        for rank, connection in enumerate(self.connections):
            self.give_back(rank, connection)

    def abandon(self) -> None:
        """Replies may still come, and must not answer a later call. Rank 0 sees this, and frees the ranks."""
        for connection in self.connections:
            connection.close()


def _end_kept(generation: int) -> None:
    if lease := SequencerLease.resume(generation):
        lease.end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept.clear)
