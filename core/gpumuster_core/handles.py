"""The one pickled form of a handle: a call of `load` with a version, a kind and plain values.

Handles end up in users' checkpoints, so this module's name, `load` and each version's fields stay for ever.
docs/formats.md lists the fields.
"""

from importlib import import_module
from typing import Any, Literal

from gpumuster_core.errors import VersionError

VERSION = 1

Kind = Literal["tensor", "object", "method", "weights", "replay"]
Fields = dict[str, Any]

# They are imported on demand, because a tensor's handle needs torch and an object's does not.
_MAKERS: dict[Kind, tuple[str, str]] = {
    "tensor": ("gpumuster_core.rows.tensor", "tensor_from_fields"),
    "object": ("gpumuster_core.objects.proxy", "object_from_fields"),
    "method": ("gpumuster_core.objects.proxy", "method_from_fields"),
    "weights": ("gpumuster_core.weights.handle", "weights_from_fields"),
    "replay": ("gpumuster.torchrl._buffer", "buffer_from_fields"),
}


def reduce(kind: Kind, fields: Fields) -> tuple[Any, ...]:
    """What a handle's `__reduce__` returns."""
    return load, (VERSION, kind, fields)


def load(version: int, kind: Kind, fields: Fields) -> Any:
    if version > VERSION:
        raise VersionError(f"This handle has format {version}, and this gpumuster reads up to {VERSION}. Upgrade it.")
    module, maker = _MAKERS[kind]
    return getattr(import_module(module), maker)(fields)
