"""One simulated cluster of 2 nodes with 4 GPUs each, shared by these tests."""

import json
import signal
import sys
from contextlib import ExitStack

import httpx
import pytest

import gpumuster as gm
from gpumuster._cli import main

SHARED = "shared"
PREEMPT_GRACE = 6


@pytest.fixture(scope="session")
def shared_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUMUSTER_PREEMPT_GRACE", str(PREEMPT_GRACE))
        cluster = gm.local(nodes=2, gpus_per_node=4)
    with cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The shared group may be holding GPUs 2 to 5. Other groups, users and drains end with the test."""
    yield shared_cluster
    for group in shared_cluster.groups():
        if group.name != SHARED:
            group.close()
    for user in shared_cluster.users():
        shared_cluster.remove_user(user.name)
    for node in shared_cluster.topology().nodes:
        if node.drained:
            shared_cluster.resume(node)


@pytest.fixture
def new_user(cluster):
    """Adds a user, and gives a connection with their token."""
    with ExitStack() as stack:
        yield lambda name, **limits: stack.enter_context(gm.connect(cluster.url, cluster.add_user(name, **limits)))


@pytest.fixture
def empty_cluster(cluster):
    for group in cluster.groups():
        group.close()
    return cluster


@pytest.fixture
def group(cluster):
    """Ranks 0 and 1 on node 0, and ranks 2 and 3 on node 1. It is kept between tests, since ranks start slowly."""
    group = next((group for group in cluster.groups() if group.name == SHARED), None)
    if group is None:
        group = cluster.group(gpus=[2, 3, 4, 5], name=SHARED, detach=True)
        # Ranks are numbered node by node every time, whichever starts first. Groups of its own would take minutes.
        assert group.run(lambda: (gm.here().node, gm.here().local_rank)) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    yield group
    for handle in (group.tensors() | group.objects()).values():
        gm.drop(handle)
    if group.info().state != "ready":
        group.close()


@pytest.fixture
def http(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    with httpx.Client(base_url=cluster.url, headers=headers, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def cli(cluster, monkeypatch, capsys):
    """Runs the command line in this process, which saves importing torch each time. Returns what it printed."""
    monkeypatch.setenv("GPUMUSTER_URL", cluster.url)
    monkeypatch.setenv("GPUMUSTER_TOKEN", cluster.token)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["gpumuster", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == code, out + err
        return json.loads(out) if "--json" in arguments and "run" not in arguments else out + err

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in before.items():
        signal.signal(number, handler)
