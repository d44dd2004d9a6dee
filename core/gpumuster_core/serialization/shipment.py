"""What a sender decides about the code in one pickle: whether it goes by name, and in which globals it will live."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import cloudpickle

from gpumuster_core.serialization import scopes
from gpumuster_core.serialization.scopes import MAIN


class Call:
    """Arrives as the result of a call. However often a pickle holds it, the call is made once."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Shipment:
    """The state of one pickling.

    Attributes:
        defines: Whether its code replaces what the receiver's scope has. If not, it changes nothing there.
        only: The one definition of the script that it holds by value. The others, and its globals, go as names.
        defined: The names of `__main__` to which it gives values.
        overwritten: Functions that assign a global which is sent along, each with that global's name.
        has_copies: Whether it holds a class that came from another process.
        copies_by_id: If not empty, such classes go without their bodies, and this says why.
        is_small: Whether a value is cheap to send.
    """

    def __init__(self, *, defines: bool, is_small: Callable[[object], bool]) -> None:
        self.defines = defines
        self.only: str | None = None
        self.defined: set[str] = set()
        self.overwritten: list[tuple[FunctionType, str]] = []
        self.has_copies = False
        self.copies_by_id = ""
        self.is_small = is_small
        self.calls: dict[int, Call] = {}  # By the id of the globals or the cell that each stands for.

    @cached_property
    def script(self) -> Mapping[str, Any]:
        return script_globals()

    def top_level_name(self, definition: Any) -> str | None:
        """The name under which pickle would look for a class or a function in the script, if it is there."""
        name = getattr(definition, "__qualname__", "")
        return name if definition.__module__ == MAIN and self.script.get(name) is definition else None

    def is_of_a_module(self, values: dict[str, Any]) -> bool:
        """Libraries generate functions in copies of a module's globals, with additions that must not leak into it."""
        if values is self.script or scopes.lasting_namespace(values):
            return True
        name = values.get("__name__", "")
        return not (name == MAIN and scopes.group) and getattr(sys.modules.get(name), "__dict__", None) is values


def script_globals() -> dict[str, Any]:
    """A profiler, a debugger or doctest runs the script in globals that are not those of `sys.modules["__main__"]`."""
    if scopes.group:
        return scopes.current().namespace().values
    return innermost_main() or vars(sys.modules[MAIN])


def innermost_main() -> dict[str, Any] | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != MAIN:
        frame = frame.f_back
    return frame.f_globals if frame else None


def is_importable(definition: Any) -> bool:
    """Whether another process finds this class or function by importing its module."""
    module = getattr(definition, "__module__", None)
    if module == MAIN or not isinstance(module, str) or is_registered_by_value(module):
        return False
    found = sys.modules.get(module)
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def is_registered_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)
