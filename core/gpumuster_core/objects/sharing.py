"""Making, finding and dropping shared objects, for clients and ranks alike."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpumuster_core import text
from gpumuster_core.coordination import names
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import Error, InvalidError
from gpumuster_core.link import fanout
from gpumuster_core.link.connection import LOOKS, is_silence
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.protocol import CREATE, Discard
from gpumuster_core.objects.proxy import checked_timeout, handle_for
from gpumuster_core.system import warning


@dataclass(frozen=True)
class ObjectOptions:
    rank: int = 0
    concurrent: bool = False
    timeout: float | None = None
    quiet: bool = False


class Objects(ABC):
    """What a group and a rank can both do."""

    _object_options = ObjectOptions()

    @property
    @abstractmethod
    def _link(self) -> Link:
        """The way to the group's nodes and ranks."""

    def share(self, name: str, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Get the shared object with this name, or make it. However many ask at once, one instance is made.

        It is made on rank 0, unless `options(rank=...)` names another. What the factory raises is raised here.
        Finding an object that another factory has made gives a warning.

        Args:
            name: Its name in the group. Tensors and objects share their names.
            factory: A class or a function that makes the object. It is not called if the object exists.
            *args: The factory's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A `SharedObject`.

        Raises:
            InvalidError: The name or the rank is not valid, or `factory` cannot be called.
            NameTakenError: A tensor has this name.

        Example:
            >>> buffer = me.share("buffer", ReplayBuffer, 10_000)
            >>> buffer.add(transition)
        """
        link, options = self._link, self._object_options
        ranks = len(link.access.rank_nodes)
        if not (isinstance(options.rank, int) and 0 <= options.rank < ranks):
            raise InvalidError(f"There is no rank {options.rank!r}. The group has ranks 0 to {ranks - 1}.")
        entry = _draft(text.check_name(name, "shared object"), factory, options.rank, options)
        found = names.listing(link, ObjectEntry, name)
        # The rank claims the name and publishes it, so that a caller that dies half-way leaves nothing odd.
        made = found[0] if found else _create(link, entry, options, ".share", (factory, args, kwargs))
        if made.generation != entry.generation:
            _warn_if_unlike(made, entry)
        return _handle(link, made, options)

    def object(self, name: str) -> Any:
        """Get a shared object or a spawn that exists already.

        Args:
            name: Its name in the group.

        Returns:
            A `SharedObject` or a `Spawn`.

        Raises:
            NotFoundError: The group has no object with this name.

        Example:
            >>> buffer = group.object("buffer")
        """
        return _handle(self._link, names.look_up(self._link, ObjectEntry, name), self._object_options)

    def objects(self) -> dict[str, Any]:
        """Get all shared objects and spawns.

        Returns:
            Their handles, by name.

        Raises:
            UnavailableError: None of the group's nodes answers.

        Example:
            >>> list(group.objects())
            ['buffer']
        """
        entries = names.listing(self._link, ObjectEntry)
        return {entry.name: _handle(self._link, entry, self._object_options) for entry in entries}


def spawn(
    link: Link, name: str | None, factory: Callable[..., Any], args: Any, kwargs: Any, options: ObjectOptions
) -> Any:
    if name is None:
        word = re.sub(r"[^A-Za-z0-9_]", "", getattr(factory, "__name__", ""))[:40]
        name = f"{word or 'spawn'}-{secrets.token_hex(3)}"
    entry = _draft(text.check_name(name, "spawn"), factory, None, options)
    with names.claiming(link, name) as claim:
        if claim.holder:
            raise names.taken(link, name, claim.holder.kind)
        try:
            made = _create(link, entry, options, ".spawn", (factory, args, kwargs))[0]
            claim.publish(made)
        except BaseException:
            _discard_after_failure(link, entry)
            raise
    return _handle(link, made, options)


def drop(link: Link, entry: ObjectEntry) -> None:
    """Calls that have begun are finished."""
    try:
        names.remove(link, entry)
    except BaseException:
        _discard_after_failure(link, entry)
        raise
    for outcome in _discard(link, entry, None):
        if outcome is not None and is_silence(outcome):  # A dead rank has nothing left to free. A stopped one has.
            raise outcome


def _discard(link: Link, entry: ObjectEntry, timeout: float | None) -> list[Error | None]:
    ranks = link.ranks if entry.rank is None else [link.ranks[entry.rank]]
    return list(fanout.ask_each(link, dict.fromkeys(ranks, Discard(entry.generation)), timeout).values())


def _discard_after_failure(link: Link, entry: ObjectEntry) -> None:
    """An error is waiting for this, and may be about a stopped process that would take its full time again."""
    _discard(link, entry, link.access.silence_timeout / LOOKS)


def _draft(name: str, factory: object, rank: int | None, options: ObjectOptions) -> ObjectEntry:
    if not callable(factory):
        raise InvalidError(f"Pass a class or a function that makes the object, not a {type(factory).__name__} itself.")
    checked_timeout(options.timeout)
    while isinstance(factory, partial):
        factory = factory.func
    factory_name = str(getattr(factory, "__name__", type(factory).__name__))
    return ObjectEntry(name, names.new_generation(), "", rank, concurrent=options.concurrent, factory=factory_name)


def _create(link: Link, draft: ObjectEntry, options: ObjectOptions, method: str, call: tuple[Any, ...]) -> Any:
    target = Target(link, draft, draft.rank, (), checked_timeout(options.timeout), CREATE, quiet=options.quiet)
    return target.call(method, [((draft, *call), {})])


def _warn_if_unlike(found: ObjectEntry, wanted: ObjectEntry) -> None:
    if found.rank is None:
        difference = f"a spawn of {found.type}"
    elif wanted.factory not in (found.factory, found.type):
        difference = f"a {found.type}, and was not made by {wanted.factory}"
    elif wanted.concurrent and not found.concurrent:
        difference = "not concurrent"
    else:
        return
    warning.warn(
        f"share returns the object {found.name!r} that exists already. It is {difference}. For a new one, drop it "
        "first or choose another name."
    )


def _handle(link: Link, entry: ObjectEntry, options: ObjectOptions) -> Any:
    return handle_for(Target(link, entry, entry.rank, timeout=checked_timeout(options.timeout), quiet=options.quiet))
