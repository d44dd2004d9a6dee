import pytest

from gpumuster_core import limits
from gpumuster_core.errors import CapacityError, LimitError
from gpumuster_service.scheduler.ledger import Expire, Ledger, Refuse, Start
from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.occupancy import Foreign
from gpumuster_service.scheduler.request import resource_request
from unit.made_up import ask, cluster, gpus_of


def started(instructions):
    assert all(isinstance(instruction, Start) for instruction in instructions), instructions
    return {start.group: [gpu for rank in start.ranks for gpu in rank.gpus] for start in instructions}


@pytest.mark.parametrize(
    ("nodes", "terms", "message"),
    [
        (
            cluster(4, 4),
            {"gpus": 12},
            "Asked for 12 GPUs, but the cluster has 8 (node-a: 4, node-b: 4). "
            'Ask for 8 or fewer, or add a node with "gpumuster join".',
        ),
        (cluster(2), {"gpus": 10**400}, "but the cluster has 2"),
        (cluster(0), {"gpus": 1}, "the cluster has 0 GPUs. To try gpumuster without GPUs"),
        (cluster(3, 3), {"gpus": 6, "gpus_per_rank": 2}, "One rank's GPUs are never on two nodes."),
        (cluster(2), {"ranks": 9, "gpus_per_rank": 0.25}, "Ask for 8 ranks or fewer"),
        (cluster(3, 4), {"gpus": 8, "gpus_per_rank": 2}, "Ask for 6 or fewer"),
        (cluster(2), {"gpus": 1, "model": "H100"}, "0 of those (node-a: 0). Its GPUs: NVIDIA L4 with 24 GiB."),
        (cluster(4, cpus=6), {"gpus": 4, "cpus_per_rank": 2}, "The nodes' CPUs: node-a: 6."),
        (cluster(0, cpus=6), {"ranks": 4, "cpus_per_rank": 2}, "too few CPUs (node-a: 6)"),
        (cluster(0, 0), {"ranks": 3, "ranks_per_node": 1}, "but the cluster has 2 nodes"),
        (lose(cluster(2, 3), 1), {"gpus": [1, 4]}, "has 1 of those (node-a: 1; lost: node-b)"),
    ],
)
def test_what_can_never_fit_is_refused_at_once_with_the_numbers(nodes, terms, message):
    ledger = Ledger(nodes)
    with pytest.raises(CapacityError) as caught:
        ask(ledger, "g", wait=60, **terms)
    assert message in str(caught.value)
    assert not ledger.bookings


def test_a_request_that_waits_in_vain_says_who_holds_what_and_leaves_the_queue():
    ledger = Ledger(cluster(2))
    ask(ledger, "first", gpus=[1])
    assert ask(ledger, "second", gpus=2, wait=2, now=10) == ledger.advance(11.9) == []
    assert ledger.standing("second") == (1, "In the way: group 'first' holds GPU 1.")
    [refusal] = ledger.advance(12)
    assert refusal.reason.startswith("Asked for 2 GPUs and waited 2 s. In the way: group 'first' holds GPU 1. Wait")
    assert list(ledger.bookings) == ["first"]


def test_a_request_that_does_not_wait_is_told_how_to_queue():
    ledger = Ledger(cluster(0, cpus=4))
    ask(ledger, "first", ranks=1, cpus_per_rank=3)
    [refusal] = ask(ledger, "second", ranks=1, cpus_per_rank=2)
    assert "group 'first' holds 3 CPUs. Pass wait=SECONDS to queue" in refusal.reason


def test_a_request_that_has_not_had_its_turn_yet_has_nothing_in_its_way():
    ledger = Ledger(cluster(2))
    ledger.request("g", "g", resource_request(ledger.nodes, gpus=1), 0, None, 0)
    assert ledger.standing("g") == (1, "Nothing is in the way.")


def test_a_small_request_waits_behind_a_large_one():
    ledger = Ledger(cluster(4))
    ask(ledger, "holder", gpus=1)
    assert ask(ledger, "large", gpus=4, wait=60) == ask(ledger, "small", gpus=1, wait=60) == []
    assert ledger.standing("small") == (2, "In the way: group 'holder' holds GPU 0; ahead in the queue: 'large'.")
    ledger.release("holder")
    assert started(ledger.advance(1)) == {"large": [0, 1, 2, 3]}


def test_a_later_request_passes_with_what_no_earlier_one_could_use():
    ledger = Ledger(cluster(4, large={0, 1}))
    ask(ledger, "holder", gpus=[0])
    ask(ledger, "large", gpus=2, model="H100", wait=60)
    assert started(ask(ledger, "small", gpus=1)) == {"small": [2]}
    assert started(ask(ledger, "cpus", ranks=2)) == {"cpus": []}


@pytest.mark.parametrize("cancelled", [True, False])
def test_those_behind_move_up_when_a_request_leaves_the_queue(cancelled):
    ledger = Ledger(cluster(2))
    ask(ledger, "holder", gpus=1)
    ask(ledger, "large", gpus=2, wait=5)
    ask(ledger, "small", gpus=1, wait=60)
    if cancelled:
        ledger.release("large")
    assert started(ledger.advance(1 if cancelled else 5)[-1:]) == {"small": [1]}


def test_a_waiting_request_is_refused_once_a_lost_node_makes_it_impossible():
    ledger = Ledger(cluster(2, 2))
    ask(ledger, "holder", gpus=[0])
    ask(ledger, "large", gpus=4, wait=60)
    ledger.nodes = lose(ledger.nodes, 1)
    [refusal] = ledger.advance(1)
    assert "lost: node-b" in refusal.reason


def test_a_full_queue_refuses_more(monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_LENGTH", 2)
    ledger = Ledger(cluster(1))
    for name in ("holder", "first", "second"):
        ask(ledger, name, gpus=1, wait=60)
    with pytest.raises(LimitError, match="full with 2 requests"):
        ask(ledger, "third", gpus=1, wait=60)


def test_a_lease_runs_from_its_last_renewal_and_its_gpus_stay_held_until_release():
    ledger = Ledger(cluster(1))
    ask(ledger, "leased", gpus=1, ttl=10)
    ask(ledger, "next", gpus=1, wait=100)
    ledger.renew("leased", 7)
    assert [ledger.advance(now) for now in (16, 17, 18)] == [[], [Expire("leased")], []]
    ledger.release("leased")
    assert started(ledger.advance(19)) == {"next": [0]}


def test_a_dry_run_books_nothing_and_gives_what_a_request_then_gets():
    ledger = Ledger(cluster(4, 2))
    proposal = ledger.propose(resource_request(ledger.nodes, gpus=2))
    assert (proposal.fits, gpus_of(proposal.ranks), ledger.bookings) == (True, [(4,), (5,)], {})
    assert ask(ledger, "g", gpus=2) == [Start("g", proposal.ranks)]
    assert "group 'g' holds GPUs 4, 5" in ledger.propose(resource_request(ledger.nodes, gpus=5)).reason
    assert "the cluster has 6" in ledger.propose(resource_request(ledger.nodes, gpus=7)).reason


def test_a_gpu_that_another_job_is_known_to_hold_is_not_given_out():
    ledger = Ledger(cluster(3), {0: Foreign(1, known=frozenset({1}))})
    [refusal] = ask(ledger, "exact", gpus=[1])
    assert "other Ray jobs hold 1 GPU on node 0 (GPU 1)" in refusal.reason
    assert started(ask(ledger, "any", gpus=2)) == {"any": [0, 2]}


def test_exact_requests_together_leave_as_many_gpus_as_other_jobs_hold():
    ledger = Ledger(cluster(2), {0: Foreign(1)})
    assert started(ask(ledger, "first", gpus=[0])) == {"first": [0]}
    assert [type(instruction) for instruction in ask(ledger, "second", gpus=[1])] == [Refuse]


def test_the_only_gpu_of_a_model_is_tried_while_another_job_may_hold_a_different_one():
    ledger = Ledger(cluster(2, large={0}), {0: Foreign(1)})
    assert started(ask(ledger, "g", gpus=1, model="H100")) == {"g": [0]}


def test_a_start_that_met_another_job_is_placed_again_ahead_of_later_requests():
    ledger = Ledger(cluster(2), {0: Foreign(1)})
    assert started(ask(ledger, "first", gpus=1)) == {"first": [1]}
    ask(ledger, "second", gpus=1, wait=60)
    ledger.foreign = {0: Foreign(1, known=frozenset({1}))}
    ledger.requeue("first")
    assert started(ledger.advance(1)) == {"first": [0]}


def test_a_group_released_while_it_started_is_not_queued_again():
    ledger = Ledger(cluster(2))
    ask(ledger, "g", gpus=1)
    ledger.release("g")
    ledger.requeue("g")
    assert (ledger.advance(1), ledger.bookings) == ([], {})


def test_the_topology_shows_what_is_free_and_who_holds_the_rest():
    ledger = Ledger(lose(cluster(3, 2, 1), 2), {1: Foreign(1, known=frozenset({4}))})
    ask(ledger, "whole", gpus=[0])
    ask(ledger, "agents", ranks=3, gpus_per_rank=0.25, ranks_per_node=3)
    topology = ledger.topology()
    assert [gpu.free for gpu in topology.gpus] == [0, 0.25, 1, 1, 0, 0]
    assert [gpu.groups for gpu in topology.gpus] == [("whole",), ("agents",), (), (), (), ()]
    assert [node.foreign_gpus for node in topology.nodes] == [0, 1, 0]
    states = ["group whole", "group agents (25% free)", "free", "free", "another Ray job", "lost"]
    assert [line.rpartition("GiB  ")[2] for line in repr(topology).splitlines()[1:7]] == states


def test_a_request_costs_no_more_for_joining_or_leaving_a_long_queue(monkeypatch):
    ledger, tried, try_one = Ledger(cluster(1)), [], Ledger._try
    monkeypatch.setattr(Ledger, "_try", lambda *arguments: tried.append(1) or try_one(*arguments))
    for number in range(limits.QUEUE_LENGTH + 1):
        ask(ledger, f"g{number}", gpus=1, wait=60, ttl=60)
    assert ledger.standing("g1000") == ledger.standings()["g1000"]
    assert ledger.standing("g1000")[1].endswith("'g12' and 987 more.")
    for number in range(1, limits.QUEUE_LENGTH + 1):
        ledger.release(f"g{number}")
        assert ledger.advance(1) == []
    assert len(tried) == limits.QUEUE_LENGTH + 1
