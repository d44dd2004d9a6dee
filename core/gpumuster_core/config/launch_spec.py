"""What the SDK tells the supervisor that it starts, and what it hears back."""

from dataclasses import dataclass, field
from typing import Any

from gpumuster_core.models import ClusterInfo, Topology


@dataclass(frozen=True)
class LaunchSpec:
    """Serve, or with `join` add this machine to the cluster at that URL or in that connection file.

    A `private` server belongs to one script: it keeps no files, and logs nothing to the terminal.
    With `only_head`, Ray is started and the service is not.
    """

    settings: dict[str, Any]
    private: bool = False
    join: str | None = None
    join_wait: float = 0
    only_head: bool = False


@dataclass(frozen=True)
class Started:
    url: str
    token: str = field(repr=False)
    token_file: str | None = None
    topology: Topology | None = None
    about: ClusterInfo | None = None
