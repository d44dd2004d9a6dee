"""Dataclasses to JSON and back."""

import json
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

T = TypeVar("T")


def encode(value: object) -> bytes:
    """Any mixture of dataclasses, containers and scalars as JSON."""
    try:
        return to_json(value)
    except PydanticSerializationError:
        # It cannot write the surrogates of a file name that is not UTF-8.
        return json.dumps(
            value, default=lambda item: vars(item) if is_dataclass(item) else to_jsonable_python(item)
        ).encode()


def decode(kind: type[T], value: object) -> T:
    """Parsed JSON as a checked instance of `kind`."""
    decoded: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    return decoded


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
