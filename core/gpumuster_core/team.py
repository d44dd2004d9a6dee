"""What the service tells its clients about those who share a cluster: its users, and what they have done."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class User:
    """Somebody who has a token.

    Attributes:
        name: Their name. The administrator's is "admin".
        max_gpus: The most GPUs that their groups may hold at once. None if there is no limit.
        max_priority: The highest priority that they may ask for. None for the administrator, who has no limit.
        gpus: How many GPUs their groups hold now. A part of a GPU counts as that part.

    Example:
        >>> cluster.whoami().name
        'admin'
    """

    name: str
    max_gpus: float | None = None
    max_priority: int | None = 0
    gpus: float = 0


Ending = Literal["succeeded", "failed", "cancelled", "released", "refused", "expired", "idle", "preempted", "lost"]
"""How a group or a run has ended. docs/sharing.md explains each."""


@dataclass(frozen=True)
class HistoryEntry:
    """A group or a run that has ended. Times are in seconds since 1970.

    Attributes:
        kind: "group" or "run".
        id: The id of the group or the run.
        name: The name of the group, or of the run's function or command.
        group: The name of the group, also for a run.
        group_id: The id of that group.
        owner: The user whose group it was.
        gpus: How many GPUs the group held. A part of a GPU counts as that part.
        created: When it was asked for.
        started: When the group got its GPUs, or the run began. None if it never did.
        ended: When it ended.
        gpu_hours: `gpus` times the hours from `started` to `ended`. A group's include those of its runs.
        outcome: For a run, "succeeded", "failed", "cancelled", "preempted" or "lost". A group may also be "released",
            "refused", "expired" or "idle".
        reason: Why it ended so. Empty for a run that succeeded.
        logs: The last lines that its ranks printed. Only the owner and the administrator get them.

    Example:
        >>> cluster.group(gpus=1, name="brief").close()
        >>> [(entry.kind, entry.outcome) for entry in cluster.history(group="brief")]
        [('group', 'released')]
    """

    kind: Literal["group", "run"]
    id: str
    name: str
    group: str
    group_id: str
    owner: str
    gpus: float
    created: float
    started: float | None
    ended: float
    gpu_hours: float
    outcome: Ending
    reason: str
    logs: str
