"""Dataclasses to JSON and back."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

T = TypeVar("T")


def encode(value: object) -> bytes:
    """Any mixture of dataclasses, containers and scalars as JSON."""
    return to_json(value)


def decode(kind: type[T], value: object) -> T:
    """Parsed JSON as a checked instance of `kind`."""
    decoded: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    return decoded


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
