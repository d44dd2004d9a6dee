"""The keys, shapes and dtypes of a collection of tensors, and the comparison of two such."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from gpumuster_core import text
from gpumuster_core.errors import MismatchError
from gpumuster_core.serialization.arrays import Spec

Key = TypeVar("Key")


@dataclass(frozen=True)
class Field:
    """One tensor of a nested collection. Its `key` has one name for each level."""

    key: tuple[str, ...]
    spec: Spec


def shown(key: tuple[str, ...]) -> object:
    """As users write it."""
    return key if len(key) > 1 else key[0]


def by_key(fields: Iterable[Field]) -> dict[object, Spec]:
    return {shown(field.key): field.spec for field in fields}


def require_same(
    given: Mapping[Key, Spec | None], subject: str, expected: Mapping[Key, Spec | None], other: str, advice: str = ""
) -> None:
    """`subject` names the given ones and `other` the expected ones. None stands for a value that is no tensor."""
    if given == expected:
        return
    faults = []
    missing, extra = [key for key in expected if key not in given], [key for key in given if key not in expected]
    if missing:
        faults.append(f"it lacks {text.some(map(repr, missing), 5)}")
    if extra:
        faults.append(f"it has {text.some(map(repr, extra), 5)} too")
    differing = [
        f"{key!r} is {given[key] or 'no tensor'} in place of {expected[key] or 'a value that is no tensor'}"
        for key in expected
        if key in given and given[key] != expected[key]
    ]
    if differing:
        faults.append(text.some(differing, 3))
    raise MismatchError(f"{subject} does not fit {other}: {'; '.join(faults)}. Nothing has changed.{advice}")
