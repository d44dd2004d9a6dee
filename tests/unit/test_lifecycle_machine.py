"""Any order of requests, replies, deaths, stops, drains, changes of users and restarts of the service, fed to the
lifecycle with no cluster.

The test stands in for the controller. It keeps its own books from the instructions alone, and checks the lifecycle's
against them.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

from hypothesis import event as note_coverage
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpumuster_core.errors import CancelledError, Error
from gpumuster_core.team import User
from gpumuster_service.groups.lifecycle import events, instructions
from gpumuster_service.groups.lifecycle.all_groups import Lifecycle
from gpumuster_service.groups.lifecycle.attempt import Stage
from gpumuster_service.groups.lifecycle.context import Timeouts
from gpumuster_service.groups.lifecycle.phases import Phase
from gpumuster_service.scheduler.booking import Terms
from gpumuster_service.scheduler.maintenance import with_drains
from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.request import WHOLE, resource_request
from gpumuster_workers.jobs import Attempt, Failure, Outcome
from unit.made_up import cluster, repeatable

NODES = cluster(2, 2)
TIMEOUTS = Timeouts(start=300, grace=10, silence=30, preempt_grace=20)
OUTCOMES = [Outcome(silent=True), Outcome(), Outcome(Failure("raised ValueError")), Outcome(intact=False)]
TERMS = [{"gpus": 1}, {"gpus": 2}, {"gpus": 2, "strategy": "spread"}, {"gpus": 4}, {"ranks": 2, "gpus_per_rank": 0.5}]
REFUSABLE = (events.GroupRequested, events.RunSubmitted, events.RunCancelled, events.RestartRequested)
choices = st.integers(0, 11)
claims = st.builds(
    Terms,
    owner=st.sampled_from(["admin", "ada", "ada", "bob"]),
    priority=st.sampled_from([0, 0, 1, 2]),
    preemptible=st.booleans(),
    idle_timeout=st.sampled_from([None, None, 50]),
    job=st.sampled_from([None, None, None, "job"]),
)


@dataclass(eq=False)
class Books:
    """One group as the controller and the ranks know it. `saved` is what the state file has."""

    resources: object
    ttl: object
    terms: Terms
    places: tuple = ()
    step: object = None
    number: int = 0
    busy: dict = field(default_factory=dict)
    last_attempt: Attempt = field(default_factory=lambda: Attempt(""))
    unended: dict = field(default_factory=dict)
    restarting: bool = False
    saved: bool = False
    has_unsaved_ranks: bool = False
    timeline: object = None
    used: float = 0
    warned: float | None = None
    has_ended: bool = False
    has_preempted: bool = False

    @property
    def gpus(self):
        return self.resources.ranks * self.resources.share / WHOLE


class Service(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.ids, self.timers = 0.0, count(), {}
        self.lifecycle, self.nodes, self.silent = Lifecycle(TIMEOUTS), NODES, frozenset()
        self.groups, self.sent, self.old_events = {}, set(), []
        self.users, self.drains = {"ada": User("ada", 2, 2), "bob": User("bob", None, 1)}, {}
        self.tell_cluster()

    def tell_cluster(self):
        self.send(events.ClusterChanged(with_drains(self.nodes, self.drains), {}, frozenset(), self.silent))
        self.send(events.UsersChanged(self.users))

    def send(self, event, accepted=lambda: None):
        try:
            todo = self.lifecycle.handle(event, self.now)
        except Error:
            assert isinstance(event, REFUSABLE)
            return
        accepted()
        for id, booking in self.lifecycle.ledger.queue.items():
            self.groups[id].has_preempted |= booking.promise is not None
        self.timers |= {id: group.deadline for id, group in self.lifecycle.touched.items()}
        for instruction in todo:
            self.carry_out(self.groups[instruction.group], instruction)

    def carry_out(self, books, instruction):
        note_coverage(type(getattr(instruction, "step", None) or instruction).__name__)
        match instruction:
            case instructions.Begin(number=number, step=step):
                books.step, books.number = step, number
                if isinstance(step, instructions.Reserve):
                    assert not books.places
                    self.check_start(books, step.places)
                    books.places = step.places
                books.has_unsaved_ranks |= isinstance(step, instructions.StartRanks)
                if isinstance(step, instructions.Form):
                    assert not books.busy, "A rank that is busy would never come to the new process group."
                    books.last_attempt = Attempt(f"form {next(self.ids)}", submitted=books.last_attempt.submitted)
            case instructions.Execute(attempt=attempt, resumed=resumed):
                if not resumed:
                    assert not books.busy, "Two runs overlap."
                    assert attempt.id not in self.sent, "A run is sent twice."
                    assert attempt.submitted >= books.last_attempt.submitted, "Runs overtake each other."
                self.sent.add(attempt.id)
                books.unended.setdefault(attempt.run, None)
                books.busy, books.last_attempt = dict.fromkeys(range(len(books.places)), attempt.id), attempt
            case instructions.EndRun(run=run):
                del books.unended[run]
            case instructions.Note(cause="preempted"):
                self.check_preemption(books)
            case instructions.AnnouncePreemption():
                assert books.warned is not None
            case instructions.RecordEnd(ending=ending):
                self.check_end(books, ending)
            case instructions.EndRestart():
                assert books.restarting
                books.restarting = False
            case instructions.KillActors(ranks=ranks):
                books.busy = {rank: attempt for rank, attempt in books.busy.items() if rank not in ranks}
            case instructions.GiveBack():
                assert not books.busy, "A GPU is given back while a rank works on it."
                books.places = ()
            case instructions.Save():
                life = self.lifecycle.groups.get(instruction.group)
                books.has_unsaved_ranks = False
                books.saved = bool(life and life.has_started and life.state != "releasing")
                books.timeline = life and life.tenure.timeline
            case instructions.Forget():
                assert (books.places, books.unended, books.restarting, books.has_ended) == ((), {}, False, True)
                del self.groups[instruction.group]

    def queue(self):
        """By priority, and then in order of arrival."""
        waiting = [books for books in self.groups.values() if not (books.places or books.has_ended)]
        return sorted(waiting, key=lambda books: -books.terms.priority)

    def needs_a_drained_node(self, books):
        return books.gpus > sum(len(node.gpus) for node in self.nodes if node.alive and node.host not in self.drains)

    def is_within_quota(self, books):
        """Beside what its owner holds, and has asked for earlier."""
        owner, queue = self.users.get(books.terms.owner), self.queue()
        earlier = [other for other in queue[: queue.index(books)] if not self.needs_a_drained_node(other)]
        counted = [books, *earlier, *(other for other in self.groups.values() if other.places)]
        total = sum(other.gpus for other in counted if other.terms.owner == books.terms.owner)
        return owner is None or owner.max_gpus is None or total <= owner.max_gpus

    def may_start(self, books):
        return self.is_within_quota(books) and not self.needs_a_drained_node(books)

    def check_start(self, books, places):
        assert not any(place.host in self.drains for place in places), "A drained node gets a group."
        assert self.is_within_quota(books), "A quota is passed."
        # Every request here could use any GPU. So if none is ever overtaken, none starves among its equals.
        # Those that have preempted get their GPUs in the order in which those come free.
        queue = self.queue()
        overtaken = [
            other for other in queue[: queue.index(books)] if self.may_start(other) and not other.has_preempted
        ]
        assert books.has_preempted or not overtaken, "A request is overtaken."

    def check_preemption(self, books):
        assert books.terms.preemptible and books.warned is None
        assert any(other.terms.priority > books.terms.priority and self.may_start(other) for other in self.queue())
        books.warned = self.now

    def check_end(self, books, ending):
        note_coverage(ending)
        assert not books.has_ended
        assert (ending == "preempted") == (books.warned is not None), "Only preemption takes a group's GPUs."
        if ending == "idle":
            assert self.now >= books.used + books.terms.idle_timeout and not books.busy
        books.has_ended = True

    def pick(self, choice, condition=lambda books: True):
        found = [(id, books) for id, books in self.groups.items() if condition(books)]
        return found[choice % len(found)] if found else (None, None)

    def succeed(self, id, books):
        step, number, books.step = books.step, books.number, None
        match step:
            case instructions.EndRanks():
                replies = [events.NodeAnswered(id, number, node) for node in {place.node for place in books.places}]
            case instructions.Inspect():
                replies = [events.Inspected(id, number)]
            case instructions.Diagnose():
                replies = [events.Diagnosed(id, number, "stacks")]
            case instructions.FindAttempts():
                replies = [events.AttemptsFound(id, number, [books.last_attempt])]
            case _:
                replies = [events.StepDone(id, number)]
        for reply in replies:
            self.old_events.append(reply)
            self.send(reply)

    def finish(self, id, books, rank, outcome):
        books.used = self.now
        self.old_events.append(events.RankFinished(id, books.busy.pop(rank), rank, outcome))
        self.send(self.old_events[-1])

    def settle_steps(self):
        for _ in range(50):
            id, books = self.pick(0, lambda books: books.step)
            if not books:
                return
            self.succeed(id, books)
        raise AssertionError("Steps go on for ever.")

    def next_deadline(self):
        deadlines = [(self.timers[id], id) for id in self.groups]
        return min([(self.lifecycle.ledger.deadline, None), *deadlines], key=lambda pair: pair[0])

    def run_clock(self, until):
        for _ in range(1000):
            deadline, id = self.next_deadline()
            if deadline > until or deadline == math.inf:
                return
            self.now = max(self.now, deadline)
            self.send(events.TimePassed(id))
        raise AssertionError("Deadlines come for ever.")

    @initialize(terms=st.sampled_from(TERMS), preemptible=st.booleans())
    def begin_with_a_run(self, terms, preemptible):
        self.request(terms, Terms(preemptible=preemptible), None, at_once=True)
        self.submit(0, None, retries=1, is_command=False)

    @precondition(lambda self: len(self.groups) < 6)
    @rule(terms=st.sampled_from(TERMS), claim=claims, ttl=st.sampled_from([None, None, 60]), at_once=st.booleans())
    def request(self, terms, claim, ttl, at_once):
        id, resources = f"g{next(self.ids)}", resource_request(NODES, **terms)
        claim = replace(claim, job=claim.job and f"job of {id}")
        jobs = {claim.job: events.RunSpec(Attempt(claim.job, "job", self.now, 12, True, True))} if claim.job else {}
        event = events.GroupRequested(id, id, resources, 100, ttl, tuple(jobs.values()), claim)
        self.send(event, lambda: self.groups.update({id: Books(resources, ttl, claim, unended=jobs, used=self.now)}))
        if at_once:
            self.settle_steps()

    @precondition(lambda self: len(self.groups) < 4)
    @rule(requests=st.lists(st.tuples(st.sampled_from(TERMS), claims), min_size=3, max_size=3))
    def request_several(self, requests):
        for terms, claim in requests:
            self.request(terms, claim, None, at_once=True)

    @precondition(lambda self: len(self.groups) < 3)
    @rule()
    def request_within_and_beyond_a_quota(self):
        """Single requests seldom meet in this way by chance."""
        for gpus in (1, 2, 1):
            self.request({"gpus": gpus}, Terms("ada"), None, at_once=True)

    @rule(quota=st.sampled_from([1, 2, 4]), keeps_bob=st.sampled_from([True, True, False]))
    def change_users(self, quota, keeps_bob):
        self.users = {"ada": User("ada", quota, 2)} | ({"bob": User("bob", None, 1)} if keeps_bob else {})
        self.send(events.UsersChanged(self.users))

    @rule(hosts=st.sampled_from([(), (), ("node-a",), ("node-b",)]))
    def drain_or_resume(self, hosts):
        self.drains = dict.fromkeys(hosts)
        self.tell_cluster()

    @precondition(lambda self: self.groups)
    @rule(choice=choices)
    def read_rows(self, choice):
        id, books = self.pick(choice)
        books.used = self.now
        self.send(events.GroupUsed(id))

    @precondition(lambda self: self.groups)
    @rule(choice=choices, timeout=st.sampled_from([None, 12]), retries=st.integers(0, 2), is_command=st.booleans())
    def submit(self, choice, timeout, retries, is_command):
        (id, books), run = self.pick(choice), f"r{next(self.ids)}"
        self.now += 1e-3
        spec = events.RunSpec(Attempt(run, run, self.now, timeout, True, is_command), retries)
        self.send(events.RunSubmitted(id, spec), lambda: books.unended.update({run: spec}))

    @precondition(lambda self: any(books.unended for books in self.groups.values()))
    @rule(choice=choices)
    def cancel(self, choice):
        id, books = self.pick(choice, lambda books: books.unended)
        self.send(events.RunCancelled(id, list(books.unended)[choice % len(books.unended)], CancelledError("Stop.")))

    @precondition(lambda self: any(books.saved for books in self.groups.values()))
    @rule(choice=choices, ranks=st.frozensets(st.integers(0, 1)))
    def restart_ranks(self, choice, ranks):
        id, books = self.pick(choice, lambda books: books.saved)
        self.send(events.RestartRequested(id, ranks), lambda: setattr(books, "restarting", True))

    @precondition(lambda self: len(self.groups) > 1)
    @rule(choice=choices)
    def release(self, choice):
        self.send(events.ReleaseRequested(self.pick(choice)[0]))

    @precondition(lambda self: any(books.step for books in self.groups.values()))
    @rule(choice=choices, how=st.sampled_from(["well", "well", "all well", "badly", "with a surprise"]))
    def end_step(self, choice, how):
        id, books = self.pick(choice, lambda books: books.step)
        if how == "all well":
            self.settle_steps()
        elif how == "badly":
            books.step = None
            self.send(events.StepFailed(id, books.number, Error("It went wrong.")))
        elif how == "with a surprise" and isinstance(books.step, instructions.Reserve):
            self.send(events.ReservationDenied(id, books.number))
        elif how == "with a surprise" and isinstance(books.step, instructions.Inspect):
            faults, books.step = dict.fromkeys(books.step.ranks[:1], "can no longer use its GPU"), None
            self.send(events.Inspected(id, books.number, faults))
        else:
            self.succeed(id, books)

    @precondition(lambda self: any(books.busy for books in self.groups.values()))
    @rule(choice=choices, outcome=st.sampled_from(OUTCOMES), everywhere=st.booleans())
    def end_on_a_rank(self, choice, outcome, everywhere):
        id, books = self.pick(choice, lambda books: books.busy)
        ranks = sorted(books.busy)
        for rank in ranks if everywhere else [ranks[choice % len(ranks)]]:
            if rank in books.busy:
                self.finish(id, books, rank, outcome)

    @precondition(lambda self: any(books.places for books in self.groups.values()))
    @rule(choice=choices, how=st.sampled_from(["dies", "dies", "is stopped", "goes on"]))
    def befall_a_rank(self, choice, how):
        id, books = self.pick(choice, lambda books: books.places)
        rank = choice % len(books.places)
        if how == "dies":
            books.busy.pop(rank, None)
            self.send(events.RankDied(id, rank, "died"))
        else:
            self.send(events.RankStopped(id, rank, how == "is stopped"))

    @rule(how=st.sampled_from(["falls silent", "answers", "answers", "is lost"]))
    def befall_node_1(self, how):
        self.nodes, self.silent = NODES, frozenset({1} if how == "falls silent" else ())
        if how == "is lost":
            for books in self.groups.values():
                books.busy = {rank: attempt for rank, attempt in books.busy.items() if books.places[rank].node != 1}
            self.nodes = lose(NODES, 1)
            self.tell_cluster()
            self.send(events.NodeLost(1))
        self.tell_cluster()

    @precondition(lambda self: self.old_events)
    @rule(choice=choices)
    def hear_an_old_reply_again(self, choice):
        old = self.old_events[-1 - choice % len(self.old_events)]
        books = self.groups.get(old.group)
        is_awaited = books and isinstance(old, events.RankFinished) and books.busy.get(old.rank) == old.attempt
        if not is_awaited:
            self.send(old)

    @rule(seconds=st.sampled_from([0.5, 5, 15, 40, 400]))
    def pass_time(self, seconds):
        until = self.now + seconds
        self.run_clock(until)
        self.now = until

    @precondition(lambda self: any(books.saved for books in self.groups.values()))
    @rule()
    def crash(self):
        """The new service knows the state file and the spool. It ends the ranks of all other groups."""
        earlier, self.groups, self.old_events = self.groups, {}, []
        self.lifecycle, self.silent = Lifecycle(TIMEOUTS), frozenset()
        self.tell_cluster()
        for id, old in earlier.items():
            if old.saved and all(self.nodes[place.node].alive for place in old.places):
                spooled = {run: spec for run, spec in old.unended.items() if spec}
                about = old.resources, old.ttl
                books = self.groups[id] = Books(
                    *about, old.terms, old.places, last_attempt=old.last_attempt, saved=True
                )
                books.unended, books.timeline, books.used = dict(spooled), old.timeline, old.used
                books.warned = old.warned if old.timeline.preempted else None
                self.send(
                    events.GroupAdopted(id, id, *about, old.places, (*spooled.values(),), old.terms, old.timeline)
                )

    @invariant()
    def no_gpu_is_held_twice_or_lost(self):
        held = Counter()
        for books in self.groups.values():
            for place in books.places:
                held.update(dict.fromkeys(place.gpus, books.resources.share))
        assert max(held.values(), default=0) <= WHOLE
        for node in self.lifecycle.ledger.topology().nodes:
            is_open = node.alive and node.host not in self.drains
            assert [gpu.free for gpu in node.gpus] == [is_open * (1 - held[gpu.id] / WHOLE) for gpu in node.gpus]
        assert self.groups.keys() == self.lifecycle.groups.keys() == self.lifecycle.ledger.bookings.keys()

    @invariant()
    def nobody_outstays_a_preemption_their_job_or_their_user(self):
        for books in self.groups.values():
            assert books.has_ended or books.warned is None or self.now <= books.warned + TIMEOUTS.preempt_grace
            assert books.has_ended or books.terms.job in (None, *books.unended) or books.step, "A job keeps its GPUs."
            assert books.has_ended or books.terms.owner in ("admin", *self.users)

    @invariant()
    def the_first_that_may_start_waits_only_for_gpus_that_it_cannot_take(self):
        first = next(filter(self.may_start, self.queue()), None)
        if first and first.resources.share == WHOLE:
            open_nodes = [n for n in self.nodes if n.alive and n.host not in self.drains and n.id not in self.silent]
            promises = {id: b.promise for id, b in self.lifecycle.ledger.queue.items() if b.promise}
            others = [promise for id, promise in promises.items() if self.groups[id] is not first]
            promised = {gpu for other in others if other.terms.priority >= first.terms.priority for gpu in other.units}
            gpus = {gpu.id for node in open_nodes for gpu in node.gpus} - promised

            def free_without(is_gone):
                holders = (books for books in self.groups.values() if not is_gone(books))
                return len(gpus - {gpu for books in holders for place in books.places for gpu in place.gpus})

            def is_leaving(books):
                return books.has_ended or books.warned is not None

            def could_go(books):
                return is_leaving(books) or (books.terms.preemptible and books.terms.priority < first.terms.priority)

            assert free_without(lambda books: False) < first.gpus
            assert free_without(is_leaving) >= first.gpus or free_without(could_go) < first.gpus

    @invariant()
    def every_wait_on_our_own_processes_has_a_deadline(self):
        for id, group in self.lifecycle.groups.items():
            books = self.groups[id]
            if group.phase is Phase.QUEUED:
                awaits_leavers = any(other.has_ended or other.warned is not None for other in self.groups.values())
                assert self.lifecycle.ledger.deadline <= self.now + 100 or (awaits_leavers and books.terms.priority)
            elif group.phase is Phase.IDLE:
                assert (books.unended, books.restarting, books.step, books.has_unsaved_ranks) == (
                    {},
                    False,
                    None,
                    False,
                )
            elif not self.runs_users_code(group):
                assert self.timers[id] <= self.now + TIMEOUTS.start

    def runs_users_code(self, group):
        """Which may take for ever, unless it is stopped."""
        if group.phase is Phase.ADOPTING:  # It can keep the ranks from saying what they are doing.
            return not (group.health.stopped or group.health.silent_nodes)
        is_executing = group.phase is Phase.RUNNING and group.attempt.stage is Stage.EXECUTING
        return is_executing and group.attempt.busy and not group.attempt.busy & group.health.stopped.keys()

    def teardown(self):
        """From here on no process of ours answers. Still every client gets an answer, and every GPU comes free."""
        self.run_clock(math.inf)
        assert all(group.phase is Phase.IDLE or self.runs_users_code(group) for group in self.lifecycle.groups.values())
        for id in list(self.groups):
            self.send(events.ReleaseRequested(id))
        self.run_clock(math.inf)
        assert (self.groups, self.lifecycle.ledger.bookings) == ({}, {})


TestService = Service.TestCase
TestService.settings = settings(repeatable, max_examples=150, stateful_step_count=80)
