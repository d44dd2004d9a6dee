"""Dataclasses to JSON and back."""

import json
import re
from dataclasses import is_dataclass
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from gpumuster_core import limits
from gpumuster_core.errors import LimitError

T = TypeVar("T")

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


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


def check_depth(document: bytes) -> None:
    """Parsers and their callers recurse, so JSON that is nested too deeply is refused unread."""
    if document.count(b"[") + document.count(b"{") > limits.JSON_DEPTH:
        outside_strings = b"".join(re.sub(rb"\\.", b"", document).split(b'"')[::2])
        brackets = outside_strings.translate(None, _NOT_BRACKETS).replace(b"{", b"[").replace(b"}", b"]")
        if max(accumulate(1 if bracket == 91 else -1 for bracket in brackets), default=0) > limits.JSON_DEPTH:
            raise LimitError(f"The JSON is nested more than {limits.JSON_DEPTH} levels deep, which is the limit.")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
