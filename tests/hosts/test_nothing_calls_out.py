"""A cluster looks up no outside name, sends nothing to the user's proxy, and dials no outside address."""

import json
import os
import socket
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import gpumuster as gm
from support.hosts import Rig
from support.outside import Outside
from support.programs import BIN, output_of, script
from support.servers import Command, Serve, command_line
from support.waiting import eventually

TOKEN = "0123456789abcdef" * 4
PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "grpc_proxy")
# torch's store asks what the nodes' own addresses are called, for its log, and has no setting against that.
NAMES_OF_THE_NODES = {f"{backwards}.in-addr.arpa" for backwards in ("1.0.0.127", "1.0.77.10", "2.0.77.10")}

LOCAL_SCRIPT = """
    import time, gpumuster as gm

    cluster = gm.local(gpus_per_node=1)
    print("up", cluster.url, cluster.token, flush=True)
    time.sleep(600)
    """


@pytest.fixture
def rig(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Rig(tmp_path) as rig:
        yield rig


def watched_host(rig, name):
    host = rig.host(name)
    host.outside = rig.enter_context(Outside(host, rig.folder))
    host.proxies = dict.fromkeys(PROXY_VARIABLES, host.outside.proxy_url)
    host.proxies |= {"no_proxy": "wiki.example", "NO_PROXY": "mail.example"}
    return host


def await_usage_report(head):
    """Ray's head logs this line just before it sends its one report."""
    (line,) = [line for line in map(command_line, head.family()) if "gcs_server --" in line]
    log = Path(line.partition("--log_dir=")[2].split()[0], "dashboard.log")
    eventually(lambda: "Usage reporting is disabled" in log.read_text())


def await_metrics(*commands):
    """Each process of Ray starts to send metrics as soon as its node's agent is up, and logs that."""
    for command in commands:
        (line,) = [line for line in map(command_line, command.family()) if "/raylet --" in line]
        logs = Path(line.partition("--log_dir=")[2].split()[0])
        eventually(lambda logs=logs: any("Exporter initialized" in log.read_text() for log in logs.glob("raylet*.out")))


def call_out():
    """What a rank may do, by each of the three ways. It shows that the test would notice."""
    with suppress(OSError):
        socket.getaddrinfo("by-name.invalid", 80)
    with suppress(OSError):
        urllib.request.urlopen("http://by-proxy.invalid/")
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.sendto(b"", ("172.17.0.2", 9))  # On the host's own, empty bridge.


def assert_only_the_ranks_called_out(host, *, by_proxy):
    names = set(host.outside.look_ups) - NAMES_OF_THE_NODES
    assert (names, set(host.outside.proxied), host.outside.dialled) == (
        {"by-name.invalid"} if by_proxy else {"by-name.invalid", "by-proxy.invalid"},
        {"GET http://by-proxy.invalid/"} if by_proxy else set(),
        ["172.17.0.2"],
    )


@pytest.mark.parametrize("by_proxy", [False, True], ids=["without a proxy", "with a proxy"])
def test_a_local_cluster_calls_nobody(rig, by_proxy):
    host = watched_host(rig, "laptop")
    env = os.environ | (host.proxies if by_proxy else {})
    command = [*host.prefix, sys.executable, script(rig.folder, LOCAL_SCRIPT)]
    with Command(command, "up http", rig.folder / "log", env) as local, host.entered():
        await_usage_report(local)
        await_metrics(local)
        with gm.connect(*local.output.split()[-2:]) as cluster, cluster.group(gpus=1) as group:
            group.run(call_out)
    assert_only_the_ranks_called_out(host, by_proxy=by_proxy)


def test_head_serve_and_join_go_past_the_proxy_and_ranks_and_commands_keep_it(rig, monkeypatch):
    first, second = watched_host(rig, "first"), watched_host(rig, "second")
    options = ["--host", first.address]
    monkeypatch.setenv("GPUMUSTER_TOKEN", TOKEN)
    head_command = [*first.prefix, BIN / "gpumuster", "head", *options, "--simulate", "1"]
    env = os.environ | first.proxies
    with (
        Command(head_command, "is up", rig.folder / "head.log", env) as head,
        Serve(rig.folder, *options, "--head", f"{first.address}:6379", env=env, prefix=first.prefix) as server,
        Command(
            [*second.prefix, BIN / "gpumuster", "join", server.url, "--simulate", "1"],
            "Joined",
            rig.folder / "join.log",
            os.environ | second.proxies,
        ) as joined,
        first.entered(),
    ):
        await_usage_report(head)
        await_metrics(head, joined)
        assert "2 GPUs on 2 nodes" in output_of(
            *first.prefix, BIN / "gpumuster", "topology", "--url", server.url, env=env
        )
        for name, value in (first.proxies | {"GPUMUSTER_RELAY": "1"}).items():
            monkeypatch.setenv(name, value)
        with server.connect() as cluster, cluster.group(gpus=2) as group:
            assert group.put("table", torch.arange(4))[[3, 0]].tolist() == [3, 0]
            names = list(first.proxies)
            assert group.run(lambda: {name: os.environ[name] for name in names}) == [first.proxies, second.proxies]
            dump = f"import json, os; json.dump(dict(os.environ), open('{rig.folder}/' + os.environ['RANK'], 'w'))"
            group.launch(["python", "-c", dump])
            for rank, host in enumerate((first, second)):
                assert json.loads((rig.folder / str(rank)).read_text()).items() >= host.proxies.items()
            group.run(call_out)
    assert_only_the_ranks_called_out(first, by_proxy=True)
    assert_only_the_ranks_called_out(second, by_proxy=True)


def test_a_client_on_another_machine_still_goes_through_its_proxy(rig, monkeypatch):
    client, server = watched_host(rig, "client"), rig.host("server")
    monkeypatch.setenv("http_proxy", client.outside.proxy_url)
    with client.entered(), pytest.raises(gm.UnavailableError, match="answered 403"):
        gm.connect(server.address, TOKEN)
    assert client.outside.proxied == [f"GET http://{server.address}:7411/v1/cluster"]
