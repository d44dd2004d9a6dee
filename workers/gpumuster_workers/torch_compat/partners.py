"""Tells whoever watches a world which other ranks a send, a receive or a new group needs, before it begins."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial, wraps
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from gpumuster_workers.torch_compat import registry


class Watcher(Protocol):
    """Either method may raise, and then nothing begins. Ranks are those of the world's default group."""

    @property
    def world(self) -> registry.Owner: ...

    def making_group(self, ranks: Collection[int] | None) -> None:
        """These ranks have to make it together, or with None all."""

    def transferring(self, peer: int | None) -> AbstractContextManager[None]:
        """Encloses the start of a send or a receive. `peer` is None for a receive from any rank."""


_watchers: list[Watcher] = []


def add(watcher: Watcher) -> None:
    _intercept()
    _watchers.append(watcher)


def remove(watcher: Watcher) -> None:
    _watchers.remove(watcher)


def ranks_of(owner: registry.Owner, group: dist.ProcessGroup) -> Sequence[int]:
    """Empty for a group that is still being made, or has been destroyed."""
    with registry.entered(owner):
        return list(c10d._world.pg_group_ranks.get(group, ()))


@cache
def _intercept() -> None:
    """Only once it is needed, so that a process in which nothing is ever watched pays nothing."""
    vars(c10d).update(_process_group_name=partial(_name_group, c10d._process_group_name))
    for name, peer_keyword in (("send", "dstRank"), ("recv", "srcRank"), ("recv_anysource", None)):
        setattr(dist.ProcessGroup, name, _announcing(getattr(dist.ProcessGroup, name), peer_keyword))


def _own_watchers() -> list[Watcher]:
    return [watcher for watcher in list(_watchers) if watcher.world is registry.current()]


def _name_group(name_group: Callable[[list[int], bool], str], ranks: list[int], use_hashed_name: bool) -> str:
    """A name that is not hashed comes from a count, which all ranks must keep in step, members or not."""
    for watcher in _own_watchers():
        watcher.making_group(ranks if use_hashed_name else None)
    return name_group(ranks, use_hashed_name)


def _announcing(transfer: Callable[..., Any], peer_keyword: str | None) -> Callable[..., Any]:
    @wraps(transfer)
    def announce(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if not _watchers:
            return transfer(group, *args, **kwargs)
        with ExitStack() as stack:
            for watcher in _own_watchers():
                position = None if peer_keyword is None else args[1] if len(args) > 1 else kwargs.get(peer_keyword)
                members: dict[object, int] = dict(enumerate(ranks_of(watcher.world, group)))
                stack.enter_context(watcher.transferring(members.get(position)))
            return transfer(group, *args, **kwargs)

    return announce
