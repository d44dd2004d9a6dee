"""deploy/slurm under a real SLURM."""

import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import gpumuster as gm
from support.programs import BIN, EXAMPLES, ROOT, output_of
from support.slurm import slurm
from support.waiting import eventually, is_running

SCRIPT = ROOT / "deploy" / "slurm" / "gpumuster.sbatch"


@pytest.fixture(scope="module")
def in_slurm(tmp_path_factory):
    with slurm(tmp_path_factory.mktemp("slurm")) as env:
        yield env | {"PATH": f"{BIN}:{os.environ['PATH']}", "GPUMUSTER_DASHBOARD": "false"}


@pytest.fixture
def env(in_slurm, tmp_path):
    """With a temporary path that is too long for Ray's sockets. Afterwards nothing may be left."""
    (long := tmp_path / ("a-long-name-" * 10)).mkdir()
    before = set(Path(tempfile.gettempdir()).glob("gm-*"))
    yield in_slurm | {"TMPDIR": str(long)}
    eventually(lambda: not output_of("squeue", "--noheader", env=in_slurm))
    assert processes_of_jobs() == []
    assert (list(long.iterdir()), list(tmp_path.glob("*.json"))) == ([], [])
    assert set(Path(tempfile.gettempdir()).glob("gm-*")) <= before


def processes_of_jobs():
    processes = psutil.process_iter(["environ", "cmdline"])
    return [p.info["cmdline"] for p in processes if "SLURM_JOB_ID" in (p.info["environ"] or {}) and is_running(p.pid)]


def test_it_runs_the_discover_job_and_ends(env, tmp_path):
    command = ["sbatch", "--wait", "--output=log", SCRIPT, "python", EXAMPLES / "discover.py"]
    done = subprocess.run(command, env=env | {"GPUMUSTER_SIMULATE": "4"}, cwd=tmp_path, timeout=200)
    log = (tmp_path / "log").read_text()
    assert done.returncode == 0, log
    assert {"node 1 has GPUs [4, 5, 6, 7]", "all_reduce: tensor([10])"} <= set(log.splitlines())


def test_two_jobs_share_nodes_offer_only_their_grants_and_go_with_scancel(env, tmp_path):
    command = ["sbatch", "--parsable", "--gres=gpu:1", "--cpus-per-task=1", "--mem=3G", SCRIPT]
    jobs = [output_of(*command, env=env | {"GPUMUSTER_SIMULATE": "1"}, cwd=tmp_path).strip() for _ in range(2)]
    try:
        uuids = set()
        for job in jobs:
            log, file = tmp_path / f"slurm-{job}.out", tmp_path / f"gpumuster-{job}.json"
            eventually(lambda: log.exists() and "Ready." in log.read_text(), 150)  # noqa: B023
            assert file.stat().st_mode & 0o777 == 0o600
            with gm.connect(file) as cluster:
                topology = cluster.topology()
                assert [(len(node.gpus), node.cpus, node.memory) for node in topology.nodes] == [(1, 1, 3 << 30)] * 2
                uuids |= {gpu.uuid for gpu in topology.gpus}
                group = cluster.group(gpus=1, detach=True)
                assert group.all_reduce([7]) == 7
                with pytest.raises(gm.CapacityError):
                    group.zeros("too-large", 1 << 30)
                assert cluster.token not in log.read_text()
        assert len(uuids) == 4
        assert processes_of_jobs()
    finally:
        output_of("scancel", *jobs, env=env)


def test_the_job_ends_if_its_server_cannot_start(env, tmp_path):
    done = subprocess.run(
        ["sbatch", "--wait", "--output=log", SCRIPT],
        env=env | {"GPUMUSTER_HOST": "192.0.2.1"},
        cwd=tmp_path,
        timeout=100,
    )
    assert done.returncode == 1
    assert "No network interface" in (tmp_path / "log").read_text()
