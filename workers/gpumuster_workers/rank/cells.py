"""Runs a notebook's `%%ranks` cell in the group's `__main__`."""

import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from types import CodeType
from typing import Any

from gpumuster_core.serialization import scopes

LAST_VALUE = "__last_value__"
"""The name to which a cell's code assigns its last expression, if that is to be shown."""

_assigned_by_cells: set[str] = set()


@dataclass(frozen=True)
class Cell:
    """A cell's code, with the names that it `always` binds, and those that it `perhaps` binds."""

    code: CodeType
    always: frozenset[str]
    perhaps: frozenset[str]


def own_names() -> frozenset[str]:
    """Those that cells have assigned on this rank, unless they have since been deleted, or a run has replaced them."""
    main = scopes.current().namespace()
    _assigned_by_cells.difference_update([n for n in _assigned_by_cells if n not in main.values or main.is_as_sent(n)])
    return frozenset(_assigned_by_cells)


def spare_own_names() -> None:
    """To be called by the cell's pickle, before the notebook's values in it are loaded."""
    scopes.current().namespace().spared = own_names()


def run_cell(spared: None, carrier: Callable[[], None], cell: Cell) -> str | Coroutine[Any, Any, str | None] | None:
    """Returns the last expression as text. The first two arguments have done their work by being unpickled."""
    if cell.code.co_flags & inspect.CO_COROUTINE:
        return _await_cell(cell)
    has_ended = False
    try:
        exec(cell.code, scopes.current().namespace().values)
        has_ended = True
    finally:
        _note_assignments(cell, has_ended)
    return _last_value()


async def _await_cell(cell: Cell) -> str | None:
    has_ended = False
    try:
        await eval(cell.code, scopes.current().namespace().values)
        has_ended = True
    finally:
        _note_assignments(cell, has_ended)
    return _last_value()


def _note_assignments(cell: Cell, has_ended: bool) -> None:
    """A name that still has the value that was sent counts only if the cell has surely assigned it."""
    _assigned_by_cells.update(cell.perhaps)
    for name in cell.always if has_ended else ():
        scopes.current().namespace().adopt(name)
    own_names()


def _last_value() -> str | None:
    value = scopes.current().namespace().values.pop(LAST_VALUE, None)
    return None if value is None else repr(value)
