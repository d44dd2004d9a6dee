"""The `__main__` of a rank and of its children, in which whatever a client's script defines is found by name."""

import os
import sys
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from multiprocessing.context import get_spawning_popen
from types import ModuleType
from typing import Any

from gpumuster_core.serialization import children, pickling, scopes
from gpumuster_core.serialization.scopes import MAIN
from gpumuster_core.serialization.shipment import innermost_main

_replaced: dict[str, Any] = {}
"""The globals of the program that started this process, such as Ray's worker. Its frame is still on the stack."""


class _View:
    """`__main__` as one thread sees it: the private globals that it runs in, then its scope's, then the group's."""

    def __init__(self) -> None:
        assert scopes.group
        self._scope = scopes.current()
        self._namespaces = [self._scope.namespace(), scopes.group.namespace()]
        innermost = innermost_main()
        is_private = innermost and innermost is not _replaced and not scopes.lasting_namespace(innermost)
        self._private = innermost if innermost and is_private else {}

    def find(self, name: str) -> Any:
        if name in self._private:
            return self._private[name]
        for namespace in self._namespaces:
            if name in namespace.values if name.startswith("__") else namespace.find(name):
                return namespace.values[name]
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def pickled(self, name: str) -> bytes:
        self._scope.enter()
        script = ChainMap(self._private, *(namespace.values for namespace in self._namespaces))
        return pickling.dump_definition(name, self.find(name), script)


class _Main(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name == "__spec__":
            return _SPEC
        if name == "__dict__":
            namespace = scopes.current().namespace()
            namespace.need(list(namespace.waiting))
            return namespace.values
        try:
            value = _View().find(name)
        except AttributeError:
            return super().__getattribute__(name)
        if name == "__file__" and not os.path.isfile(value):  # noqa: PTH113 - this one accepts any text
            raise AttributeError("The script's file is not on this node.")  # Libraries would try to read it.
        return value

    def __setattr__(self, name: str, value: object) -> None:
        scopes.current().namespace().values[name] = value

    def __delattr__(self, name: str) -> None:
        try:
            del scopes.current().namespace().values[name]
        except KeyError:
            raise AttributeError(name) from None


class _NameForChildren(str):
    """multiprocessing tells a child that it spawns the name of the main module, before anything else.

    This one arrives as plain "__main__", for which the child imports nothing, and on the way gives it our `__main__`.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        popen = get_spawning_popen()
        if popen is None:
            return str, (MAIN,)
        view, basics = _View(), {}
        with suppress(AttributeError):
            basics["__file__"] = view.find("__file__")
        return _install_in_child, (children.invite(popen, view.pickled), basics)


_SPEC = ModuleSpec(_NameForChildren(MAIN), None)


def install(ask: Callable[[str], bytes | None] | None = None) -> None:
    """Make this process's `__main__` that of the group. `ask` fetches the definitions that it lacks."""
    global _replaced
    if not scopes.group:
        _replaced = vars(sys.modules[MAIN])
        sys.modules[MAIN] = sys.modules["__mp_main__"] = _Main(MAIN)
        scopes.become_group().namespace().ask = ask


def _install_in_child(invitation: children.Invitation, basics: dict[str, Any]) -> str:
    install(partial(children.ask, invitation))
    scopes.default.namespace().values.update(basics)
    return MAIN
