"""The web page, in a real browser."""

import json
import re
import sys

import pandas as pd
import pytest
import torch
from playwright.sync_api import expect

import gpumuster as gm
from support.browser import browsing
from support.programs import output_of, pointing_at
from support.values import bits, counting

MARKUP = "<script>document.title = 'taken'</script><img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with browsing() as page:
        yield page


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def test_sign_in_pick_gpus_reduce_gather_and_release(empty_cluster, page):
    cluster, asked = empty_cluster, []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(cluster.url)
    page.get_by_label("Token").fill(cluster.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="8 GPUs on 2 nodes")).to_be_visible()
    expect(page.get_by_text("No groups yet.")).to_be_visible()

    page.get_by_role("button", name="GPU 1,").click()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Space")
    page.get_by_role("button", name="GPU 6,").click()
    page.get_by_label("Name").fill("picked")
    press(page, "Create group")
    expect(page.get_by_role("heading", level=1)).to_contain_text("picked ready")
    group = cluster.find("picked")
    assert group.gpus == [1, 2, 6]

    press(page, "Run collective")
    expect(page.get_by_role("region", name="Collective").locator(".result")).to_have_text("[6]  # (1) int64")
    group.put("table", counting(80, 2, start=2**60))
    page.get_by_label("Rows", exact=True).fill("0, 75")
    press(page, "Gather rows")
    gathering = page.get_by_role("region", name="Gather rows")
    expect(gathering.locator(".result")).to_contain_text(f"[{2**60 + 150}, {2**60 + 151}]]")
    expect(page.get_by_label("Shards of table").get_by_role("listitem")).to_have_count(3)

    curl, python = gathering.locator("details pre").all_text_contents()
    expected = counting(80, 2, start=2**60)[[0, 75]].tolist()
    assert json.loads(output_of("bash", "-c", curl, env=pointing_at(cluster)))["data"] == expected
    assert output_of(sys.executable, "-c", python, env=pointing_at(cluster)) == f"{torch.tensor(expected)}\n"

    with pytest.raises(gm.RankError, match="ValueError"):
        group.run(lambda: (print(MARKUP), int(MARKUP)))
    expect(page.get_by_role("log")).to_contain_text(f"[rank 2] {MARKUP}")
    expect(page.get_by_role("region", name="Runs")).to_contain_text("ValueError: invalid literal")
    assert (page.title(), page.locator("main img, main script").count()) == ("gpumuster", 0)

    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_role("button", name="GPU 6,")).to_contain_text("picked · rank 2")
    cluster.request(gpus=8, name="patient", wait=600)
    expect(page.get_by_role("region", name="Queue")).to_contain_text("group 'picked' holds GPUs 1, 2, 6")
    assert page.errors == []
    cluster.find("patient").close()
    expect(page.get_by_role("region", name="Ended")).to_contain_text("The request for group 'patient' was cancelled.")
    assert f"status of {gm.CancelledError.status}" in page.errors.pop()  # The browser logs the reply with that reason.
    page.get_by_role("link", name="picked").click()
    press(page, "Release")
    expect(page.get_by_text("No groups yet.")).to_be_visible()
    assert (cluster.groups(), page.errors) == ([], [])
    assert all(url.startswith(cluster.url) and cluster.token not in url for url in asked)


def test_the_link_signs_in_and_the_page_says_when_it_is_refused_or_disconnected(cluster, page):
    page.clock.install()
    page.goto(f"{cluster.url}/#token=wrong")
    expect(page.get_by_text("That token is wrong.")).to_be_visible()
    page.goto(cluster.page_url)
    page.get_by_label("How many GPUs").fill("12")
    assert cluster.token not in page.url
    press(page, "Create group")
    expect(page.get_by_text("Asked for 12 GPUs, but the cluster has 8")).to_be_visible()
    page.context.set_offline(True)  # This refuses new requests, but leaves the open stream alone.
    page.clock.fast_forward(15_000)  # To the page, that stream has now been silent for too long.
    expect(page.get_by_text("Disconnected.")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("Disconnected.")).to_be_hidden()
    expect(page.get_by_label("How many GPUs")).to_have_value("12")


def test_every_view_fits_a_phone_and_the_theme_switches(cluster, group, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(cluster.page_url)
    for path, sign in (("/#/", "New group"), (f"/#/groups/{group.id}", "Ranks"), ("/docs", "REST API")):
        page.goto(cluster.url + path)
        expect(page.get_by_role("heading", name=sign)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    press(page, "Theme")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    assert page.errors == []


def test_an_idle_page_asks_for_nothing_and_still_shows_changes(cluster, group, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url.removeprefix(cluster.url)))
    page.clock.install()
    page.goto(cluster.page_url)
    page.get_by_role("link", name=group.name).click()
    expect(page.get_by_role("region", name="Tensors")).to_contain_text("None yet.")
    page.clock.run_for(1000)  # Whatever the start has left to do.
    page.wait_for_timeout(300)
    asked.clear()
    page.clock.run_for(5000)
    page.wait_for_timeout(300)  # Requests that those seconds had caused would be reported by now.
    assert asked == []

    group.zeros("pushed", 8)
    expect(page.get_by_label("Shards of pushed")).to_be_visible()
    page.get_by_role("link", name="Cluster").click()
    cluster.request(gpus="all", name="patient", wait=600)
    expect(page.get_by_role("region", name="Queue")).to_contain_text("patient")
    assert [path for path in asked if not path.startswith((f"/v1/groups/{group.id}/", "/static/"))] == []
    assert page.errors == []


def test_a_hidden_page_closes_its_stream_and_catches_up_when_it_is_shown(cluster, group, page):
    def set_hidden(hidden):
        page.evaluate(f"Object.defineProperty(document, 'hidden', {{value: {hidden}, configurable: true}}) && 0")
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    page.goto(cluster.page_url)
    expect(page.get_by_text("Nobody is waiting.")).to_be_visible()
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/v1/events")):
        set_hidden("true")
    cluster.request(gpus="all", name="patient", wait=600)
    set_hidden("false")
    expect(page.get_by_role("region", name="Queue")).to_contain_text("patient")


def test_128_nodes_can_be_filtered_and_picked_from(cluster, http, page):
    node = http.get("/v1/topology").json()["nodes"][0]
    gpus = [{**node["gpus"][0], "id": id} for id in range(1024)]
    nodes = [{**node, "id": n, "host": f"rack-{n:03}", "gpus": gpus[8 * n : 8 * n + 8]} for n in range(128)]
    events = f"event: nodes\ndata: {json.dumps(nodes)}\n\nevent: groups\ndata: []\n\n"
    events += ": ping\n\nevent: readings\ndata: [[1022, 0.37, 1024]]\n\n"
    page.route("**/v1/events", lambda route: route.fulfill(body=events, content_type="text/event-stream"))
    page.goto(cluster.page_url)
    expect(page.locator(".tile")).to_have_count(1024)
    expect(page.get_by_role("button", name="GPU 1022,")).to_contain_text("37% busy")
    page.get_by_label("Filter").fill("rack-127")
    expect(page.locator(".tile")).to_have_count(8)
    page.get_by_role("button", name="GPU 1023,").click()
    expect(page.get_by_role("region", name="New group")).to_contain_text(re.compile(r"gpus=\[1023\]"))


def test_the_page_loads_columns_of_several_files_and_replaces_a_tensor(cluster, group, page, tmp_path):
    whole = counting(6, 3)
    for name, rows in (("train, 'a'", whole[:4]), ("test", whole[4:])):
        pd.DataFrame(rows.numpy(), columns=["a", "b b", "c"]).to_parquet(tmp_path / name)
    group.zeros("table", 1)
    page.goto(f"{cluster.url}/#/groups/{group.id}")
    page.get_by_label("Token").fill(cluster.token)
    page.keyboard.press("Enter")
    form = page.get_by_role("region", name="Load a tensor")
    form.get_by_label("Files").fill(f"{tmp_path}/train*\n{tmp_path}/test\n")
    form.get_by_label("Key").fill("c\nb b")
    form.get_by_label("Dtype").select_option("float16")
    press(page, "Load")
    expect(form.locator(".error")).to_contain_text("already has a tensor named 'table'")
    form.get_by_label("If it exists").select_option("replace")
    press(page, "Load")
    expect(form.locator(".result")).to_have_text("Loaded table: (6, 2) float16")
    expect(page.get_by_label("Shards of table").get_by_role("listitem")).to_have_count(4)
    loaded = group.tensor("table")
    assert bits(loaded[:]) == bits(whole[:, [2, 1]].half())

    output_of(sys.executable, "-c", form.locator("details pre").all_text_contents()[1], env=pointing_at(cluster))
    assert group.tensor("table")._table.entry != loaded._table.entry
    assert bits(group.tensor("table")[:]) == bits(whole[:, [2, 1]].half())
