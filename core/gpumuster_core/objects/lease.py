"""The caller's side of a spawn's sequencer lease. Rank 0 grants it to one caller at a time, so all ranks see one order.

Asking for the lease and giving it back cost as much as two calls. So a caller that has the spawn to itself keeps it
for a moment, and its next calls go straight out.
"""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from gpumuster_core.link.connection import Lost, PeerConnection
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.protocol import Grant
from gpumuster_core.wire.frames import Frame, Kind

_KEEP_SECONDS = 0.02  # The longest that this keeps a second caller waiting.

_OVERDUE_SECONDS = 0.5  # A lease that was kept this much too long, as by a stopped process, may have been revoked.

_kept: dict[int, "SequencerLease"] = {}


@dataclass(slots=True)
class SequencerLease:
    """`connections` go by rank, and stay with the lease from call to call. `grant` is None until rank 0 has sent it."""

    link: Link
    generation: int
    connections: list[PeerConnection] = field(default_factory=list)
    grant: Grant | None = None
    deadline: float | None = None  # The one that the connections have.
    _until: float = 0
    _timed: bool = False

    @staticmethod
    def resume(generation: int) -> "SequencerLease | None":
        lease = _kept.pop(generation, None)
        if lease and time.monotonic() > lease._until + _OVERDUE_SECONDS:
            lease.end()
            return None
        return lease

    def await_grant(self) -> Grant:
        self.grant = Grant.from_frame(self.connections[0].receive())
        self._until = time.monotonic() + _KEEP_SECONDS if self.grant.uncontested else 0
        return self.grant

    def keep(self) -> None:
        """After a call that went well on every rank."""
        _kept[self.generation] = self
        left = self._until - time.monotonic()
        if left <= 0:
            _end_kept(self.generation)
        elif not self._timed:
            self._timed = True
            timer = threading.Timer(left, _end_kept, (self.generation,))
            timer.daemon = False  # A caller that vanished with the lease would look as if it had died in a call.
            try:
                timer.start()
            except RuntimeError:  # The interpreter is shutting down.
                _end_kept(self.generation)

    def end(self) -> None:
        with suppress(Lost):
            self.connections[0].send(Frame(Kind.LEASE, key=self.generation))
        for connection in self.connections:
            self.link.give_back(connection)


def _end_kept(generation: int) -> None:
    lease = _kept.pop(generation, None)
    if lease:
        lease.end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept.clear)
