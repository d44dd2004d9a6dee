"""A node server's list of its group's ranks: where they listen, what they print, and how they ended."""

import fcntl
import os
import select
import signal
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import psutil

from gpumuster_core import limits
from gpumuster_core.diagnostics.diagnosis import StackDump
from gpumuster_core.errors import UnavailableError
from gpumuster_core.link.membership import FindRank, ListStoppedRanks
from gpumuster_core.system import memory, processes, threads
from gpumuster_core.wire import activity
from gpumuster_core.wire.activity import Activity
from gpumuster_core.wire.messages import Descriptors, Request, answers
from gpumuster_core.wire.server import Endpoint, Session
from gpumuster_workers.node import stacks
from gpumuster_workers.node.events import NodeEvent, Output, RankExited, RankSignalled
from gpumuster_workers.node.output import Line, Pipe

RANK_VARIABLE = "GPUMUSTER_RANK_SOCKET"
"""Inherited by all that a rank starts, which is how its orphans are known after it has died."""

# torch says this about each connection to its store, wherever addresses have no names. Nothing needs them.
_NOISE = "[c10d] The hostname of the client socket cannot be retrieved"

_KILLED_BY_THE_KERNEL = "was killed by the kernel because its node was out of memory"

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")  # mask, ids, exit status


@dataclass(frozen=True)
class RegisterRank(Request[None]):
    """The process that sends this, on the node's own socket, is that rank from now on."""

    rank: int
    endpoint: Endpoint


@dataclass(frozen=True)
class OpenOutput(Request[Descriptors]):
    """Asks for the pipes for a rank's standard output and error, and for the signal of its `OutputGauge`.

    From then on, the service is told what becomes of the process, which it knows as `actor`.
    """

    rank: int
    label: str
    actor: str


@dataclass(frozen=True)
class ShareActivity(Request[Descriptors]):
    """Asks for the memory in which a rank counts its `Activity`."""

    rank: int


@dataclass(frozen=True)
class DumpStackFromOutside(Request[StackDump]):
    """For a rank that cannot answer by itself."""

    rank: int


class Member:
    """The process of a rank."""

    def __init__(self, pid: int, endpoint: Endpoint) -> None:
        self.process = psutil.Process(pid)
        self.endpoint = endpoint
        self.pipes: list[Pipe] = []
        self.ray_log: TextIO | None = None
        self._label, self._copied = "", 0
        self.actor = ""
        self.activity = Activity()
        self.last_told: NodeEvent | None = None
        self._exit: tuple[int | None, str | None] | None = None
        # One a second, since dying takes a while.
        self._oom_kills = deque([(time.monotonic(), memory.oom_kills())], maxlen=5)
        self.pidfd: int | None = None
        with suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(pid)

    def copy_output(self, label: str) -> None:
        """To where Ray had sent it, which is what its dashboard shows as the actor's log."""
        with suppress(OSError):
            self.ray_log = Path(f"/proc/{self.process.pid}/fd/1").open("a", encoding="utf-8")  # noqa: SIM115
        self._label = label

    def take_output(self, *, flush: bool) -> list[Line]:
        lines = [line for pipe in self.pipes for line in pipe.take(flush=flush) if _NOISE not in line.text]
        if lines and self.ray_log and self._copied < limits.RAY_LOG_BYTES:
            with suppress(OSError, ValueError):
                copied = "".join(f"[{self._label}] {line.text}\n" for line in lines if line.finished)
                self._copied += self.ray_log.write(copied)
                self.ray_log.flush()
        return lines

    def await_exit(self, wake: threading.Event) -> None:
        with suppress(OSError, AttributeError), os.fdopen(os.pidfd_open(self.process.pid), "rb", 0) as pidfd:
            poll = select.poll()
            poll.register(pidfd, select.POLLIN)
            poll.poll()
        while not self.exit():  # Kernels before Linux 5.3 have no pidfd.
            time.sleep(0.05)
        wake.set()

    def exit(self) -> tuple[int | None, str | None] | None:
        """Once it is dead: its exit code, and the cause if that says more."""
        if self._exit is None and not processes.is_living(self.process):
            code = self._exit_code()
            starved = code == -signal.SIGKILL and self._oom_kills[0][1] < memory.oom_kills()
            self._exit = self._exit or (code, _KILLED_BY_THE_KERNEL if starved else None)
        elif self._exit is None and time.monotonic() > self._oom_kills[-1][0] + 0.9:
            self._oom_kills.append((time.monotonic(), memory.oom_kills()))
        return self._exit

    def _exit_code(self) -> int | None:
        """Ray is the parent and does not pass this on. A zombie shows it, and from Linux 6.15 a pidfd keeps it."""
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
            if status[0] == "Z":
                return os.waitstatus_to_exitcode(int(status[49]))
        if self.pidfd is not None:
            with suppress(OSError):
                reply = fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, code = _PIDFD_INFO.unpack(reply)
                return os.waitstatus_to_exitcode(code) if mask & _PIDFD_INFO_EXIT else None
        return None

    def take_use(self) -> bool:
        """A call in which the rank has died never ends."""
        return self.activity.take_use() and not self._exit

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def family(self) -> list[psutil.Process]:
        """The rank and all that it has started. While it lives, it adopts its orphans."""
        if processes.is_living(self.process):
            return [self.process, *processes.descendants(self.process)]
        return [process for process in _all_processes() if self.started(process) and processes.is_living(process)]

    def kill(self, cause: str) -> None:
        """With its family. The rank goes first, or it would report that its command has failed."""
        family = self.family()
        self._exit = self._exit or (-signal.SIGKILL, cause)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        processes.end_all(self.family, timeout=0.05)  # What was forked meanwhile. Freeing memory can take seconds.

    def started(self, process: psutil.Process) -> bool:
        """Whether a process is this rank's: forked in its process group, or started with its environment."""
        with suppress(psutil.Error, OSError):
            return process.create_time() >= self.process.create_time() and (
                (os.getpgid(process.pid) == self.process.pid and not self._pid_was_reused())
                or process.environ().get(RANK_VARIABLE) == self.endpoint.local
            )
        return False

    def _pid_was_reused(self) -> bool:
        return psutil.pid_exists(self.process.pid) and not self.process.is_running()


class Roster:
    """`wake` is set when there are new events."""

    def __init__(self, group: str, wake: threading.Event) -> None:
        self._group = group
        self._wake = wake
        self._lock = threading.Lock()  # Of output, so that no lines overtake others.
        self._members: dict[int, Member] = {}
        self._last_words: list[Line] = []

    @answers
    def register_rank(self, session: Session, request: RegisterRank) -> None:
        # The kernel says who is calling, so no client can name somebody else's process to be ended.
        self._members[request.rank] = Member(peer_pid(session.socket), request.endpoint)

    @answers
    def open_output(self, session: Session, request: OpenOutput) -> Descriptors:
        member = self._member(request.rank)
        member.copy_output(request.label)
        read_signal = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        member.pipes = [Pipe(request.rank, stream, self._wake, read_signal) for stream in ("stdout", "stderr")]
        member.actor = request.actor
        threads.start("exit", member.await_exit, self._wake)
        return Descriptors([*(pipe.writer for pipe in member.pipes), read_signal])

    @answers
    def share_activity(self, session: Session, request: ShareActivity) -> Descriptors:
        member, descriptor = self._member(request.rank), os.memfd_create("activity")
        os.ftruncate(descriptor, activity.SIZE)
        member.activity = Activity.shared(descriptor)
        return Descriptors([descriptor])

    @answers
    def find_rank(self, session: Session, request: FindRank) -> Endpoint:
        return self._member(request.rank).endpoint

    @answers
    def list_stopped(self, session: Session, request: ListStoppedRanks) -> list[int]:
        return [rank for rank, member in list(self._members.items()) if member.is_stopped()]

    @answers
    def dump_stack(self, session: Session, request: DumpStackFromOutside) -> StackDump:
        return stacks.from_outside(request.rank, self._member(request.rank).process, is_command=False)

    def members(self) -> list[Member]:
        """Those whose deaths are told to the service."""
        return [member for member in list(self._members.values()) if member.actor]

    def _member(self, rank: int) -> Member:
        try:
            return self._members[rank]
        except KeyError:
            raise UnavailableError(f"Rank {rank} is not running.") from None

    def events(self, *, flush: bool, afresh: bool) -> list[NodeEvent]:
        """The output and then the changes of ranks since the last call. `afresh`, the last changes come again."""
        members = {rank: member for rank, member in list(self._members.items()) if member.actor}
        changes: list[NodeEvent] = []
        for rank, member in members.items():
            ended, about = member.exit(), (self._group, rank, member.actor)
            state = RankExited(*about, *ended) if ended else RankSignalled(*about, member.is_stopped())
            if afresh or state != member.last_told:
                member.last_told = state
                changes.append(state)
        with self._lock:
            lines, self._last_words = self._last_words, []
            lines += [line for member in members.values() for line in member.take_output(flush=flush)]
        return [Output(self._group, lines), *changes] if lines else changes

    def end(self, ranks: list[int] | None = None) -> None:
        """End ranks, by default all, and everything that they started. Returns when those are gone."""
        members = [self._members.pop(rank) for rank in list(self._members) if ranks is None or rank in ranks]
        found = {member.process for member in members}

        def find() -> set[psutil.Process]:
            found.update(process for process in _all_processes() if any(member.started(process) for member in members))
            return found

        for member in members:
            found.update(processes.descendants(member.process))
        processes.end_all(find)
        for member in members:
            with self._lock:
                self._last_words += member.take_output(flush=True)
            if member.ray_log:
                with suppress(OSError):
                    member.ray_log.close()
            if member.pidfd is not None:
                member.exit()  # Nothing looks at the descriptor after this.
                os.close(member.pidfd)
        self._wake.set()


def peer_pid(unix_socket: Any) -> int:
    return int(struct.unpack("3i", unix_socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _all_processes() -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found
