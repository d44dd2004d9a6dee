"""Sends those definitions of a script that its code does not mention, so that they too are found by name.

`torch.load` needs that, for one. Each is pickled on its own, and refers to the others by name.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, NoneType
from typing import Any, NamedTuple

from gpumuster_core.serialization import pickling, scopes
from gpumuster_core.serialization.bytecode import names_in
from gpumuster_core.serialization.functions import closure_of
from gpumuster_core.serialization.scopes import MAIN

_TOTAL_BYTES = 1 << 20
_MOST_PARTS = 5000  # Functions in closures may lead back to each other.
_FIXED = ("_abc_impl", "model_config")
_UNCHANGING = frozenset({NoneType, bool, int, float, str, bytes, CodeType, GetSetDescriptorType, MemberDescriptorType})


class _Pickled(NamedTuple):
    """A global's pickle, the code in it, and the names that this code uses."""

    data: bytes
    code: list[Any]
    used: list[str]


class _Kept(NamedTuple):
    """A pickle stays right while the definition has the same `parts`, and the script has the same of its names."""

    pickled: _Pickled
    parts: list[Any]
    present: list[str]


_kept: dict[str, _Kept] = {}
"""From the last run. Without them, a script with fifty definitions would double the time of an empty run."""

_refused: dict[str, tuple[int, type]] = {}
"""The id and the type of the values that were too large or could not be pickled. Finding that out may be slow."""


def collect(script: dict[str, Any], notice: Callable[[Any], None]) -> dict[str, bytes]:
    """Pickles of the script's classes and functions, and of the small values that they use. It never raises.

    The pickle of one that cannot be sent is empty.
    """
    todo = [name for name, value in list(script.items()) if _is_definition(value)]
    namespace = scopes.lasting_namespace(script)
    pickles = dict(namespace.waiting) if namespace else {}
    seen, size = set(todo), 0
    for name in todo:
        pickled = _pickle(name, script) if size < _TOTAL_BYTES else None
        if pickled:
            pickles[name] = pickled.data
            size += len(pickled.data)
            for item in pickled.code:
                notice(item)
            fresh = [used for used in pickled.used if used in script and used not in seen]
            seen.update(fresh)
            todo += fresh
        else:
            pickles[name] = b""
    for name in _kept.keys() - seen:
        _kept.pop(name, None)
    return pickles


def _pickle(name: str, script: dict[str, Any]) -> _Pickled | None:
    value, kept = script.get(name), _kept.get(name)
    if _refused.get(name) == (id(value), type(value)):
        return None
    parts = _unchanging_parts(value, script)
    is_same = kept and parts and len(parts) == len(kept.parts) and all(map(operator.is_, parts, kept.parts))
    if kept and is_same and kept.present == [used for used in kept.pickled.used if used in script]:
        return kept.pickled
    code: list[Any] = []
    try:
        data = pickling.dump_definition(name, value, script, code.append, pickling.SMALL_BYTES)
    except Exception:
        if not _is_definition(value):
            _refused[name] = id(value), type(value)
        return None
    pickled = _Pickled(data, code, list(dict.fromkeys(used for item in code for used in _names_used_by(item))))
    if parts:
        _kept[name] = _Kept(pickled, parts, [used for used in pickled.used if used in script])
    return pickled


def _unchanging_parts(definition: Any, script: dict[str, Any]) -> list[Any] | None:
    """All that a plain function or class is made of. None if some of it could change unnoticed, as a list can."""
    if not _is_definition(definition):
        return None
    parts = [definition, *_parts_of(definition, script)]
    fixed = [value for name, value in vars(definition).items() if _is_fixed(definition, name, value)]
    for position, part in enumerate(parts):
        kind = type(part)
        if kind in _UNCHANGING or part is definition:
            continue
        if issubclass(kind, type):  # It must go by name.
            if "<locals>" in part.__qualname__ or (
                part.__module__ == MAIN and script.get(part.__qualname__) is not part
            ):
                return None
        elif kind in (FunctionType, tuple, property, staticmethod, classmethod) and position < _MOST_PARTS:
            parts += _parts_of(part, script)
        else:
            return None
    return parts + fixed


def _is_fixed(owner: object, name: str, value: object) -> bool:
    """Special attributes, such as those that dataclasses, pydantic and enum make, are only ever replaced whole."""
    return isinstance(owner, type) and (name[0] == name[-1] == "_" or name in _FIXED or isinstance(value, Enum))


def _parts_of(value: Any, script: dict[str, Any]) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        yield from (value.__code__, value.__doc__, *(value.__defaults__ or ()))
        for members in (value.__kwdefaults__, value.__dict__, value.__closure__ and closure_of(value)):
            yield from (part for member in (members or {}).items() for part in member)
        if value.__globals__ is not script:
            yield value.__globals__  # Their values are in the pickle.
    elif issubclass(kind, type):
        yield from value.__bases__
        yield from (part for member in vars(value).items() if not _is_fixed(value, *member) for part in member)
    elif kind is property:
        yield from (value.fget, value.fset, value.fdel)
    elif kind is tuple:
        yield from value
    else:
        yield value.__func__ if kind in (staticmethod, classmethod) else vars(value)


def _is_definition(value: object) -> bool:
    return issubclass(type(value), pickling.DEFINITIONS) and value.__module__ == MAIN


def _names_used_by(item: Any) -> tuple[str, ...]:
    if isinstance(item, CodeType):
        return names_in(item).used
    if not _is_definition(item):
        return ()
    # With `from __future__ import annotations`, `typing.get_type_hints` looks these up in the module.
    hints: Mapping[str, object] = vars(item).get("__annotations__", {}) if isinstance(item, type) else {}
    return tuple(name for hint in hints.values() if isinstance(hint, str) for name in re.findall(r"\w+", hint))
