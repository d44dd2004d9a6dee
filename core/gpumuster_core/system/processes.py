"""Starting our own processes, hearing from them, and ending exactly those."""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any

import psutil

from gpumuster_core import codec
from gpumuster_core.errors import DeadlineError, Error, UnavailableError

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61


class Child:
    """A module run as a process. Its orders go in by a pipe, so that no secret shows among its arguments."""

    def __init__(
        self,
        module: str,
        spec: object,
        *,
        log: IO[bytes] | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Iterable[int] = (),
    ) -> None:
        # -P keeps files in the user's folder from shadowing libraries. In a session of its own the child does not get
        # the terminal's Ctrl-C, and its parent decides when it ends.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            pass_fds=tuple(pass_fds),
            start_new_session=True,
            bufsize=0,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(codec.encode({"parent": os.getpid(), "spec": spec}))

    def await_ready(self, what: str, timeout: float, progress: Callable[[str], None] = lambda _: None) -> Any:
        """What the child reports once it is ready. Its error is raised here."""
        assert self.process.stdout
        deadline = time.monotonic() + timeout
        with self.process.stdout as pipe:
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            while poll.poll(max(0, deadline - time.monotonic()) * 1000 if timeout < 10**6 else None):
                line = pipe.readline()
                if not line:
                    raise UnavailableError(f"{what} ended while it was starting.")
                match json.loads(line):
                    case {"progress": message}:
                        progress(message)
                    case {"error": problem}:
                        raise Error.from_problem(problem)
                    case {"ready": value}:
                        return value
        raise DeadlineError(f"{what} did not start within {timeout:g} s. GPUMUSTER_START_TIMEOUT sets that time.")


class Parent:
    """The other end of `Child`, made first thing in the child process."""

    def __init__(self) -> None:
        message = json.load(sys.stdin)
        self.pid: int = message["parent"]
        self.spec: Any = message["spec"]
        self._pipe = os.dup(1)
        os.dup2(2, 1)

    @property
    def alive(self) -> bool:
        return os.getppid() == self.pid

    def share_fate(self) -> None:
        """Have the kernel end this process when the thread that started it ends."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if not self.alive:
            sys.exit(1)

    def tell(self, **message: object) -> bool:
        """Send `progress=`, `ready=` or `error=`. False if the parent has stopped listening."""
        with suppress(BrokenPipeError), os.fdopen(self._pipe, "wb", closefd=False) as pipe:
            return bool(pipe.write(codec.encode(message) + b"\n"))
        return False


def adopt_orphans() -> None:
    """Keep descendants whose parent has ended below this process, where they can be found and ended."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tracing_by(pid: int) -> Callable[[], object]:
    """A call that lets that process and its children read the caller's stack. By default only ancestors may."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def end_all(find: Callable[[], Iterable[psutil.Process]], timeout: float = 30) -> None:
    """Kill what `find` returns until none of it is left, which also catches processes forked meanwhile."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        living = [process for process in find() if is_living(process)]
        if not living:
            return
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)


def is_living(process: psutil.Process) -> bool:
    """Whether a process still holds anything. Its main thread is a zombie before the others have let go."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def describe_exit(code: int) -> str:
    """`exited with code 3`, `was killed by SIGKILL`."""
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
