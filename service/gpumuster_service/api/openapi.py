"""Completes the OpenAPI document: the token, the error replies, and an example for every route."""

import copy
import json
from typing import Any

from fastapi import FastAPI

from gpumuster_core import codec, errors
from gpumuster_core.diagnostics.checkup import Checkup
from gpumuster_core.diagnostics.diagnosis import StackDump, diagnose
from gpumuster_core.models import (
    ClusterInfo,
    Gpu,
    GroupInfo,
    LogLine,
    Node,
    Proposal,
    Rank,
    RunInfo,
    Shard,
    TensorInfo,
    Topology,
)
from gpumuster_core.team import HistoryEntry, User
from gpumuster_service.api import deferring
from gpumuster_service.api.problems import MEDIA_TYPE, ProblemDetails

_GPUS = tuple(Gpu(n, 0, n, f"SIM-{n}", "Simulated GPU", 16 << 30, True) for n in range(2))
_RANKS = tuple(Rank(n, n, 2, 0, "node-a", (n,), 4001 + n) for n in range(2))
_GROUP = GroupInfo("g-5d1c0a7e93b2", "g", "ready", 2, _RANKS, (0, 1), True, "gloo", 3600, asked_for="2 GPUs")
_USER = User("ada", 4, 0, 2)
_TOKEN = {"token": "gmu-…"}
_ENDED = HistoryEntry(
    "group", _GROUP.id, "g", "g", _GROUP.id, "ada", 2, 1.8e9, 1.8e9, 1.8e9 + 1800, 1, "released", "…", "[rank 0] hi\n"
)
_TENSOR = TensorInfo("table", (3, 2), "int64", (Shard(0, 0, 0, 2), Shard(1, 0, 2, 3)))
_OBJECT = {"name": "notes", "type": "list", "rank": 0, "methods": ["append", "count"]}
_RUN = RunInfo("first", "echo hello", "succeeded", exit_codes=(0, 0))
_LINES = [LogLine(1, 0, "stdout", "hello", "first")]
_PATH = {"group": "g", "run": "first", "method": "count", "user": "ada", "node": "1", "reply": "5d1c0a7e"}

# By route: the request's body, and the reply's. Read from the top, they are one session.
EXAMPLES: dict[str, tuple[object, object]] = {
    "health": (None, {"status": "ok"}),
    "show_cluster": (None, ClusterInfo("10.0.0.1:6379", {"python": "3.12.4"}, "http://10.0.0.1:8265")),
    "check_nodes": (None, Checkup((), lost=("node-b",))),
    "metrics": (None, 'gpumuster_gpus{state="free"} 8.0\n'),
    "topology": (None, Topology((Node(0, "node-a", "10.0.0.1", 64, 256 << 30, _GPUS, True),))),
    "dry_run": ({"gpus": 2}, Proposal(True, _RANKS)),
    "create_group": ({"gpus": 2, "name": "g"}, _GROUP),
    "follow_events": (None, 'event: activity\ndata: ["g-5d1c0a7e93b2"]\n\n'),
    "list_groups": (None, [_GROUP]),
    "show_group": (None, _GROUP),
    "renew_lease": (None, None),
    "restart_group": ({"ranks": []}, _GROUP),
    "diagnose_group": (
        None,
        diagnose([StackDump(0, "  train.py, line 9", "barrier", 2), StackDump(1, "  load.py, line 4", None, 1)]),
    ),
    "group_access": (
        None,
        {
            "group": _GROUP.id,
            "name": "g",
            "secret": "…",
            "nodes": [],
            "rank_nodes": [0, 0],
            "relay": None,
            "silence_timeout": 30,
        },
    ),
    "start_collective": (
        {"collective": "all_reduce", "op": "sum", "inputs": [[1], [2]]},
        {"result": {"shape": [1], "dtype": "int64", "data": [3]}},
    ),
    "put_tensor": ({"data": [[0, 1], [2, 3], [4, 5]]}, _TENSOR),
    "list_tensors": (None, [_TENSOR]),
    "show_tensor": (None, _TENSOR),
    "gather_rows": ({"rows": [2, 0]}, {"shape": [2, 2], "dtype": "int64", "data": [[4, 5], [0, 1]]}),
    "write_rows": ({"rows": [0], "values": [[7, 8]]}, None),
    "add_to_rows": ({"rows": [0, 0], "values": 1}, None),
    "save_tensor": ({"path": "/shared/table"}, None),
    "drop_tensor": (None, None),
    "list_objects": (None, [_OBJECT]),
    "show_object": (None, _OBJECT),
    "call_method": ({"args": ["a"]}, {"result": 0}),
    "drop_object": (None, None),
    "start_run": ({"id": "first", "command": ["echo", "hello"]}, _RUN),
    "list_runs": (None, [_RUN]),
    "show_run": (None, _RUN),
    "run_logs": (None, _LINES),
    "cancel_run": (None, _RUN),
    "group_logs": (None, _LINES),
    "release_group": (None, None),
    "start_job": ({"gpus": 1, "name": "job", "command": ["echo", "hello"]}, _GROUP),
    "list_history": (None, [_ENDED]),
    "show_caller": (None, _USER),
    "add_user": ({"name": "ada", "max_gpus": 4}, _TOKEN),
    "list_users": (None, [_USER]),
    "update_user": ({"max_priority": 1}, _USER),
    "replace_token": (None, _TOKEN),
    "remove_user": (None, None),
    "drain_node": ({"reason": "a new fan"}, None),
    "resume_node": (None, None),
    "forget_node": (None, None),
    "fetch_reply": (None, {"location": "/v1/replies/5d1c0a7e"}),
}

_ALWAYS = [errors.AuthError("The token is wrong."), errors.ForbiddenError("This user may not do that.")]
_WITH_A_BODY = [errors.LimitError("The request is over the limit."), errors.InvalidError("gpus must be at least 1.")]
_ON_A_GROUP = [
    errors.NotFoundError("There is no group 'g'. The groups are: none."),
    errors.StateError("Group 'g' is still waiting. Wait until it is ready."),
    errors.InvalidError("wait: Input should be a valid number."),
    errors.UnavailableError("Cannot reach node 1 (node-b) of group 'g'."),
]
_ON_A_NAME = [errors.NotFoundError("There is no such user or node."), errors.InvalidError("The request is not valid.")]
_ON_RANKS = [
    errors.DeadlineError("It had not finished after 60 s."),
    errors.RankError("Rank 1 on node-a died.", 1, "node-a"),
]
_ALSO: dict[str, list[errors.Error]] = {
    "create_group": [errors.CapacityError("Asked for 12 GPUs, but the cluster has 8."), _ON_A_GROUP[0], *_ON_RANKS],
    "start_job": [errors.CapacityError("Asked for 12 GPUs, but the cluster has 8."), _ON_A_GROUP[0]],
    "add_user": [errors.NameTakenError("There is already a user named 'ada'.")],
    "forget_node": [errors.StateError("Node 1 (node-b) is alive, and only a lost node can be forgotten.")],
    "list_history": [_ON_A_GROUP[2], errors.UnavailableError("Cannot read the history's file.")],
    "fetch_reply": [errors.NotFoundError("There is no such route.")],
    "health": [errors.UnavailableError("Ray's head has not answered for 40 s.")],
    "dry_run": [errors.NotFoundError("The cluster has no GPU 9.")],
    **dict.fromkeys(("start_collective", "call_method", "start_run", "restart_group"), _ON_RANKS),
}


def document(app: FastAPI) -> dict[str, Any]:
    schema = FastAPI.openapi(app)
    components = schema["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    components["schemas"]["Problem"] = ProblemDetails.model_json_schema()
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    schema["paths"] |= copy.deepcopy(deferring.DOCUMENTED)
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            _complete(path, operation)
    return schema | {"security": [{"token": []}]}


def _complete(path: str, operation: dict[str, Any]) -> None:
    name, replies = operation["operationId"], operation["responses"]
    request, reply = json.loads(codec.encode(EXAMPLES[name]))
    operation["summary"] = name.replace("_", " ").capitalize()
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path":
            parameter["example"] = _PATH.get(parameter["name"]) or ("notes" if "objects" in path else "table")
    if request is not None:
        operation["requestBody"]["content"]["application/json"]["example"] = request
    replies.pop("422", None)
    for content in (success["content"] for success in replies.values() if "content" in success):
        content.get("application/json", next(iter(content.values())))["example"] = reply
    refusals = _ALWAYS * (path != "/healthz") + _ON_A_GROUP * ("{group}" in path) + _WITH_A_BODY * (request is not None)
    refusals += _ON_A_NAME * ("{user}" in path or "{node}" in path)
    for error in refusals + _ALSO.get(name, []):
        problem = error.to_problem()
        content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}, "example": problem}}
        replies[str(error.status)] = {"description": problem["title"], "content": content}
