"""A spawn's process group on one rank, with the calls that are using it."""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumuster_core.objects.protocol import Epoch
from gpumuster_core.wire.server import Session
from gpumuster_workers.rank.absentees import AbsenteeWatch
from gpumuster_workers.torch_compat.world import World

_WATCH_SECONDS = 0.2


class _CallStart(NamedTuple):
    """How things stood under NCCL when a call began."""

    collectives_begun: int
    had_failed: bool


_WITHOUT_NCCL = _CallStart(0, had_failed=False)


@dataclass(eq=False)
class SpawnWorld:
    """A spawn's process group in one epoch. Once it is `retired`, the last call that leaves destroys it.

    It is `reported` once the sequencer knows that it has failed. `calls` go by their sessions.
    `begun_before` counts the collectives that had been begun before the latest call to all ranks. A call to a slice
    has a `watch`.
    """

    epoch: Epoch
    world: World
    formed: bool = False
    reported: bool = False
    retired: bool = False
    dropped: bool = False
    calls: dict[Session, _CallStart] = field(default_factory=dict)
    begun_before: dict[str, int] = field(default_factory=dict)
    watch: AbsenteeWatch | None = None
    _destroyed: threading.Lock = field(default_factory=threading.Lock)  # Taken once, by whoever does that.

    def note_call(self, session: Session) -> None:
        """When it arrives, and again when it has taken the object's lock.

        The world lasts until the call leaves, unless it is `retired` already.
        """
        world, start = self.world, _WITHOUT_NCCL
        if world.nccl_backends:
            start = _CallStart(world.nccl_collectives_begun(), had_failed=bool(world.nccl_error()))
        self.calls[session] = start

    def leave(self, session: Session) -> None:
        del self.calls[session]
        if self.retired:
            self._destroy_if_unused()

    def retire(self) -> None:
        self.world.abort()
        self.retired = True
        self._destroy_if_unused()

    def another_call_has_collectives(self, own: Session) -> bool:
        """Whether NCCL collectives have been queued during a call that is still being served, other than this one."""
        others = [start for session, start in list(self.calls.items()) if session is not own]
        return any(start.collectives_begun < self.world.nccl_collectives_begun() for start in others)

    def _destroy_if_unused(self) -> None:
        if not self.calls and self._destroyed.acquire(blocking=False):
            self.world.destroy()


def watch_peers(current: SpawnWorld) -> None:
    """A rank that dies reports nothing, and the others' kernels would wait for it. It may have been the sequencer.

    A drop closes the connections too, one rank after another. Waiting for a second look gives it time to come here.
    """
    seen_before = False
    while not current.world.aborted:
        seen = bool(current.calls) and current.world.has_lost_a_peer()
        if seen and seen_before:
            current.world.abort()
        seen_before = seen
        time.sleep(_WATCH_SECONDS)
