"""What one client does cannot wedge a group, starve another, or make the service grow."""

import os
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
import torch

import gpumuster as gm
from gpumuster_core import limits
from support.servers import command_line, family
from support.waiting import eventually


def service():
    (found,) = [process for process in family(os.getpid()) if "gpumuster_service.main" in command_line(process)]
    return found


def send(cluster, head, body=""):
    sock = socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port), 30)
    sock.sendall(
        f"{head}\r\nAuthorization: Bearer {cluster.token}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return sock


def test_hundreds_of_calls_that_block_hold_up_no_other_request(cluster, group, http):
    class Door:
        def __init__(self):
            import threading

            self.opened, self.waiting = threading.Event(), []

        def wait(self):
            self.waiting.append(1)
            return self.opened.wait(100)

    door = group.options(concurrent=True).share("door", Door)
    group.put("table", torch.arange(4))
    with ExitStack() as stack:
        path = "/v1/groups/shared/objects/door/calls/wait"
        calls = [stack.enter_context(send(cluster, f"POST {path} HTTP/1.1", "{}")) for _ in range(270)]
        eventually(lambda: len(door.waiting) == 270)
        assert http.post("/v1/groups/shared/tensors/table/gather", json={"rows": [3]}).json()["data"] == [3]
        with cluster.group(gpus=1) as other:
            other.share("notes", list, "ab")
            assert http.post(f"/v1/groups/{other.id}/objects/notes/calls/pop").json() == {"result": "b"}
        door.opened.set()
        assert {call.recv(12) for call in calls} == {b"HTTP/1.1 200"}


def test_a_command_with_a_name_that_is_not_utf_8_runs_and_is_listed(group, http, tmp_path):
    name = os.fsdecode(b"caf\xe9.txt")
    (tmp_path / name).touch()
    blocker = group.submit(time.sleep, 600)
    queued = group.options(quiet=True).launch(["ls", tmp_path / name], wait=False)
    blocker.cancel()
    assert queued.result() == [0] * 4
    assert group.options(quiet=True).launch(["ls", name]) == [2] * 4
    assert http.get("/v1/groups/shared/runs").json()[-1]["name"] == "ls 'caf\\udce9.txt'"

    def stumble():
        raise ValueError(name)

    with pytest.raises(gm.RankError, match="ValueError: caf"):
        group.run(stumble)
    assert {http.get(f"/v1/groups/shared{path}").status_code for path in ("", "/runs", "/logs", "/diagnosis")} == {200}


def test_ctrl_c_while_a_large_result_arrives_loses_nothing(group, monkeypatch):
    run = group.submit(lambda: torch.full((limits.KEPT_RESULT_BYTES,), gm.here().rank))
    eventually(run.done)
    with monkeypatch.context() as patch:

        def read_and_be_interrupted(response):
            next(response.iter_bytes())
            raise KeyboardInterrupt

        patch.setattr(httpx.Response, "read", read_and_be_interrupted)
        with pytest.raises(KeyboardInterrupt):
            run.result()
    assert [int(values[-1]) for values in run.result()] == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_unfetched_result_outlasts_the_list_of_runs(group, http):
    early = group.submit(lambda: gm.here().rank)
    for _ in range(limits.RUNS_KEPT):
        group.run(int)
    assert early.id not in [run["id"] for run in http.get("/v1/groups/shared/runs").json()]
    assert early.result() == [0, 1, 2, 3]
    assert http.get(f"/v1/groups/shared/runs/{early.id}").status_code == 404


def test_the_service_keeps_no_descriptor_for_a_tensor_that_it_has_read(group, http):
    def read(name):
        group.put(name, torch.arange(4))
        assert http.post(f"/v1/groups/shared/tensors/{name}/gather", json={"rows": [0, 3]}).json()["data"] == [0, 3]

    read("first")
    before = service().num_fds()
    for number in range(60):
        read(f"t{number}")
    assert service().num_fds() - before < 10


def test_a_json_gather_is_refused_before_its_rows_are_fetched(group, http):
    group.zeros("table", (4, 1 << 20))
    with open(f"/proc/{service().pid}/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")  # The peak starts afresh.
    before = service().memory_info().rss >> 10
    assert http.post("/v1/groups/shared/tensors/table/gather", json={"rows": [0] * 128}).status_code == 413
    with open(f"/proc/{service().pid}/status") as status:  # noqa: PTH123
        assert int(status.read().partition("VmHWM:")[2].split()[0]) - before < 50 << 10


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (100_000, b"400")])
def test_headers_are_held_to_their_limit_even_if_they_arrive_at_once(cluster, size, status):
    with send(cluster, f"GET /v1/topology HTTP/1.1\r\nCookie: {'a' * size}") as sock:
        assert sock.recv(12) == b"HTTP/1.1 " + status


def test_events_tell_of_groups_gpus_output_and_names(cluster, group):
    events = cluster._client.events()

    def until(name, condition):
        return next(data for found, data in events if found == name and condition(data))

    assert [node["id"] for node in until("nodes", bool)] == [0, 1]
    assert [info["name"] for info in until("groups", bool)] == ["shared"]
    cluster.request(gpus=[7], name="new")
    assert [node["id"] for node in until("nodes", lambda nodes: nodes[-1]["gpus"][-1]["groups"] == ["new"])] == [1]
    until("groups", lambda infos: infos[-1]["state"] == "ready")
    group.zeros("table", 4)
    until("activity", lambda ids: group.id in ids)
