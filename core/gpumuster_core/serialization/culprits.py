"""Names the variable that holds a value which cannot be pickled."""

import functools
import gc
import inspect
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

from gpumuster_core.serialization import classes, functions
from gpumuster_core.serialization.bytecode import names_in
from gpumuster_core.serialization.shipment import is_importable

_LEAVES = frozenset({NoneType, bool, int, float, complex, str, bytes})
_MOST_VALUES = 1_000_000
_LONGEST_PATH = 200


class _Place(NamedTuple):
    """A variable in words and by name, and the way from it into containers and attributes."""

    variable: str = ""
    name: str = ""
    path: str = ""

    def then(self, step: str) -> "_Place":
        return self._replace(path=self.path + step if len(self.path) < _LONGEST_PATH else self.path.rstrip("…") + "…")

    def __str__(self) -> str:
        if not self.variable:
            return f" It is at {self.path}." if self.path else ""
        inside = f", {'in' if self.name else 'at'} {self.name}{self.path}" if self.path else ""
        return f" It is held by {self.variable}{inside}."


def locate(culprit: object, root: object) -> str:
    """A sentence, with a space in front, on the shortest way from `root` to `culprit`. Empty if none is found."""
    todo = deque(_parts_of_call(root) if _is_call(root) else [(_Place(), root)])
    seen: dict[int, object] = {}
    while todo and len(seen) < _MOST_VALUES:
        place, value = todo.popleft()
        if value is culprit:
            return str(place)
        if id(value) not in seen:
            seen[id(value)] = value
            with suppress(Exception):  # The search must not hide the error that it is to explain.
                todo.extend(part for part in _parts(place, value) if type(part[1]) not in _LEAVES)
    return ""


def _is_call(value: Any) -> bool:
    """Runs, constructors and methods are all sent as tuples that end in what is called, `args` and `kwargs`."""
    if type(value) is not tuple or len(value) < 3:
        return False
    called, args, kwargs = value[-3:]
    return (callable(called) or type(called) is str) and type(args) is tuple and type(kwargs) is dict


def _parts_of_call(call: Any) -> Iterator[tuple[_Place, Any]]:
    called, args, kwargs = call[-3:]
    if _is_call(args):  # A constructor's call is the arguments of the request to make an object.
        yield from _parts_of_call(args)
        return
    parameters: list[str] = []
    with suppress(Exception):
        signature = inspect.signature(called).parameters.values()
        parameters = [p.name for p in signature if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [*zip(parameters, args, strict=False), *kwargs.items()]
    for name, value in named:
        yield _Place(f"the argument {name!r}", name), value
    for position in range(len(parameters), len(args)):
        yield _Place(f"argument {position + 1}"), args[position]
    yield _Place("the callable", "self" if isinstance(called, MethodType) else ""), called


def _parts(place: _Place, value: Any) -> Iterator[tuple[_Place, Any]]:
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger):  # They go by name.
        return
    if kind is FunctionType or issubclass(kind, type):
        if not is_importable(value):
            yield from _parts_of_function(value) if kind is FunctionType else _parts_of_class(value)
        return
    if kind is MethodType:
        yield from ((place, value.__self__), (place, value.__func__))
    elif kind is functools.partial:
        yield from _parts_of_call((value.func, value.args, value.keywords))
    elif issubclass(kind, dict):
        yield from ((place.then(f"[{key!r:.40}]"), item) for key, item in dict.items(value))
    elif issubclass(kind, list | tuple | deque):
        yield from ((place.then(f"[{index}]"), item) for index, item in enumerate(value) if type(item) not in _LEAVES)
    attributes = _attributes(value)
    for name, item in attributes.items():
        if name == "_modules" and isinstance(item, dict):  # As torch.nn.Module shows its children.
            yield from ((place.then(f".{key}"), child) for key, child in item.items())
        else:
            yield place.then(f".{name}"), item
    yield place, kind
    if not attributes:  # The members of a set, the keys of a dict, and whatever a type written in C holds.
        yield from ((place, item) for item in gc.get_referents(value))


def _attributes(value: object) -> dict[str, Any]:
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for cls in filter(classes.is_written_in_python, type(value).__mro__):
        for name, slot in vars(cls).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _parts_of_function(function: FunctionType) -> Iterator[tuple[_Place, Any]]:
    owner, code = function.__qualname__.rpartition("<locals>.")[2], function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    variables = {
        "global": {name: function.__globals__[name] for name in names_in(code).used if name in function.__globals__},
        "closure variable": functions.closure_of(function),
        "default": defaults | (function.__kwdefaults__ or {}),
        "attribute": vars(function),
    }
    for kind, values in variables.items():
        for name, value in values.items():
            yield _Place(f"the {kind} {name!r} of {owner}", name), value


def _parts_of_class(cls: type) -> Iterator[tuple[_Place, Any]]:
    for name, value in classes.attributes_of(cls).items():
        yield _Place(f"the attribute {name!r} of the class {cls.__name__}", name), value
    for parent in (*cls.__bases__, type(cls)):
        yield _Place(), parent
