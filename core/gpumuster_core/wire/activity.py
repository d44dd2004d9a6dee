"""Counts work as it begins and ends, so that a node server can tell whether a group is in use."""

from typing import Self

from gpumuster_core.system import mappings
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.server import Handler, Session

BEGUN, ENDED = 0, 1
SIZE = 16


class Activity:
    """A rank's `counts` lie in memory that its node server reads, so that shows even while the rank holds the GIL.

    Python does not switch threads within `counts[BEGUN] += 1`, so no lock is needed.
    """

    def __init__(self, memory: memoryview | None = None) -> None:
        self.counts = (memory or memoryview(bytearray(SIZE))).cast("Q")
        self._seen = 0

    @classmethod
    def shared(cls, descriptor: int) -> Self:
        """In a file of `SIZE` bytes."""
        return cls(mappings.map_file(descriptor, SIZE, writable=True, populate=True).data)

    def counting(self, handler: Handler) -> Handler:
        def counted(session: Session, request: Frame) -> Frame | None:
            with self:
                return handler(session, request)

        return counted

    def take_use(self) -> bool:
        """Whether any work is under way, or has ended since this was last asked."""
        ended, seen = self.counts[ENDED], self._seen
        self._seen = ended
        return ended != seen or ended != self.counts[BEGUN]

    def __enter__(self) -> None:
        self.counts[BEGUN] += 1

    def __exit__(self, *_: object) -> None:
        self.counts[ENDED] += 1
