"""Owners and named users: who may use which route, quotas, the tokens of groups, and the end of a token."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import gpumuster as gm
from support.waiting import eventually

# Every route of the OpenAPI document needs a place here. All below /v1/groups/{group} are the owner's, but for one.
FOR_NOBODY = {"health"}
FOR_ALL_USERS = {"show_cluster", "check_nodes", "metrics", "topology", "dry_run", "create_group", "start_job"}
FOR_ALL_USERS |= {"follow_events", "list_groups", "show_group", "list_history", "show_caller", "fetch_reply"}
FOR_THE_ADMINISTRATOR = {"list_users", "add_user", "update_user", "replace_token", "remove_user"}
FOR_THE_ADMINISTRATOR |= {"drain_node", "resume_node", "forget_node"}


def as_user(cluster, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=cluster.url, headers=headers, timeout=60, trust_env=False)


def waiting_request(connection, name):
    """It has no ranks, so it costs nothing. The shared group is in its way."""
    return connection.request(gpus=[2], name=name, wait=600)


def test_every_route_as_the_administrator_the_owner_another_user_and_nobody(cluster, group, http, new_user):
    ada = new_user("ada")
    tokens = {"nobody": None, "another": new_user("bob").token, "owner": ada.token, "admin": cluster.token}
    paths = http.get("/openapi.json").json()["paths"]
    paths["/v1/groups/{group}/runs/{run}/results"] = {"delete": {"operationId": "discard_results"}}  # The SDK's own.
    routes = [(about["operationId"], method, path) for path in paths for method, about in paths[path].items()]
    assert {name for name, _, _ in routes} >= FOR_NOBODY | FOR_ALL_USERS | FOR_THE_ADMINISTRATOR

    def allowed(name, path):
        if name in FOR_NOBODY | FOR_ALL_USERS:
            return {"another", "owner", "admin"} | ({"nobody"} if name in FOR_NOBODY else set())
        assert name in FOR_THE_ADMINISTRATOR or "{group}" in path, f"Say above who may use {name}."
        return {"admin"} if name in FOR_THE_ADMINISTRATOR else {"owner", "admin"}

    names = {"group": "hers", "run": "r", "name": "t", "method": "m", "user": "eve", "node": "9", "reply": "0"}
    waiting_request(ada, "hers")
    for who, token in tokens.items():
        with as_user(cluster, token) as client:
            for name, method, path in routes:
                if "hers" not in [found.name for found in cluster.groups()]:
                    assert who in ("owner", "admin")
                    waiting_request(ada, "hers")
                reply = client.request(method, path.format(**names), json={}, params={"follow": False})
                if who in allowed(name, path):
                    assert reply.status_code not in (401, 403, 500), (who, name, reply.text)
                else:
                    assert reply.status_code == (401 if who == "nobody" else 403), (who, name, reply.text)


def test_a_users_group_shows_its_owner_and_use_and_its_ranks_act_as_that_user(cluster, group, new_user, cli):
    ada, bob, before = new_user("ada", max_gpus=np.float32(1.5)), new_user("bob", max_gpus=np.inf), time.time()
    hers = ada.group(gpus=1, name="hers")
    info = bob.find("hers").info()
    assert (info.owner, info.running, group.info().owner) == ("ada", None, "admin")
    assert before - 1 <= info.created <= info.last_used <= time.time() + 1
    assert cluster.users() == [gm.User("ada", 1.5, 0, 1), gm.User("bob", None, 0, 0)]
    for forbidden in (bob.find("hers").close, bob.find("hers").tensors, ada.find("shared").logs, bob.users):
        with pytest.raises(gm.ForbiddenError):
            forbidden()
    with pytest.raises(gm.CapacityError, match=r"quota of 'ada' is 1\.5 GPUs\. That user's groups hold 1 GPU"):
        ada.group(gpus=1)

    def identity():
        with gm.connect() as connection:
            return connection.whoami().name, connection.token

    # The administrator's token is there too, as it would be on a node that has it in its environment.
    ((name, token),) = hers.options(env={"GPUMUSTER_TOKEN": cluster.token}).run(identity)
    assert (name, token in (ada.token, cluster.token)) == ("ada", False)
    run = hers.launch([sys.executable, "-m", "gpumuster", "whoami"], wait=False)
    assert (run.result(), "ada" in run.logs()) == ([0], True)

    run = hers.options(name="napping").submit(time.sleep, 600)
    eventually(lambda: bob.find("hers").info().running == "napping")
    assert {"ada", "running", "napping"} <= set(cli("group", "list").split())
    with as_user(cluster, token) as ranks, ranks.stream("GET", "/v1/events") as events:
        cluster.find("hers").close()
        events.read()  # It would go on for ever.
        assert ranks.get("/v1/me").status_code == 401
    with pytest.raises(gm.NotFoundError, match="released by the administrator"):
        hers.info()
    assert ["ada" in entry.logs for entry in ada.history(group=hers.id, kind="group")] == [True]
    assert [entry.logs for entry in bob.history(group=hers.id)] == [""] * 4


@pytest.mark.parametrize("how", ["remove_user", "replace_token"])
def test_a_token_ends_at_once_also_on_open_streams_and_long_waits(cluster, group, new_user, how):
    ada = new_user("ada")
    waiting_request(ada, "hers")
    waiting_request(cluster, "other")
    with as_user(cluster, ada.token) as client, ThreadPoolExecutor() as pool:
        long_wait = pool.submit(client.get, "/v1/groups/other", params={"wait": 60})
        with client.stream("GET", "/v1/events") as events, client.stream("GET", "/v1/groups/hers/logs?follow=1") as log:
            new_token = getattr(cluster, how)("ada")
            assert (b"hers" in events.read(), log.read(), long_wait.result(30).status_code) == (True, b"", 401)
    with pytest.raises(gm.AuthError, match="revoked"):
        ada.topology()
    assert ("hers" in [found.name for found in cluster.groups()]) == (how == "replace_token")
    if new_token:
        with gm.connect(cluster.url, new_token) as again:
            again.find("hers").close()
    else:
        assert "its owner, 'ada', was removed" in cluster.history(1)[0].reason


def test_two_users_with_one_idempotency_key_get_a_group_each(cluster, group, new_user):
    headers, owners = {"Idempotency-Key": "same", "Prefer": "wait=0"}, []
    ada, bob = new_user("ada").token, new_user("bob").token
    for token in (ada, bob, cluster.token, ada):
        with as_user(cluster, token) as client:
            owners.append(client.post("/v1/groups", json={"gpus": [2], "wait": 60}, headers=headers).json()["owner"])
    assert (owners, len(cluster.groups())) == (["ada", "bob", "admin", "ada"], 4)


def test_users_from_the_command_line(cli, cluster, monkeypatch):
    token = cli("user", "add", "ada", "--max-gpus", 2, "--json")["token"]
    assert "already a user" in cli("user", "add", "ada", code=1)
    assert "max_gpus" in cli("user", "add", "bob", "--max-gpus", -1, code=2)
    assert cli("user", "update", "ada", "--max-priority", 1, "--json")["max_gpus"] == 2
    assert cli("user", "list").splitlines()[1].split() == ["ada", "0", "2", "1"]
    with monkeypatch.context() as hers:
        hers.setenv("GPUMUSTER_TOKEN", token)
        assert "quota of 'ada' is 2 GPUs" in cli("group", "create", "--gpus", 3, code=4)
        assert "highest that 'ada' may have is 1" in cli("group", "create", "--gpus", 1, "--priority", 2, code=5)
        assert "only the administrator" in cli("drain", 0, code=5)
    assert cli("user", "update", "ada", "--max-gpus", "inf", "--json")["max_gpus"] is None
    assert cli("user", "replace-token", "ada", "--json")["token"] != token
    assert cli("user", "remove", "ada") + cli("user", "remove", "ada", code=3).partition(".")[0] == (
        "gpumuster: There is no user 'ada'"
    )
