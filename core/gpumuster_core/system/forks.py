"""Keeps forked children, such as a DataLoader's workers, from holding on to this process's sockets and locks.

A copy that stayed open in a child would keep a claim or a lock alive, and would hide the parent's death from its peers.
"""

import io
import os
import socket
import weakref
from contextlib import suppress
from typing import TypeVar

Opened = TypeVar("Opened", socket.socket, io.FileIO)

_parents_own: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def closed_in_children(opened: Opened) -> Opened:
    _parents_own.add(opened)
    return opened


def _close_all() -> None:
    for opened in list(_parents_own):
        with suppress(OSError):
            opened.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
