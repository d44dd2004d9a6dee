"""Ray nodes that count GPUs while NVML does not load. Only a label makes those GPUs simulated ones."""

import json
import os
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

import gpumuster as gm
from support.browser import browsing
from support.programs import BIN, output_of, pointing_at
from support.servers import Serve, plain_ray

FAULT = "Ray counts 2 GPUs, but NVML does not start: NVML Shared Library Not Found."


@pytest.fixture(autouse=True)
def broken_nvml(tmp_path, monkeypatch):
    """An empty file comes before the real library, if this machine has one."""
    (tmp_path / "libnvidia-ml.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_without_the_label_the_node_is_faulty_wherever_a_user_looks(tmp_path):
    with (
        plain_ray(tmp_path, gpus=2, labels="") as env,
        Serve(tmp_path, "--ray-address", env["RAY_ADDRESS"], env=env) as server,
        server.connect() as cluster,
    ):
        (node,) = cluster.topology().nodes
        assert (node.gpus, node.simulated) == ((), False)
        assert node.fault == FAULT
        assert FAULT in server.output
        assert FAULT in output_of(BIN / "gpumuster", "topology", env=pointing_at(cluster))
        headers = {"Authorization": f"Bearer {cluster.token}"}
        reply = httpx.get(f"{cluster.url}/v1/topology", headers=headers, trust_env=False)
        assert reply.json()["nodes"][0]["fault"] == FAULT

        doctor = subprocess.run([BIN / "gpumuster", "doctor", "--json"], env=pointing_at(cluster), capture_output=True)
        (problem,) = [finding for finding in json.loads(doctor.stdout) if finding["level"] == "problem"]
        assert (doctor.returncode, problem["detail"]) == (1, f"{node.host} is faulty. {FAULT}")
        for advice in ("gpumuster/simulated", "LD_LIBRARY_PATH", "/usr/local/nvidia/lib64"):
            assert advice in problem["remedy"]

        with pytest.raises(gm.CapacityError, match=FAULT):
            cluster.group(gpus=1)
        with cluster.group(ranks=1) as group:
            assert group.run(lambda: "on its CPUs") == ["on its CPUs"]

        with browsing() as page:
            page.goto(cluster.page_url)
            card = page.get_by_role("region", name=node.host)
            expect(card.get_by_role("heading")).to_contain_text("faulty")
            expect(card).to_contain_text(FAULT)
            expect(page.get_by_text("--simulate")).to_have_count(0)
            assert page.errors == []


@pytest.mark.parametrize("value", ["yes", ""])
def test_with_the_label_the_gpus_are_simulated_whatever_its_value(tmp_path, value):
    with (
        plain_ray(tmp_path, gpus=2, labels=f"gpumuster/simulated={value}") as env,
        Serve(tmp_path, "--ray-address", env["RAY_ADDRESS"], env=env) as server,
        server.connect() as cluster,
    ):
        (node,) = cluster.topology().nodes
        assert (node.simulated, node.fault, [gpu.simulated for gpu in node.gpus]) == (True, None, [True, True])
        assert [finding for finding in cluster.doctor() if finding.level == "problem"] == []
