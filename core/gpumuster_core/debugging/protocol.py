"""What a debugger asks a rank, and the line by which a rank says that it waits for one.

A debugger is one connection. It sends `Attach`, and then `Talk` until the reply says that the conversation is over.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from gpumuster_core.wire.messages import Request

_NOTICE_MARK = " for a debugger: gpumuster debug "


@dataclass(frozen=True)
class StopInfo:
    """A thread that has come to a breakpoint. It is `running` between two prompts, as after `next`."""

    id: str
    place: str
    state: Literal["waiting", "attached", "running"]


@dataclass(frozen=True)
class Turn:
    """What pdb has written since the last turn, and what it does now.

    | State | Meaning |
    | --- | --- |
    | `reading` | It wants a line, and asks with `prompt` |
    | `busy` | It is carrying out a command |
    | `continued` | The code runs again. If it stops once more, the rank prints another notice |
    | `cancelled` | The run or the call has been interrupted, or the group restarted |
    | `taken` | Another debugger has attached |
    """

    state: Literal["reading", "busy", "continued", "cancelled", "taken"]
    output: str = ""
    prompt: str = ""


@dataclass(frozen=True)
class ListStops(Request[list[StopInfo]]):
    """Asks a rank for its stops, the oldest first."""


@dataclass(frozen=True)
class Attach(Request[bool]):
    """Makes this connection the debugger of a stop. False if that is over, or has one and `take_over` is not set."""

    stop: str
    take_over: bool


@dataclass(frozen=True)
class Talk(Request[Turn]):
    """Gives pdb a line, or only asks for news. The rank holds the reply back for a moment while pdb is busy."""

    is_long: ClassVar[bool] = True  # A statement that was typed may keep the interpreter for any time.

    line: str | None = None


@dataclass(frozen=True)
class Leave(Request[None]):
    """Ends a conversation: the code goes on, or waits for another debugger.

    `debugger` is the session id of the connection that has attached, which Ctrl-C may have broken by now.
    """

    debugger: str
    resume: bool


def command(group: str) -> str:
    return f"gpumuster debug {group}"


def notice(group: str, rank: int, place: str, seconds: float) -> str:
    return f"Rank {rank} is at a breakpoint in {place}. It waits {seconds / 60:g} minutes{_NOTICE_MARK}{group}"


def is_notice(line: str) -> bool:
    """Anybody can print such a line, and an old one can be read again, so only the rank knows if it holds."""
    return _NOTICE_MARK in line


def is_about(line: str, stop: StopInfo) -> bool:
    return f" in {stop.place}. " in line


def sendable(words: str) -> str:
    """JSON cannot carry lone surrogates, such as those in the names of some files."""
    return words.encode(errors="backslashreplace").decode()
