from gpumuster_core.models import Rank
from gpumuster_service.groups.lifecycle.root_cause import root_cause
from gpumuster_workers.jobs import Failure, Outcome

RANKS = [Rank(rank, rank % 2, 2, rank // 2, ("node-a", "node-b")[rank // 2], (rank,)) for rank in range(4)]
FINE = Outcome()
BAD_VALUE = Outcome(failure=Failure("raised ValueError: bad batch", "Traceback of the bad batch"))
BAD_KEY = Outcome(failure=Failure("raised KeyError: 'loss'", "Traceback of the missing key"))
LOST_PEER = Outcome(failure=Failure("raised RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"))
INTERRUPTED = Outcome(failure=Failure("was interrupted"))
DIED = Outcome(failure=Failure("exited with code 7", died=True), exit_code=7)


def test_a_run_without_failures_has_no_error():
    assert root_cause(RANKS, dict.fromkeys(range(4), FINE), {}) is None


def test_the_rank_that_raised_is_blamed_and_not_those_interrupted_for_it():
    error = root_cause(RANKS, {1: FINE, 2: BAD_VALUE}, {0: INTERRUPTED, 3: LOST_PEER})
    assert (error.rank, error.host, error.ranks) == (2, "node-b", [2])
    assert str(error) == "Rank 2 on node-b raised ValueError: bad batch\n\nTraceback of the bad batch"


def test_equal_failures_are_told_once_and_the_earliest_rank_is_named():
    error = root_cause(RANKS, {3: BAD_VALUE, 0: BAD_VALUE}, {2: BAD_VALUE, 1: INTERRUPTED})
    assert (error.rank, error.ranks) == (3, [0, 2, 3])
    assert str(error) == "Ranks 0, 2, 3 on node-a, node-b raised ValueError: bad batch\n\nTraceback of the bad batch"


def test_other_causes_follow_the_first_in_one_line_each():
    error = root_cause(RANKS, {3: BAD_KEY, 1: BAD_VALUE}, {})
    assert str(error).splitlines() == [
        "Rank 3 on node-b raised KeyError: 'loss'",
        "",
        "Traceback of the missing key",
        "",
        "Rank 1 on node-a raised ValueError: bad batch",
    ]


def test_a_death_is_the_cause_even_if_it_is_noticed_last():
    error = root_cause(RANKS, {0: LOST_PEER, 2: BAD_KEY}, {1: DIED})
    assert (error.rank, error.exit_code, str(error)) == (1, 7, "Rank 1 on node-a exited with code 7")


def test_a_lost_peer_is_blamed_only_when_nothing_else_went_wrong():
    error = root_cause(RANKS, {0: LOST_PEER, 3: BAD_VALUE}, {})
    assert error.rank == 3
    assert "gloo" not in str(error)
    assert root_cause(RANKS, {2: LOST_PEER}, {1: INTERRUPTED}).rank == 2
