"""Requests that Schemathesis makes up from the OpenAPI document."""

from collections import Counter
from contextlib import suppress

import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.core.control import SkipTest

from support.servers import Serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The group "g" holds every GPU and CPU, so that made-up requests start no processes."""
    with Serve(tmp_path_factory.mktemp("fuzz"), "--simulate", "1", "--tensor-memory", "16MiB") as server:
        with server.connect() as cluster:
            server.group = cluster.group(gpus=1, cpus_per_rank=cluster.topology().nodes[0].cpus, name="g")
            yield server
            assert server.group.all_reduce([5]) == 5
        assert "Traceback" not in server.output


def make_harmless(case, server, folder):
    """Aim it at things that exist. It must not run a made-up command, use a made-up path, wait, or end the group."""
    path, body = case.path_parameters or {}, case.body if isinstance(case.body, dict) else {}
    if "group" in path and (case.method, case.path) != ("DELETE", "/v1/groups/{group}"):
        path["group"] = "g"
    elif path.get("group") == "g":
        path["group"] = "h"
    if "name" in path and case.method in ("GET", "POST"):
        path["name"] = "notes" if "objects" in case.path else "table"
        server.group.share("notes", list)
        if "table" not in server.group.tensors():
            server.group.put("table", torch.ones(8, 2))
    if isinstance(body.get("command"), list):
        body["command"] = ["true", *body["command"]]
    if isinstance(body.get("path"), str):
        body["path"] = f"{folder}/file{body['path'].replace('/', '')}"
    if isinstance(body.get("ranks"), list):
        body["ranks"] = [rank for rank in body["ranks"] if rank != 0]
    for waiting in ("follow", "wait"):
        (case.query or {}).pop(waiting, None)
    if case.path == "/v1/events":
        case.query = {"follow": "false"}


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_no_request_gets_a_server_error(server, mode):
    headers = {"Authorization": f"Bearer {server.token}", "Prefer": "wait=0"}
    operations = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=headers).get_all_operations()
    answered = Counter()
    for operation in (found.ok() for found in operations):

        @settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            make_harmless(case, server, server.state)
            response = case.call(headers=headers, timeout=60)
            answered[response.status_code] += 1
            assert response.status_code < 500, response.text

        with suppress(Unsatisfiable, SkipTest):  # Some routes take nothing that could be wrong.
            send()
    assert answered.total() > 300
    assert answered[422]
