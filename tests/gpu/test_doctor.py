"""`gpumuster doctor --gpus`."""

import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from gpumuster._gpu_doctor import GpuReport, _Checks
from gpumuster_workers.rank import gpu_checks
from support.programs import BIN, pointing_at

CHECKS = ["group", "identity", "within nodes", "between nodes", "GPU shard", "recovery"]


def test_it_takes_the_free_gpus_passes_every_check_and_gives_them_back(empty_cluster, gpu_count):
    held = [empty_cluster.group(gpus=[1])] if gpu_count > 1 else []
    free = [gpu for gpu in empty_cluster.topology().gpus if gpu.free]
    command = [BIN / "gpumuster", "doctor", "--gpus", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=pointing_at(empty_cluster)).stdout)
    found = [(finding["check"], finding["level"]) for finding in report["findings"]]
    assert (found[-len(CHECKS) :], report["errors"]) == ([(check, "ok") for check in CHECKS], {})
    assert (report["simulated"], "nccl" in report["backend"]) == (False, True)
    assert [f"GPU-{rank['uuid']}" for rank in report["ranks"]] == [gpu.uuid for gpu in free]
    hosts = [rank["host"] for rank in report["ranks"]]
    measured = {host for host in hosts if hosts.count(host) > 1} | ({"all nodes"} if len(set(hosts)) > 1 else set())
    assert {name for name, speed in report["bus_gbps"].items() if speed > 0} == measured
    assert [group.id for group in empty_cluster.groups()] == [group.id for group in held]


def test_a_rank_on_the_wrong_gpu_and_a_wrong_sum_are_problems_with_remedies(empty_cluster):
    if len(empty_cluster.topology().nodes[0].gpus) < 2:
        pytest.skip("needs two GPUs")

    def spoil():
        torch.cuda.set_device(0)
        gpu_checks.dist = SimpleNamespace(**vars(gpu_checks.dist) | {"all_reduce": lambda tensor, group=None: None})

    group, report = empty_cluster.group(gpus=[0, 1]), GpuReport(empty_cluster.topology())
    group.run(spoil)
    _Checks(group, report).run_all()
    problems = {finding.check: finding for finding in report.findings if finding.level == "problem"}
    assert "Rank 1 on" in problems["identity"].detail
    assert report.topology.gpus[1].uuid in problems["identity"].detail
    assert "wrong sum" in report.errors["within nodes"]
    assert all(finding.remedy for finding in problems.values())
