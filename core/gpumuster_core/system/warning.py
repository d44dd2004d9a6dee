"""Warnings that are shown at the line of the user's program."""

import sys
import warnings
from types import FrameType

# They stand between a program and a warning. Python shows a warning once for each line, so it must not be theirs.
_LIBRARIES = frozenset(
    [
        "gpumuster",
        "gpumuster_core",
        "gpumuster_workers",
        "torch",
        "numpy",
        "copy",
        "copyreg",
        "pickle",
        "cloudpickle",
        "dill",
    ]
)


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and module_of(frame).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
