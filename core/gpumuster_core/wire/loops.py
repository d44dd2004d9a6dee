"""The few compiled threads that serve a node server's connections while those ask for nothing but rows."""

import logging
import os
import socket
from collections.abc import Callable

from gpumuster_core.compiled import Core, Segments
from gpumuster_core.system import threads

log = logging.getLogger("gpumuster")

Resume = Callable[[bytes | None], None]
"""Takes a connection back, with the bytes that have been read from it, or with None if it has ended."""


class Loops:
    """They last as long as the process."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._adopted: dict[int, tuple[Resume, Segments]] = {}
        count = min(max(len(os.sched_getaffinity(0)) // 4, 2), 8)
        self._loops = core.new_loops(count)
        for number in range(count):
            threads.start("rows", core.run_loop, self._loops, number)
        threads.start("returns", self._pass_on_returns)

    def adopt(self, sock: socket.socket, segments: Segments, resume: Resume) -> None:
        """Until `resume` is called, the socket may be shut down, but neither used nor closed."""
        descriptor = sock.fileno()
        self._adopted[descriptor] = resume, segments
        try:
            self._core.adopt(self._loops, descriptor, segments)
        except OSError:
            del self._adopted[descriptor]
            raise

    def _pass_on_returns(self) -> None:
        while True:
            try:
                descriptor, read = self._core.next_returned(self._loops)
                resume, _ = self._adopted.pop(descriptor)
                resume(read)
            except Exception:  # Without this thread, only rows would be answered from now on.
                log.exception("Taking a connection back from the loops failed")
