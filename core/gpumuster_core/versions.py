"""The versions that must be the same on every node."""

import platform
from importlib.metadata import version


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "ray": version("ray"), "gpumuster": version("gpumuster")}
