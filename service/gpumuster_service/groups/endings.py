"""What is remembered of groups and runs that have ended: their history, and the answer for whoever asks for them."""

import asyncio

from gpumuster_core import limits
from gpumuster_core.errors import CapacityError, Error, ForbiddenError, NotFoundError
from gpumuster_core.models import GroupInfo
from gpumuster_core.team import Ending, HistoryEntry
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle.tenure import ending_of_run
from gpumuster_service.groups.runs import RunRecord
from gpumuster_service.groups.state import SavedGroup
from gpumuster_service.team.history import History
from gpumuster_service.team.history_table import Query

_REMEMBERED = 1000  # Groups that are gone, so that a client that asks for one hears why.
_BRIEF_SECONDS = 1  # Requests that are refused sooner stay out of the history, or a client that polls would fill it.


class Endings:
    """`by_id` has the error for each group that has gone, and `by_name` the reason of the last with that name.

    A job may be over before its client hears of it. So `jobs_by_key` answers a request that is sent again, and
    `lingering` has the jobs that have just ended, by id, for those who follow their logs.
    """

    def __init__(self, history: History) -> None:
        self.by_id: dict[str, Error] = {}
        self.by_name: dict[str, str] = {}
        self.jobs_by_key: dict[str, GroupInfo] = {}
        self.lingering: dict[str, Group] = {}
        self._history = history

    async def recall(self) -> None:
        """Those that earlier services have ended."""
        for entry in reversed(await self._history.find(Query(_REMEMBERED, "group"))):
            self.remember(entry.id, entry.name, NotFoundError(entry.reason))

    def remember(self, id: str, name: str, why: Error) -> None:
        self.by_name.pop(name, None)
        self.by_id[id], self.by_name[name] = why, str(why)
        for remembered in (self.by_id, self.by_name, self.jobs_by_key):
            if len(remembered) > _REMEMBERED:
                del remembered[next(iter(remembered))]

    def remember_job(self, group: Group, now: float) -> None:
        if group.key and group.life.has_started:
            self.jobs_by_key[group.key] = group.info(None, now)
        self.lingering[group.id] = group
        asyncio.get_running_loop().call_later(limits.REPLY_SECONDS, self.lingering.pop, group.id, None)

    def record_group(self, group: Group, why: Error, ending: Ending, now: float) -> None:
        saved, timeline = group.saved(), group.life.tenure.timeline
        if ending != "refused" or saved.terms.job or now > timeline.created + _BRIEF_SECONDS:
            self._history.add(_group_entry(saved, now, ending, why, group.logs.tail()))

    def record_lost(self, saved: SavedGroup, why: Error, now: float) -> None:
        """One that the last service had saved. Nobody knows for how long it held its GPUs after it was last used."""
        ending: Ending = "refused" if isinstance(why, CapacityError | ForbiddenError) else "lost"
        self.remember(saved.id, saved.name, why)
        held_until = saved.timeline.last_used if saved.timeline else now
        self._history.add(_group_entry(saved, now, ending, why, "", held_until))

    def record_run(self, group: Group, run: RunRecord, error: Error | None, now: float) -> None:
        tenure = group.life.tenure
        self._history.add(
            HistoryEntry(
                kind="run",
                id=run.info.id,
                name=run.info.name,
                group=group.name,
                group_id=group.id,
                owner=tenure.terms.owner,
                gpus=group.gpu_count,
                created=tenure.timeline.created if run.info.id == tenure.terms.job else run.attempt.submitted,
                started=run.started,
                ended=now,
                gpu_hours=_gpu_hours(group.gpu_count, run.started, now),
                outcome="preempted" if error and tenure.timeline.preempted else ending_of_run(error),
                reason=_fitted(str(error or "")),
                logs=_fitted(group.logs.tail(run.lines_before, run.info.id)),
            )
        )


def _group_entry(
    group: SavedGroup, now: float, ending: Ending, why: Error, logs: str, held_until: float | None = None
) -> HistoryEntry:
    created, started = (group.timeline.created, group.timeline.started) if group.timeline else (now, None)
    return HistoryEntry(
        kind="group",
        id=group.id,
        name=group.name,
        group=group.name,
        group_id=group.id,
        owner=group.terms.owner,
        gpus=group.gpus,
        created=created,
        started=started,
        ended=now,
        gpu_hours=_gpu_hours(group.gpus, started, held_until or now),
        outcome=ending,
        reason=_fitted(str(why)),
        logs=_fitted(logs),
    )


def _gpu_hours(gpus: float, started: float | None, ended: float) -> float:
    return 0 if started is None else gpus * max(ended - started, 0) / 3600


def _fitted(words: str) -> str:
    """Within the limit, and as SQLite can store it. Of an error, both the first and the last lines matter."""
    encoded, half = words.encode(errors="backslashreplace"), limits.HISTORY_TEXT_BYTES // 2
    if len(encoded) > limits.HISTORY_TEXT_BYTES:
        encoded = b"\n...\n".join([encoded[: half - 5], encoded[-half:]])
    return encoded.decode(errors="ignore")
