from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.placement import Usage, by_node, place
from gpumuster_service.scheduler.request import WHOLE, resource_request
from unit.made_up import GIB, cluster, gpus_of, repeatable


def placed(nodes, usage=None, **terms):
    return place(resource_request(nodes, **terms), nodes, usage or Usage())


def holding(*gpus):
    return Usage(dict.fromkeys(gpus, WHOLE))


def per_node(ranks):
    return {node: len(members) for node, members in by_node(ranks).items()}


def test_ranks_follow_gpu_order_and_count_from_zero_on_each_node():
    ranks = placed(cluster(1, 3), gpus=4)
    assert [(r.rank, r.local_rank, r.local_world_size, r.node, r.host, r.gpus) for r in ranks] == [
        (0, 0, 1, 0, "node-a", (0,)),
        (1, 0, 3, 1, "node-b", (1,)),
        (2, 1, 3, 1, "node-b", (2,)),
        (3, 2, 3, 1, "node-b", (3,)),
    ]


def test_ranks_follow_gpu_order_when_the_later_node_has_the_lower_gpus():
    first, second = cluster(2, 2)
    nodes = (replace(first, gpus=second.gpus), replace(second, gpus=first.gpus))
    assert gpus_of(placed(nodes, gpus=4)) == [(0,), (1,), (2,), (3,)]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(2, {2: 2}), (3, {1: 3}), (5, {0: 5}), (8, {0: 8}), (10, {0: 8, 2: 2}), (13, {0: 8, 1: 4, 2: 1})],
)
def test_packing_takes_the_fewest_nodes_and_the_tightest_that_fits(gpus, expected):
    assert per_node(placed(cluster(8, 4, 2), gpus=gpus)) == expected


def test_the_best_fit_goes_by_what_is_free():
    assert gpus_of(placed(cluster(4, 4), holding(4, 6), gpus=2)) == [(5,), (7,)]


def test_of_equal_choices_the_warm_gpus_are_taken():
    assert gpus_of(placed(cluster(4, 4), Usage(warm={5, 7}), gpus=2)) == [(5,), (7,)]


def test_nvlink_neighbours_go_together():
    nodes = cluster(8, links=[{0, 4}, {1, 3, 6}])
    assert gpus_of(placed(nodes, gpus=3)) == [(1,), (3,), (6,)]
    assert gpus_of(placed(nodes, holding(1, 3), gpus=2)) == [(0,), (4,)]


def test_the_two_gpus_of_a_rank_are_nvlink_neighbours():
    nodes = cluster(6, links=[{0, 3}, {2, 5}])
    assert gpus_of(placed(nodes, gpus=4, gpus_per_rank=2)) == [(0, 3), (2, 5)]


def test_spreading_takes_the_most_nodes_as_evenly_as_they_allow():
    assert per_node(placed(cluster(8, 4, 1), gpus=3, strategy="spread")) == {0: 1, 1: 1, 2: 1}
    assert per_node(placed(cluster(8, 4, 1), gpus=8, strategy="spread")) == {0: 4, 1: 3, 2: 1}


def test_exact_ids_get_exactly_those_gpus_or_nothing():
    nodes = cluster(4, 4)
    assert gpus_of(placed(nodes, gpus=[6, 1, 2])) == [(1,), (2,), (6,)]
    assert placed(nodes, holding(2), gpus=[6, 1, 2]) is None


def test_two_gpus_a_rank_pairs_neighbouring_ids():
    ranks = placed(cluster(4, 4), gpus=8, gpus_per_rank=2)
    assert gpus_of(ranks) == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert {rank.local_world_size for rank in ranks} == {2}


def test_a_rank_is_not_made_from_the_leftovers_of_two_nodes():
    assert placed(cluster(3, 3), gpus=6, gpus_per_rank=2) is None
    assert placed(cluster(4, 4), gpus=[3, 4], gpus_per_rank=2) is None


def test_fractions_fill_each_gpu_that_was_counted():
    assert gpus_of(placed(cluster(4), gpus=2, gpus_per_rank=1 / 3)) == [(0,)] * 3 + [(1,)] * 3


def test_packed_fractions_fill_a_shared_gpu_before_they_open_another():
    half_taken = Usage({2: WHOLE // 2})
    assert gpus_of(placed(cluster(3), half_taken, ranks=3, gpus_per_rank=0.25)) == [(0,), (2,), (2,)]


def test_spread_fractions_take_each_gpu_in_turn():
    assert gpus_of(placed(cluster(3), ranks=4, gpus_per_rank=0.25, strategy="spread")) == [(0,), (0,), (1,), (2,)]


def test_a_whole_gpu_is_never_one_that_is_partly_taken():
    assert gpus_of(placed(cluster(2), Usage({0: 1}), gpus=1)) == [(1,)]


def test_cpu_only_ranks_get_a_cpu_each_before_a_node_is_crowded():
    nodes = cluster(2, 0, cpus=4)
    assert per_node(placed(nodes, ranks=6)) == {0: 4, 1: 2}
    assert gpus_of(placed(nodes, ranks=20)) == [()] * 20
    assert placed(nodes, ranks=1000) is None


def test_cpus_per_rank_and_ranks_per_node_bound_the_ranks_on_a_node():
    nodes = cluster(4, 4, cpus=7)
    assert per_node(placed(nodes, gpus=4, cpus_per_rank=2)) == {0: 3, 1: 1}
    assert per_node(placed(nodes, gpus=4, ranks_per_node=2)) == {0: 2, 1: 2}
    assert per_node(placed(nodes, Usage(taken_cpus={0: 5}), ranks=2, cpus_per_rank=3)) == {1: 2}
    assert placed(nodes, ranks=5, cpus_per_rank=3) is None


@pytest.mark.parametrize("terms", [{"model": "h100"}, {"min_memory": 25 * GIB}])
def test_filters_choose_by_model_or_memory(terms):
    nodes = cluster(4, 4, large={2, 7})
    assert gpus_of(placed(nodes, gpus=2, **terms)) == [(2,), (7,)]
    assert placed(nodes, gpus=3, **terms) is None


def test_a_lost_node_gets_no_ranks():
    nodes = lose(cluster(2, 4), 0)
    assert per_node(placed(nodes, gpus=2)) == per_node(placed(nodes, ranks=2)) == {1: 2}


@repeatable
@given(
    sizes=st.lists(st.integers(0, 6), min_size=1, max_size=5),
    held=st.sets(st.integers(0, 29), max_size=10),
    count=st.integers(1, 7),
    width=st.integers(1, 3),
    strategy=st.sampled_from(["pack", "spread"]),
)
def test_ranks_get_free_gpus_of_one_node_on_as_few_or_many_nodes_as_can_be(sizes, held, count, width, strategy):
    nodes = cluster(*sizes, links=[{0, 2, 5}, {1, 3}, {7, 9}])
    ranks = placed(nodes, holding(*held), ranks=count, gpus_per_rank=width, strategy=strategy)
    free = [{gpu.id for gpu in node.gpus} - held for node in nodes]
    room = [len(gpus) // width for gpus in free]
    assert (ranks is not None) == (sum(room) >= count)
    if ranks is None:
        return
    assert [rank.rank for rank in ranks] == list(range(count))
    assert all(len(rank.gpus) == width and set(rank.gpus) <= free[rank.node] for rank in ranks)
    assert set(Counter(gpu for rank in ranks for gpu in rank.gpus).values()) == {1}
    assert gpus_of(ranks) == sorted(gpus_of(ranks))
    fewest = next(n for n in range(1, 6) if any(sum(some) >= count for some in combinations(room, n)))
    assert len(by_node(ranks)) == (fewest if strategy == "pack" else min(count, sum(map(bool, room))))
