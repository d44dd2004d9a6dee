"""Pickles classes by value. A class keeps one id in all processes, and each scope has one copy of it."""

import abc
import enum
import pickle
import secrets
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from gpumuster_core.serialization import scopes
from gpumuster_core.serialization.shipment import Shipment, is_importable

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = frozenset({"_abc_impl", "__slotnames__", "__annotate_func__", "__slots__"})
_ENUM_SETTINGS = frozenset({"_missing_", "_boundary_", "_numeric_repr_"})
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


@dataclass
class _Record:
    """What this process knows about a class that has travelled.

    Attributes:
        is_copy: It was defined in another process.
        is_borrowed: It came with an argument or a result, so it may be out of date, and never replaces another copy.
        attributes: The names of those that were sent. None while a copy is still empty.
    """

    id: str
    is_copy: bool = False
    is_borrowed: bool = False
    attributes: frozenset[str] | None = None


_records: WeakKeyDictionary[type, _Record] = WeakKeyDictionary()


def is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def reduce_class(cls: type, shipment: Shipment) -> tuple[Any, ...]:
    """The class is made empty and then filled, since its attributes may lead back to it."""
    record = _records.get(cls) or _records.setdefault(cls, _Record(secrets.token_hex(12)))
    if not record.is_copy:  # A copy stays in the one scope that may update it.
        scopes.current().classes.setdefault(record.id, cls)
    else:
        shipment.has_copies = True
        if shipment.copies_by_id:
            return _known_class, (record.id, cls.__qualname__, shipment.copies_by_id)
    defines = shipment.defines and not record.is_borrowed
    name = shipment.top_level_name(cls)
    if name and defines:
        shipment.defined.add(name)

    body = {key: vars(cls)[key] for key in _NEEDED_AT_CREATION if key in vars(cls)}
    body["__qualname__"] = cls.__qualname__
    if isinstance(vars(cls).get("__dict__"), property):
        body["__dict__"] = vars(cls)["__dict__"]
    members: dict[str, Any] = dict(cls.__members__) if isinstance(cls, enum.EnumType) else {}
    body |= {key: member._value_ for key, member in members.items()}
    member_attributes = {
        key: {field: value for field, value in vars(member).items() if not _is_enums_own(field)}
        for key, member in members.items()
    }
    state = defines, attributes_of(cls), member_attributes, _virtual_subclasses(cls)
    arguments = record.id, defines, name, type(cls), cls.__name__, cls.__bases__, body
    return _make_class, arguments, state, None, None, _fill_class


def attributes_of(cls: type) -> dict[str, Any]:
    """Those that making an empty class with the same bases does not give it."""
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name not in _MADE_BY_PYTHON
        and name != "__dict__"
        and not (type(value) in _DESCRIPTORS and value.__objclass__ is cls)
        and not _is_inherited(cls, name, value)
    }
    if isinstance(cls, enum.EnumType):
        return {name: v for name, v in attributes.items() if name not in cls.__members__ and not _is_enums_own(name)}
    return attributes


def _is_inherited(cls: type, name: str, value: object) -> bool:
    if name in ("__doc__", "__hash__", "__abstractmethods__", "__annotations__"):  # Each class has its own.
        return False
    for base in cls.__mro__[1:]:
        if name in vars(base):
            return vars(base)[name] is value
    return False


def _is_enums_own(name: str) -> bool:
    is_reserved = len(name) > 2 and name[0] == name[-1] == "_" and name[1] != "_"
    return name == "__objclass__" or (is_reserved and name not in _ENUM_SETTINGS)


def _virtual_subclasses(cls: type) -> list[type]:
    if not isinstance(cls, abc.ABCMeta):
        return []
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return [subclass for subclass in (reference() for reference in references) if subclass is not None]


def _known_class(class_id: str, name: str, reason: str) -> type:
    cls = scopes.current().classes.get(class_id)
    if cls is None:
        raise pickle.UnpicklingError(f"This process does not have the class {name}, which could not be sent: {reason}")
    return cls


def _make_class(
    class_id: str, defines: bool, bound_name: str | None, meta: Any, name: str, bases: tuple[type, ...], body: Any
) -> type:
    scope = scopes.current()
    cls = scope.classes.get(class_id)
    if cls is None:
        empty = _empty_class(meta, name, bases, body, defines=defines)
        _records[empty] = _Record(class_id, is_copy=True, is_borrowed=True)
        cls = scope.classes.setdefault(class_id, empty)
    if bound_name and (defines or (scopes.group and bound_name not in scope.namespace().values)):
        scope.namespace().define(bound_name, cls)
    return cls


def _empty_class(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], *, defines: bool) -> type:
    """Metaclasses and `__init_subclass__` run if they can, since they may enter the class in a library's registry.

    They may also insist on a body or on keywords, or change a base, which only a definition may do. What they did to
    the original arrives with its attributes.
    """

    def fill(namespace: dict[str, Any]) -> None:
        for key, value in body.items():
            namespace[key] = value

    def is_users(cls: type) -> bool:
        return not defines and not is_importable(cls)

    if issubclass(meta, enum.EnumType):
        return types.new_class(name, bases, {"metaclass": meta}, fill)
    if not is_users(meta):
        with suppress(Exception), _without_subclass_hooks(bases, is_users):
            return types.new_class(name, bases, {"metaclass": meta}, fill)
    plain: Any = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type
    with _without_subclass_hooks(bases, is_written_in_python):
        made: type = plain.__new__(meta, name, bases, body)
    return made


@contextmanager
def _without_subclass_hooks(bases: tuple[type, ...], is_chosen: Callable[[type], bool]) -> Iterator[None]:
    ancestors = {ancestor for base in bases for ancestor in base.__mro__}
    hooks = {cls: vars(cls).get("__init_subclass__") for cls in ancestors}
    hooks = {cls: hook for cls, hook in hooks.items() if hook and is_chosen(cls)}
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)


def _fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    defines, attributes, member_attributes, virtual_subclasses = state
    record = _records[cls]
    if not record.is_copy or not (defines or record.attributes is None):
        return
    for name in (record.attributes or frozenset()).difference(attributes):
        with suppress(AttributeError, TypeError):
            delattr(cls, name)
    for name, value in attributes.items():
        try:
            setattr(cls, name, value)
        except Exception:  # Its metaclass forbids changes.
            type.__setattr__(cls, name, value)
    for name, fields in member_attributes.items():
        vars(cls[name]).update(fields)
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)
    record.attributes, record.is_borrowed = frozenset(attributes), not defines
