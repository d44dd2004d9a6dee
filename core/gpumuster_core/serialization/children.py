"""Lets a process that multiprocessing has spawned ask its parent for the script's definitions, one name at a time.

All children share one socket, which they inherit. Each question brings a socket of its own for the answer, so that
their threads and forks can ask at once.
"""

import contextvars
import itertools
import os
import socket
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing import reduction
from typing import Any, NamedTuple

from gpumuster_core.system import forks

_ANSWER_SECONDS = 120
_QUESTION_BYTES = 4096
_FOUND, _ABSENT, _FAILED = b"+", b"0", b"-"

_numbers = itertools.count()
_picklers: dict[int, Callable[[str], bytes]] = {}


class Invitation(NamedTuple):
    """Where a child asks, and the number by which its parent knows it."""

    questions: socket.socket
    child: int


class _Inherited:
    def __init__(self, opened: socket.socket) -> None:
        self._duplicate = reduction.DupFd(opened.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_inherited, (self._duplicate,)


def invite(popen: object, pickled: Callable[[str], bytes]) -> Invitation:
    """To be sent to the child that `popen` is starting. `pickled` raises AttributeError for a name that it lacks."""
    child = next(_numbers)
    _picklers[child] = pickled
    weakref.finalize(popen, _picklers.pop, child, None)
    return Invitation(_Inherited(_questions_of(os.getpid())), child)  # type: ignore[arg-type]


def ask(invitation: Invitation, name: str) -> bytes | None:
    """The pickle of what the parent has under this name."""
    ours, theirs = map(forks.closed_in_children, socket.socketpair())
    try:
        with ours, theirs:
            socket.send_fds(invitation.questions, [f"{invitation.child} {name}".encode()], [theirs.fileno()])
            theirs.close()
            ours.settimeout(_ANSWER_SECONDS)
            with ours.makefile("rb") as stream:
                outcome, answer = stream.read(1), stream.read()
    except OSError as error:
        outcome, answer = _FAILED, f"its parent did not answer ({error})".encode()
    if outcome == _FAILED:
        warnings.warn(f"This child of a rank lacks the script's global {name!r}: {answer.decode()}", stacklevel=1)
    return answer if outcome == _FOUND else None


def _open_inherited(duplicate: Any) -> socket.socket:
    opened = socket.socket(fileno=duplicate.detach())
    opened.set_inheritable(False)
    opened.settimeout(_ANSWER_SECONDS)
    return opened


@cache
def _questions_of(pid: int) -> socket.socket:
    """The children's end. A fork has another `pid`, and needs a socket and a thread of its own."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    forks.closed_in_children(ours)
    threading.Thread(target=_serve, args=(ours,), name="gpumuster-children", daemon=True).start()
    return theirs


def _serve(questions: socket.socket) -> None:
    while True:
        question, descriptors, _, _ = socket.recv_fds(questions, _QUESTION_BYTES, 1)
        if not question:
            return
        for descriptor in descriptors:
            with suppress(OSError), forks.closed_in_children(socket.socket(fileno=descriptor)) as answers:
                answers.set_inheritable(False)
                answers.settimeout(_ANSWER_SECONDS)
                answers.sendall(contextvars.Context().run(_answer, question))


def _answer(question: bytes) -> bytes:
    try:
        child, _, name = question.decode().partition(" ")
        return _FOUND + _picklers[int(child)](name)
    except AttributeError:
        return _ABSENT
    except Exception as error:
        return _FAILED + str(error).encode(errors="replace")
