"""The life of one group: it is queued, started, given runs, recovered after failures, and released."""

import math
from collections.abc import Sequence, Set

from gpumuster_core import text
from gpumuster_core.errors import (
    CancelledError,
    CapacityError,
    DeadlineError,
    Error,
    InvalidError,
    NotFoundError,
    RankError,
    StateError,
    UnavailableError,
)
from gpumuster_core.models import GroupState, Rank
from gpumuster_core.team import Ending
from gpumuster_service.groups.lifecycle import events, instructions
from gpumuster_service.groups.lifecycle.attempt import INSPECT_SECONDS, RunAttempt, Stage
from gpumuster_service.groups.lifecycle.context import Context, Health, Wait
from gpumuster_service.groups.lifecycle.phases import Phase, Recovery
from gpumuster_service.groups.lifecycle.run_queue import RunQueue
from gpumuster_service.groups.lifecycle.tenure import Tenure
from gpumuster_service.scheduler.booking import Booking
from gpumuster_service.telemetry.causes import Cause
from gpumuster_workers.jobs import Attempt

_RESERVATIONS = 8  # Tries at GPUs that other Ray jobs turn out to hold, for a request that may not wait any longer.
_KILL_SECONDS = 35  # A node gives killed processes 30 s to let go of their GPUs.


class GroupLife:
    def __init__(self, context: Context, origin: events.GroupRequested | events.GroupAdopted) -> None:
        self.id = origin.group
        self.name = origin.name
        self.resources = origin.resources
        self.ttl = origin.ttl
        self.tenure = Tenure(context, self.name, origin.terms, origin.timeline)
        self.phase = Phase.QUEUED
        self.has_started = False
        self.health = Health(context)
        self.queue = RunQueue(context, self.id, origin.terms.job)
        for run in origin.runs:
            self.queue.add(run)
        self.attempt: RunAttempt | None = None
        self._context = context
        self._wait = Wait(context, self.id)
        self._failure: Error | None = None
        self._recovery: Recovery | None = None
        self._restart: set[int] | None = None  # The ranks that clients who wait for a restart have chosen.
        self._changing: tuple[int, ...] = ()  # The ranks that are being ended or started.
        self._unanswered_nodes: set[int] = set()
        self._denials = 0
        self._began = 0.0
        self._why_released = Error()

    @property
    def error(self) -> Error | None:
        """Why the group takes no runs. A silent node's error passes when the node answers again."""
        silent = self.health.silent_nodes
        return self._failure or (self.health.silence_error(silent) if silent and self.has_started else None)

    @property
    def state(self) -> GroupState:
        """The phase as users are told it. A request that has met another Ray job waits until it has its GPUs."""
        if self.phase in (Phase.RELEASING, Phase.GONE):
            return "releasing"
        if self.has_started:
            return "failed" if self.error else "ready"
        return (
            "waiting" if self.phase is Phase.QUEUED or (self.phase is Phase.RESERVING and self._denials) else "starting"
        )

    @property
    def is_free(self) -> bool:
        """Whether a run would start at once."""
        return self.phase is Phase.IDLE and not self._context.is_stopping

    @property
    def deadline(self) -> float:
        """When the group next has to be told that time has passed."""
        tenure = math.inf if self.state == "releasing" else self.tenure.deadline
        if self.phase is Phase.ADOPTING:  # Which of the runs have ended in time is not known yet.
            return min(tenure, self.health.stop_deadline(self.health.ranks))
        return min(tenure, self._wait.deadline, self.queue.deadline, self.health.stop_deadline(self._awaited_ranks()))

    @property
    def running(self) -> Attempt | None:
        return self.attempt.attempt if self.attempt and self.phase is Phase.RUNNING else None

    def require_started(self) -> None:
        """Its ranks may be dead. Tensors can be used either way."""
        if self.state == "releasing":
            raise NotFoundError(f"Group {self.name!r} is being released.")
        if not self.has_started:
            raise StateError(f"Group {self.name!r} is still {self.state}. Wait until it is ready.")

    def require_working(self) -> None:
        self.require_started()
        refusal = self._refusal()
        if refusal:
            raise refusal

    def handle(self, event: events.GroupEvent) -> None:
        match event:
            case events.RunCancelled() if self.phase is Phase.ADOPTING:
                raise StateError(f"The service is still taking over group {self.name!r}. Try again in a moment.")
            case events.RunSubmitted(run=run):
                self.require_working()
                self.queue.require_room(self.name)
                self.queue.add(run)
            case events.RunCancelled(run=id, why=why):
                self._cancel(id, why)
            case events.RestartRequested(ranks=ranks):
                self._ask_for_restart(ranks)
            case events.ReleaseRequested(why=why):
                is_cut_short = self.tenure.terms.job or not self.has_started
                self.release(why, "cancelled" if is_cut_short else "released")
            case events.GroupUsed():
                self.tenure.note_use()
            case events.StepEvent(step=number) if number == self._wait.number:
                self._end_step(event)
            case events.RankFinished() if self.attempt and self.attempt.attempt.id == event.attempt:
                self.attempt.note_outcome(event.rank, event.outcome)
            case events.RankDied() if event.rank in self.health.ranks:
                self.health.note_death(event.rank, event.what, event.exit_code)
            case events.RankStopped(rank=rank, stopped=True) if rank not in self.health.dead:
                self.health.stopped.setdefault(rank, self._context.now)
            case events.RankStopped(rank=rank):
                self.health.stopped.pop(rank, None)

    def start(self, places: tuple[Rank, ...]) -> None:
        """The scheduler has chosen its GPUs."""
        self.health = Health(self._context, places)
        self._began = self._context.now
        self._context.ledger.renew(self.id, self._began, waiting=1)  # A slow start does not use up the lease.
        self._begin(Phase.RESERVING, instructions.Reserve(places), self._context.timeouts.start)

    def adopt(self, places: tuple[Rank, ...]) -> None:
        self.health, self.has_started = Health(self._context, places), True
        if self.tenure.timeline.started is None:  # An older service did not save it.
            self.tenure.note_start()
        if self.tenure.timeline.preempted:  # The last service may not have got as far as telling the ranks.
            self._context.ledger.note_leaving(self.id, is_preempted=True)
            self._context.emit(instructions.AnnouncePreemption(self.id))
        # The user's code can keep a rank from answering for any time. One that is stopped or dead ends the wait.
        self._begin(Phase.ADOPTING, instructions.FindAttempts(), math.inf)

    def lose_node(self, node: int) -> None:
        for place in self.health.places:
            if place.node == node:
                self.health.lost_nodes.add(node)
                self.health.note_death(place.rank, f"was lost with its node, node {node}")

    def leave_job_to_next_service(self) -> None:
        """One that is starting is still saved as a request. The service ends its ranks with all else that it drops."""
        if self.tenure.terms.job and self.state in ("waiting", "starting"):
            self._begin(Phase.QUEUED, None, math.inf)

    def preempt(self, by: Booking) -> None:
        """One that has not started has nothing to save, and goes at once."""
        self._context.emit(instructions.Note(self.id, self.tenure.preempt(by), "preempted"))
        if self.has_started:
            self._context.emit(instructions.AnnouncePreemption(self.id))
        else:
            self.release(None, "preempted")

    def note_time(self) -> None:
        now, overdue = self._context.now, self.tenure.overdue()
        if overdue:
            self.release(*overdue)
        if self.phase is not Phase.ADOPTING:
            for id, error in self.queue.take_overdue(self._running).items():
                self._cancel(id, error)
        awaited = self._awaited_ranks()
        if self.health.stop_deadline(awaited) <= now:
            if self.attempt and self._running:
                self._cancel(self._running, self.health.stop_error(awaited))
            else:
                self._give_up(self.health.stop_error(awaited))
        if self._wait.deadline <= now:
            self._end_step(None)

    def release(self, why: Error | None, ending: Ending) -> None:
        if self.state == "releasing":
            return
        preempted = self.tenure.timeline.preempted
        if preempted:  # Whatever ends it now is a consequence.
            why = NotFoundError(preempted) if self.has_started else CancelledError(preempted)
            ending = "preempted"
        cancelled = CancelledError(f"The request for group {self.name!r} was cancelled.")
        released = NotFoundError(f"Group {self.name!r} has been released.")
        self._why_released = why or (released if self.has_started else cancelled)
        self.attempt = None
        cause = f". {why}" if why else f" because group {self.name!r} was released."
        self.queue.end_all(CancelledError(f"The run was cancelled{cause}"))
        self._answer_restart(released)
        self._context.ledger.note_leaving(self.id)
        self._context.emit(instructions.RecordEnd(self.id, self._why_released, ending))
        self._context.emit(instructions.Save(self.id))
        if self.phase in (Phase.QUEUED, Phase.RESERVING):
            self._vanish(None)
        else:
            self._end_ranks(Phase.RELEASING, None)

    def settle(self) -> None:
        """After every event: go on for as long as nothing has to be waited for."""
        before = None
        while before != self._progress():
            before = self._progress()
            self._advance()
        self.tenure.note_work(has_work=self.phase is not Phase.IDLE or bool(self.queue.runs))

    def _progress(self) -> tuple[object, ...]:
        return self.phase, self._wait.number, self.queue.is_job_over

    def _advance(self) -> None:
        if self.queue.is_job_over and self.phase is not Phase.ADOPTING:
            self.release(*self.tenure.after_job(self.queue.job_error))
        health, attempt = self.health, self.attempt
        if attempt:
            attempt.patient_until = self.tenure.timeline.grace_end  # One rank may be saving while the others have left.
            for rank in attempt.busy & health.dead.keys():
                attempt.note_outcome(rank, health.dead[rank])
        match self.phase:
            case Phase.IDLE:
                self._take_next()
            case Phase.RUNNING if attempt and attempt.stage is Stage.OVER:
                self._end_attempt(attempt)
            case Phase.DRAINING if attempt and attempt.busy <= (self._restart or set()):
                self._end_step(None)
            case Phase.ENDING | Phase.RELEASING if self._unanswered_nodes <= health.lost_nodes | health.silent_nodes:
                self._end_step(None)
            case Phase.RESERVING | Phase.STARTING | Phase.FORMING | Phase.ADOPTING:
                needs_nodes = self.phase is not Phase.FORMING
                death = health.death_error()
                if death and (self.phase is not Phase.ADOPTING or len(health.dead) == len(health.ranks)):
                    self._give_up(death)
                elif needs_nodes and health.silent_nodes:
                    self._give_up(health.silence_error(health.silent_nodes))

    def _end_step(self, event: events.StepEvent | None) -> None:
        """With None, there is nothing more to wait for, or the deadline has come."""
        match self.phase, event:
            case Phase.RUNNING, _ if self.attempt:
                self.attempt.go_on(event)
            case Phase.DRAINING, None:
                self._after_draining()
            case Phase.CHECKING, _:
                self._after_checking(set(event.faults) if isinstance(event, events.Inspected) else set())
            case Phase.ENDING | Phase.RELEASING, events.NodeAnswered(node=node):
                self._unanswered_nodes.discard(node)
            case Phase.ENDING | Phase.RELEASING, _:
                self._after_ending()
            case Phase.RESERVING, events.ReservationDenied():
                self._requeue()
            case Phase.RESERVING, events.StepDone():
                self.tenure.note_start()
                self._start_ranks(self.health.ranks)
            case Phase.STARTING, events.StepDone():
                self._changing = ()
                self._begin(Phase.FORMING, instructions.Form(), self._time_left_to_start())
            case Phase.FORMING, events.StepDone():
                self._become_ready()
            case Phase.ADOPTING, events.AttemptsFound(attempts=attempts):
                self._resume(attempts)
            case _, events.StepFailed(error=error):
                self._give_up(error)
            case _, None:
                self._give_up(self._overdue())

    # Starting

    def _begin(self, phase: Phase, step: instructions.Step | None, seconds: float) -> None:
        self.phase = phase
        self._wait.begin(step, seconds)

    def _time_left_to_start(self) -> float:
        return self._began + self._context.timeouts.start - self._context.now

    def _requeue(self) -> None:
        booking = self._context.ledger.bookings[self.id]
        self._denials += 1
        if self._denials >= _RESERVATIONS and self._context.now > booking.asked + booking.wait:
            detail = f"Asked for {self.resources}, but other Ray jobs hold them. Pass wait=SECONDS to queue."
            self._give_up(CapacityError(detail))
            return
        self._begin(Phase.QUEUED, None, math.inf)
        self.health = Health(self._context)
        self._context.emit(instructions.GiveBack(self.id))
        self._context.ledger.renew(self.id, self._context.now, waiting=-1)
        self._context.ledger.requeue(self.id)

    def _start_ranks(self, ranks: tuple[int, ...]) -> None:
        self._changing = ranks
        for rank in ranks:
            if self.health.places[rank].node not in self.health.lost_nodes:
                self.health.dead.pop(rank, None)
        self._begin(Phase.STARTING, instructions.StartRanks(ranks, not self.has_started), self._time_left_to_start())

    def _become_ready(self) -> None:
        context = self._context
        if not self.has_started:
            waited = self._began - context.ledger.bookings[self.id].asked
            context.ledger.renew(self.id, context.now, waiting=-1)
            context.emit(instructions.NoteReady(self.id, waited, context.now - self._began))
            self.tenure.note_use()
            self.queue.start_job()
        context.emit(instructions.Save(self.id))
        self.has_started, self._failure, self._recovery = True, None, None
        self._begin(Phase.IDLE, None, math.inf)
        self._answer_restart(None)

    def _overdue(self) -> Error:
        timeouts = self._context.timeouts
        if self.phase is Phase.FORMING:
            what = f"The ranks did not form their process group within {timeouts.start:g} s."
            what += " Can the nodes reach each other?"
        elif self.has_started:
            what = f"{text.numbered('Rank', self._changing)} did not start within {timeouts.start:g} s."
        else:
            what = f"Group {self.name!r} did not start within {timeouts.start:g} s."
        return DeadlineError(f"{what} GPUMUSTER_START_TIMEOUT sets that time.")

    def _give_up(self, error: Error) -> None:
        """A start, a recovery or an adoption has failed."""
        if not self.has_started:
            self._context.emit(instructions.Note(self.id, error, "start_failed"))
            self.release(error, "refused" if isinstance(error, CapacityError) else "failed")
        elif self.phase is Phase.FORMING and self._recovery and not self._recovery.first_error:
            self._recovery.first_error = error  # A rank that cannot abort NCCL finds that out only while it forms.
            self._check()
        else:
            self._fail(error)

    # Runs

    @property
    def _running(self) -> str | None:
        return self.running.run if self.running else None

    def _awaited_ranks(self) -> Sequence[int] | Set[int]:
        """Those whose being stopped would hold the group up for ever, or until `start_timeout`."""
        if self.attempt and self.attempt.stage is Stage.EXECUTING:
            return self.attempt.busy
        return self.health.ranks if self.phase in (Phase.STARTING, Phase.FORMING, Phase.ADOPTING) else ()

    def _refusal(self) -> Error | None:
        error = self.error
        if error is None:
            return None
        if self.health.lost_nodes:
            remedy = "Release it and make a new one."
        else:
            remedy = "Restart it to go on." if self._failure else "It goes on when that server does."
        return Error.from_problem(error.to_problem() | {"detail": f"Group {self.name!r} has failed. {error} {remedy}"})

    def _take_next(self) -> None:
        self._note_deaths()
        refusal, run = self._refusal(), self.queue.first
        if self._restart is not None:
            self._recover(set(), revives=True)
        elif refusal:
            self.queue.end_all(refusal)
        elif run and not self._context.is_stopping:
            self.phase, self.attempt = Phase.RUNNING, RunAttempt(run.attempt, self._wait, self.health)

    def _resume(self, attempts: Sequence[Attempt]) -> None:
        newest = self.queue.take_over(attempts, self.health.ranks)
        self.phase, self.attempt = Phase.RUNNING, RunAttempt(newest, self._wait, self.health, resumed=True)

    def _cancel(self, id: str, why: Error) -> None:
        if self.attempt and id == self._running:
            self.queue.forbid_retries(id)
            self.attempt.stop(why)
        elif id in self.queue.runs:
            self.queue.end(id, why)

    def _end_attempt(self, attempt: RunAttempt) -> None:
        run, error, health = self.queue.runs[attempt.attempt.run], attempt.error, self.health
        self.tenure.note_end_of_run()
        preempted = self.tenure.timeline.preempted
        if error and preempted:
            error = Error.from_problem(error.to_problem() | {"detail": f"{error}\n\n{preempted}"})
        if isinstance(error, RankError) and run.retries and health.dead and not (health.lost_nodes or preempted):
            self.queue.prepare_retry(run.id)
            self._recovery = Recovery(revives=True)
        else:
            self._note_deaths()
            if isinstance(error, RankError | DeadlineError) and not health.dead:
                cause: Cause = "raised" if isinstance(error, RankError) else "timeout"
                self._context.emit(instructions.Note(self.id, error, cause))
            self.queue.end(run.id, error, attempt.exit_codes)
        if attempt.spoils_process_group:
            self._begin(Phase.DRAINING, None, self._context.timeouts.grace)
        else:
            self.attempt = None
            self._begin(Phase.IDLE, None, math.inf)

    # Recovering

    def _note_deaths(self) -> None:
        death = None if self._failure else self.health.death_error()
        if death:
            self._failure = death
            self._context.emit(instructions.Note(self.id, death, "rank_died"))

    def _after_draining(self) -> None:
        assert self.attempt
        busy, self.attempt = self.attempt.busy, None
        revives = self._recovery is not None or self._restart is not None
        if revives or not self.health.dead:
            self._recover(busy, revives=revives)
            return
        self._note_deaths()
        for rank in busy:
            self.health.note_death(rank, "did not come free after another rank had died, and was ended")
        if busy:
            self._end_ranks(Phase.ENDING, tuple(sorted(busy)))
        else:
            self._begin(Phase.IDLE, None, math.inf)

    def _ask_for_restart(self, chosen: Set[int]) -> None:
        """It comes before the runs in the queue, and does not wait for a recovery that a chosen rank holds up."""
        self.require_started()
        unknown = chosen - set(self.health.ranks)
        if unknown:
            raise InvalidError(f"Group {self.name!r} has no {text.numbered('rank', unknown)}.")
        self._restart = {*(self._restart or ()), *chosen}
        if self.phase is Phase.ADOPTING:  # Whatever the ranks are in has to be ended, without knowing what it is.
            self.queue.end_all(CancelledError("The run was cancelled because its group was restarted."))
            self._resume([Attempt("(unknown)")])
        if self._running:
            self._cancel(self._running, CancelledError("The run was cancelled because its group was restarted."))
        elif self._recovery and self.phase is not Phase.DRAINING:
            is_covered = self._recovery.revives and chosen <= self._recovery.replace and not self._recovery.first_error
            if not is_covered:
                self._recover(set(self._changing), revives=True)

    def _recover(self, replace: set[int], *, revives: bool) -> None:
        if self.phase is Phase.CHECKING and self._recovery and not self._recovery.first_error:
            replace = replace | self._recovery.replace
        self._recovery = Recovery(replace | (self._restart or set()), revives)
        self._check()

    def _check(self) -> None:
        living = tuple(rank for rank in self.health.ranks if rank not in self.health.dead)
        self._begin(Phase.CHECKING, instructions.Inspect(living), INSPECT_SECONDS)

    def _after_checking(self, faulty: set[int]) -> None:
        health, recovery = self.health, self._recovery
        assert recovery
        if recovery.first_error:
            recovery.replace = set()
        recovery.replace |= faulty
        if health.lost_nodes and self._restart is not None:
            lost = health.name_nodes(health.lost_nodes)
            self._answer_restart(StateError(f"Group {self.name!r} has lost {lost}. Release it and make a new one."))
        death = health.death_error()
        if death and (health.lost_nodes or recovery.first_error or not recovery.revives):
            self._fail(death)
        elif recovery.first_error and not faulty:
            self._fail(recovery.first_error)
        else:
            recovery.replace |= health.dead.keys()
            self._replace(tuple(sorted(recovery.replace)))

    def _replace(self, ranks: tuple[int, ...]) -> None:
        """New processes on the same GPUs. The node servers keep the shards meanwhile."""
        if not ranks:
            self._began = self._context.now
            self._begin(Phase.FORMING, instructions.Form(), self._time_left_to_start())
            return
        self._context.emit(instructions.Note(self.id, f"Replacing {text.numbered('rank', ranks)}."))
        for rank in ranks:
            self.health.note_death(rank, "was being replaced")
        self._end_ranks(Phase.ENDING, ranks)

    def _fail(self, error: Error) -> None:
        """Ranks that were to be replaced count as dead, so that the next restart replaces them."""
        planned = (
            self._recovery.replace
            if self._recovery and self.phase is Phase.CHECKING and not self._recovery.first_error
            else ()
        )
        for rank in (*self._changing, *planned):
            self.health.note_death(rank, "could not be replaced")
        if not self._failure:
            self._context.emit(instructions.Note(self.id, error, "rank_died" if self.health.dead else "start_failed"))
        self._failure, self._recovery, self._changing = error, None, ()
        self._context.emit(instructions.Save(self.id))
        self._begin(Phase.IDLE, None, math.inf)
        self._answer_restart(self._refusal())

    def _answer_restart(self, error: Error | None) -> None:
        if self._restart is not None:
            self._restart = None
            self._context.emit(instructions.EndRestart(self.id, error))

    # Ending ranks

    def _end_ranks(self, phase: Phase, ranks: tuple[int, ...] | None) -> None:
        self._changing = self.health.ranks if ranks is None else ranks
        self._unanswered_nodes = self.health.nodes
        self._begin(phase, instructions.EndRanks(ranks), self._context.timeouts.silence + _KILL_SECONDS)

    def _after_ending(self) -> None:
        unanswered = self._unanswered_nodes - self.health.lost_nodes
        silence = self.health.silence_error(unanswered) if unanswered else None
        self._context.emit(instructions.KillActors(self.id, self._changing))
        if self.phase is Phase.RELEASING:
            rest = (
                f"Group {self.name!r} has been released, but its memory there is freed only when that server goes on."
            )
            self._vanish(silence and UnavailableError(f"{silence} {rest}"))
        elif self._recovery is None:
            self._changing = ()
            self._begin(Phase.IDLE, None, math.inf)
        elif silence:
            self._fail(silence)
        else:
            self._began = self._context.now
            self._start_ranks(self._changing)

    def _vanish(self, leftover: Error | None) -> None:
        self._begin(Phase.GONE, None, math.inf)
        self._context.emit(instructions.GiveBack(self.id))
        self._context.ledger.release(self.id)
        self._context.emit(instructions.Forget(self.id, self._why_released, leftover))
