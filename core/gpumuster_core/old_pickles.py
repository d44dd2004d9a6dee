"""Keeps the pickles of release 0.1 loading. They name classes by the modules that held them then.

A checkpoint with a handle beside the weights must still give its weights. tests/samples has one, which also shows when
a class below has renamed a field that such a pickle sets.
"""

import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# By old module and class: where that class is now.
_MOVED = {
    "arrays": {"Spec": "serialization.arrays:Spec"},
    "checkup": {"Finding": "diagnostics.checkup:Finding"},
    "diagnosis": {"Diagnosis": "diagnostics.diagnosis:Diagnosis", "Sighting": "diagnostics.diagnosis:StackDump"},
    "link": {
        "Access": "link.membership:Access",
        "NodeAccess": "link.membership:NodeAccess",
        "Link": "old_pickles:Link",
    },
    "names": {"TensorEntry": "coordination.names:TensorEntry", "ObjectEntry": "coordination.names:ObjectEntry"},
    "objects.calls": {"Target": "objects.caller:Target"},
    "rows.table": {"Table": "rows.client.table:Table"},
}


class Link:
    @staticmethod
    def to(access: Any) -> Any:
        """No group outlives an upgrade. Without its secret, a handle says so and dials nothing."""
        return import_module("gpumuster_core.link.pool").Link.to(replace(access, secret=""))


def find(old_module: str, name: str) -> Any:
    if name not in _MOVED[old_module]:
        raise AttributeError(f"module 'gpumuster_core.{old_module}' has no attribute {name!r}")
    module, _, new_name = _MOVED[old_module][name].partition(":")
    return getattr(import_module(f"gpumuster_core.{module}"), new_name)


def stand_in_for_old_modules() -> None:
    """`link` is a package now, and answers for itself."""
    for old_module in _MOVED.keys() - {"link"}:
        stand_in = ModuleType(f"gpumuster_core.{old_module}")
        vars(stand_in)["__getattr__"] = partial(find, old_module)
        sys.modules[stand_in.__name__] = stand_in
