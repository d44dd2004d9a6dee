"""Reads Python stacks, from inside a rank or from outside a process that cannot answer."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from traceback import FrameSummary, StackSummary
from typing import Any

import psutil

from gpumuster_core.diagnostics.diagnosis import StackDump

_ENTRIES = {"process.py": ("_run", "_collect"), "host.py": ("perform", "await_gpus")}
_SPY_SECONDS = 5
_OURS = ("/gpumuster_core/", "/gpumuster_workers/", "/gpumuster/_")
_DEBUGGER = str(Path(__file__).parents[1] / "rank" / "debugger.py")
_STANDARD_LIBRARY = str(Path(os.__file__).parent)

Stack = Sequence[FrameSummary]
"""Outermost frame first."""


def from_inside(rank: int, begun: int | None, queued: Sequence[str]) -> StackDump:
    """The threads that run the user's code: the main one in a run, and those that serve calls."""
    stacks = [_users_part(traceback.extract_stack(top)) for top in sys._current_frames().values()]
    return replace(_stack_dump(rank, stacks, begun), queued=tuple(queued))


def from_outside(rank: int, process: psutil.Process, *, is_command: bool) -> StackDump:
    """A command, or a rank that is stopped or stuck in native code that holds the interpreter."""
    note = ""
    try:
        if process.status() == psutil.STATUS_STOPPED:
            note = "  stopped by a signal\n"
        if is_command:  # It may be a shell script that starts Python.
            family = [process, *process.children(recursive=True)]
            process = next((member for member in family if "python" in member.exe()), process)
        spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
        command = [spy, "dump", "--nonblocking", "--json", "--pid", str(process.pid)]
        threads = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_SPY_SECONDS))
    except (psutil.Error, OSError, subprocess.SubprocessError, ValueError):
        return StackDump(
            rank, f"{note}  py-spy cannot read its stack. It needs a Python process, and leave to trace it."
        )
    stacks: list[Stack] = [_frames(thread) for thread in threads]
    seen = _stack_dump(rank, stacks[:1] if is_command else list(map(_users_part, stacks)), None)
    return StackDump(rank, note + seen.stack, seen.collective)


def is_ours(filename: str) -> bool:
    return any(part in filename for part in _OURS)


def is_plumbing(filename: str) -> bool:
    """Whether code in this file may be what calls the user's: ours, Ray's or the standard library's."""
    if "-packages/" in filename:  # The folder of installed packages may lie within the standard library's.
        return is_ours(filename) or "-packages/ray/" in filename
    return is_ours(filename) or filename.startswith((f"{_STANDARD_LIBRARY}/", "<frozen "))


def _frames(thread: Mapping[str, list[dict[str, Any]]]) -> Stack:
    return [
        FrameSummary(frame["filename"], frame["line"], frame["name"].rpartition(".")[2])
        for frame in reversed(thread["frames"])
    ]


def _users_part(stack: Stack) -> Stack:
    files = [frame.filename for frame in stack]
    if _DEBUGGER in files:  # This may also be a thread that the user has started.
        return _without_plumbing(stack[: files.index(_DEBUGGER)])
    for position, frame in reversed(list(enumerate(stack))):
        folder, _, file = frame.filename.rpartition("/")
        if "gpumuster_" in folder and frame.name in _ENTRIES.get(file, ()):
            below = stack[position + 1 :]
            return _without_plumbing(below) or below or stack[position:]
    return []


def _without_plumbing(stack: Stack) -> Stack:
    return list(dropwhile(lambda frame: is_plumbing(frame.filename), stack))


def _stack_dump(rank: int, stacks: Sequence[Stack], begun: int | None) -> StackDump:
    shown = sorted({"".join(StackSummary.from_list(stack).format()) for stack in stacks if stack})
    waits = filter(None, (_collective(frame) for stack in stacks for frame in stack))
    return StackDump(rank, "  and in another thread:\n".join(shown), next(waits, None), begun)


def _collective(frame: FrameSummary) -> str | None:
    if frame.filename.endswith(("/distributed_c10d.py", "/rows/stitch.py")):
        return frame.name
    return None
