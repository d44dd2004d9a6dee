"""Runs a command as a child of a rank, the way torchrun would."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpumuster_core.system.memory import oom_kills
from gpumuster_core.system.processes import tracing_by
from gpumuster_workers import environment

_SECONDS_TO_CLEAN_UP = 3
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # The latter is how a shell passes it on.


class Command:
    """`inherited` has the variables with which the rank's process was started."""

    def __init__(self, inherited: Mapping[str, str], memory_fraction: float | None = None) -> None:
        self._memory_fraction = memory_fraction
        self._inherited = inherited
        self._is_to_end = False
        self._signalled = threading.Lock()  # Whoever acquires it sends the signal.
        self.exit_code: int | None = None
        self.child: subprocess.Popen[bytes] | None = None

    def run(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        """Wait for the command. If the wait is interrupted, the command is ended with all that it started."""
        # `python` should be the one that has the cluster's packages, whether or not its environment was activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        env = environment.for_command(os.environ, self._inherited)
        env.update({"PATH": path, "PYTHONUNBUFFERED": "1", **variables})
        env |= environment.memory_cap(self._memory_fraction, env)  # The run's own variables may have replaced it.
        earlier_kills = oom_kills()
        try:
            child = self.child = subprocess.Popen(
                arguments, env=env, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=tracing_by(os.getpid())
            )
        except OSError as error:
            print(f"Cannot run {arguments[0]}: {error.strerror}", file=sys.stderr)
            self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126
            return
        try:
            if self._is_to_end:
                self.terminate()
            self.exit_code = child.wait()
            if self.exit_code in _KILLED and oom_kills() > earlier_kills:
                print("The command was killed, probably by the kernel: its node was out of memory.", file=sys.stderr)
        finally:
            self.child = None
            if self.exit_code is None:
                for how in (signal.SIGTERM, signal.SIGKILL):
                    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(child.pid, how)
                        self.exit_code = child.wait(_SECONDS_TO_CLEAN_UP)

    def terminate(self) -> None:
        """From any thread: send SIGTERM to the command and what it has started, once, now or as soon as it runs."""
        self._is_to_end = True
        child = self.child
        if child and self._signalled.acquire(blocking=False):
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
