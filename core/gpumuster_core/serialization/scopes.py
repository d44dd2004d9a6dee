"""Where the functions and classes that arrive by value live: in the process's scope, or in a living object's."""

import builtins
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import Enum
from pathlib import PurePath
from types import FrameType, FunctionType, ModuleType, NoneType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

MAIN = "__main__"

_SELF_CONTAINED = (type, FunctionType, ModuleType, NoneType, int, float, complex, str, bytes, PurePath, Enum)

_ABSENT = object()

_entered: ContextVar["Scope | None"] = ContextVar("gpumuster_scope", default=None)
_lasting: WeakValueDictionary[int, "Namespace"] = WeakValueDictionary()  # By the id of their `values`.
_inherited: WeakKeyDictionary[threading.Thread, "Scope"] = WeakKeyDictionary()
_loading = threading.RLock()


class Namespace:
    """The globals of the functions that came from one module. A private one serves a single shipment.

    Attributes:
        values: The dict that those functions have as their globals.
        waiting: Pickles of definitions that no code has mentioned. Each is loaded when its name is first looked up.
        ask: Fetches such a pickle from another process.
        spared: Names that the shipment which is being loaded must leave as they are.
    """

    def __init__(self, scope: "Scope", module: str) -> None:
        self.scope = scope
        self.module = module
        self.values: dict[str, Any] = {"__name__": module, "__builtins__": vars(builtins)}
        self.waiting: dict[str, bytes] = {}
        self.ask: Callable[[str], bytes | None] | None = None
        self.spared: frozenset[str] = frozenset()
        self._sent: dict[str, Callable[[], object]] = {}
        self._loaded_alone: set[str] = set()  # From `waiting`, so that their values share no part with others.
        self._offered: dict[str, bytes] = {}
        self._needed: list[str] = []
        self._depth = 0

    def define(self, name: str, value: object) -> None:
        """Give a name the sender's value."""
        if name not in self.spared:
            self.values[name] = value
            self._sent[name] = _reference(value)
            self._loaded_alone.discard(name)
            self.waiting.pop(name, None)

    def is_as_sent(self, name: str) -> bool:
        """Whether the name still has the value that a sender gave it."""
        return name in self.values and name in self._sent and self._sent[name]() is self.values[name]

    def adopt(self, name: str) -> None:
        """Count the name's value as this process's own, even if a sender once gave it the same."""
        self._sent.pop(name, None)

    def offer(self, pickles: dict[str, bytes], current: Iterable[str]) -> None:
        """Take a script's definitions. Those in use here are loaded at once if they have changed, unless `current`.

        An empty pickle stands for a value that could not be sent.
        """
        with _loading:
            self._sent = {name: sent for name, sent in list(self._sent.items()) if self.is_as_sent(name)}
            changed = {name for name, data in pickles.items() if self._offered.get(name) != data}.difference(current)
            self._offered |= pickles
            outdated = {name: self.values.pop(name) for name in changed if self._is_replaceable(name, pickles[name])}
            self.waiting |= {name: data for name, data in pickles.items() if name not in self.values}
            for name, before in outdated.items():
                if pickles[name] and not self.find(name):
                    self.define(name, before)

    def _is_replaceable(self, name: str, data: bytes) -> bool:
        """A model that has come together with its optimizer must not be replaced on its own."""
        if not self.is_as_sent(name):
            return False
        return name in self._loaded_alone or bool(data and isinstance(self.values[name], _SELF_CONTAINED))

    def need(self, names: Iterable[str]) -> None:
        """Have these names loaded, if they are waiting. During a load that is put off, as they may need it."""
        if self.waiting or self.ask:
            with _loading:
                self._needed += names
                while self._needed and not self._depth:
                    self._load(self._needed.pop())

    def find(self, name: str) -> bool:
        """Whether the name has a value, after loading it if need be."""
        if self._depth or self.ask or name in self.waiting:
            with _loading:
                self._load(name)
                self.need(())
        return name in self.values

    def _load(self, name: str) -> None:
        if name in self.values:
            return
        data = self.waiting.get(name) or (self.ask(name) if self.ask else None)
        if data is None:
            return
        token = _entered.set(self.scope)
        self._depth += 1
        try:
            self.define(name, pickle.loads(data))
            self._loaded_alone.add(name)
        except Exception:  # It may need a package that only the client has. Code that never uses it must still run.
            self.values.pop(name, None)
            self.waiting.pop(name, None)
        finally:
            self._depth -= 1
            _entered.reset(token)

    def share_free_names(self) -> None:
        """Let the functions that are made from now on read the group's globals for names that are not here."""
        if group and type(self.values["__builtins__"]) is dict and self is not group.namespace(self.module):
            self.values["__builtins__"] = _BuiltinsThenGroup(group.namespace(self.module))


def _reference(value: object) -> Callable[[], object]:
    """It is weak if it can be, so that a tensor which code has replaced is freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _BuiltinsThenGroup(dict[str, Any]):
    """Python looks here for a name that is not among a function's globals, which can so remain a plain, fast dict."""

    def __init__(self, shared: Namespace) -> None:
        super().__init__(vars(builtins))
        self._shared = shared
        self._agreed: dict[str, object] = {}

    def __missing__(self, name: str) -> Any:
        return (self._shared.values if self._shared.find(name) else vars(builtins))[name]

    def synchronize(self, own: dict[str, Any], names: Iterable[str]) -> None:
        """Pass on what has been assigned or deleted in `own`, and otherwise take what the group has now.

        `own` keeps these names, because `globals()`, `del` and torch's compilers look nowhere else.
        """
        for name in names:
            is_changed = own.get(name, _ABSENT) is not self._agreed.get(name, _ABSENT)
            source, target = (own, self._shared.values) if is_changed else (self._shared.values, own)
            value = self._agreed[name] = source.get(name, _ABSENT)
            if value is _ABSENT:
                target.pop(name, None)
            else:
                target[name] = value


class Scope:
    """Lasting globals for each module, and one copy of each class.

    Attributes:
        classes: By the id that they got in the process that defined them.
    """

    def __init__(self) -> None:
        self.classes: WeakValueDictionary[str, type] = WeakValueDictionary()
        self._namespaces: dict[str, Namespace] = {}
        self._writers: WeakKeyDictionary[FunctionType, frozenset[str]] | None = None
        self._new_writers: list[FunctionType] = []  # Kept alive until what they assign has been published once.

    def enter(self) -> None:
        """Make this the scope into which this thread loads code, and in which it looks up names of `__main__`."""
        _entered.set(self)

    def namespace(self, module: str = MAIN) -> Namespace:
        if module not in self._namespaces:
            namespace = self._namespaces.setdefault(module, Namespace(self, module))
            _lasting[id(namespace.values)] = namespace
        return self._namespaces[module]

    def watch(self, function: FunctionType, names: frozenset[str]) -> None:
        """Have `publish` look at these globals, which the function assigns and its sender did not define."""
        if self._writers is None:
            self._writers = WeakKeyDictionary()
        self._writers[function] = names
        self._new_writers.append(function)

    def synchronize(self) -> None:
        """Before and after a call, bring the globals that this scope's code assigns into line with the group's."""
        if self._writers is None:
            return
        with _loading:
            for reference in self._writers.keyrefs():
                function = reference()
                if function:
                    function.__globals__["__builtins__"].synchronize(function.__globals__, self._writers[function])

    def publish(self) -> None:
        """Synchronize after a call, and let go of the functions that came with it."""
        if self._writers is not None:
            self.synchronize()
            self._new_writers.clear()


default = Scope()
"""Serves the threads that belong to no living object."""

group: Scope | None = None
"""The scope that holds the group's globals, if this process is a rank that runs code for clients."""


def current() -> Scope:
    return _entered.get() or (_of_this_thread() if group else default)


def lasting_namespace(values: dict[str, Any]) -> Namespace | None:
    return _lasting.get(id(values))


def become_group() -> Scope:
    """Make this process a rank: its default scope is the group's, and threads and forks keep their starter's scope."""
    global group
    group = default
    start = threading.Thread.start

    # A Pool or a DataLoader pickles on threads of its own. Python gives those neither a context nor a hook.
    def start_in_scope(self: threading.Thread) -> None:
        scope = current()
        if scope is not default:
            _inherited[self] = scope
        start(self)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=_keep_scope_after_fork)
    return group


def _of_this_thread() -> Scope:
    frame: FrameType | None = sys._getframe()
    while frame:
        namespace = lasting_namespace(frame.f_globals)
        if namespace:
            return namespace.scope
        frame = frame.f_back
    return _inherited.get(threading.current_thread(), default)


def _keep_scope_after_fork() -> None:
    global default, _loading
    default, _loading = current(), threading.RLock()
