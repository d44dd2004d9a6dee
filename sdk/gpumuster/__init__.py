"""Find every GPU in a cluster, take some as a torch process group, and use them like one machine.

>>> import gpumuster as gm
>>> with gm.local(nodes=2, gpus_per_node=4) as cluster, cluster.group(gpus=8) as group:
...     group.run(lambda: gm.here().rank)
[0, 1, 2, 3, 4, 5, 6, 7]
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpumuster_core.diagnostics.diagnosis import Diagnosis
from gpumuster_core.errors import (
    AuthError,
    BadIndexError,
    CancelledError,
    CapacityError,
    DeadlineError,
    Error,
    FileError,
    ForbiddenError,
    InvalidError,
    LimitError,
    MismatchError,
    NameTakenError,
    NotFoundError,
    RankError,
    StateError,
    UnavailableError,
    VersionError,
)
from gpumuster_core.models import Gpu, GroupInfo, LogLine, Node, Proposal, Rank, RunInfo, Shard, Topology
from gpumuster_core.team import HistoryEntry, User

if TYPE_CHECKING:
    from gpumuster import nn as nn
    from gpumuster import optim as optim
    from gpumuster import pyg as pyg
    from gpumuster import torchrl as torchrl
    from gpumuster._cluster import Cluster, connect, local
    from gpumuster._group import Group
    from gpumuster._handles import apply, drop, fetch, owner, reload, respawn
    from gpumuster._run import Run
    from gpumuster_core.diagnostics.checkup import Finding
    from gpumuster_core.objects.proxy import SharedObject, Spawn
    from gpumuster_core.rows.tensor import ShardedTensor
    from gpumuster_core.weights.handle import Weights
    from gpumuster_workers.attach.job import attach
    from gpumuster_workers.rank.here import Here, here

# These are imported on first use, because torch takes seconds and the HTTP client a tenth of one.
_LAZY = {
    "gpumuster._cluster": ("Cluster", "connect", "local"),
    "gpumuster._group": ("Group",),
    "gpumuster._handles": ("apply", "drop", "fetch", "owner", "reload", "respawn"),
    "gpumuster._run": ("Run",),
    "gpumuster_core.diagnostics.checkup": ("Finding",),
    "gpumuster_core.objects.proxy": ("SharedObject", "Spawn"),
    "gpumuster_workers.attach.job": ("attach",),
    "gpumuster_core.rows.tensor": ("ShardedTensor",),
    "gpumuster_core.weights.handle": ("Weights",),
    "gpumuster_workers.rank.here": ("Here", "here"),
}

_OPTIONAL_PARTS = ("nn", "optim", "pyg", "torchrl")  # `import *` must not load them, or hide torch's `nn` and `optim`.

__all__ = [
    "AuthError",
    "BadIndexError",
    "CancelledError",
    "CapacityError",
    "Cluster",
    "DeadlineError",
    "Diagnosis",
    "Error",
    "FileError",
    "Finding",
    "ForbiddenError",
    "Gpu",
    "Group",
    "GroupInfo",
    "Here",
    "HistoryEntry",
    "InvalidError",
    "LimitError",
    "LogLine",
    "MismatchError",
    "NameTakenError",
    "Node",
    "NotFoundError",
    "Proposal",
    "Rank",
    "RankError",
    "Run",
    "RunInfo",
    "Shard",
    "ShardedTensor",
    "SharedObject",
    "Spawn",
    "StateError",
    "Topology",
    "UnavailableError",
    "User",
    "VersionError",
    "Weights",
    "apply",
    "attach",
    "connect",
    "drop",
    "fetch",
    "here",
    "local",
    "owner",
    "reload",
    "respawn",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("gpumuster")
        if name in _OPTIONAL_PARTS:
            return import_module(f"gpumuster.{name}")
        for module, names in _LAZY.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module 'gpumuster' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext gpumuster`, which gives a notebook the `%%ranks` cell magic."""
    import_module("gpumuster._notebook.magic").register(shell)


def __dir__() -> list[str]:
    return __all__
