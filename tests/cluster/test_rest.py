"""The REST routes, as curl would use them."""

import base64
import io
import pickle
import re

import cloudpickle
import httpx
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint

import gpumuster as gm
from support.values import bits, counting, random_bits

GROUP = "/v1/groups/shared"


def refusal(response, status):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()["detail"]


def test_the_topology_numbers_gpus_node_by_node(http):
    nodes = http.get("/v1/topology").json()["nodes"]
    assert [[gpu["id"] for gpu in node["gpus"]] for node in nodes] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert {key: nodes[1]["gpus"][1][key] for key in ("node", "index", "simulated")} == {
        "node": 1,
        "index": 1,
        "simulated": True,
    }
    assert len({gpu["uuid"] for node in nodes for gpu in node["gpus"]}) == 8


def test_every_route_but_the_health_check_needs_the_token(cluster, group, http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "shared", path)) for path in paths for method in paths[path]]
    assert len(routes) > 15
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Origin": "http://elsewhere.example"}):
        with httpx.Client(base_url=cluster.url, headers=headers, trust_env=False) as stranger:
            for method, path in [*routes, ("get", "/openapi.json")]:
                response = stranger.request(method, path, json={"gpus": 1})
                assert response.status_code == (200 if path == "/healthz" else 401), path
    assert [group.name for group in cluster.groups()] == ["shared"]
    with pytest.raises(gm.AuthError, match="token is wrong"):
        gm.connect(cluster.url, "wrong")


def test_a_group_is_made_found_by_name_or_id_and_released(http):
    made = http.post("/v1/groups", json={"gpus": [0], "name": "g"}, headers={"Idempotency-Key": "once"})
    assert (made.status_code, made.json()["state"], made.json()["gpus"]) == (201, "ready", [0])
    again = http.post("/v1/groups", json={"gpus": [0], "name": "g"}, headers={"Idempotency-Key": "once"})
    assert again.json() == made.json() == http.get(made.headers["Location"]).json() == http.get("/v1/groups/g").json()
    assert "already a group named 'g'" in refusal(http.post("/v1/groups", json={"gpus": 1, "name": "g"}), 409)
    assert http.delete("/v1/groups/g").status_code == 204
    assert "no group 'g'" in refusal(http.get("/v1/groups/g"), 404)
    assert "has been released" in refusal(http.get(made.headers["Location"]), 404)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ('{"gpus": 12}', 409, "Asked for 12 GPUs, but the cluster has 8"),
        ('{"gpus": 0}', 422, "at least 1"),
        ('{"gpus": -2}', 422, "at least 1"),
        ('{"gpus": true}', 422, "a count, a list of ids"),
        ('{"gpus": 1.5}', 422, "a count, a list of ids"),
        ('{"gpus": [1, 1]}', 422, "GPU 1 more than once"),
        ('{"gpus": [-1, 8]}', 404, "no GPUs -1, 8"),
        ('{"gpus": 6, "gpus_per_rank": 4}', 422, "multiple of 4"),
        ('{"gpus": 3, "gpus_per_rank": 1.5}', 422, "whole number, or a fraction"),
        ('{"gpus": 1, "model": "H100"}', 409, "Its GPUs: Simulated GPU"),
        ('{"gpu": 1}', 422, "gpu: There is no such field"),
        ('{"gpus": 1, "name": "a/b"}', 422, "cannot name a group"),
        ('{"gpus": 1, "wait": NaN}', 422, "wait"),
        ('{"gpus": 1', 422, "not valid JSON"),
        ("{}", 422, "Say what the group needs"),
    ],
)
def test_a_bad_request_for_a_group_says_why_and_leaves_nothing(http, body, status, said):
    before = http.get("/v1/groups").json()
    assert said in refusal(http.post("/v1/groups", content=body), status)
    assert http.get("/v1/groups").json() == before


def test_collectives_take_and_give_json(group, http):
    def collective(kind, inputs, **terms):
        return http.post(f"{GROUP}/collectives", json={"collective": kind, "inputs": inputs, **terms}).json()

    def each(reply):
        return [result["data"] for result in reply["results"]]

    pairs = [[1, 8], [2, 7], [3, 6], [4, 5]]
    assert collective("all_reduce", pairs) == {"result": {"shape": [2], "dtype": "int64", "data": [10, 26]}}
    assert collective("reduce", pairs, op="product", root=2)["result"]["data"] == [24, 1680]
    assert collective("all_gather", [[1], [], [2.5, 3], [4]])["result"]["data"] == [1, 2.5, 3, 4]
    assert collective("all_gather", [[True], [2], [], [False]])["result"]["data"] == [1, 2, 0]
    assert collective("gather", pairs, root=3, dtype="int16")["result"]["data"] == [1, 8, 2, 7, 3, 6, 4, 5]
    assert collective("broadcast", pairs, root=1)["result"]["data"] == [2, 7]
    assert each(collective("scatter", [[5, 6, 7, 8, 9]], root=2)) == [[5, 6], [7], [8], [9]]
    assert each(collective("reduce_scatter", pairs, op="max")) == [[4], [8], [], []]
    assert each(collective("all_to_all", pairs)) == [[1, 2, 3, 4], [8, 7, 6, 5], [], []]
    assert collective("barrier", []) == {}
    assert collective("all_reduce", pairs, op="min", into="least")["tensor"]["shape"] == [8]
    assert collective("all_reduce", "least")["result"]["data"] == [4, 20]
    special = [["NaN", "Infinity", 1], [1, 1, "-Infinity"], [1, 1, 1], [1, 1, 1]]
    assert collective("all_reduce", special)["result"]["data"] == ["NaN", "Infinity", "-Infinity"]


@pytest.mark.parametrize(
    ("terms", "status", "said"),
    [
        ({"inputs": [[1], [1, 2], [1], [1]]}, 422, "rank 1: (2,) int64"),
        ({"inputs": [[[1], [1, 2]], [1], [1], [1]]}, 422, "input of rank 0 is ragged"),
        ({"inputs": [["one"], [1], [1], [1]]}, 422, "'one'"),
        ({"inputs": [[300], [1], [1], [1]], "dtype": "uint8"}, 422, "300, which does not fit uint8"),
        ({"inputs": [1, 2, 3, 4], "dtype": "float128"}, 422, "not supported"),
        ({"inputs": "absent"}, 404, "no tensor named 'absent'"),
        ({"collective": "allreduce"}, 422, "'all_reduce'"),
    ],
)
def test_a_bad_collective_says_why(group, http, terms, status, said):
    assert said in refusal(http.post(f"{GROUP}/collectives", json={"collective": "all_reduce", **terms}), status)
    assert group.all_reduce([1, 2, 3, 4]) == 10


def test_tensors_come_from_json_a_shape_a_path_or_a_body(group, http, tmp_path):
    whole = counting(5, 2)
    np.save(tmp_path / "table.npy", whole.numpy())
    bodies = {
        "data": {"json": {"data": whole.tolist()}},
        "path": {"json": {"path": str(tmp_path / "table.npy")}},
        "npy": {"content": (tmp_path / "table.npy").read_bytes()},
        "safetensors": {"content": safetensors.torch.save({"a": counting(1), "b": whole}), "params": {"key": "b"}},
    }
    for name, body in bodies.items():
        made = http.put(f"{GROUP}/tensors/{name}", **body)
        assert (made.status_code, made.json()["shape"]) == (201, [5, 2])
        gathered = http.post(f"{GROUP}/tensors/{name}/gather", json={"rows": [4, 0, -2]}).json()
        assert gathered == {"shape": [3, 2], "dtype": "int64", "data": [[8, 9], [0, 1], [6, 7]]}
    http.put(f"{GROUP}/tensors/zeros", json={"shape": [3, 1], "dtype": "bfloat16"})
    assert bits(group.tensor("zeros")[:]) == bits(torch.zeros(3, 1, dtype=torch.bfloat16))
    assert http.delete(f"{GROUP}/tensors/zeros").status_code == 204
    assert [tensor["name"] for tensor in http.get(f"{GROUP}/tensors").json()] == list(bodies)


def test_a_gather_is_binary_when_asked(group, http):
    whole = random_bits((9, 3), torch.float16)
    group.put("table", whole)

    def gather(kind):
        return http.post(f"{GROUP}/tensors/table/gather", json={"rows": [8, 1]}, headers={"Accept": kind}).content

    assert bits(torch.from_numpy(np.load(io.BytesIO(gather("application/x-npy"))))) == bits(whole[[8, 1]])
    assert bits(safetensors.torch.load(gather("application/x-safetensors"))["rows"]) == bits(whole[[8, 1]])
    assert gather("application/octet-stream") == bits(whole[[8, 1]])[2]


def test_bad_tensor_requests_say_why_and_change_nothing(group, http):
    table = group.put("table", counting(8))
    for rows, said in (([8], "Index 8"), ([0.5], "0.5"), ([[1], [1, 2]], "equal lengths"), (None, "None")):
        assert said in refusal(http.post(f"{GROUP}/tensors/table/gather", json={"rows": rows}), 422)
    assert "already has a tensor" in refusal(http.put(f"{GROUP}/tensors/table", json={"data": [9]}), 409)
    assert "ragged" in refusal(http.put(f"{GROUP}/tensors/new", json={"data": [[1], [2, 3]]}), 422)
    assert "no file /absent" in refusal(http.put(f"{GROUP}/tensors/new", json={"path": "/absent"}), 404)
    assert "The body is" in refusal(http.put(f"{GROUP}/tensors/new", content=b"\x93NUMPY\x01"), 422)
    assert "has room for" in refusal(http.put(f"{GROUP}/tensors/new", json={"shape": [10**9, 10**6]}), 409)
    assert list(group.tensors()) == ["table"]
    assert table[:].tolist() == list(range(8))


def test_a_pickled_function_runs_with_json_arguments(group, http):
    function = base64.b64encode(
        cloudpickle.dumps(lambda x, by: {"y": torch.tensor([x * by + gm.here().rank])})
    ).decode()
    body = {"function": function, "args": [3], "kwargs": {"by": 10}}
    run = http.post(f"{GROUP}/runs", json=body, params={"wait": 60}).json()
    assert [result["y"]["data"] for result in run["results"]] == [[30], [31], [32], [33]]
    assert "Python 3.2 " in refusal(http.post(f"{GROUP}/runs", json={**body, "python": "3.2"}), 422)


def test_a_command_is_followed_and_cancelled(group, http):
    body = {"command": ["sh", "-c", 'echo "$GREETING $RANK"; exec sleep 600'], "env": {"GREETING": "<b>hi</b>"}}
    started = http.post(f"{GROUP}/runs", json=body)
    assert started.status_code == 202
    run = started.headers["Location"]
    with http.stream("GET", f"{run}/logs", params={"follow": True}) as response:
        lines = response.iter_lines()
        assert sorted(next(lines) for _ in range(4)) == [f"[rank {rank}] <b>hi</b> {rank}" for rank in range(4)]
        assert http.get(run).json()["state"] == "running"
        assert http.post(f"{run}/cancel").json()["exit_codes"] == [-15] * 4
        assert list(lines) == []
    assert http.get(run).json()["state"] == "cancelled"


def test_every_format_loads_by_its_path_and_as_a_body(group, http, tmp_path):
    whole, url = counting(6, 2), f"{GROUP}/tensors/table"
    frame = pd.DataFrame(whole.numpy(), columns=["a", "b"]).assign(text="x")
    np.savez_compressed(tmp_path / "npz", x=whole.numpy(), y=0)
    torch.save({"x": whole, "y": counting(1)}, tmp_path / "a.pt")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.arrow")
    for name, key in (("npz.npz", "x"), ("a.pt", "x"), ("a.parquet", ["a", "b"]), ("a.arrow", ["a", "b"])):
        terms = {"key": key, "dtype": "float16", "replace": True}
        assert http.put(url, content=(tmp_path / name).read_bytes(), params=terms).status_code == 201
        assert bits(group.tensor("table")[:]) == bits(whole.half())
        paths = [str(tmp_path / name), f"{tmp_path / name}*"]
        assert http.put(url, json={"path": paths, **terms}).status_code == 201
        assert bits(group.tensor("table")[:]) == bits(whole.repeat(2, 1).half())
    for body in ({"data": [1, 2, 3]}, {"shape": [3]}):
        assert http.put(url, json={**body, "replace": True}).json()["shape"] == [3]
    assert "list of paths" in refusal(http.put(url, json={"path": []}), 422)
    assert "The body has columns" in refusal(http.put(url, content=(tmp_path / "a.parquet").read_bytes()), 422)
    metadata = pickle.dumps(torch.distributed.checkpoint.Metadata({}))  # It would lead to the files beside the upload.
    assert 'by its "path"' in refusal(http.put(url, content=metadata), 422)
