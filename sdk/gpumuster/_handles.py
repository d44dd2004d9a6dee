"""Functions on handles. They are not methods, because a proxy forwards every name to its object."""

from collections.abc import Callable
from typing import Any, cast

from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.objects import changes, sharing
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.proxy import Handle, target_of


def drop(handle: object) -> None:
    """Free what a handle stands for, and its name. Its handles then raise `NotFoundError`.

    Args:
        handle: A tensor, a replay buffer, weights, an object or a spawn. Calls to it that have begun still finish.

    Raises:
        InvalidError: `handle` is something else, or only an attribute or some instances of a spawn.
        NotFoundError: It has already been dropped.

    Example:
        >>> gm.drop(group.zeros("scratch", 100))
    """
    # A tensor is known by its attribute, because importing its class would import torch.
    table = None if isinstance(handle, Handle) else getattr(handle, "_table", None)
    if table:
        names.remove(table.link, table.entry)
        return
    target = _target(handle, "a sharded tensor, a replay buffer, weights, a shared object or a spawn")
    if not target.is_whole:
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


def apply(handle: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(instance, *args, **kwargs)` on the real instance, as if it were one of its methods.

    Args:
        handle: A shared object, a spawn, a slice of one, or the proxy of an attribute.
        function: It is sent with the globals that it uses, as they are now. What it raises is raised here.
        *args: Passed to the function.
        **kwargs: Passed to the function.

    Returns:
        A copy of its result. For a spawn, a list by rank.

    Raises:
        InvalidError: `handle` is not the handle of an object, or something cannot be called or pickled.
        NotFoundError: The object has been dropped.

    Example:
        >>> gm.apply(group.spawn(list, [3, 1, 2]), max)
        [3, 3]
    """
    target = _target(handle, "a shared object or a spawn")
    if not callable(function):
        raise InvalidError(f"Pass the function itself, not a {type(function).__name__}.")
    return target.call(".apply", [((function, *args), kwargs)])


def reload(handle: object, new_class: type) -> None:
    """Give an object new code, and keep its state. No constructor runs, and all handles get the new methods.

    The functions, classes and globals that `new_class` uses come with it. If this raises `InvalidError`, every instance
    is as it was.

    Args:
        handle: A shared object, a spawn, a slice of one, or the proxy of an attribute.
        new_class: It needs the same `__slots__` and built-in bases as the old one.

    Raises:
        InvalidError: `new_class` is not a class, cannot be sent or loaded, or does not fit one of the instances.
        NotFoundError: The object has been dropped.

    Example:
        >>> gm.reload(agents, Agent)
    """
    _target(handle, "a shared object or a spawn")
    if not isinstance(new_class, type):
        raise InvalidError(f"Pass the new class itself, not a {type(new_class).__name__}.")
    changes.reload(cast(Handle, handle), new_class)


def respawn(spawn: object) -> list[int]:
    """Make those instances of a spawn again that have died with their ranks. The others keep their state.

    The new ones are made with the spawn's arguments, and with the class of its last `reload`. If their ranks are still
    dead, the client that has the `Group` restarts it first. The spawn gets a new process group.

    Args:
        spawn: A whole spawn.

    Returns:
        The ranks that have got a new instance.

    Raises:
        InvalidError: `spawn` is something else.
        MismatchError: The constructor uses a collective, and some instances are alive.
        NotFoundError: The spawn has been dropped.
        StateError: Its class and arguments were too large to be kept.
        UnavailableError: A rank is dead, and this process cannot restart the group.

    Example:
        >>> group.restart([1])
        >>> gm.respawn(agents)
        [1]
    """
    target = _target(spawn, "a spawn")
    if target.entry.rank is not None:
        raise InvalidError(f"{target.entry.name!r} is a shared object and not a spawn. If it has died, share it again.")
    if not target.is_whole:
        raise InvalidError(f"This is a part of {target.entry.name!r}. Pass the whole spawn.")
    return changes.respawn(target)


def _target(handle: object, what: str) -> Target:
    if not isinstance(handle, Handle):
        raise InvalidError(f"This needs {what}, not a {type(handle).__name__}.")
    return target_of(handle)
