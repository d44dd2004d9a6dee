import pytest

from gpumuster_core.errors import InvalidError
from gpumuster_core.models import Gpu, Rank
from gpumuster_service.scheduler.visibility import visible_gpus

OLD, NEW = "565.57.01", "570.86.15"


def seen(kinds, *seats, driver=OLD):
    """What each rank sees. `kinds` has a word for each GPU, and each seat is a rank's node and its GPU ids."""
    gpus = {n: Gpu(n, 0, n, f"{kind}-{n}", "A100", 1) for n, kind in enumerate(kinds.split())}
    places = [Rank(rank, 0, 1, node, f"node-{node}", own) for rank, (node, own) in enumerate(seats)]
    return [visible_gpus(place, places, gpus, driver) for place in places]


def test_a_rank_sees_all_of_its_groups_whole_gpus_on_its_node():
    assert seen("GPU GPU GPU GPU GPU", (0, (2,)), (0, (0,)), (1, (3, 4))) == [[0, 2], [0, 2], [3, 4]]


@pytest.mark.parametrize("driver", [OLD, NEW, None])
def test_a_rank_on_a_mig_instance_sees_only_its_own(driver):
    assert seen("MIG MIG", (0, (0,)), (0, (1,)), (0, (1,)), driver=driver) == [[0], [1], [1]]


def test_a_mig_instance_is_hidden_from_ranks_on_whole_gpus_and_changes_nothing_on_other_nodes():
    seats = (0, (0,)), (0, (1, 2)), (1, (3,)), (1, (4,))
    assert seen("MIG GPU GPU GPU GPU", *seats) == [[0], [1, 2], [3, 4], [3, 4]]


@pytest.mark.parametrize("kinds", ["MIG MIG", "GPU MIG"])
def test_a_mig_instance_and_another_gpu_in_one_rank_need_driver_570(kinds):
    assert seen(kinds, (0, (0, 1)), driver=NEW) == [[0, 1]]
    with pytest.raises(InvalidError, match=f"GPUs 0, 1 on node-0, but with driver {OLD} .* one GPU for each rank"):
        seen(kinds, (0, (0, 1)))
