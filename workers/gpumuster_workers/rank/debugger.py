"""`breakpoint()` on a rank: pdb, kept to the user's frames, with a `Stop` in place of a terminal."""

import bdb
import ctypes
import dis
import inspect
import io
import os
import pdb
import sys
import threading
from types import FrameType, TracebackType
from typing import IO, Any, cast

from gpumuster_core.debugging import protocol
from gpumuster_core.objects.interrupts import Interrupted
from gpumuster_workers.node.stacks import is_ours, is_plumbing
from gpumuster_workers.rank.stops import Abandoned, Stop, Stops, say

# A coroutine that is suspended stands on the first of these. From Python 3.13 on, it stands on the second.
_SUSPENDING = (dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"])

_stops: Stops | None = None
_this_thread = threading.local()


def install(stops: Stops) -> None:
    """Python reads the variable at each `breakpoint()`, so a run's `env` can override it, and children inherit it."""
    global _stops
    _stops = stops
    os.environ["PYTHONBREAKPOINT"] = f"{__name__}.{set_trace.__name__}"
    vars(pdb).update(set_trace=set_trace, post_mortem=post_mortem)


def set_trace(*, header: str | None = None) -> None:
    frame = sys._getframe(1)
    debugger = _debugger_for(frame)
    if debugger:
        if header is not None:
            debugger.message(header)
        debugger.start(frame)


def post_mortem(t: TracebackType | BaseException | None = None) -> None:
    """The argument has pdb's name."""
    failure = t or sys.exception()
    entry = failure.__traceback__ if isinstance(failure, BaseException) else failure
    if entry is None:
        raise ValueError("post_mortem() needs a traceback, or an exception that is being handled.")
    debugger = _debugger_for(sys._getframe(1))
    if debugger:
        debugger.examine(entry)


def _debugger_for(frame: FrameType) -> "_Debugger | None":
    """None if this breakpoint is to be passed."""
    if _stops is None:
        say(f"The breakpoint in {_place(frame)} is passed: process {os.getpid()} is a rank's child, and not a rank.")
        return None
    root = next((outer for outer in reversed(_stack(frame)) if not is_plumbing(outer.f_code.co_filename)), None)
    debugger: _Debugger | None = getattr(_this_thread, "debugger", None)
    if root is None or (debugger and debugger.is_at_prompt):
        say("This breakpoint is passed: " + ("the debugger is open already." if root else "none of your code is here."))
        return None
    if root.f_trace is _passes_breakpoints or isinstance(sys.exception(), Interrupted):
        return None
    if debugger and debugger.root is not root:  # It follows another task of the same event loop.
        debugger.finish()
        debugger = None
    _this_thread.debugger = debugger = debugger or _Debugger(_stops, root)
    return debugger


def _passes_breakpoints(*_: object) -> None:
    """As a frame's trace function, this marks it. Unlike a list of such frames, that does not keep them alive."""


class _Terminal(io.TextIOBase):
    """The stop, as a file. It stands in for a standard stream, so other threads' writes go on to `others`."""

    def __init__(self, stop: Stop, prompt: str, others: IO[str]) -> None:
        self._stop = stop
        self._prompt = prompt
        self._others = others

    def write(self, words: str) -> int:
        if threading.current_thread() is not self._stop.thread or self._stop.is_over:
            return self._others.write(words)
        # pdb catches whatever a typed statement raises, and prints it. A cancellation must not end there.
        self._stop.is_interrupted |= isinstance(sys.exception(), Interrupted)
        self._stop.write(words)
        return len(words)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        if threading.current_thread() is not self._stop.thread:
            return ""
        if self._stop.is_interrupted:
            raise Interrupted
        return self._stop.read_line(self._prompt) + "\n"

    def close(self) -> None:
        """`exit()` closes standard input, and pdb then goes on using it."""


class _Debugger(pdb.Pdb):
    """It lasts until `root` returns, which is the outermost frame of the user's code."""

    def __init__(self, stops: Stops, root: FrameType) -> None:
        self.root: FrameType | None = root
        self.is_at_prompt = False
        self._stops = stops
        self._stop = stops.begin()
        self._started_in: set[FrameType] = set()
        self._raised_at: int | None = None
        self._own_breakpoints: list[bdb.Breakpoint] = []
        prompt = f"(Pdb rank {self._stop.rank}) "
        self._terminal = cast(IO[str], _Terminal(self._stop, prompt, sys.stdout))
        # A .pdbrc on the node is not the client's.
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True, readrc=False)
        self.prompt = prompt
        self.breaks = {}  # pdb has copied those of other threads' debuggers.

    def start(self, frame: FrameType) -> None:
        sys.settrace(None)
        stack = _stack(frame)
        self._started_in = set(stack[: stack.index(cast(FrameType, self.root)) + 1])
        self.set_trace(frame)

    def examine(self, entry: TracebackType) -> None:
        sys.settrace(None)
        try:
            self.reset()
            self.interaction(None, entry)
            self.finish()
        except BaseException as error:
            self._finish_after(error)

    def finish(self, *, is_cancelled: bool = False) -> None:
        """Stop tracing, and let go of the frames, whose tensors may fill a GPU."""
        if self.root is None:
            return
        self.breaks = {}
        self.set_continue()
        self._stops.end(self._stop, is_cancelled=is_cancelled)
        for frame in (*self._started_in, *_stack(sys._getframe())):
            frame.f_trace = None
        for own in self._own_breakpoints:
            if bdb.Breakpoint.bpbynumber[own.number]:
                own.deleteMe()
        self.reset()
        self.root, self._started_in, _this_thread.debugger = None, set(), None

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            if self.root is None or (event == "exception" and arg[0] is Interrupted):
                self.finish(is_cancelled=True)
                return None
            tracer = super().trace_dispatch(frame, event, arg)
            if sys.gettrace() is not None and not self._is_leaving(frame, event):
                return tracer
            self.finish()
        except BaseException as error:
            self._finish_after(error)
        return None

    def stop_here(self, frame: FrameType) -> bool:
        """Never in gpumuster's code, nor in what that calls."""
        if not super().stop_here(frame):
            return False
        for outer in _stack(frame):
            if is_ours(outer.f_code.co_filename):
                return False
            if outer in self._started_in:
                return True
        return False

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        entries, position = super().get_stack(f, t)
        frames = [frame for frame, _ in entries]
        first = frames.index(self.root) if self.root in frames[: position + 1] else 0
        shown = [at for at in range(first, len(frames)) if at == position or not is_ours(frames[at].f_code.co_filename)]
        return [entries[at] for at in shown], shown.index(position)

    def set_break(self, *args: Any, **kwargs: Any) -> Any:
        known = len(bdb.Breakpoint.bpbynumber)
        problem = super().set_break(*args, **kwargs)
        self._own_breakpoints += filter(None, bdb.Breakpoint.bpbynumber[known:])
        return problem

    def preloop(self) -> None:
        entry = self.stack[self.curindex]
        self._stop.place = _place(entry[0])
        self._stop.heading = "> " + self.format_stack_entry(entry, "\n-> ") + "\n"
        super().preloop()

    def postloop(self) -> None:
        self._stop.run()

    def onecmd(self, line: str) -> bool:
        """What a command prints goes to the debugger. Some commands, such as `interact`, also call `input()`."""
        before, was_at_prompt = (sys.stdin, sys.stdout, sys.stderr), self.is_at_prompt
        errors = _Terminal(self._stop, self.prompt, sys.stderr)
        try:
            self.is_at_prompt = True
            vars(sys).update(stdin=self._terminal, stdout=self._terminal, stderr=errors)
            return super().onecmd(line)
        finally:
            sys.stdin, sys.stdout, sys.stderr = before
            self.is_at_prompt = was_at_prompt
            if self.curframe:
                _keep_assignments(self.curframe)
            if self._stop.is_interrupted:
                raise Interrupted

    def do_run(self, arg: str) -> None:
        self.error("A rank's code cannot be started again from here. Quit, and run it again.")

    do_restart = do_run

    def _finish_after(self, error: BaseException) -> None:
        """Raises whatever the user's code is to get."""
        root, has_quit = self.root, isinstance(error, bdb.BdbQuit)
        self.finish(is_cancelled=not has_quit)
        if has_quit:
            raise bdb.BdbQuit(f"The debugger was told to quit in {self._stop.place}.") from None
        if not (root and isinstance(error, Abandoned)):
            raise error
        root.f_trace = _passes_breakpoints  # Or one in a loop would hold the rank again at each turn.
        say(f"Rank {self._stop.rank} goes on, because {error}. It passes further breakpoints in this run or call.")

    def _is_leaving(self, frame: FrameType, event: str) -> bool:
        """Whether the user's code ends with this event. A coroutine also "returns" whenever it has to wait."""
        if frame is not self.root:
            return False
        is_unwinding = self._raised_at == frame.f_lasti
        self._raised_at = frame.f_lasti if event == "exception" else None
        if event != "return":
            return False
        code = frame.f_code
        return is_unwinding or not (code.co_flags & inspect.CO_COROUTINE and code.co_code[frame.f_lasti] in _SUSPENDING)


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Innermost frame first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _keep_assignments(frame: FrameType) -> None:
    """Before Python 3.13, pdb assigns to a copy of the locals, which `where` and `up` overwrite."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        frame.f_locals  # noqa: B018 - only a copy that has been read since is written back the next time


def _place(frame: FrameType) -> str:
    return protocol.sendable(f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})")


def _forget_after_fork() -> None:
    """A child has none of the threads that answer debuggers."""
    global _stops
    _stops = None
    if getattr(_this_thread, "debugger", None):
        sys.settrace(None)


os.register_at_fork(after_in_child=_forget_after_fork)
