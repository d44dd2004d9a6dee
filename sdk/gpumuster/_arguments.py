"""Puts the arguments of requests into JSON's types."""

import operator
from collections.abc import Iterable
from typing import Any

from gpumuster_core.errors import InvalidError


def plain(value: Any) -> Any:
    """It converts NumPy's numbers, and replaces each `Gpu` by its id."""
    value = value.tolist() if hasattr(value, "tolist") else getattr(value, "id", value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidError(f"{value!r:.80} is not a number, a name or a list of GPU ids.") from None


def group_request(gpus: Any, terms: dict[str, Any]) -> dict[str, Any]:
    body = {name: plain(value) for name, value in {"gpus": gpus, **terms}.items() if value is not None}
    for name in ("min_memory", "memory_per_rank"):
        size = body.get(name)
        if isinstance(size, float) and size.is_integer():
            body[name] = int(size)
    if body.get("wait") == float("inf"):
        body["wait"] = 10**9  # JSON has no infinity, and this is the most that the service accepts.
    return body
