"""The handles to shared objects and spawns. They forward every name, so their own state is kept out of the way."""

import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, overload

from gpumuster_core import handles, text
from gpumuster_core.errors import BadIndexError, InvalidError, MismatchError
from gpumuster_core.objects.caller import Arguments, Target


class Method:
    """A method of a shared object. On a spawn it is called on all ranks, and gives a list by rank.

    A call raises what the method raised, with the rank's traceback as its cause. It may take any time.

    Raises:
        RankError: The rank has died, or has been stopped for the silence timeout.
        NotFoundError: The object has been dropped, or was lost with its rank.
        DeadlineError: The call has a timeout, and that has passed.
        InvalidError: An argument or the result cannot be pickled.

    Example:
        >>> buffer.sample(256)
        >>> buffer.sample.options(timeout=5).future(256).result()
    """

    def __init__(self, target: Target, name: str, *, each: bool = False) -> None:
        self.__name__ = name
        self._target = target
        self._each = each

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target.call(self.__name__, self._partition(args, kwargs) if self._each else ((args, kwargs),))

    def future(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the call and return at once.

        One thread's calls to one object keep their order, unless the object is `concurrent`.

        Args:
            *args: The method's arguments. They are copied before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            A `concurrent.futures.Future` of the result, which can also be awaited.

        Raises:
            InvalidError: An argument cannot be pickled.

        Example:
            >>> futures = [agent.act.future(state) for agent in agents]
        """
        return self._target.future(self.__name__, self._partition(args, kwargs) if self._each else ((args, kwargs),))

    @property
    def each(self) -> "Method":
        """The same method of a spawn, taking for every argument a sequence with one value for each rank.

        Raises:
            AttributeError: The object is on one rank only.
            MismatchError: When it is called, an argument does not have one value for each rank.

        Example:
            >>> agents.act.each([state_0, state_1])
        """
        if self._target.rank is not None:
            raise AttributeError(f"{self._target} is on one rank, and only the methods of a spawn have .each")
        return Method(self._target, self.__name__, each=True)

    def options(self, *, timeout: float | None) -> "Method":
        """The same method with a time limit. A call that has begun on its rank still finishes there.

        Args:
            timeout: Seconds after which a call raises `DeadlineError`, or None for no limit.

        Raises:
            InvalidError: The timeout is not a positive number.

        Example:
            >>> buffer.sample.options(timeout=5)(256)
        """
        return Method(replace(self._target, timeout=checked_timeout(timeout)), self.__name__, each=self._each)

    def _is(self, target: Target, name: str) -> bool:
        own = self._target
        return (own.entry.generation, own.path, self.__name__) == (target.entry.generation, target.path, name)

    def _partition(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Arguments]:
        ranks = len(self._target.rank_numbers)

        def column(values: Any) -> list[Any]:
            found = list(values) if isinstance(values, Iterable) and getattr(values, "shape", None) != () else None
            if found is None or len(found) != ranks:
                got = f"a single {type(values).__name__}" if found is None else len(found)
                raise MismatchError(
                    f"{self._target}.{self.__name__}.each needs one value for each of the {text.count(ranks, 'rank')} "
                    f"in every argument, but got {got}."
                )
            return found

        columns, named = list(map(column, args)), {name: column(values) for name, values in kwargs.items()}
        return [
            (tuple(c[rank] for c in columns), {name: c[rank] for name, c in named.items()}) for rank in range(ranks)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return handles.reduce("method", {**self._target.to_fields(), "method": self.__name__, "each": self._each})

    def __repr__(self) -> str:
        return f"<method {self._target}.{self.__name__}>"


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidError(f"A timeout is a positive number of seconds or None, not {timeout!r}.")
    return None if timeout is None or timeout > 10**9 else timeout


def _forward(operation: str) -> Callable[..., Any]:
    def forward(self: "Handle", /, *args: Any, **kwargs: Any) -> Any:
        return target_of(self).call(operation, ((args, kwargs),))

    return forward


class Handle:
    __slots__ = ("__dict__", "__methods", "__target", "__weakref__")

    def __init__(self, target: Target, methods: Iterable[str] | None = None) -> None:
        point_at(self, target, methods)

    def __getattr__(self, name: str) -> Any:
        if name[:2] == name[-2:] == "__":  # Libraries probe for these, and expect a local answer.
            raise AttributeError(name)
        target = self.__target
        if name not in self.__methods:
            found = target.call(".getattr", (((name,), {}),))
            each = found if target.rank is None else [found]
            if not all(isinstance(one, Method) and one._is(target, name) for one in each):
                return found
        # A method that the handle did not know has come with `gm.reload`.
        return vars(self).setdefault(name, Method(target, name))

    __setattr__ = _forward(".setattr")
    __delattr__ = _forward(".delattr")
    __call__ = _forward(".call")

    def __dir__(self) -> Iterable[str]:
        return self.__methods  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self.__identity() == other.__identity()

    def __hash__(self) -> int:
        return hash(self.__identity())

    def __identity(self) -> tuple[object, ...]:
        return self.__target.entry.generation, self.__target.rank, self.__target.present, self.__target.path

    def __reduce__(self) -> tuple[Any, ...]:
        return handles.reduce("object", {**self.__target.to_fields(), "own_methods": self.__methods})

    def __repr__(self) -> str:
        target = self.__target
        place = (
            "each rank" if target.rank is None and not target.present else text.numbered("rank", target.rank_numbers)
        )
        return f"<shared {'attribute' if target.path else target.entry.type} {str(target)!r} on {place}>"


def point_at(handle: Handle, target: Target, methods: Iterable[str] | None) -> None:
    object.__setattr__(handle, "_Handle__target", target)
    object.__setattr__(handle, "_Handle__methods", target.entry.methods if methods is None else tuple(methods))
    vars(handle).clear()
    if isinstance(handle, Spawn):
        object.__setattr__(handle, "_Spawn__members", {})


def target_of(handle: Handle) -> Target:
    target: Target = handle._Handle__target
    return target


class SharedObject(Handle):
    """One object on one rank, from `share`. Use it as you would use the object.

    Results, and attributes that are data, are copies. Any other attribute is a proxy too. Calls run one at a time,
    unless the object was made with `concurrent=True`. The handle can be pickled and sent to any process.

    Raises:
        RankError: Its rank has died, or has been stopped for the silence timeout.
        NotFoundError: The object has been dropped, or was lost with its rank.

    Example:
        >>> scores = group.share("scores", list)
        >>> group.run(lambda: scores.append(gm.here().rank))
        >>> sorted(scores)
        [0, 1]
    """

    __slots__ = ()

    __len__ = _forward(".len")
    __bool__ = _forward(".bool")
    __str__ = _forward(".str")
    __iter__ = _forward(".iter")
    __next__ = _forward(".next")
    __reversed__ = _forward(".reversed")
    __contains__ = _forward(".contains")
    __getitem__ = _forward(".getitem")
    __setitem__ = _forward(".setitem")
    __delitem__ = _forward(".delitem")


class Spawn(Handle):
    """One instance on each rank, from `group.spawn`. Methods and attributes give lists by rank.

    The instances have a process group of their own. Calls to all of them run one at a time, in the same order on every
    rank, even if the spawn is `concurrent`. An index gives one rank's instance, as a `SharedObject`. A slice gives a
    `Spawn` that calls only those instances, in which a collective that needs the others raises `MismatchError`.

    Raises:
        RankError: One of the ranks has died, or has been stopped for the silence timeout.
        NotFoundError: The spawn has been dropped, or one of its ranks has been replaced.
        BadIndexError: An index or a slice names no rank.

    Example:
        >>> agents = group.spawn(Agent)
        >>> actions = agents.act(state)
        >>> action = agents[1].act(state)
        >>> others = agents[1:].act(state)
    """

    __slots__ = ("__members",)
    __members: dict[int | tuple[int, ...], Any]

    def __len__(self) -> int:
        return len(target_of(self).rank_numbers)

    @overload
    def __getitem__(self, rank: int) -> SharedObject: ...
    @overload
    def __getitem__(self, rank: slice) -> "Spawn": ...
    def __getitem__(self, rank: int | slice) -> Any:
        members = self.__members
        key = tuple(target_of(self).rank_numbers[rank]) if isinstance(rank, slice) else operator.index(rank)
        if key not in members:
            members[key] = self.__part(key)
        return members[key]

    def __part(self, key: int | tuple[int, ...]) -> Any:
        target, methods = target_of(self), self._Handle__methods
        ranks = target.rank_numbers
        where = text.numbered("rank", ranks) if target.present else f"ranks 0 to {len(ranks) - 1}"
        if isinstance(key, int):
            if not -len(ranks) <= key < len(ranks):
                raise BadIndexError(
                    f"There is no {'index' if target.present else 'rank'} {key}. {target} is on {where}."
                )
            return SharedObject(replace(target, rank=ranks[key], present=()), methods)
        if not key:
            raise BadIndexError(f"The slice has no rank in it. {target} is on {where}.")
        return Spawn(replace(target, present=() if key == tuple(range(len(target.link.ranks))) else key), methods)

    def __iter__(self) -> Iterator[SharedObject]:
        return map(self.__getitem__, range(len(self)))


def handle_for(target: Target, methods: Iterable[str] | None = None) -> Any:
    return (Spawn if target.rank is None else SharedObject)(target, methods)


def object_from_fields(fields: handles.Fields) -> Any:
    return handle_for(Target.from_fields(fields), fields["own_methods"])


def method_from_fields(fields: handles.Fields) -> Method:
    return Method(Target.from_fields(fields), fields["method"], each=fields["each"])
