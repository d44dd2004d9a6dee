"""Which global names a piece of code uses."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_READS = frozenset({"LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"})
_WRITES = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})


class Names(NamedTuple):
    """The globals that are used in any way, those that are assigned or deleted, and all names, attributes included."""

    used: tuple[str, ...]
    assigned: frozenset[str]
    mentioned: frozenset[str]


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Nested functions and classes count too. The body of a class reads a global until it binds that name itself."""
    used: list[str] = []
    assigned, mentioned, bound = set(), set(code.co_names), {"__name__", "__annotations__"}
    for step in dis.get_instructions(code):
        if step.opname in _READS or (step.opname == "LOAD_NAME" and step.argval not in bound):
            used.append(step.argval)
        elif step.opname in _WRITES:
            used.append(step.argval)
            assigned.add(step.argval)
        elif step.opname == "STORE_NAME":
            bound.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            used += inner.used
            assigned |= inner.assigned
            mentioned |= inner.mentioned
    distinct = tuple(name for name in dict.fromkeys(used) if name != "__builtins__")
    return Names(distinct, frozenset(assigned), frozenset(mentioned))
