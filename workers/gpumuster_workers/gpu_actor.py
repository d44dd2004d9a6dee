"""The Ray actor in a slot. It waits with torch imported and CUDA untouched, then serves one group as one rank."""

import gc
import importlib
import os
from typing import TYPE_CHECKING

import ray

from gpumuster_workers.jobs import Assignment, Job, Meeting, Outcome, Turn

if TYPE_CHECKING:
    from gpumuster_workers.rank import RankProcess


class GpuActor:
    _rank: "RankProcess"

    def gpu_ids(self) -> list[str]:
        """Which GPU Ray gave this slot."""
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def warm(self) -> None:
        # Collections during the import only walk what will live for ever, and take a fifth of its time.
        gc.disable()
        try:
            importlib.import_module("gpumuster_workers.rank")
        finally:
            gc.freeze()
            gc.enable()

    def join(self, assignment: Assignment) -> int:
        from gpumuster_workers.rank import RankProcess

        self._rank = RankProcess(assignment)
        return os.getpid()

    def open_meeting(self, for_command: bool) -> Meeting:
        return self._rank.open_meeting(for_command=for_command)

    def form(self, meeting: Meeting, timeout: float) -> None:
        self._rank.form(meeting, timeout)

    def execute(self, turn: Turn, job: Job) -> Outcome:
        return self._rank.execute(turn, job)

    def outcome_of(self, turn: str) -> Outcome:
        return self._rank.outcome_of(turn)
