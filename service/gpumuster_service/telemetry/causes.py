"""The causes by which failures are logged and counted."""

from typing import Literal

Cause = Literal[
    "raised",
    "timeout",
    "rank_died",
    "node_lost",
    "node_silent",
    "start_failed",
    "no_capacity",
    "lease_expired",
    "preempted",
    "gpu_faulty",
]
