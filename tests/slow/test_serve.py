"""`gpumuster serve` and `gpumuster join`."""

import os
import signal
import socket
import subprocess
import time

import httpx
import pytest
import torch

import gpumuster as gm
from support.programs import BIN, new_certificate
from support.servers import Command, Serve, segments, survivors
from support.waiting import eventually


def refusal(*arguments, **env):
    done = subprocess.run(
        [BIN / "gpumuster", *map(str, arguments)], capture_output=True, text=True, env=os.environ | env
    )
    assert 1 <= done.returncode <= 6
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=str)
def test_stopping_leaves_no_process_and_no_shared_memory(tmp_path, how):
    with Serve(tmp_path, "--simulate", "1") as server, server.connect() as cluster:
        cluster.group(gpus=1, detach=True).zeros("table", (64, 1 << 20), torch.uint8)
        started = server.family()
        assert segments()
        server.process.send_signal(how)
        time.sleep(0.05)  # So that the next signal finds it in the middle of stopping.
        assert server.stop(signal.SIGTERM) == 0
        assert (survivors(started), segments()) == ([], set())


def test_connect_finds_this_users_server_whose_token_nobody_else_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    with pytest.raises(gm.UnavailableError, match="gpumuster serve"):
        gm.connect()
    with Command(
        [BIN / "gpumuster", "serve", "--simulate", "2", "--port", 0], "gm.connect()", tmp_path / "log"
    ) as server:
        with gm.connect() as cluster:
            assert len(cluster.topology().gpus) == 2
        (file,) = tmp_path.rglob("token")
        assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (cluster.token, 0o600)
        assert cluster.token not in server.output
        assert "Another server" in refusal("serve", "--port", 0, "--state-dir", file.parent)


def test_a_node_that_joins_shows_up_and_keeps_its_numbers_when_it_comes_back(tmp_path):
    with Serve(tmp_path, "--simulate", "1") as server, server.connect() as cluster:
        assert "token is wrong" in refusal("join", server.url, GPUMUSTER_TOKEN="wrong")
        assert "Only the server's own token" in refusal("join", server.url, GPUMUSTER_TOKEN=cluster.add_user("ada"))
        with server.join(tmp_path / "join.log", "--simulate", "2") as joined:
            before = cluster.topology()
            assert [(gpu.id, gpu.node) for gpu in before.gpus] == [(0, 0), (1, 1), (2, 1)]
            group = cluster.group(gpus=[0, 2])
            assert group.all_reduce([1, 2]) == 3
            started = joined.family()
        assert survivors(started) == []
        eventually(lambda: group.info().state == "failed" and not cluster.topology().nodes[1].alive)
        with pytest.raises(gm.StateError, match="while groups are on it"):
            cluster.forget(1)
        group.close()
        host = before.nodes[1].host
        assert host in str(cluster.topology()) and host in str(cluster.doctor())
        cluster.forget(host)
        assert host not in str(cluster.topology()) + str(cluster.doctor())
        assert [gpu.id for gpu in cluster.topology().gpus] == [0, 1, 2]
        with server.join(tmp_path / "join.log", "--simulate", "2"):
            assert cluster.topology() == before


def test_a_crashed_service_comes_back_with_its_groups_tensors_and_runs(tmp_path):
    with Serve(tmp_path, "--simulate", "2x1") as server, server.connect() as cluster:
        group = cluster.group(gpus=2, name="g")
        table, pids, go = group.put("table", torch.arange(4)), group.run(os.getpid), tmp_path / "go"

        def wait_for_go():
            print("waiting")
            while not go.exists():
                time.sleep(0.05)
            return "went"

        run = group.submit(wait_for_go)
        eventually(lambda: run.logs().count("waiting") == 2)
        (server.state / "token").unlink()
        server.member("gpumuster_service.main").kill()
        assert table[[3, 0]].tolist() == [3, 0]
        assert cluster.find("g").tensor("table").shape == (4,)
        assert "crashed" in server.output
        assert httpx.get(f"{server.url}/v1/groups", trust_env=False).status_code == 401
        assert run.status == "running"
        go.touch()
        assert run.result() == ["went"] * 2
        assert group.run(os.getpid) == pids
        group.close()
        assert cluster.group(gpus=2).all_reduce([1, 2]) == 3


def test_what_keeps_a_server_from_starting_is_said_in_one_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Choose another --port" in refusal("serve", "--port", port)
    assert "No Ray cluster answers" in refusal("serve", "--port", 0, "--ray-address", f"127.0.0.1:{port}")
    assert "No answer from the gpumuster service" in refusal("join", f"127.0.0.1:{port}", GPUMUSTER_TOKEN="t")
    assert "Set GPUMUSTER_TOKEN" in refusal("join", f"127.0.0.1:{port}")
    assert "autoscale needs" in refusal("serve", "--autoscale")
    (tmp_path / "users.json").write_text("{")
    assert "Restore it" in refusal("serve", "--port", 0, "--state-dir", tmp_path)
    assert "NODESxGPUS" in refusal("serve", "--simulate", "many")
    assert "No network interface" in refusal("serve", "--host", "192.0.2.1")


def test_with_a_certificate_rest_and_the_relay_use_tls(tmp_path, monkeypatch):
    cert, key = new_certificate(tmp_path)
    assert "must be PEM files that belong together" in refusal("serve", "--port", 0, "--tls-cert", cert)
    options = ["--simulate", "1", "--tls-cert", cert, "--tls-key", key, "--allowed-hosts", "gpus.example"]
    with Serve(tmp_path, *options, "--tensor-memory", "1MiB") as server:
        assert server.url.startswith("https://")
        with pytest.raises(gm.AuthError, match="GPUMUSTER_CA_FILE"):
            server.connect()
        with pytest.raises(gm.UnavailableError):
            gm.connect(server.url.replace("https", "http"), server.token)
        monkeypatch.setenv("GPUMUSTER_STATE_DIR", str(server.state))
        with gm.connect() as cluster:
            cluster._client.request("GET", "/v1/topology", headers={"Host": "gpus.example"})
        monkeypatch.delenv("GPUMUSTER_STATE_DIR")
        monkeypatch.setenv("GPUMUSTER_CA_FILE", str(cert))
        monkeypatch.setenv("GPUMUSTER_RELAY", "1")
        with server.connect() as cluster:
            group = cluster.group(gpus=1)
            assert group.put("table", torch.arange(3))[[2]] == 2
            with pytest.raises(gm.CapacityError, match="needs 1 MiB"):
                group.zeros("second", 1 << 18)


def test_a_state_file_of_a_newer_format_keeps_a_server_from_starting_and_is_left_alone(tmp_path):
    (tmp_path / "state.json").write_text('{"version": 99}')
    assert "has format 99" in refusal("serve", "--port", 0, "--state-dir", tmp_path)
    assert (tmp_path / "state.json").read_text() == '{"version": 99}'
