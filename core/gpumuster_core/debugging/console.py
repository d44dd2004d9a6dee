"""Reads the user's commands from a notebook, a terminal or a pipe, in a way that can be given up."""

import builtins
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType
from typing import Protocol, TextIO

_LOOK_SECONDS = 0.2

IsWanted = Callable[[], bool]
"""Is asked now and then during a wait: whether there is still any use for the line."""


class NoInputError(Exception):
    """Nobody can answer here, unlike with `EOFError`, where somebody has finished."""


class Console(Protocol):
    is_live: bool
    """Whether a person answers, and not a file or a pipe."""

    def read(self, prompt: str, is_wanted: IsWanted) -> str | None:
        """A line without its newline, or None once it is not wanted. Raises `EOFError` or `NoInputError`."""


def find() -> Console | None:
    """Where this thread can ask its user, if anywhere."""
    if not isinstance(builtins.input, BuiltinFunctionType):  # A Jupyter kernel replaces it while a cell runs.
        return _Notebook()
    stream = sys.stdin
    try:
        if not stream.readable() or _is_null(stream) or _is_in_background(stream):
            return None
        if stream.isatty() and hasattr(sys, "ps1") and threading.current_thread() is not threading.main_thread():
            return None  # Python's own prompt may be reading that terminal.
        return _Stream(stream)
    except (AttributeError, OSError, ValueError):  # There is none, or it is closed.
        return None


def show(words: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(words.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class _Stream:
    """Standard input. It is read through `sys.stdin`, so that we and the script each get the lines that are next."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._descriptor = _descriptor(stream)
        self.is_live = stream.isatty()

    def read(self, prompt: str, is_wanted: IsWanted) -> str | None:
        show(prompt)
        line = ""
        try:
            line = self._await_line(is_wanted)
        except (OSError, ValueError) as error:
            raise NoInputError from error
        finally:
            if not (self.is_live and line.endswith("\n")):  # A terminal has echoed it.
                show(line.rstrip("\r\n") + "\n")
        return line.rstrip("\r\n") if line else None

    def _await_line(self, is_wanted: IsWanted) -> str:
        """Empty if it is not wanted any more."""
        line, is_ready = "", self._descriptor is None
        while not line.endswith("\n"):
            # What a pipe has sent may lie in Python's buffer already, where `select` does not see it.
            if is_ready or not self.is_live:
                piece = self._read_what_is_there()
                if is_ready and not piece:
                    if not line:
                        raise EOFError
                    break
                line += piece
            if self._descriptor is not None and not line.endswith("\n"):
                is_ready = bool(select.select([self._descriptor], [], [], _LOOK_SECONDS)[0])
                if _is_in_background(self._stream):
                    raise NoInputError
                if not is_ready and not is_wanted():
                    return ""
        return line

    def _read_what_is_there(self) -> str:
        if self._descriptor is None or self.is_live:
            return self._stream.readline()
        was_blocking = os.get_blocking(self._descriptor)
        try:
            os.set_blocking(self._descriptor, False)
            return self._stream.readline()
        except BlockingIOError:
            return ""
        finally:
            os.set_blocking(self._descriptor, was_blocking)


class _Unwanted(BaseException):
    """Not an `Exception`, which ipykernel would log before it went on waiting."""


class _Notebook:
    """The front end's input box.

    `input()` has no time-out. But ipykernel waits in a loop of Python, from which a profile function can raise.
    """

    is_live = True

    def read(self, prompt: str, is_wanted: IsWanted) -> str | None:
        ask = builtins.input
        next_look = time.monotonic() + _LOOK_SECONDS

        def look(*_: object) -> None:
            nonlocal next_look
            if time.monotonic() >= next_look:
                if builtins.input != ask or not is_wanted():
                    raise _Unwanted
                next_look = time.monotonic() + _LOOK_SECONDS

        is_profiled = sys.getprofile() is not None
        try:
            if not is_profiled:
                sys.setprofile(look)
            return ask(prompt)
        except _Unwanted:
            if builtins.input != ask:  # This thread has outlasted the cell, and the box has gone with that.
                raise NoInputError from None
            return None
        except NotImplementedError as error:  # The front end has no box, as under nbconvert.
            raise NoInputError from error
        finally:
            if not is_profiled:
                sys.setprofile(None)


def _descriptor(stream: TextIO) -> int | None:
    """None if `select` cannot wait for the stream. On Windows it takes only sockets."""
    with suppress(OSError):
        if os.name == "posix":
            return stream.fileno()
    return None


def _is_null(stream: TextIO) -> bool:
    descriptor = _descriptor(stream)
    return descriptor is not None and os.path.samestat(os.fstat(descriptor), Path(os.devnull).stat())


def _is_in_background(stream: TextIO) -> bool:
    """A background job that reads its terminal is stopped by the kernel, and then renews no lease."""
    descriptor = _descriptor(stream)
    try:
        return descriptor is not None and os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:  # It is not this process's controlling terminal.
        return False
