"""Gives the threads that serve a spawn a default process group of their own.

torch keeps its process groups in one object for the whole process. This makes that object answer by thread, as torch's
own multi-threaded tests do, so that `dist.all_reduce(x)` in a spawn's method never mixes with one in a run.
"""

import threading
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from gpumuster_workers import process_group
from gpumuster_workers.jobs import Meeting

_FORM_SECONDS = 60


class _Current(threading.local):
    state: dict[str, Any] | None = None


_current = _Current()


class World:
    """One generation of a spawn's process group, on one rank."""

    def __init__(self, meeting: Meeting) -> None:
        self.meeting = meeting
        self.formed = False
        self.broken = False
        # Groups are named by a count, and those names are still shared by the whole process.
        self.state: dict[str, Any] = {name: make() for name, make in _fields().items()} | {
            "group_count": meeting.port * 1_000_000
        }
        self._sockets: set[int] = set()

    def form(self, rank: int, world_size: int, backend: str) -> None:
        before = process_group.gloo_sockets()
        process_group.join(self.meeting, rank, world_size, backend, None, _FORM_SECONDS)
        dist.all_reduce(torch.zeros(1))  # gloo may put off connecting until then.
        self._sockets = process_group.gloo_sockets() - before
        process_group.spared.update(self._sockets)
        self.formed = True

    def dissolve(self) -> None:
        """Free every thread that waits in it. Called from any thread."""
        self.broken = True
        process_group.spared.difference_update(self._sockets)
        process_group.shut(self._sockets, self.meeting)
        for group, name in list(self.state["pg_names"].items()):
            with suppress(Exception):
                c10d._unregister_process_group(name)
            if "nccl" in self.state["pg_backend_config"].get(group, ""):
                threading.Thread(target=group.abort, daemon=True).start()


def enter(world: World | None) -> None:
    """Make a world this thread's. None stands for the rank's own."""
    _current.state = world.state if world else None


@cache
def _fields() -> dict[str, Any]:
    """Switches torch's object over, and returns a maker of an empty value for each of its fields."""
    shared = type(c10d._world)
    fields = {name: field for name, field in vars(shared).items() if isinstance(field, property)}
    makers = {name: type(getattr(c10d._world, name)) for name in fields if name != "pg_config_info"}

    def by_thread(name: str, field: Any) -> property:
        def get(world: Any) -> Any:
            return field.fget(world) if _current.state is None else _current.state[name]

        def set(world: Any, value: Any) -> None:
            if _current.state is None:
                field.fset(world, value)
            else:
                _current.state[name] = value

        return property(get, set)

    c10d._world.__class__ = type("WorldByThread", (shared,), {name: by_thread(name, fields[name]) for name in makers})
    return makers | {"default_pg": type(None)}
