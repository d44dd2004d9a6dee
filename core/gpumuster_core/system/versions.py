"""The versions that must be the same on every node."""

import platform
from importlib.metadata import version


def versions(*packages: str) -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in packages or ("ray", "gpumuster")}}
