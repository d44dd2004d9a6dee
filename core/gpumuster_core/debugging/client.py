"""Opens pdb in a client that is waiting for a run or a call, when a rank says that it is at a breakpoint."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from gpumuster_core.debugging import console, protocol
from gpumuster_core.debugging.console import Console
from gpumuster_core.debugging.conversation import Conversation, Ending, Patience, ask_apart
from gpumuster_core.debugging.protocol import Attach, ListStops
from gpumuster_core.errors import Error
from gpumuster_core.link.connection import deadline_in, sooner
from gpumuster_core.link.pool import NODE_VARIABLE, Link

_LOOK_SECONDS = 0.25
_GIVE_UP_SECONDS = 1.0

_talking = threading.Lock()
_has_spoken = False  # Once a pipe has given commands, its end means that no more stops are wanted.


def on_line(
    link: Link,
    rank: int,
    text: str,
    *,
    deadline: float | None = None,
    is_abandoned: Callable[[], bool] | None = None,
    quiet: bool = False,
) -> bool:
    """Look at a line that a rank has printed. If the rank waits at a breakpoint, talk to it until it goes on.

    The caller stops waiting at `deadline`, on the monotonic clock, or once `is_abandoned`. `quiet` says that it has
    not shown the line. A notice is then shown here, since nothing else would explain the wait.

    Returns whether the rank may still be held there, because nobody here has seen it go on.
    """
    if not protocol.is_notice(text) or link.own_rank is not None or NODE_VARIABLE in os.environ:
        return False
    stop = _find_stop(link, rank, text, deadline)
    if stop and quiet:
        with suppress(UnicodeError):
            print(text, file=sys.stderr, flush=True)
    user, patience = console.find(), Patience(deadline, is_abandoned)
    while stop and user and not patience.is_over():
        if _talking.acquire(timeout=_LOOK_SECONDS):
            try:
                return _talk(link, rank, stop, user, patience) is not Ending.OVER
            finally:
                _talking.release()
        stop = _find_stop(link, rank, text, deadline)
    return True


def give_up(link: Link, rank: int, notice: str) -> None:
    """The caller of a stopped method has left. Unless a debugger is there, the method must not keep its object.

    This attaches and hangs up. The rank then goes on only after a moment, in which the call can be interrupted.
    """
    deadline = deadline_in(_GIVE_UP_SECONDS)
    stop = _find_stop(link, rank, notice, deadline)
    if stop:
        with suppress(Error):
            ask_apart(link, link.ranks[rank], Attach(stop, take_over=False), deadline)


def _talk(link: Link, rank: int, stop: str, user: Console, patience: Patience) -> Ending:
    global _has_spoken
    conversation = Conversation(link, rank, user, patience, has_spoken=_has_spoken)
    ending = conversation.hold(stop, take_over=False)  # Any debugger that is there already was started on purpose.
    _has_spoken = conversation.has_spoken
    return ending


def _find_stop(link: Link, rank: int, notice: str, deadline: float | None) -> str | None:
    try:
        stops = ask_apart(link, link.ranks[rank], ListStops(), sooner(deadline, link.access.silence_timeout))
    except Error:  # The run or the call reports what has happened to the rank.
        return None
    return next((stop.id for stop in stops if stop.state == "waiting" and protocol.is_about(notice, stop)), None)
