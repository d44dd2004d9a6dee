"""Carries lines between a thread that is at a breakpoint and the debugger that has attached to it.

That thread can be interrupted between any two bytecodes. So it uses only a plain lock and a `SimpleQueue`, which are
written in C and are never left half-changed, and it never waits for long in one call.
"""

import secrets
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Literal

from gpumuster_core.debugging import protocol
from gpumuster_core.debugging.protocol import Attach, Leave, ListStops, StopInfo, Talk, Turn
from gpumuster_core.diagnostics.diagnosis import StackDump
from gpumuster_core.errors import InvalidError
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Session

# Less than torch's 30 minutes for a collective, so that ranks which wait for this one do not fail first.
PATIENCE_SECONDS = 20 * 60.0
_GRACE_SECONDS = 1.5  # After Ctrl-C has broken a connection, its client needs a moment to say what is to happen.
_STEP_SECONDS = 1.0  # A step that takes longer may be in a collective, and need the user to let another rank go on.
_REPLY_SECONDS = 0.25
_SLICE_SECONDS = 0.05
_MOST_CHARACTERS = 1 << 20  # Of output that has not been fetched.


class Abandoned(BaseException):
    """No command is going to come, so the code is to go on. The argument says why."""


class Stop:
    """One thread's time under the debugger, from `breakpoint()` until it is no longer traced."""

    def __init__(self, group: str, rank: int, patience: float) -> None:
        self.id = secrets.token_hex(8)
        self.rank = rank
        self.thread = threading.current_thread()
        self.place = ""
        self.heading = ""
        """What tells a debugger that attaches later where it is."""
        self.is_interrupted = False
        """Whether pdb has caught an interruption, which has to be raised again."""
        self._group = group
        self._patience = patience
        self._lock = threading.Lock()
        self._state: Literal["running", "reading", "busy", "continued", "cancelled"] = "running"
        self._running_since = time.monotonic()
        self._debugger: Session | None = None
        self._why_abandoned: str | None = None
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._output = ""
        self._prompt = ""
        self._dropped = 0

    @property
    def is_over(self) -> bool:
        return self._state in ("continued", "cancelled") or bool(self._why_abandoned) or not self.thread.is_alive()

    # The stopped thread calls these.

    def write(self, words: str) -> None:
        with self._lock:
            kept = words[: max(0, _MOST_CHARACTERS - len(self._output))]
            self._output += kept
            self._dropped += len(words) - len(kept)

    def read_line(self, usual_prompt: str) -> str:
        """Whatever has been written since the last newline is the prompt, if it has not been dropped."""
        self._check_abandoned()
        with self._lock:
            is_news = self._state == "running" and self._debugger is None
            self._prompt = usual_prompt if self._dropped else self._output.rpartition("\n")[2]
            self._output = self._output.removesuffix(self._prompt)
            self._state = "reading"
        if is_news:
            say(protocol.notice(self._group, self.rank, self.place, self._patience))
        attended = time.monotonic()
        while True:
            with suppress(Empty):
                return self._lines.get(timeout=_SLICE_SECONDS)
            debugger, now = self._debugger, time.monotonic()
            if debugger and not debugger.ended.is_set():
                attended = now
            elif now - attended > (_GRACE_SECONDS if debugger else self._patience):
                self.abandon("its debugger has gone" if debugger else "no debugger has come")
            self._check_abandoned()

    def run(self) -> None:
        """The code goes on, but may come to another prompt."""
        with self._lock:
            self._state, self._running_since = "running", time.monotonic()

    def end(self, *, is_cancelled: bool) -> None:
        with self._lock:
            self._state = "cancelled" if is_cancelled else "continued"

    def _check_abandoned(self) -> None:
        if self._why_abandoned:
            raise Abandoned(self._why_abandoned)

    # Other threads call these.

    def abandon(self, why: str) -> None:
        self._why_abandoned = self._why_abandoned or why

    def info(self) -> StopInfo:
        with self._lock:
            if self._state not in ("reading", "busy"):
                return StopInfo(self.id, self.place, "running")
            return StopInfo(self.id, self.place, "attached" if self._debugger else "waiting")

    def attach(self, debugger: Session, *, take_over: bool) -> bool:
        with self._lock:
            if self._state not in ("reading", "busy") or self._why_abandoned or (self._debugger and not take_over):
                return False
            self._debugger = debugger
            self._output = self._output or self.heading
            return True

    def leave(self, debugger: str, *, resume: bool) -> None:
        with self._lock:
            if self._debugger and self._debugger.id.hex() == debugger:
                self._debugger = None
                if resume:
                    self.abandon("its debugger's input has ended")

    def talk(self, debugger: Session, line: str | None) -> Turn:
        with self._lock:
            if line is not None and self._debugger is debugger and self._state == "reading":
                self._state = "busy"
                self._lines.put(line)
        deadline = time.monotonic() + _REPLY_SECONDS
        while self._state in ("busy", "running") and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._lock:
            return self._turn(debugger)

    def _turn(self, debugger: Session) -> Turn:
        if self._debugger is not debugger:
            return Turn("taken")
        state = self._state
        if state == "running":
            state = "busy"
            if time.monotonic() - self._running_since > _STEP_SECONDS:
                state, self._debugger = "continued", None
        # An unfinished line may be the beginning of a prompt.
        end = self._output.rfind("\n") + 1 if state == "busy" and not self._dropped else len(self._output)
        output, self._output = self._output[:end], self._output[end:]
        if self._dropped:
            output, self._dropped = f"{output}\n[{self._dropped:,} characters were dropped]\n", 0
        return Turn(state, protocol.sendable(output), protocol.sendable(self._prompt))


class Stops:
    """All stops of one rank. It answers the debuggers' requests."""

    def __init__(self, group: str, rank: int, patience: float = PATIENCE_SECONDS) -> None:
        self._group = group
        self._rank = rank
        self._patience = patience
        self._stops: dict[str, Stop] = {}

    def begin(self) -> Stop:
        stop = Stop(self._group, self._rank, self._patience)
        self._stops[stop.id] = stop
        return stop

    def end(self, stop: Stop, *, is_cancelled: bool) -> None:
        self._stops.pop(stop.id, None)
        stop.end(is_cancelled=is_cancelled)

    def added_to(self, dump: StackDump) -> StackDump:
        places = tuple(info.place for info in self._infos() if info.state != "running")
        return replace(dump, breakpoints=places, debug_command=protocol.command(self._group)) if places else dump

    def free_all(self) -> None:
        """Let every thread go on. Cancelling a run interrupts only the main one, which may then wait for others."""
        for stop in list(self._stops.values()):
            stop.abandon("a run has been stopped or the group restarted")

    @answers
    def list_stops(self, session: Session, request: ListStops) -> list[StopInfo]:
        return self._infos()

    @answers
    def attach(self, session: Session, request: Attach) -> bool:
        stop = session.memo = self._stops.get(request.stop)
        return stop is not None and stop.attach(session, take_over=request.take_over)

    @answers
    def talk(self, session: Session, request: Talk) -> Turn:
        if not isinstance(session.memo, Stop):
            raise InvalidError("This connection has not attached to a breakpoint.")
        return session.memo.talk(session, request.line)

    @answers
    def leave(self, session: Session, request: Leave) -> None:
        for stop in list(self._stops.values()):
            stop.leave(request.debugger, resume=request.resume)

    def _infos(self) -> list[StopInfo]:
        return [stop.info() for stop in list(self._stops.values()) if not stop.is_over]


def say(line: str) -> None:
    """Print to the rank's log, after all that the code has printed."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{line}\n")  # In one piece, since other threads print too.
        sys.stderr.flush()
