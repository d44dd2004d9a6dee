import pytest

from gpumuster_core.errors import CapacityError, InvalidError, NotFoundError
from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.request import WHOLE, resource_request
from unit.made_up import GIB, cluster

NODES = cluster(4, 4, 0, large={5, 6, 7})


@pytest.mark.parametrize(
    ("terms", "ranks", "width", "share"),
    [
        ({"gpus": 3}, 3, 1, WHOLE),
        ({"gpus": [1, 2, 6]}, 3, 1, WHOLE),
        ({"gpus": "all"}, 8, 1, WHOLE),
        ({"gpus": "all", "model": "h100"}, 3, 1, WHOLE),
        ({"gpus": "all", "min_memory": 80 * GIB}, 3, 1, WHOLE),
        ({"gpus": 8, "gpus_per_rank": 2}, 4, 2, WHOLE),
        ({"gpus": 8, "gpus_per_rank": 2.0, "ranks": 4}, 4, 2, WHOLE),
        ({"gpus": 6, "ranks": 2}, 2, 3, WHOLE),
        ({"gpus": 2, "gpus_per_rank": 0.25}, 8, 1, WHOLE // 4),
        ({"gpus": 2, "gpus_per_rank": 0.3}, 6, 1, WHOLE * 3 // 10),
        ({"gpus": 2, "ranks": 6}, 6, 1, WHOLE // 3),
        ({"ranks": 5, "gpus_per_rank": 0.5}, 5, 1, WHOLE // 2),
        ({"ranks": 3, "gpus_per_rank": 2}, 3, 2, WHOLE),
        ({"ranks_per_node": 3, "gpus_per_rank": 1}, 6, 1, WHOLE),
        ({"ranks_per_node": 2, "gpus_per_rank": 1, "model": "H100"}, 2, 1, WHOLE),
    ],
)
def test_any_two_of_gpus_ranks_and_gpus_per_rank_give_the_third(terms, ranks, width, share):
    asked = resource_request(NODES, **terms)
    assert (asked.ranks, asked.width, asked.share) == (ranks, width, share)


@pytest.mark.parametrize(("terms", "ranks"), [({"ranks": 5}, 5), ({"ranks_per_node": 2}, 6)])
def test_ranks_alone_take_no_gpu(terms, ranks):
    asked = resource_request(NODES, **terms)
    assert (asked.ranks, asked.width) == (ranks, 0)
    assert not any(asked.accepts(gpu) for node in NODES for gpu in node.gpus)


def test_rounding_never_changes_how_many_ranks_share_a_gpu():
    for ranks in range(1, 51):
        assert resource_request(NODES, gpus=1, ranks=ranks).together == ranks
        assert resource_request(NODES, gpus=3, gpus_per_rank=1 / ranks).ranks == 3 * ranks


def test_all_leaves_out_the_gpus_of_a_lost_node():
    assert resource_request(lose(cluster(3, 2), 1), gpus="all").ranks == 3


@pytest.mark.parametrize(
    ("terms", "kind", "message"),
    [
        ({}, InvalidError, "Say what the group needs"),
        ({"gpus": 0}, InvalidError, "gpus must be at least 1, but is 0"),
        ({"gpus": -2}, InvalidError, "gpus must be at least 1, but is -2"),
        ({"gpus": "most"}, InvalidError, """gpus is 'most'. Use a count, a list of ids or "all"."""),
        ({"gpus": []}, InvalidError, "is empty"),
        ({"gpus": [1, 2, 1]}, InvalidError, "GPU 1 more than once"),
        ({"gpus": [0, 8, 11]}, NotFoundError, "no GPUs 8, 11. Its GPUs are 0 to 7."),
        ({"gpus": [-1]}, NotFoundError, "no GPU -1. Its GPUs are 0 to 7."),
        ({"gpus": 6, "gpus_per_rank": 4}, InvalidError, "6 GPUs cannot be divided into ranks of 4"),
        ({"gpus": 6, "gpus_per_rank": 1.5}, InvalidError, "gpus_per_rank is 1.5. Use a whole number"),
        ({"gpus": 2, "gpus_per_rank": 0}, InvalidError, "gpus_per_rank is 0."),
        ({"gpus": 2, "gpus_per_rank": -1}, InvalidError, "gpus_per_rank is -1."),
        ({"gpus": 2, "gpus_per_rank": 0.001}, InvalidError, "a fraction from 0.02 to 1"),
        ({"gpus": 2, "gpus_per_rank": float("nan")}, InvalidError, "gpus_per_rank is nan."),
        ({"gpus": 2, "gpus_per_rank": float("inf")}, InvalidError, "gpus_per_rank is inf."),
        ({"gpus": 6, "ranks": 4}, InvalidError, "6 GPUs cannot be shared equally among 4 ranks"),
        ({"gpus": 1, "ranks": 51}, InvalidError, "At most 50 ranks can share a GPU"),
        ({"gpus": 8, "gpus_per_rank": 2, "ranks": 3}, InvalidError, "make 4 ranks, not 3"),
        ({"ranks": 0}, InvalidError, "ranks must be at least 1, but is 0"),
        ({"ranks": 2, "ranks_per_node": -3}, InvalidError, "ranks_per_node must be at least 1, but is -3"),
        ({"gpus": 2, "cpus_per_rank": 0}, InvalidError, "cpus_per_rank must be at least 1, but is 0"),
        ({"ranks": 2, "model": "H100"}, InvalidError, "none were asked for"),
        ({"gpus": "all", "model": "A100"}, CapacityError, "passes the filters"),
    ],
)
def test_bad_terms_are_refused_with_their_cause(terms, kind, message):
    with pytest.raises(kind) as caught:
        resource_request(NODES, **terms)
    assert message in str(caught.value)


@pytest.mark.parametrize("gpus", ["all", [0]])
def test_a_cluster_without_gpus_says_how_to_simulate_some(gpus):
    with pytest.raises((CapacityError, NotFoundError), match="--simulate 2x4"):
        resource_request(cluster(0), gpus=gpus)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"gpus": 1}, "1 GPU"),
        ({"gpus": [6, 1]}, "GPUs 1, 6"),
        ({"gpus": 8, "gpus_per_rank": 2}, "8 GPUs (2 GPUs for each rank)"),
        ({"gpus": 2, "gpus_per_rank": 0.25}, "2 GPUs (0.25 of a GPU for each rank)"),
        ({"ranks": 3, "gpus_per_rank": 0.5}, "3 ranks (0.5 of a GPU for each rank)"),
        ({"ranks": 4, "cpus_per_rank": 2}, "4 CPU-only ranks (2 CPUs for each rank)"),
        ({"gpus": 2, "model": "H100", "min_memory": 40 * GIB}, "2 GPUs (model 'H100', at least 40 GiB of memory)"),
    ],
)
def test_a_demand_reads_as_it_was_asked(terms, words):
    assert str(resource_request(NODES, **terms)) == words
