"""A node with a GPU that Ray's autoscaler has added, and that has no node server while it is idle."""

import pytest
import torch

import gpumuster as gm
from emulation.machine import is_emulated
from support.servers import Serve, plain_ray
from support.waiting import eventually

WORKER = {"CPU": 2, "GPU": 1, "TPU": 0, "object_store_memory": 100 << 20}
CLUSTER = {
    "max_workers": 1,
    "idle_timeout_minutes": 10,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 8}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": WORKER, "node_config": {}, "max_workers": 1},
    },
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("faults")
        patch.setenv("EMULATED_FAULTS", str(folder))
        yield folder


@pytest.fixture(scope="module")
def grown_cluster(tmp_path_factory, faults):
    folder = tmp_path_factory.mktemp("autoscaling")
    with (
        plain_ray(folder, gpus=0, labels="", autoscaling=CLUSTER) as env,
        Serve(folder, "--ray-address", env["RAY_ADDRESS"], "--autoscale", env=env) as server,
        server.connect() as cluster,
    ):
        cluster.group(gpus=1, wait=120).close()
        yield cluster


def resting_gpu(cluster):
    """Without a node server, nothing reads the GPU's memory."""
    eventually(lambda: cluster.topology().gpus[0].memory_used is None)
    return cluster.topology().gpus[0]


def test_a_node_that_has_rested_has_the_same_gpu_and_readings_again(grown_cluster):
    before = resting_gpu(grown_cluster)
    with grown_cluster.group(gpus=1) as group:
        assert group.run(lambda: torch.arange(4, device="cuda").sum().item()) == [6]
        eventually(lambda: grown_cluster.topology().gpus[0].memory_used is not None)
        assert [(gpu.id, gpu.uuid, gpu.simulated) for gpu in grown_cluster.topology().gpus] == [(0, before.uuid, False)]


@pytest.mark.skipif(not is_emulated(), reason="a real GPU cannot be made to fail")
def test_a_gpu_that_has_failed_while_its_node_rested_is_given_to_nobody(grown_cluster, faults):
    (faults / resting_gpu(grown_cluster).uuid).write_text("3")
    with pytest.raises(gm.CapacityError, match="3 uncorrectable memory errors"):
        grown_cluster.group(gpus=1)
