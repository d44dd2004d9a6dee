"""All that the service has of one group, beside its place in the lifecycle."""

import asyncio
from dataclasses import replace

from gpumuster_core import limits, text
from gpumuster_core.diagnostics.diagnosis import Diagnosis
from gpumuster_core.errors import Error
from gpumuster_core.link.pool import Link
from gpumuster_core.models import GroupInfo
from gpumuster_service.groups.lifecycle.group import GroupLife
from gpumuster_service.groups.lifecycle.phases import Phase
from gpumuster_service.groups.logs import Logs
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.runs import Runs
from gpumuster_service.groups.spool import Spool
from gpumuster_service.groups.state import SavedGroup
from gpumuster_service.tasks import Changes, Threads

_TENSOR_THREADS = 64
_ADOPTION_SECONDS = 25

SAVE_USE_SECONDS = 60
"""The state file may be this much behind on when a group was last used."""


class Group:
    """`key` is that of the request which made it. `gone` and `leftover` come from the lifecycle's `Forget`.

    Its threads are its own, so that methods which block hold up neither other groups nor its own tensors.
    """

    def __init__(self, life: GroupLife, key: str | None, spool: Spool, first_line: int) -> None:
        self.id = life.id
        self.name = life.name
        self.life = life
        self.key = key
        self.owner = life.tenure.terms.owner
        self.saved_timeline = life.tenure.timeline
        self.ranks: Ranks | None = None
        self.logs = Logs(first_line)
        self.runs = Runs(life.id, life.name, spool)
        self.changes = Changes()
        self.gone: Error | None = None
        self.leftover: Error | None = None
        self.restarts: list[asyncio.Future[Error | None]] = []
        self.step: asyncio.Task[None] | None = None
        self.tensor_threads = Threads(_TENSOR_THREADS)
        self.call_threads = Threads(limits.REST_CALLS)

    @property
    def is_settled(self) -> bool:
        return self.life.state not in ("waiting", "starting")

    @property
    def gpu_count(self) -> float:
        """A part of a GPU counts as that part."""
        return self.ranks.gpu_count if self.ranks else 0

    @property
    def is_worth_saving(self) -> bool:
        """For its timeline alone. Never while ranks are being replaced, whose new names must not be saved early."""
        now, saved = self.life.tenure.timeline, self.saved_timeline
        has_news = now.preempted != saved.preempted or now.last_used > saved.last_used + SAVE_USE_SECONDS
        return has_news and self.life.phase in (Phase.IDLE, Phase.RUNNING)

    @property
    def link(self) -> Link:
        return self.started().link

    def started(self) -> Ranks:
        """The ranks, alive or not. Tensors can be used either way."""
        self.life.require_started()
        assert self.ranks
        return self.ranks

    async def await_adoption(self) -> bool:
        """Just after a restart of the service, it is not yet known which run the ranks are in. False if it stays so."""
        return await self.changes.until(lambda: self.life.phase is not Phase.ADOPTING, _ADOPTION_SECONDS)

    async def diagnose(self) -> Diagnosis:
        """Ranks that a run is not on look idle, so the report says that they will stay so."""
        diagnosis = await self.started().diagnose(self.life.health.dead)
        attempt = self.life.attempt.attempt if self.life.attempt else None
        absent = [rank for rank in self.life.health.ranks if attempt and not attempt.is_on(rank)]
        if not (attempt and attempt.ranks and absent):
            return diagnosis
        note = (
            f"The run of {attempt.name} is only on {text.numbered('rank', attempt.ranks)}. If it is waiting for "
            f"{text.numbered('rank', absent)}, that will never end: make the run on all ranks."
        )
        return replace(diagnosis, report=f"{note}\n\n{diagnosis.report}")

    def saved(self) -> SavedGroup:
        """Without its ranks."""
        life, tenure = self.life, self.life.tenure
        about = self.id, self.name, self.key, life.resources, life.ttl
        return SavedGroup(*about, terms=tenure.terms, timeline=tenure.timeline, gpus=self.gpu_count)

    def info(self, standing: tuple[int, str] | None, now: float) -> GroupInfo:
        life, terms, timeline = self.life, self.life.tenure.terms, self.life.tenure.timeline
        ranks = None if life.state == "waiting" else self.ranks
        places = tuple(ranks.places) if ranks else ()
        error = life.error if life.state == "failed" else None
        return GroupInfo(
            id=self.id,
            name=self.name,
            state=life.state,
            world_size=life.resources.ranks,
            ranks=places,
            gpus=tuple(sorted({gpu for rank in places for gpu in rank.gpus})),
            simulated=bool(ranks and ranks.simulated),
            backend=ranks.backend if ranks else None,
            ttl=life.ttl,
            place=standing[0] if standing else None,
            waiting_for=standing[1] if standing else None,
            error=error.to_problem() if error else None,
            asked_for=str(life.resources),
            owner=self.owner,
            created=timeline.created,
            last_used=now if life.running else timeline.last_used,
            running=life.running.name or None if life.running else None,
            priority=terms.priority,
            preemptible=terms.preemptible,
            preempted=timeline.preempted,
            idle_timeout=terms.idle_timeout,
            job=terms.job,
        )
