import pytest

import gpumuster as gm
from gpumuster._gpu_doctor import compare_uuids
from gpumuster_workers.rank.gpu_checks import RankFacts


def ranks_on(*uuids):
    return [RankFacts(rank, "node-a", "cuda:0", uuid, "2.13.0", None, None, {}) for rank, uuid in enumerate(uuids)]


def test_a_mig_instance_counts_as_checked_only_if_cuda_has_told_its_uuid():
    assert compare_uuids(["GPU-a", "MIG-b"], ranks_on("a", "b")).startswith("Each rank is on")
    assert compare_uuids(["GPU-a", "MIG-b"], ranks_on("a", "whole")).startswith("Not checked for rank 1:")


def test_a_rank_on_the_wrong_gpu_is_found_also_beside_a_mig_instance():
    with pytest.raises(gm.StateError, match="Rank 1 on node-a was given GPU-b, but is on GPU-c"):
        compare_uuids(["MIG-a", "GPU-b"], ranks_on("whole", "c"))
