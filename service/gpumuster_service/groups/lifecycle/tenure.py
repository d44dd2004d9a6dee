"""For how long a group may keep its GPUs, beside its lease: until it is idle, is preempted, or has done its job."""

import math
from dataclasses import replace

from gpumuster_core.errors import CancelledError, Error, NotFoundError
from gpumuster_core.team import Ending
from gpumuster_service.groups.lifecycle.context import Context
from gpumuster_service.groups.lifecycle.events import Timeline
from gpumuster_service.scheduler.booking import Booking, Terms
from gpumuster_workers.node.events import READING_SECONDS

_LAG_SECONDS = 1.5 * READING_SECONDS  # A node reports use only with its next reading.


def ending_of_run(error: Error | None) -> Ending:
    if error is None:
        return "succeeded"
    return "cancelled" if isinstance(error, CancelledError) else "failed"


class Tenure:
    def __init__(self, context: Context, name: str, terms: Terms, timeline: Timeline | None) -> None:
        self.terms = terms
        self.timeline = timeline or Timeline(context.now, context.now)
        self._context = context
        self._name = name
        self._idle_since: float | None = None  # None while it has work, or is starting or recovering.
        self._taken_over = context.now if self.timeline.started else -math.inf

    @property
    def deadline(self) -> float:
        return min(self._idle_end, self._grace_end)

    @property
    def _idle_end(self) -> float:
        if self.terms.idle_timeout is None or self._idle_since is None:
            return math.inf
        return self._idle_since + self.terms.idle_timeout + _LAG_SECONDS

    @property
    def _grace_end(self) -> float:
        return self.timeline.grace_end if self.timeline.preempted else math.inf

    def note_start(self) -> None:
        self.timeline = replace(self.timeline, started=self._context.now)

    def note_use(self) -> None:
        self.timeline = replace(self.timeline, last_used=self._context.now)
        if self._idle_since is not None:
            self._idle_since = self._context.now

    def note_end_of_run(self) -> None:
        """A new service asks the ranks how their last run has ended, which may have been long ago."""
        if self._context.now > self._taken_over + _LAG_SECONDS:
            self.note_use()

    def note_work(self, *, has_work: bool) -> None:
        if has_work or self._idle_since is None:
            self._idle_since = None if has_work else self._context.now

    def preempt(self, by: Booking) -> str:
        """Returns the reason."""
        reason = (
            f"Group {self._name!r}, of priority {self.terms.priority}, was preempted for group {by.name!r} of "
            f"{by.terms.owner!r}, which has priority {by.terms.priority}."
        )
        grace_end = self._context.now + self._context.timeouts.preempt_grace
        self.timeline = replace(self.timeline, preempted=reason, grace_end=grace_end)
        return reason

    def overdue(self) -> tuple[Error, Ending] | None:
        """Why the group has to go now, if it has to."""
        if self._grace_end <= self._context.now:
            return NotFoundError(self.timeline.preempted), "preempted"
        if self._idle_end <= self._context.now:
            unused = f"had not been used for {self.terms.idle_timeout:g} s, which is its idle_timeout"
            return NotFoundError(f"Group {self._name!r} was released because it {unused}."), "idle"
        return None

    def after_job(self, error: Error | None) -> tuple[Error, Ending]:
        ending = ending_of_run(error)
        how = {"succeeded": "succeeded.", "cancelled": "was cancelled.", "failed": f"failed. {error}"}[ending]
        return NotFoundError(f"Group {self._name!r} was released because its command {how}"), ending
