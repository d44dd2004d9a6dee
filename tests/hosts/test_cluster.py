"""`gpumuster serve` on one host and `gpumuster join` on another."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.programs import EXAMPLES, output_of, pointing_at, script
from support.servers import Serve, command_line, segments, survivors
from support.values import counting
from support.waiting import eventually, is_running


@pytest.fixture(scope="module")
def server(rig):
    with (
        Serve(rig.folder, "--host", rig.a.address, "--simulate", "4", prefix=rig.a.prefix) as server,
        server.join(rig.folder / "join.log", "--simulate", "4", prefix=rig.b.prefix) as server.joined,
    ):
        yield server
        started = server.family() + server.joined.family()
    assert (survivors(started), segments()) == ([], set())


@pytest.fixture
def cluster(server):
    with server.connect() as cluster:
        yield cluster
    with server.connect() as cluster:
        assert ([gpu.free for gpu in cluster.topology().gpus], segments()) == ([1] * 8, set())


@pytest.fixture(scope="module", params=["direct", "confined"])
def client(request, rig, server):
    """The second can reach nothing but the service's port."""
    host = rig.host(request.param)
    if request.param == "confined":
        rig.confine(host, rig.a.address, urlsplit(server.url).port)
    return host


def test_the_five_jobs_run_across_hosts(cluster, client, tmp_path):
    def run(path):
        return output_of(*client.prefix, sys.executable, path, env=pointing_at(cluster)).splitlines()

    assert run(EXAMPLES / "discover.py")[::4] == ["node 0 has GPUs [0, 1, 2, 3]", "GPUs 1, 2 and 6 add up to [9, 9, 9]"]
    assert run(EXAMPLES / "two_gpus_a_rank.py")[3] == "rank 3: GPUs [6, 7], local world size 2"
    assert json.loads(run(EXAMPLES / "gather_rows.py")[-1]) == counting(80, 5)[[0, 20, 30, 45, 75]].tolist()
    objects = """
        import torch, torch.distributed as dist, gpumuster as gm

        class Agent:
            def act(self, state, master):
                master.append(gm.here().host)
                dist.all_reduce(state)
                return int(state)

        group = gm.connect().group(gpus=2, strategy="spread")
        group.run(lambda: gm.here().share("buffer", list).extend(range(5 * gm.here().rank, 5 * gm.here().rank + 5)))
        print(sorted(group.object("buffer")))
        master = group.share("master", list)
        print(group.spawn(Agent).act.each(torch.tensor([[1], [2]]), [master] * 2), sorted(master))
        print(group._link.relayed)
        """
    agents = "[3, 3] ['node-a-sim0', 'node-b-sim0']"
    assert run(script(tmp_path, objects)) == [str(list(range(10))), agents, str(client.name == "confined")]


def test_serve_prints_the_line_that_joins_without_the_token_in_its_log(server):
    assert f"GPUMUSTER_TOKEN=$(cat {server.state}/token) gpumuster join {server.url}" in server.output


def test_four_groups_start_at_once_on_the_right_interface_while_port_29500_is_taken(rig, cluster):
    def look():
        dist.all_reduce(total := torch.tensor(gm.here().rank + 1))
        resolved = socket.gethostbyname(socket.gethostname())
        return int(total), resolved, os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]

    with rig.a.entered():
        taken = socket.create_server(("", 29500))
    with taken, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda gpu: cluster.group(gpus=[gpu, gpu + 4]).run(look), range(4))
        assert list(results) == [[(3, "127.0.1.1", "wlan0", "=wlan0")] * 2] * 4


def test_the_token_is_in_no_arguments_and_no_log(server, cluster):
    with pytest.raises(gm.RankError) as caught:
        cluster.group(gpus=[0, 4]).run(lambda: 1 / 0)
    family = server.family() + server.joined.family()
    sessions = {
        word.partition("=")[2] for p in family for word in command_line(p).split() if word.startswith("--temp_dir=")
    }
    logs = [path for folder in sessions for path in Path(folder).rglob("*") if path.is_file()]
    texts = {"error": str(caught.value), "serve": server.output, "join": server.joined.output}
    texts |= {str(process): command_line(process) for process in family}
    texts |= {str(path): path.read_text(errors="replace") for path in logs}
    assert len(logs) > 10
    assert [name for name, text in texts.items() if server.token in text] == []


def test_ray_refuses_a_driver_without_the_token(rig, server, cluster):
    address = cluster._client.request("GET", "/v1/cluster").json()["ray_address"]
    code = "import sys, ray._raylet as r; r.GcsClient(sys.argv[1]).internal_kv_keys(b'', None, 5)"
    env = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_py_gcs_connect_timeout_s": "3"}
    tried = [
        subprocess.run([sys.executable, "-c", code, address], env=env | {"RAY_AUTH_TOKEN": token}, capture_output=True)
        for token in (server.token, "wrong")
    ]
    assert [done.returncode == 0 for done in tried] == [True, False]


def test_a_node_whose_cpus_are_merely_busy_is_not_given_up(rig, server, cluster):
    group = cluster.group(gpus=[0, 4])
    burn = [*rig.b.prefix, "timeout", "15", "sh", "-c", "while :; do :; done"]
    with ExitStack() as stack:
        for _ in range(12 * psutil.cpu_count()):
            stack.enter_context(subprocess.Popen(burn))
    assert "lost" not in server.output
    assert group.all_reduce([1, 2]) == 3


@pytest.mark.parametrize("fault", ["cut off", "killed"])
def test_a_lost_node_fails_its_groups_alone_and_comes_back_with_its_numbers(rig, server, cluster, fault):
    before = cluster.topology()
    group, bystander = cluster.group(gpus=[0, 4]), cluster.group(gpus=[1, 2])
    table, far = group.put("table", counting(4)), group.ranks[1].pid
    assert table[:].tolist() == [0, 1, 2, 3]
    run = group.submit(lambda: time.sleep(600) if gm.here().rank else dist.barrier())
    eventually(lambda: group.diagnose().waiting)

    began = time.monotonic()
    if fault == "cut off":
        rig.cut_off(rig.b)
    else:
        supervisor, *rest = server.joined.family()
        supervisor.suspend()
        for process in rest:
            with suppress(psutil.Error):
                process.kill()
    try:
        with ThreadPoolExecutor(1) as pool:
            lost_rows = pool.submit(table.gather, [3])
            eventually(lambda: not cluster.topology().nodes[1].alive)
            assert time.monotonic() - began < 10
            assert isinstance(lost_rows.exception(10), gm.UnavailableError)
        assert "node-b" in str(lost_rows.exception())
        with pytest.raises(gm.RankError, match="node-b-sim0 was lost with its node"):
            run.result()
        assert table[[1, 0]].tolist() == [1, 0]
        assert (group.info().state, bystander.all_reduce([1, 2])) == ("failed", 3)
        group.close()
        bystander.close()
    finally:
        rig.connect(rig.b) if fault == "cut off" else supervisor.send_signal(signal.SIGCONT)
    eventually(lambda: cluster.topology() == before, 120)
    assert not is_running(far)
    assert cluster.group(gpus=[0, 4]).all_reduce([1, 2]) == 3


def test_while_the_service_is_down_data_flows_and_afterwards_everything_is_there(server, cluster):
    def create():
        body, headers = {"gpus": [1], "detach": True}, {"Idempotency-Key": "once"}
        return cluster._client.request("POST", "/v1/groups", body, headers=headers).json()["id"]

    group, once = cluster.group(gpus=[0, 4], name="g", ttl=4), create()
    queued = cluster.request(gpus=[4], wait=600)
    table, notes = group.put("table", counting(4)), group.options(rank=1).share("notes", list, "a")
    group.run(print, "before")
    supervisor, service = server.family()[0], server.member("gpumuster_service.main")
    supervisor.suspend()
    try:
        service.kill()
        lease_end = time.monotonic() + 5
        while time.monotonic() < lease_end:
            table[3] = 7
            assert (table[[0, 3]].tolist(), notes[:]) == ([0, 7], ["a"])
    finally:
        supervisor.resume()
    found = cluster.find("g")
    assert "crashed" in server.output
    assert (found.tensor("table")[:].tolist(), found.object("notes")[:], create()) == ([0, 1, 2, 7], ["a"], once)
    assert queued.info().place == 1
    group.close()
    assert queued.wait().gpus == [4]
    cluster.find(once).close()
