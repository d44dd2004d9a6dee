"""`start_timeout` limits a node's start. Ray has shorter limits of its own, which these tests outlast."""

import os
import re

import psutil
import pytest

import gpumuster as gm
from support.programs import script
from support.servers import command_line, family
from support.waiting import eventually

SLOW_RAYLET = """
    import subprocess

    start = subprocess.Popen.__init__

    def start_differently(self, args, *more, **options):
        if str(args[0]).endswith("/raylet"):
            args = ["sh", "-c", {first!r} + '; exec "$@"', "-", *args]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_differently
    """

SLOW_AGENTS = """
    import pathlib, sys, time

    if any(word.endswith(("dashboard/agent.py", "runtime_env/agent/main.py")) for word in sys.orig_argv[:3]):
        time.sleep(20)
        pathlib.Path({mark!r}).touch()
    """


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    def install(source):
        script(tmp_path, source, "sitecustomize.py")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_a_raylet_may_take_longer_than_the_30_s_that_ray_gives_it(in_every_process, tmp_path):
    in_every_process(SLOW_RAYLET.format(first=f"sleep 35; touch {tmp_path}/was-slow"))
    with gm.local(gpus_per_node=1) as cluster:
        assert (tmp_path / "was-slow").exists()
        assert len(cluster.topology().gpus) == 1


def test_rays_agents_may_take_longer_than_the_15_s_that_a_raylet_gives_them(in_every_process, tmp_path):
    in_every_process(SLOW_AGENTS.format(mark=f"{tmp_path}/was-slow"))
    with gm.local(gpus_per_node=1) as cluster:
        eventually((tmp_path / "was-slow").exists)
        assert cluster.group(gpus=1).run(lambda: "ran") == ["ran"]
        (raylet,) = [line for line in map(command_line, family(os.getpid())) if re.match(r"\S*/raylet ", line)]
        given = set(re.findall(r"--(?:grpc|listen|metrics-export|runtime-env-agent)-port=(\d+)", raylet))
        assert len(given) == 4
        eventually(lambda: given <= {str(c.laddr.port) for c in psutil.net_connections() if c.status == "LISTEN"})


def test_a_raylet_that_never_comes_is_given_up_at_the_start_timeout(in_every_process, monkeypatch):
    in_every_process(SLOW_RAYLET.format(first="sleep 600"))
    monkeypatch.setenv("GPUMUSTER_START_TIMEOUT", "10")
    with pytest.raises(gm.DeadlineError, match=r"Ray did not start within 10 s\. GPUMUSTER_START_TIMEOUT"):
        gm.local(gpus_per_node=1)
    assert family(os.getpid()) == []


def test_a_raylet_that_ends_is_not_waited_for_and_its_error_is_shown(in_every_process):
    in_every_process(SLOW_RAYLET.format(first='set -- "$@" --store_socket_name=/no/such/folder/socket'))
    with pytest.raises(gm.UnavailableError, match=r"(?s)raylet .* while it was starting.*No such file or directory"):
        gm.local(gpus_per_node=1)
