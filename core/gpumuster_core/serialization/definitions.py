"""Sends those definitions of a script that its code does not mention, so that they too are found by name.

`torch.load` needs that, for one. Each is pickled on its own, and refers to the others by name.
"""

import re
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from gpumuster_core.serialization import pickling, scopes
from gpumuster_core.serialization.bytecode import names_in
from gpumuster_core.serialization.scopes import MAIN

_TOTAL_BYTES = 1 << 20

_refused: dict[str, tuple[int, type]] = {}
"""The id and the type of the values that were too large or could not be pickled. Finding that out may be slow."""


def collect(script: dict[str, Any], notice: Callable[[Any], None]) -> dict[str, bytes]:
    """Pickles of the script's classes and functions, and of the small values that they use. It never raises."""
    todo = [name for name, value in list(script.items()) if _is_definition(value)]
    namespace = scopes.lasting_namespace(script)
    pickles = dict(namespace.waiting) if namespace else {}
    seen, size = set(todo), 0
    for name in todo:
        value = script.get(name)
        if _refused.get(name) == (id(value), type(value)):
            continue
        code: list[Any] = []
        try:
            pickles[name] = pickling.dump_definition(name, value, script, code.append, pickling.SMALL_BYTES)
        except Exception:
            if not _is_definition(value):
                _refused[name] = id(value), type(value)
            continue
        for item in code:
            notice(item)
            fresh = [used for used in _names_used_by(item) if used in script and used not in seen]
            seen.update(fresh)
            todo += fresh
        size += len(pickles[name])
        if size > _TOTAL_BYTES:
            break
    return pickles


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
