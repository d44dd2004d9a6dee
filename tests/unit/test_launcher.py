"""Reading a launcher's variables, and sharing out a node's GPUs."""

import pytest

from gpumuster_core.errors import StateError
from gpumuster_workers.attach.launcher import Report, first_host, places, rendezvous_variables


def placed(*ranks):
    """Each rank is given as its launcher's node number, its machine and the GPUs that it sees."""
    found = places([Report(node, machine, "host", "", 1, tuple(gpus)) for node, machine, gpus in ranks])
    return [(place.node, place.local_rank, place.local_world_size, place.gpus, list(own)) for place, own in found]


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[007-009,012],cpu1", "gpu007"),
        ("cpu1,gpu[2-3]", "cpu1"),
        ("r[1,3]n[05-06]", "r1n05"),
    ],
)
def test_the_first_host_of_a_slurm_list(hostlist, first):
    assert first_host(hostlist) == first


def test_ranks_that_are_dealt_round_the_nodes_still_find_their_neighbours():
    ranks = [(node, "same", "abcd") for node in "0101"]
    assert placed(*ranks) == [
        (0, 0, 2, (0, 2), [0, 2]),
        (1, 0, 2, (4, 6), [0, 2]),
        (0, 1, 2, (1, 3), [1, 3]),
        (1, 1, 2, (5, 7), [1, 3]),
    ]


@pytest.mark.parametrize(
    ("bound", "current", "own"),
    [
        ((None, None), (0, 0), [[0, 2], [1, 3]]),
        ((None, None), (0, 2), [[0, 1], [2, 3]]),
        ((None, None), (1, 0), [[1, 2], [0, 3]]),
        ((3, 2), (0, 1), [[3, 0], [2, 1]]),
    ],
    ids=["local ranks", "every other one", "crossed", "bound"],
)
def test_a_ranks_first_gpu_is_the_bound_one_or_the_scripts_or_that_of_its_local_rank(bound, current, own):
    reports = [Report("0", "m", "host", "", 1, tuple("abcd"), *chosen) for chosen in zip(bound, current, strict=True)]
    assert [positions for _, positions in places(reports)] == own


def test_without_a_node_number_the_machine_decides():
    assert [row[:3] for row in placed((None, "a", ""), (None, "b", ""), (None, "b", ""))] == [
        (0, 0, 1),
        (1, 0, 2),
        (1, 1, 2),
    ]


def test_a_rank_that_is_bound_to_its_own_gpu_keeps_it():
    assert [row[3:] for row in placed(("0", "m", "a"), ("0", "m", "b"))] == [((0,), [0]), ((1,), [0])]


def test_more_ranks_than_gpus_take_turns():
    assert [row[3] for row in placed(*[("0", "m", "ab")] * 3)] == [(0,), (1,), (0,)]


def test_a_batch_script_without_srun_is_no_job_of_several_ranks():
    assert rendezvous_variables({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_a_job_with_too_few_variables_is_refused_and_not_split_into_jobs_of_one():
    with pytest.raises(StateError, match=r"no RANK.*after fabric\.launch"):
        rendezvous_variables({"WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "1"})
