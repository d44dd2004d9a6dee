"""Starts the supervisor, the process below which Ray and the service run."""

import os
import sys
from collections.abc import Callable

from gpumuster_core import codec
from gpumuster_core.config.launch_spec import LaunchSpec, Started
from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import StateError
from gpumuster_core.system.processes import Child


class Server:
    """A running supervisor. It ends on `stop`, or when this process ends, even by SIGKILL."""

    def __init__(self, spec: LaunchSpec, progress: Callable[[str], None] = lambda _: None) -> None:
        if sys.platform != "linux":
            raise StateError("The nodes of a cluster run Linux. From here, use gm.connect() with one that runs there.")
        settings = Settings.read(**spec.settings)
        self._owner = os.getpid()
        child = Child("gpumuster_service", spec)
        self._process = child.process
        try:
            # Longer than the supervisor's own deadlines for Ray and the service, whose errors say more.
            ready = child.await_ready("gpumuster", 3 * settings.start_timeout + 30 + spec.join_wait, progress)
        except BaseException:
            self.stop()
            raise
        self.started = codec.decode(Started, ready)

    def wait(self) -> int:
        return self._process.wait()

    def stop(self) -> None:
        """End the supervisor, and wait until all of its processes are gone. In a forked child, do nothing."""
        if os.getpid() == self._owner:
            self._process.terminate()
            self._process.wait()
