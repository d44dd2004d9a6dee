"""Functions on handles. They are not methods, because a proxy forwards every name to its object."""

from typing import Any

from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.objects import sharing
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.proxy import Handle, target_of


def drop(handle: object) -> None:
    """Free a sharded tensor, a shared object or a spawn, and its name. Its handles then raise `NotFoundError`.

    Args:
        handle: The tensor, object or spawn. Calls to it that have begun still finish.

    Raises:
        InvalidError: `handle` is something else, or only an attribute or one instance of a spawn.
        NotFoundError: It has already been dropped.

    Example:
        >>> gm.drop(group.zeros("scratch", 100))
    """
    # A tensor is known by its attribute, because importing its class would import torch.
    table = None if isinstance(handle, Handle) else getattr(handle, "_table", None)
    if table:
        names.remove(table.link, table.entry)
        return
    target = _target(handle, "a sharded tensor, a shared object or a spawn")
    if target.path or target.rank != target.entry.rank:
        raise InvalidError(f"This is a part of {target.entry.name!r}, which can be dropped only as a whole.")
    sharing.drop(target.link, target.entry)


def owner(handle: object) -> int:
    """The rank that holds a shared object.

    Args:
        handle: A shared object, or one instance of a spawn, such as `agents[1]`.

    Raises:
        InvalidError: `handle` is a whole spawn, or is not the handle of an object.

    Example:
        >>> gm.owner(group.options(rank=1).share("seen", set))
        1
    """
    rank = _target(handle, "a shared object").rank
    if rank is None:
        raise InvalidError("A spawn has an instance on every rank. Ask about one of them, such as agents[0].")
    return rank


def fetch(handle: object) -> Any:
    """Copy a shared object, or one of its attributes, into this process.

    Args:
        handle: A shared object, a spawn, or the proxy of an attribute.

    Returns:
        The copy. For a spawn, a list of copies by rank.

    Raises:
        InvalidError: `handle` is not the handle of an object, or the object cannot be pickled.
        NotFoundError: The object has been dropped.

    Example:
        >>> gm.fetch(group.share("scores", dict, best=7))
        {'best': 7}
    """
    return _target(handle, "a shared object or a spawn").call(".fetch", [((), {})])


def _target(handle: object, what: str) -> Target:
    if not isinstance(handle, Handle):
        raise InvalidError(f"This needs {what}, not a {type(handle).__name__}.")
    return target_of(handle)
