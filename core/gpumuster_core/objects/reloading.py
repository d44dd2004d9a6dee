"""Gives a living instance another class."""

import inspect
from typing import Any

from gpumuster_core.errors import InvalidError


def check_class(instance: Any, new_class: type) -> None:
    """Only Python knows which layouts fit, so the instance gets the class for a moment."""
    old_class = type(instance)
    refusal = f"A {old_class.__name__} cannot become a {new_class.__name__}"
    if inspect.isabstract(new_class):
        raise InvalidError(f"{refusal}, which is abstract. Nothing has been changed.")
    try:
        set_class(instance, new_class)
    except TypeError as error:
        raise InvalidError(
            f"{refusal}: {error}. The two need the same __slots__ and built-in bases. Nothing has been changed."
        ) from None
    set_class(instance, old_class)


def set_class(instance: Any, new_class: type) -> None:
    """It goes past any `__setattr__`, such as that of a frozen dataclass."""
    vars(object)["__class__"].__set__(instance, new_class)
