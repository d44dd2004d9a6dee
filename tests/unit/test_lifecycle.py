"""Orders of events that the lifecycle has to get right, each told from beginning to end."""

import pytest

from gpumuster_service.groups.lifecycle import events, instructions
from gpumuster_service.groups.lifecycle.all_groups import Lifecycle
from gpumuster_service.groups.lifecycle.context import Timeouts
from gpumuster_service.scheduler.booking import Terms
from gpumuster_service.scheduler.request import resource_request
from gpumuster_workers.jobs import Attempt, Failure, Outcome
from unit.made_up import cluster

NODES = cluster(1)
ONE_GPU = resource_request(NODES, gpus=1)
RUNNING, QUEUED = (Attempt(name, name, submitted, 12, listed=True) for name, submitted in (("a", 1), ("b", 2)))


@pytest.fixture
def lifecycle():
    lifecycle = Lifecycle(Timeouts(start=300, grace=10, silence=30))
    lifecycle.handle(events.ClusterChanged(NODES, {}, set()), 0)
    return lifecycle


def adopt(lifecycle, *spooled, now=5):
    """Returns the number of the step that asks the rank what it is doing."""
    places = lifecycle.ledger.propose(ONE_GPU).ranks
    (begin,) = lifecycle.handle(events.GroupAdopted("g", "g", ONE_GPU, None, places, spooled), now)
    return begin.number


def test_a_request_waits_for_a_silent_node(lifecycle):
    lifecycle.handle(events.ClusterChanged(NODES, {}, set(), {0}), 0)
    lifecycle.handle(events.GroupRequested("g", "g", ONE_GPU, 600, None), 0)
    assert lifecycle.ledger.standing("g") == (1, "In the way: node 0 does not answer.")
    lifecycle.handle(events.ClusterChanged(NODES, {}, set()), 100)
    assert lifecycle.groups["g"].state == "starting"


def test_a_request_that_has_met_another_job_waits_until_it_has_its_gpus(lifecycle):
    *_, begin = lifecycle.handle(events.GroupRequested("g", "g", ONE_GPU, 600, None), 0)
    *_, begin = lifecycle.handle(events.ReservationDenied("g", begin.number), 1)
    assert (type(begin.step), lifecycle.groups["g"].state) == (instructions.Reserve, "waiting")
    lifecycle.handle(events.StepDone("g", begin.number), 2)
    assert lifecycle.groups["g"].state == "starting"


def test_a_new_service_waits_for_a_rank_that_is_too_busy_to_answer(lifecycle):
    step = adopt(lifecycle)
    assert lifecycle.handle(events.TimePassed("g"), 1000) == []
    attempt = Attempt("a", "a", 1, listed=True)
    assert instructions.Execute("g", attempt, True) in lifecycle.handle(
        events.AttemptsFound("g", step, [attempt]), 1001
    )


def test_a_run_that_ended_in_time_while_no_service_was_there_does_not_time_out(lifecycle):
    step = adopt(lifecycle, events.RunSpec(RUNNING), now=100)
    lifecycle.handle(events.AttemptsFound("g", step, [Attempt("a", "a", 1, None, listed=True)]), 100)
    assert lifecycle.handle(events.TimePassed("g"), 200) == []
    ended = lifecycle.handle(events.RankFinished("g", "a", 0, Outcome(silent=True)), 200)
    assert ended == [instructions.EndRun("g", "a", None, (None,))]


def test_a_run_whose_value_some_ranks_have_let_go_is_not_listed_with_the_rest(lifecycle):
    kept, let_go = (Attempt("a", "a", 1, listed=listed) for listed in (True, False))
    then = lifecycle.handle(events.AttemptsFound("g", adopt(lifecycle), [kept, let_go]), 5)
    assert instructions.Execute("g", let_go, True) in then


@pytest.mark.parametrize("is_stopping", [False, True])
def test_a_service_that_is_stopping_leaves_queued_runs_for_the_next(lifecycle, is_stopping):
    step = adopt(lifecycle, events.RunSpec(QUEUED))
    lifecycle.handle(events.AttemptsFound("g", step, [RUNNING]), 5)
    if is_stopping:
        lifecycle.handle(events.ServiceStopping(), 6)
    then = lifecycle.handle(events.RankFinished("g", "a", 0, Outcome(silent=True)), 7)
    assert (instructions.Execute("g", QUEUED) in then) != is_stopping


def start(lifecycle, terms, *jobs, now=0, resources=ONE_GPU):
    """Ask for a group at time 0, and have it ready at `now`. Returns the last instructions."""
    todo = lifecycle.handle(events.GroupRequested("g", "g", resources, 600, 60, jobs, terms), 0)
    while not lifecycle.groups["g"].has_started:
        (*_, begin) = (instruction for instruction in todo if isinstance(instruction, instructions.Begin))
        todo = lifecycle.handle(events.StepDone("g", begin.number), now)
    lifecycle.handle(events.LeaseRenewed("g", waiting=1), now)
    return todo


def endings(todo):
    return [(found.ending, str(found.why)) for found in todo if isinstance(found, instructions.RecordEnd)]


def test_a_group_is_idle_despite_its_lease_but_not_while_it_runs_or_is_read(lifecycle):
    start(lifecycle, Terms(idle_timeout=100))
    lifecycle.handle(events.GroupUsed("g"), 90)
    assert lifecycle.handle(events.TimePassed("g"), 150) == []
    lifecycle.handle(events.RunSubmitted("g", events.RunSpec(Attempt("a", "a", 180))), 180)
    assert lifecycle.handle(events.TimePassed("g"), 1000) == []
    lifecycle.handle(events.RankFinished("g", "a", 0, Outcome(silent=True)), 1000)
    lifecycle.handle(events.LeaseRenewed("g"), 1099)
    group = lifecycle.groups["g"]
    assert (group.tenure.timeline.last_used, group.deadline) == (1000, pytest.approx(1101, abs=1))
    why = "Group 'g' was released because it had not been used for 100 s, which is its idle_timeout."
    assert endings(lifecycle.handle(events.TimePassed("g"), group.deadline)) == [("idle", why)]


def test_a_jobs_timeout_counts_from_its_start_and_its_end_releases_the_group(lifecycle):
    start(lifecycle, Terms(job="a"), events.RunSpec(RUNNING), now=200)
    assert (lifecycle.groups["g"].running.id, lifecycle.groups["g"].deadline) == ("a", 212)
    todo = lifecycle.handle(events.RankFinished("g", "a", 0, Outcome(silent=True)), 205)
    assert endings(todo) == [("succeeded", "Group 'g' was released because its command succeeded.")]


def test_a_preempted_command_has_the_whole_grace_although_one_rank_has_left_at_the_signal(lifecycle):
    start(lifecycle, Terms(preemptible=True), resources=resource_request(NODES, gpus=1, ranks=2))
    lifecycle.handle(events.RunSubmitted("g", events.RunSpec(Attempt("a", "a", 1, is_command=True))), 1)
    todo = lifecycle.handle(events.GroupRequested("h", "h", ONE_GPU, 0, None, terms=Terms(priority=1)), 10)
    assert instructions.AnnouncePreemption("g") in todo
    lifecycle.handle(events.RankFinished("g", "a", 1, Outcome(Failure("was killed by SIGTERM"), -15)), 11)
    assert lifecycle.groups["g"].deadline == 40
    todo = lifecycle.handle(events.TimePassed("g"), 40)
    why = "Group 'g', of priority 0, was preempted for group 'h' of 'admin', which has priority 1."
    assert endings(todo) == [("preempted", why)]
    assert [str(found.error).endswith(why) for found in todo if isinstance(found, instructions.EndRun)] == [True]


def test_a_job_whose_rank_died_while_no_service_was_there_frees_its_gpu(lifecycle):
    places, job = lifecycle.ledger.propose(ONE_GPU).ranks, (events.RunSpec(RUNNING),)
    lifecycle.handle(events.GroupAdopted("g", "g", ONE_GPU, None, places, job, Terms(job="a")), 5)
    assert [ending for ending, _ in endings(lifecycle.handle(events.RankDied("g", 0, "died"), 6))] == ["failed"]


def test_a_job_that_is_starting_when_the_service_stops_is_left_for_the_next(lifecycle):
    request = events.GroupRequested("g", "g", ONE_GPU, 600, None, (events.RunSpec(RUNNING),), Terms(job="a"))
    *_, begin = lifecycle.handle(request, 0)
    *_, begin = lifecycle.handle(events.StepDone("g", begin.number), 1)
    lifecycle.handle(events.ServiceStopping(), 2)
    late = [events.RankDied("g", 0, "was ended"), events.StepDone("g", begin.number)]
    assert [lifecycle.handle(event, 3) for event in late] == [[], []]
