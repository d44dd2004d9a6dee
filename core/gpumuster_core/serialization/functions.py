"""Pickles functions by value, and rebuilds them in the receiver's scope."""

import builtins
import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from gpumuster_core.serialization import scopes
from gpumuster_core.serialization.bytecode import names_in
from gpumuster_core.serialization.scopes import MAIN, Namespace
from gpumuster_core.serialization.shipment import Call, Shipment

CachedFunction = type(functools.cache(len))

_MODULE_FIELDS = ("__name__", "__package__", "__path__", "__file__")
_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__")
_BUILTINS = frozenset(vars(builtins)) - {"_", "display", "get_ipython"}  # A notebook has these, and a rank does not.
_OWN_ENVIRONMENT = Call(getattr, os, "environ")

_free_names: WeakKeyDictionary[FunctionType, frozenset[str]] = WeakKeyDictionary()
"""Of each function that has arrived here, the globals that its sender did not define. They belong to the group."""


def reduce_function(function: FunctionType, shipment: Shipment) -> tuple[Any, ...]:
    """The function is made empty and then filled, since its globals and its closure may lead back to it."""
    source, names = function.__globals__, names_in(function.__code__)
    lasts = shipment.defines and shipment.is_of_a_module(source)
    is_in_script = lasts and source.get("__name__") == MAIN
    values = {name: source[name] for name in names.used if name in source}
    if not shipment.defines:
        for name in _free_names.get(function, ()):
            if name in values and not shipment.is_small(values[name]):
                del values[name]
    absent = tuple(name for name in names.used if name not in values)
    cells = function.__closure__ or ()
    contents = closure_of(function)
    submodules = _submodules([*values.values(), *contents.values()], names.mentioned)

    needed: tuple[str, ...] = ()
    if is_in_script and shipment.only:
        needed, values = tuple(values), {}
    elif is_in_script:
        shipment.defined.update(values)
    if names.assigned and shipment.is_of_a_module(source) and not scopes.lasting_namespace(source):
        shipment.overwritten += [(function, name) for name in values if name in names.assigned]
    values = {name: _OWN_ENVIRONMENT if value is os.environ else value for name, value in values.items()}

    if id(source) not in shipment.calls:
        basics = {name: source[name] for name in _MODULE_FIELDS if name in source}
        shipment.calls[id(source)] = Call(_open_namespace, basics, lasts)
    namespace = shipment.calls[id(source)]
    closure = tuple(shipment.calls.setdefault(id(cell), Call(_new_cell)) for cell in cells)
    fields = tuple(getattr(function, field) for field in _FIELDS)
    state = namespace, fields, vars(function), values, needed, contents, submodules
    arguments = function.__code__, namespace, closure, absent, _name_to_bind(function, shipment)
    return _make_function, arguments, state, None, None, _fill_function


def reduce_cached(function: Any, shipment: Shipment) -> tuple[Any, ...]:
    """`functools.lru_cache` pickles by name, which the receiver may not have. The cache starts empty."""
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    arguments = function.__wrapped__, function.cache_parameters(), _name_to_bind(function, shipment)
    return _make_cached, arguments, attributes


def closure_of(function: FunctionType) -> dict[str, Any]:
    contents = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            contents[name] = cell.cell_contents
    return contents


def _name_to_bind(function: Any, shipment: Shipment) -> str | None:
    name = shipment.top_level_name(function) if shipment.defines else None
    if name:
        shipment.defined.add(name)
    return name


def _submodules(values: Iterable[object], mentioned: frozenset[str]) -> list[ModuleType]:
    """After `import a.b`, code holds only `a`. The receiver must import `a.b` too."""
    names = [value.__name__ for value in values if issubclass(type(value), ModuleType)]  # type: ignore[attr-defined]
    found: dict[str, ModuleType] = {}
    while names:
        package = names.pop()
        for name in mentioned:
            module = sys.modules.get(f"{package}.{name}")
            if isinstance(module, ModuleType):
                found[f"{package}.{name}"] = module
                names.append(f"{package}.{name}")
    return [found[name] for name in sorted(found)]


def _open_namespace(basics: dict[str, Any], lasts: bool) -> Namespace:
    scope, module = scopes.current(), basics.get("__name__", "")
    namespace = scope.namespace(module) if lasts else Namespace(scope, module)
    for name in _MODULE_FIELDS[1:]:
        if name not in basics:
            namespace.values.pop(name, None)
    namespace.values.update(basics)
    return namespace


def _new_cell() -> CellType:
    return CellType()


def _make_function(
    code: CodeType, namespace: Namespace, closure: tuple[CellType, ...], absent: tuple[str, ...], name: str | None
) -> FunctionType:
    free = frozenset(absent) - _BUILTINS
    for builtin in _BUILTINS.intersection(absent):
        if namespace.is_as_sent(builtin):  # An earlier script had a variable such as `input`, and this one has none.
            del namespace.values[builtin]
    if free:
        namespace.share_free_names()
    function = FunctionType(code, namespace.values, None, None, closure or None)
    if free:
        _free_names[function] = free
        namespace.need(free)
        assigned = free & names_in(code).assigned
        if assigned and type(namespace.values["__builtins__"]) is not dict:
            namespace.scope.watch(function, assigned)
    if name:
        namespace.scope.namespace().define(name, function)
    return function


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    namespace, fields, attributes, values, needed, contents, _ = state
    for field, value in zip(_FIELDS, fields, strict=True):
        setattr(function, field, value)
    vars(function).update(attributes)
    for name, value in values.items():
        namespace.define(name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in contents:
            cell.cell_contents = contents[name]
    namespace.need(needed)


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any], name: str | None) -> Any:
    main = scopes.current().namespace()
    if name and getattr(main.values.get(name), "__wrapped__", None) is function:
        return main.values[name]  # It calls itself, so its own globals have made it already.
    cached = functools.lru_cache(**parameters)(function)
    if name:
        main.define(name, cached)
    return cached
