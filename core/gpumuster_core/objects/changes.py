"""The caller's side of changing objects while they live: new code for them, and new instances for those that died."""

from dataclasses import dataclass, replace
from typing import Any

from gpumuster_core.coordination import names
from gpumuster_core.errors import NotFoundError, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.connection import is_silence
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.protocol import CREATE
from gpumuster_core.objects.proxy import Handle, point_at, target_of
from gpumuster_core.serialization import shipping
from gpumuster_core.wire.messages import Request


@dataclass(frozen=True)
class SpawnState:
    """Whether a rank has an instance of a spawn, and the highest epoch and lease that it has heard of."""

    has_instance: bool
    epoch: int
    lease: int


@dataclass(frozen=True)
class GetSpawnState(Request[SpawnState]):
    generation: int


@dataclass(frozen=True)
class RestartSequencer(Request[None]):
    """Has rank 0 grant leases again. Their numbers and their epochs go on after these, which the ranks have seen."""

    generation: int
    epoch: int
    lease: int


def reload(handle: Handle, new_class: type) -> None:
    """Every instance first tries the class on a copy of its code, so that none changes unless all can."""
    target = target_of(handle)
    packed = shipping.pack(new_class, f"The class {new_class.__name__}").to_bytes()
    target.call(".try_reload", [((packed,), {})])
    is_whole = target.is_whole
    outcome: Any = target.call(".reload", [((packed, is_whole), {})])
    methods = outcome[0] if target.rank is None else outcome
    if is_whole:
        target = replace(target, entry=replace(target.entry, type=new_class.__name__, methods=methods))
        names.amend(target.link, target.entry)
    point_at(handle, target, methods)


def respawn(target: Target) -> list[int]:
    """Returns the ranks that had no instance."""
    link, entry = target.link, target.entry
    with names.claiming(link, f"respawn of {entry.generation}"):  # So that a second caller finds nothing left to do.
        if not any(listed.generation == entry.generation for listed in names.everything(link, entry.name)):
            raise NotFoundError(f"The spawn {entry.name!r} has been dropped. Make it again.")
        states = _states(link, entry.generation)
        missing = [rank for rank, state in enumerate(states) if not state.has_instance]
        if missing:
            epoch, lease = max(state.epoch for state in states), max(state.lease for state in states)
            link.ask(link.ranks[0], RestartSequencer(entry.generation, epoch, lease))
            link.shipped.clear()
            present = tuple(missing) if len(missing) < len(states) else ()
            Target(link, entry, None, (), target.timeout, CREATE, present=present, quiet=target.quiet).call(
                ".respawn", [((entry.generation,), {})]
            )
        return missing


def _states(link: Link, generation: int) -> list[SpawnState]:
    requests = dict.fromkeys(link.ranks, GetSpawnState(generation))
    for _ in range(2):  # The service may have heard of only some of the deaths when it is first asked.
        try:
            return list(fanout.ask_all(link, requests).values())
        except UnavailableError as error:
            if is_silence(error):
                raise
            if link.replace_dead_ranks is None:
                raise UnavailableError(f"{error} If it has died, call group.restart() first.") from None
        link.replace_dead_ranks()
    return list(fanout.ask_all(link, requests).values())
