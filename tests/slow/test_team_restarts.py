"""Users, drains, jobs and the history, through a killed service, a restart of `serve`, and a new Ray cluster."""

import os
import signal

import pytest

import gpumuster as gm
from support.programs import BIN, script
from support.servers import Command, Serve, survivors
from support.waiting import eventually

WAITS_FOR_A_FILE = """
    import pathlib, signal, sys, time

    signal.signal(signal.SIGTERM, lambda *_: print("warned"))
    print("began")
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.02)
    print("ended")
    """


def outcomes(cluster):
    return {entry.name: entry.outcome for entry in cluster.history(kind="group")}


def test_all_that_a_team_has_set_up_outlasts_the_service_and_the_cluster(tmp_path):
    env = os.environ | {"GPUMUSTER_TOKEN": "the-servers-own"}
    start_head = [BIN / "gpumuster", "head", "--simulate", "2x1", "--ray-port", 0, "--no-dashboard"]
    go, waiting = tmp_path / "go", ["python", script(tmp_path, WAITS_FOR_A_FILE)]

    def require_team(cluster):
        assert [(user.name, user.max_gpus) for user in cluster.users()] == [("ada", 2)]
        assert [node.drain_reason for node in cluster.topology().nodes] == [None, "a fan"]
        with gm.connect(cluster.url, token) as ada:
            assert ada.whoami().name == "ada"
        with pytest.raises(gm.AuthError):
            gm.connect(cluster.url, revoked)

    with Command(start_head, "--head", tmp_path / "head.log", env) as head:
        options = ["--head", head.output.split()[-1], "--preempt-grace", 600]
        with Serve(tmp_path, *options, env=env) as server, server.connect() as cluster:
            token, revoked = cluster.add_user("ada", max_gpus=2), cluster.add_user("bob")
            with gm.connect(server.url, token) as ada:
                spot = ada.launch([*waiting, go], gpus=[0], name="spot", preemptible=True)
                eventually(lambda: spot.info().state == "ready" and "began" in spot.logs())
                ada.launch(["echo", "it ran"], gpus=[0], name="queued", timeout=5)
            cluster.drain(1, "a fan")
            cluster.launch(["true"], gpus=1, name="urgent", priority=1)
            eventually(lambda: "warned" in cluster.find("spot").logs())
            cluster.request(gpus=1, name="withdrawn", wait=60).close()
            cluster.remove_user("bob")
            before = cluster.find("spot").info()

            server.member("gpumuster_service.main").kill()
            require_team(cluster)
            assert outcomes(cluster) == {"withdrawn": "cancelled"}

        with Serve(tmp_path, *options, env=env) as server, server.connect() as cluster:
            require_team(cluster)
            after = eventually(lambda: cluster.find("spot").info().running and cluster.find("spot").info())
            assert (after.owner, after.created, after.preempted) == ("ada", before.created, before.preempted)
            assert [cluster.find(name).info().place for name in ("urgent", "queued")] == [1, 2]
            go.touch()
            eventually(lambda: cluster.groups() == [])
            history = {"withdrawn": "cancelled", "spot": "preempted", "urgent": "succeeded", "queued": "succeeded"}
            assert outcomes(cluster) == history
            logs = [cluster.history(group=name)[0].logs for name in ("spot", "queued")]
            assert logs == ["[rank 0] ended\n", "[rank 0] it ran\n"]  # So it was not warned again.
            cluster.launch(["true"], gpus=[1], name="stranded")
            started = server.family()
            server.process.send_signal(signal.SIGKILL)
            eventually(lambda: survivors(started) == [])

    with Serve(tmp_path, "--simulate", "2x1", env=env) as server, server.connect() as cluster:
        require_team(cluster)
        assert outcomes(cluster) == history | {"stranded": "lost"}
        with pytest.raises(gm.NotFoundError, match="was preempted for group 'urgent'"):
            cluster.find(spot.id)
    assert not any(token.encode() in file.read_bytes() for file in server.state.rglob("*") if file.is_file())
