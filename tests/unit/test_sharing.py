"""Priorities, preemption, quotas, drains, faulty GPUs, sharing by memory and growth, as the scheduler decides them."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumuster_core.errors import AuthError, CapacityError, ForbiddenError, InvalidError, NotFoundError, StateError
from gpumuster_core.team import User
from gpumuster_service.scheduler import maintenance
from gpumuster_service.scheduler.booking import Terms
from gpumuster_service.scheduler.ledger import Ledger, Preempt, Refuse, Start
from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.placement import Usage, place
from gpumuster_service.scheduler.request import WHOLE, resource_request
from gpumuster_service.scheduler.shortfall import Bundles, shortfalls
from unit.made_up import GIB, ask, cluster, gpus_of, repeatable

SPOT, URGENT, ADA = Terms(preemptible=True), Terms(priority=1), Terms("ada")


def named(kind, instructions):
    return [instruction.group for instruction in instructions if isinstance(instruction, kind)]


def leave(ledger, *groups, now=0):
    for group in groups:
        ledger.release(group)
    return ledger.advance(now)


def with_quota(nodes, max_gpus):
    return Ledger(nodes, users={"ada": User("ada", max_gpus, 1), "bob": User("bob")})


def test_a_higher_priority_goes_first_and_equals_keep_their_order():
    ledger = Ledger(cluster(1))
    ask(ledger, "holder", gpus=1)
    for name, priority in {"a": 0, "b": 2, "c": -1, "d": 2, "e": 0}.items():
        assert ask(ledger, name, gpus=1, wait=99, terms=Terms(priority=priority)) == []
    assert [ledger.standing(name)[0] for name in "bdaec"] == [1, 2, 3, 4, 5]
    order = ["holder"]
    while ledger.queue:
        order += named(Start, leave(ledger, order[-1]))
    assert order[1:] == list("bdaec")


@pytest.mark.parametrize("holder", [Terms(), Terms(priority=1, preemptible=True)])
def test_only_a_preemptible_group_of_lower_priority_is_taken(holder):
    ledger = Ledger(cluster(1))
    ask(ledger, "holder", gpus=1, terms=holder)
    assert named(Refuse, ask(ledger, "urgent", gpus=1, terms=URGENT)) == ["urgent"]


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    ledger = Ledger(cluster(2))
    ask(ledger, "spot", gpus=1, terms=SPOT)
    ask(ledger, "firm", gpus=1)
    assert ask(ledger, "urgent", gpus=2, wait=99, terms=URGENT) == []
    assert named(Preempt, leave(ledger, "firm")) == ["spot"]


def test_a_request_that_has_preempted_waits_for_those_gpus_and_nobody_else_gets_them():
    ledger = Ledger(cluster(2))
    ask(ledger, "a", gpus=1, terms=SPOT)
    ask(ledger, "b", gpus=1, terms=SPOT)
    ask(ledger, "patient", gpus=1, wait=999)
    assert "would preempt 'a', 'b'" in ledger.propose(resource_request(ledger.nodes, gpus=2), URGENT).reason
    assert sorted(named(Preempt, ask(ledger, "urgent", gpus=2, wait=0, terms=URGENT))) == ["a", "b"]
    assert "group 'a', which has been preempted, holds GPU 0" in ledger.standing("urgent")[1]
    assert leave(ledger, "a", now=20) == []
    assert named(Start, leave(ledger, "b", now=30)) == ["urgent"]


def test_two_requests_preempt_side_by_side_and_each_only_once():
    ledger = Ledger(cluster(3))
    for now, name in enumerate("abc"):
        ask(ledger, name, gpus=1, terms=SPOT, now=now)
    assert named(Preempt, ask(ledger, "first", gpus=1, terms=URGENT, now=5)) == ["c"]
    assert named(Preempt, ask(ledger, "second", gpus=1, terms=URGENT, now=6)) == ["b"]
    assert "would preempt 'a'" in ledger.propose(resource_request(ledger.nodes, gpus=1), URGENT).reason
    assert [type(found) for found in leave(ledger, "b", now=7) + leave(ledger, "c", now=8)] == [Start, Start]


def test_a_request_keeps_the_gpus_that_it_has_preempted_for_from_an_earlier_one():
    ledger = Ledger(cluster(2, 2))
    for now, (name, gpus) in enumerate({"a": [0, 1], "c": [2], "b": [3]}.items()):
        ask(ledger, name, gpus=gpus, terms=SPOT, now=now)
    assert named(Preempt, ask(ledger, "one", gpus=1, terms=URGENT, now=5)) == ["b"]
    assert named(Preempt, ask(ledger, "pair", gpus=2, gpus_per_rank=2, terms=URGENT, now=5)) == ["a"]
    assert [(type(found), found.group) for found in leave(ledger, "a", now=9)] == [(Start, "pair")]
    assert [(type(found), found.group) for found in leave(ledger, "b", now=9)] == [(Start, "one")]


def test_a_higher_priority_takes_promised_gpus_only_if_it_then_fits():
    ledger = Ledger(cluster(2))
    ask(ledger, "firm", gpus=1)
    ask(ledger, "spot", gpus=1, terms=SPOT)
    assert named(Preempt, ask(ledger, "urgent", gpus=1, terms=URGENT)) == ["spot"]
    assert ask(ledger, "blocked", gpus=2, wait=99, terms=Terms(priority=2)) == []
    assert named(Refuse, ask(ledger, "most urgent", gpus=1, terms=Terms(priority=3))) == ["urgent"]
    assert named(Start, leave(ledger, "spot")) == ["most urgent"]


def test_the_group_that_started_last_goes_however_long_it_had_waited():
    ledger = Ledger(cluster(2))
    ask(ledger, "firm", gpus=[0])
    ask(ledger, "waited long", gpus=[0], wait=999, terms=SPOT)
    ask(ledger, "worked long", gpus=[1], terms=SPOT, now=1)
    leave(ledger, "firm", now=500)
    assert named(Preempt, ask(ledger, "urgent", gpus=1, terms=URGENT, now=501)) == ["waited long"]


def test_gpus_that_are_coming_free_anyway_spare_a_preemptible_group():
    ledger = Ledger(cluster(2))
    ask(ledger, "spot", gpus=1, terms=SPOT)
    ask(ledger, "done", gpus=1)
    ledger.note_leaving("done")
    assert ask(ledger, "urgent", gpus=1, terms=URGENT) == []
    assert named(Start, leave(ledger, "done")) == ["urgent"]


def test_of_equally_few_the_lowest_priority_and_then_the_smallest_go():
    ledger = Ledger(cluster(4))
    for name, gpus, priority in [("small", 1, 0), ("large", 2, 0), ("important", 1, 1)]:
        ask(ledger, name, gpus=gpus, terms=Terms(priority=priority, preemptible=True))
    assert named(Preempt, ask(ledger, "urgent", gpus=1, terms=Terms(priority=5))) == ["small"]


shapes = st.one_of(
    st.fixed_dictionaries({"gpus": st.integers(1, 5), "strategy": st.sampled_from(["pack", "spread"])}),
    st.fixed_dictionaries({"ranks": st.integers(1, 2), "gpus_per_rank": st.sampled_from([0.5, 2, 3])}),
    st.fixed_dictionaries({"ranks": st.integers(1, 3), "memory_per_rank": st.sampled_from([8 * GIB, 30 * GIB])}),
)


@repeatable
@given(st.lists(st.tuples(shapes, st.booleans()), min_size=4, max_size=9), shapes)
def test_no_fewer_groups_would_have_made_room(holders, wanted):
    ledger = Ledger(cluster(4, 3, large={4, 5}))
    for number, (shape, is_firm) in enumerate(holders):
        ask(ledger, str(number), terms=Terms(preemptible=not is_firm or number % 2), **shape)
    resources, held = resource_request(ledger.nodes, **wanted), dict(ledger.served)

    def fits_without(gone):
        taken = sum((booking.units for name, booking in held.items() if name not in gone), Counter())
        return place(resources, ledger.nodes, Usage(taken))

    candidates = [name for name, booking in held.items() if booking.terms.preemptible]
    enough = (
        size for size in range(len(candidates) + 1) for gone in combinations(candidates, size) if fits_without(gone)
    )
    victims = named(Preempt, ask(ledger, "urgent", terms=URGENT, **wanted))
    assert len(victims) == next(enough, 0)
    assert set(victims) <= set(candidates)
    assert not victims or named(Start, leave(ledger, *victims)) == ["urgent"]


def test_in_a_large_cluster_every_preempted_group_is_needed():
    ledger = Ledger(cluster(*[8] * 25))
    for number in range(200):
        ask(ledger, str(number), gpus=1, terms=SPOT)
    assert len(named(Preempt, ask(ledger, "urgent", gpus=64, gpus_per_rank=8, terms=URGENT))) == 64


def test_a_request_over_the_whole_quota_is_refused_with_the_numbers_even_if_it_may_wait():
    with pytest.raises(CapacityError, match="Asked for 3 GPUs, but the quota of 'ada' is 2 GPUs"):
        ask(with_quota(cluster(4), 2), "g", gpus=3, wait=99, terms=ADA)


def test_a_request_waits_for_its_quota_without_holding_up_other_users():
    ledger = with_quota(cluster(4), 2)
    ask(ledger, "first", ranks=3, gpus_per_rank=0.5, terms=ADA)
    (refusal,) = ask(ledger, "hasty", gpus=1, terms=ADA)
    assert "The quota of 'ada' is 2 GPUs. That user's groups hold 1.5 GPUs. Pass wait=" in refusal.reason
    assert ask(ledger, "second", gpus=1, wait=99, terms=ADA) == []
    assert not ledger.propose(resource_request(ledger.nodes, gpus=1), ADA).fits
    assert named(Start, ask(ledger, "bobs", gpus=2, terms=Terms("bob"))) == ["bobs"]
    assert named(Start, ask(ledger, "no-gpu", ranks=1, terms=ADA)) == ["no-gpu"]
    assert named(Start, leave(ledger, "first")) == ["second"]


def test_a_users_small_requests_do_not_starve_their_large_one():
    ledger = with_quota(cluster(4), 2)
    ask(ledger, "small", gpus=1, terms=ADA)
    ask(ledger, "large", gpus=2, wait=99, terms=ADA)
    assert ask(ledger, "later", gpus=1, wait=99, terms=ADA) == []
    assert "earlier requests wait for 2 GPUs" in ledger.standing("later")[1]
    assert named(Start, leave(ledger, "large")) == ["later"]


def test_a_changed_quota_starts_or_refuses_what_waits_and_takes_nothing_away():
    ledger = with_quota(cluster(8), 3)
    for name, gpus in {"held": 3, "one": 1, "three": 3}.items():
        ask(ledger, name, gpus=gpus, wait=99, terms=ADA)
    ledger.users = {"ada": User("ada", 4)}
    assert named(Start, ledger.advance(0)) == ["one"]
    ledger.users = {"ada": User("ada", 2)}
    assert [(type(found), found.group) for found in ledger.advance(0)] == [(Refuse, "three")]


def test_a_waiting_request_is_refused_when_its_owners_highest_priority_is_lowered():
    ledger = with_quota(cluster(1), 1)
    ask(ledger, "firm", gpus=1)
    ask(ledger, "urgent", gpus=1, wait=99, terms=Terms("ada", 1))
    ledger.users = {"ada": User("ada", 1, 0)}
    assert named(Refuse, ledger.advance(0)) == ["urgent"]


def test_a_priority_above_the_users_highest_and_an_unknown_user_are_refused():
    with pytest.raises(ForbiddenError, match="priority 2, but the highest that 'ada' may have is 1"):
        ask(with_quota(cluster(1), 1), "g", gpus=1, terms=Terms("ada", 2))
    with pytest.raises(AuthError):
        ask(with_quota(cluster(1), 1), "g", gpus=1, terms=Terms("eve"))


def test_a_drained_node_gets_nothing_and_a_request_that_needs_it_holds_nobody_up():
    ledger = Ledger(maintenance.with_drains(cluster(2, 2), {"node-a": "a fan"}))
    assert ask(ledger, "whole", gpus=4, wait=99) == []
    assert ledger.standing("whole")[1] == "In the way: node 0 (node-a) is drained: 'a fan'."
    assert [gpu.free for gpu in ledger.topology().gpus] == [0, 0, 1, 1]
    assert gpus_of(ask(ledger, "all", gpus="all")[0].ranks) == [(2,), (3,)]
    assert [rank.node for rank in ask(ledger, "cpus", ranks_per_node=2)[0].ranks] == [1, 1]
    ledger.nodes = lose(ledger.nodes, 0)  # It has been switched off for the repair.
    assert leave(ledger, "all", "cpus") == []
    ledger.nodes = cluster(2, 2)
    assert named(Start, ledger.advance(0)) == ["whole"]


def test_a_job_waits_for_a_lost_node_until_that_is_forgotten():
    ledger = Ledger(cluster(2, 2))
    ask(ledger, "holder", gpus=1)
    for name, terms in {"plain": Terms(), "job": Terms(job="r")}.items():
        ask(ledger, name, gpus=4, wait=99, terms=terms)
    ledger.nodes = lose(ledger.nodes, 1)
    assert named(Refuse, ledger.advance(0)) == ["plain"]
    assert "node 1 (node-b) is lost" in ledger.standing("job")[1]
    assert named(Start, ask(ledger, "small", gpus=1)) == ["small"]
    ledger.nodes = maintenance.with_forgotten(ledger.nodes, {1})
    assert named(Refuse, ledger.advance(0)) == ["job"]


def test_a_faulty_gpu_is_shown_with_the_reason_and_given_to_nobody():
    ledger = Ledger(maintenance.with_gpu_faults(cluster(2), 0, {"GPU-0000": "NVML reports it as lost."}))
    assert "GPU 0 is faulty, and is given to nobody. NVML reports it as lost." in str(ledger.topology())
    for gpus in (2, [0]):
        with pytest.raises(CapacityError, match="GPU 0 is faulty"):
            ask(ledger, "g", gpus=gpus, wait=99)
    assert gpus_of(ask(ledger, "g", gpus="all")[0].ranks) == [(1,)]
    assert [gpu.free for gpu in ledger.topology().gpus] == [0, 0]


def test_only_a_lost_node_without_groups_is_forgotten_and_no_number_moves():
    ledger = Ledger(cluster(2, 2, 2))
    ask(ledger, "g", gpus=[2])

    def forget(given):
        found = maintenance.forgettable(maintenance.find_nodes(ledger.nodes, given), ledger.served.values(), set())
        ledger.nodes = maintenance.with_forgotten(ledger.nodes, {node.id for node in found})

    ledger.nodes = lose(ledger.nodes, 1)
    for given_node, kind, words in [
        ("1", StateError, "'g'"),
        ("0", StateError, "is alive"),
        ("9", NotFoundError, "2 ."),
    ]:
        with pytest.raises(kind, match=words):
            forget(given_node)
    leave(ledger, "g")
    forget("node-b")
    topology, refusal = ledger.topology(), ledger.propose(resource_request(ledger.nodes, gpus=5)).reason
    assert [gpu.id for gpu in topology.gpus] == list(range(6))
    assert "node-b" not in str(topology) + topology._repr_html_() + refusal
    assert "4 GPUs on 2 nodes" in str(topology)


def test_ranks_share_each_gpu_by_its_own_memory():
    ledger = Ledger(cluster(2, large={1}))  # 24 and 80 GiB
    (start,) = ask(ledger, "first", ranks=3, memory_per_rank=8 * GIB)
    assert gpus_of(start.ranks) == [(0,)] * 3
    (start,) = ask(ledger, "second", ranks=2, memory_per_rank=30 * GIB)
    assert (gpus_of(start.ranks), [gpu.free for gpu in ledger.topology().gpus]) == ([(1,)] * 2, [0, 0.25])
    assert named(Refuse, ask(ledger, "third", ranks=1, memory_per_rank=20 * GIB + 1)) == ["third"]
    assert named(Start, ask(ledger, "third", gpus=[1], ranks=1, memory_per_rank=20 * GIB)) == ["third"]
    with pytest.raises(CapacityError, match=r"4 ranks \(25 GiB of a GPU for each rank\).*Ask for 3 ranks or fewer"):
        ask(ledger, "never", ranks=4, memory_per_rank=25 * GIB)


def test_shared_memory_counts_against_a_quota_as_its_part_of_a_gpu():
    ledger = with_quota(cluster(2), 1)
    assert named(Start, ask(ledger, "g", ranks=2, memory_per_rank=12 * GIB, terms=ADA)) == ["g"]
    assert ledger.served["g"].units.total() == WHOLE
    with pytest.raises(CapacityError, match=r"which counts as 1\.5 GPUs, but the quota"):
        ask(ledger, "h", ranks=3, memory_per_rank=12 * GIB, terms=ADA)


@pytest.mark.parametrize(
    "terms",
    [{}, {"gpus": 1, "ranks": 2}, {"gpus": "all", "ranks": 2}, {"ranks": 2, "gpus_per_rank": 0.5}, {"gpus": [0]}],
)
def test_memory_per_rank_refuses_another_way_of_counting(terms):
    with pytest.raises(InvalidError, match="memory_per_rank"):
        resource_request(cluster(2), memory_per_rank=GIB, **terms)


def test_with_an_autoscaler_a_request_waits_for_more_than_there_is_and_holds_nobody_up():
    ledger = replace(with_quota(cluster(2), 6), may_grow=True)
    with pytest.raises(CapacityError, match="Or pass wait=SECONDS, and the autoscaler"):
        ask(ledger, "hasty", gpus=5)
    assert ask(ledger, "large", gpus=5, wait=99, terms=ADA) == []
    assert "autoscaler" in ledger.standing("large")[1]
    assert named(Start, ask(ledger, "small", gpus=1)) == ["small"]
    ask(ledger, "over-quota", gpus=4, wait=99, terms=ADA)
    ask(ledger, "quarters", ranks=9, gpus_per_rank=0.25, cpus_per_rank=1, wait=99)
    found = shortfalls(ledger)
    assert {name: (lack.missing, lack.awaited) for name, lack in found.items()} == {
        "large": (Bundles(4, 1, 0, False), {0}),
        "quarters": (Bundles(3, 1, 4, False), set()),
    }
    ledger.nodes = cluster(2, 4)
    assert named(Start, ledger.advance(1)) == ["large"]
