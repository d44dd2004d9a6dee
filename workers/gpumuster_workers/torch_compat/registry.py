"""Lets one process have several default process groups, and tells each one's owner of the groups made under it.

torch keeps its process groups in one object for the whole process. This makes that object answer by thread, as torch's
own multi-threaded tests do, so that `dist.all_reduce(x)` in a spawn's method never mixes with one in a run.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol

import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed import distributed_c10d as c10d

Records = dict[str, Any]
"""A private copy of the fields of torch's object."""


class Owner(Protocol):
    """`records` is None, and `number` is 0, for the owner of torch's own fields."""

    number: int
    records: Records | None
    groups: dict[str, dist.ProcessGroup]

    def add(self, name: str, group: dist.ProcessGroup) -> None: ...
    def remove(self, name: str) -> None: ...


# A new thread starts without one, and an asyncio task has that of whoever made it.
_current: ContextVar[Owner | None] = ContextVar("owner", default=None)
_process_wide: Owner | None = None


def set_process_wide(owner: Owner) -> None:
    """The owner for all threads that have not entered another. It takes over the groups that are there already."""
    global _process_wide
    _intercept_registration()
    _process_wide = owner
    for group, name in list(c10d._pg_names.items()):
        owner.add(name, group)


switch_to, switch_back = _current.set, _current.reset
"""Make an owner this thread's, and undo that by the token.

Switch back when the call ends: a forked child frees what its parent's other threads have left here.
"""


@contextmanager
def entered(owner: Owner) -> Iterator[None]:
    before = _current.get()
    _current.set(owner)
    try:
        yield
    finally:
        _current.set(before)


def new_records(number: int) -> Records:
    """Groups are named by a count, and the whole process shares those names. So each owner counts from elsewhere."""
    _intercept_registration()
    _answer_by_thread()
    return {name: _empty_value(name) for name in _fields()} | {"group_count": number * 1_000_000}


def clear(owner: Owner) -> None:
    """Forget an owner's groups, without the wait for their kernels that `destroy_process_group` begins with."""
    with entered(owner):
        _unregister_all()
        for name, field in _fields().items():
            if field.fset:
                setattr(c10d._world, name, _empty_value(name))
            else:
                getattr(c10d._world, name).clear()


@cache
def _fields() -> dict[str, property]:
    """All but one, which is computed from the others."""
    members = vars(c10d._World).items()
    return {name: field for name, field in members if isinstance(field, property) and name != "pg_config_info"}


def _empty_value(name: str) -> Any:
    return None if name == "default_pg" else type(_fields()[name].__get__(c10d._world))()


@cache
def _answer_by_thread() -> None:
    def by_thread(name: str, field: property) -> property:
        def get(world: Any) -> Any:
            owner = _current.get()
            records = owner and owner.records
            return records[name] if records else field.__get__(world)

        def set(world: Any, value: Any) -> None:
            owner = _current.get()
            records = owner and owner.records
            if records:
                records[name] = value
            else:
                field.__set__(world, value)

        return property(get, set)

    properties = {name: by_thread(name, field) for name, field in _fields().items()}
    c10d._world.__class__ = type("WorldByThread", (type(c10d._world),), properties)


@cache
def _intercept_registration() -> None:
    """However a group is made or destroyed, torch passes it to one of these."""
    vars(c10d).update(
        _hash_ranks_to_str=partial(_hashed_name, c10d._hash_ranks_to_str),
        _register_process_group=_register,
        _unregister_process_group=_unregister,
        _unregister_all_process_groups=_unregister_all,
    )
    # A forked child that collects a gloo group as garbage waits for threads that only its parent has.
    os.register_at_fork(after_in_child=gc.freeze)


def current() -> Owner:
    """The owner that `torch.distributed` means in this thread."""
    owner = _current.get() or _process_wide
    assert owner, "A process has its own world before it has a spawn's."
    return owner


def _hashed_name(hash_ranks: Callable[[list[int]], str], ranks: list[int]) -> str:
    """Some groups are named by their ranks instead of a count, and two owners may have groups of the same ranks."""
    number = current().number
    return hash_ranks([*ranks, -number] if number else ranks)


def _register(name: c10d.GroupName, group: dist.ProcessGroup) -> None:
    _register_process_group(name, group)
    current().add(name, group)


def _unregister(name: str) -> None:
    _unregister_process_group(c10d.GroupName(name))
    current().remove(name)


def _unregister_all() -> None:
    """torch's own would take the other owners' groups too, and DTensor finds groups by their names."""
    for name in list(current().groups):
        _unregister(name)
