"""Ray's dashboard, and the server's log."""

import json

import httpx
import pytest
from playwright.sync_api import expect

import gpumuster as gm
from support.browser import browsing
from support.servers import Serve, listeners
from support.waiting import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ["--simulate", "2x1", "--dashboard", "--log-format", "json"]
    with Serve(tmp_path_factory.mktemp("dashboard"), *options) as server, server.connect() as server.cluster:
        server.group = server.cluster.group(gpus=2, name="trainers")
        yield server


def test_the_dashboard_shows_a_groups_actors_tasks_and_logs_by_name(server):
    def greet():
        print("hello from", gm.here().rank)

    server.group.run(greet)
    rank, url = server.group.ranks[1], server.cluster.dashboard_url
    assert f"Ray dashboard: {url}" in server.output
    assert httpx.get(f"{url}/api/v0/actors", trust_env=False).status_code == 401
    assert listeners(server.family()) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {server.token}"}, trust_env=False, timeout=60
    ) as ray:

        def listed(kind):
            return ray.get(f"/api/v0/{kind}").json()["data"]["result"]["result"]

        (actor,) = [actor for actor in listed("actors") if actor["actor_id"] == rank.actor]
        assert (actor["pid"], actor["name"].startswith(f"GPU slot on {rank.host}")) == (rank.pid, True)
        assert any(actor["name"].partition(" actor")[0] in found["name"] for found in listed("placement_groups"))
        eventually(
            lambda: ("trainers rank 1: greet", rank.actor) in [(t["name"], t["actor_id"]) for t in listed("tasks")]
        )
        log = ray.get("/api/v0/logs/file", params={"actor_id": rank.actor, "suffix": "out"}).text
        assert "[trainers rank 1] hello from 1" in log


def test_the_page_links_to_the_dashboard_and_each_rank_to_its_actor(server):
    rank, url = server.group.ranks[0], server.cluster.dashboard_url
    with browsing() as page:
        page.goto(server.cluster.page_url)
        expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute("href", url)
        page.get_by_role("link", name="trainers").click()
        expect(page.get_by_role("link", name=str(rank.pid))).to_have_attribute("href", f"{url}/#/actors/{rank.actor}")


def test_json_log_lines_carry_the_group_and_rank(server):
    with pytest.raises(gm.RankError):
        server.group.run(lambda: 1 / (gm.here().rank - 1))
    last = json.loads(server.output.splitlines()[-1])
    assert (last["group"], last["rank"], last["cause"], last["level"]) == ("trainers", 1, "raised", "warning")
