"""The web page, in a real browser."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from playwright.sync_api import expect

import gpumuster as gm
from gpumuster_core.serialization.json_values import array_to_json
from support.browser import (
    MARKUP,
    browser_fixture,  # noqa: F401
    open_group,
    page_fixture,  # noqa: F401
    paste,
    press,
    region,
    snippets,
)
from support.programs import output_of, pointing_at, script
from support.values import bits, counting

INPUTS = "One input for each rank"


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
    expect(form.locator(".error")).to_contain_text('set "If it exists" to "replace"')
    form.get_by_label("If it exists").select_option("replace")
    press(page, "Load")
    expect(form.locator(".result")).to_have_text("Loaded table: (6, 2) float16")
    expect(page.get_by_label("Shards of table").get_by_role("listitem")).to_have_count(4)
    loaded = group.tensor("table")
    assert bits(loaded[:]) == bits(whole[:, [2, 1]].half())

    output_of(sys.executable, "-c", form.locator("details pre").all_text_contents()[1], env=pointing_at(cluster))
    assert group.tensor("table")._table.entry != loaded._table.entry
    assert bits(group.tensor("table")[:]) == bits(whole[:, [2, 1]].half())


@pytest.mark.slow
def test_a_collective_gives_one_answer_in_the_form_in_curl_and_in_python(cluster, group, page):
    group.put("y_true", torch.tensor([1, 20, 300, 4000]))
    pair = '{"data": [[1, 2]], "dtype": "complex64"}'
    cases = [
        ("product", "[[1e10],[1e10],[1.0],[1.0]]", "[1e+20]  # (1) float32", torch.tensor([1e20])),
        ("sum", "[[0.5],[1.0],[2],[0.5]]", "[4.0]  # (1) float32", torch.tensor([4.0])),
        ("sum", "[[12345678.0],[0],[0],[0]]", "[12345678.0]  # (1) float32", torch.tensor([12345678.0])),
        ("sum", '[["NaN",1],[1,"-Infinity"],[2,3],[4,5]]', "[NaN, -Infinity]", torch.tensor([torch.nan, -torch.inf])),
        ("sum", f"[[{2**60}],[1],[2],[4]]", f"[{2**60 + 7}]  # (1) int64", torch.tensor([2**60 + 7])),
        ("max", "[[false],[true],[false],[false]]", "[true]  # (1) bool", torch.tensor([True])),
        ("sum", f"[{pair},{pair},{pair},{pair}]", "[[4.0, 8.0]]  # (1) complex64", torch.tensor([4 + 8j])),
        ("sum", "y_true", "[4321]  # (1) int64", torch.tensor([4321])),
    ]
    open_group(page, cluster, group)
    form, programs = region(page, "Collective"), []
    for op, inputs, shown, expected in cases:
        form.get_by_label("Op").select_option(op)
        form.get_by_label(INPUTS).fill(inputs)
        press(form, "Run collective")
        expect(form.locator(".result")).to_contain_text(shown)
        curl, python = snippets(form)
        assert json.loads(paste(cluster, "bash", curl))["result"] == array_to_json(expected.numpy())
        programs.append(python)
    # One process for all, since importing torch is slow. None of them sees the names of another.
    printed = paste(cluster, sys.executable, f"for program in {programs!r}: exec(program, {{}})")
    assert printed.splitlines() == [str(expected) for *_, expected in cases]
    assert page.errors == []


@pytest.mark.slow
def test_groups_made_by_the_snippets_outlive_them_until_a_snippet_releases_them(cluster, group, page):
    page.goto(cluster.page_url)
    form = region(page, "New group")
    page.get_by_role("button", name="GPU 7,").click()
    form.get_by_label("Name").fill("is_true")
    curl, python = snippets(form)
    paste(cluster, sys.executable, python)
    made = cluster.find("is_true").info()
    assert (made.state, made.gpus) == ("ready", (7,))
    refused = subprocess.run(["bash"], input=curl, text=True, capture_output=True, env=pointing_at(cluster))
    assert refused.returncode != 0
    assert "already a group named 'is_true'" in refused.stdout

    page.get_by_role("link", name="is_true").click()
    paste(cluster, "bash", snippets(page.locator("form", has=page.get_by_role("button", name="Release")))[0])
    expect(page.get_by_text("Group 'is_true' has been released.")).to_be_visible()
    assert [found.name for found in cluster.groups()] == [group.name]


@pytest.mark.slow
def test_quotes_in_a_snippet_stay_text_and_the_token_is_no_argument(cluster, group, page, tmp_path):
    path, column = tmp_path / """it's "true" $(echo a) `echo b` \\n é""", """null's "NaN" $HOME \\"""
    pd.DataFrame({column: [3, 1, 2], "other": [4, 5, 6]}).to_parquet(path)
    spy = f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nexec {shutil.which("curl")} "$@"\n'
    script(tmp_path, spy, "bin/curl").chmod(0o755)
    open_group(page, cluster, group)
    form = region(page, "Load a tensor")
    form.get_by_label("Files").fill(str(path))
    form.get_by_label("Key").fill(column)
    form.get_by_label("New tensor").fill("by_curl")
    paste(cluster, "bash", snippets(form)[0], PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    form.get_by_label("New tensor").fill("by_python")
    paste(cluster, sys.executable, snippets(form)[1])
    assert [group.tensor(name)[:].tolist() for name in ("by_curl", "by_python")] == [[3, 1, 2]] * 2
    arguments = (tmp_path / "arguments").read_text()
    assert cluster.url in arguments
    assert cluster.token not in arguments


def test_a_snippet_of_the_reference_runs_and_names_the_variable_that_it_lacks(cluster, page):
    page.goto(cluster.page_url)
    page.get_by_role("link", name="API").click()
    curl = page.locator("details", has_text="GET /v1/topology").locator("pre").first.text_content()
    assert len(json.loads(paste(cluster, "bash", curl))["nodes"]) == 2
    without = pointing_at(cluster, GPUMUSTER_TOKEN="")
    refused = subprocess.run(["bash"], input=curl, text=True, capture_output=True, env=without)
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    assert "GPUMUSTER_TOKEN" in refused.stderr


def test_a_waiting_request_says_what_it_asks_for_and_why_it_has_ended(cluster, group, http, page):
    page.goto(cluster.page_url)
    expect(page.get_by_text("Nobody is waiting.")).to_be_visible()

    def queue(name, **terms):
        body = {"gpus": 6, "name": name, **terms}
        return http.post("/v1/groups", json=body, headers={"Prefer": "wait=0"}).json()["id"]

    queue("patient", wait=600)
    expect(region(page, "Queue").get_by_text("6 GPUs", exact=True)).to_be_visible()
    page.get_by_role("link", name="patient").click()
    expect(page.get_by_text("Asks for 6 GPUs")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("0 GPUs")
    press(page, "Cancel the request")
    expect(page.get_by_text("Nobody is waiting.")).to_be_visible()

    hasty = queue("hasty", wait=1.5)
    expect(region(page, "Ended")).to_contain_text("Asked for 6 GPUs and waited 1.5 s.")
    expect(region(page, "Ended").locator("strong")).to_have_text(["hasty"])
    press(page, "Dismiss")
    expect(region(page, "Ended")).to_be_hidden()
    page.goto(f"{cluster.url}/#/groups/{hasty}")
    page.reload()
    expect(page.locator(".error")).to_contain_text("Asked for 6 GPUs and waited 1.5 s.")


@pytest.mark.slow
def test_an_open_group_says_that_its_lease_has_ended(cluster, http, page):
    page.goto(cluster.page_url)
    expect(region(page, "Groups")).to_be_visible()
    http.post("/v1/groups", json={"gpus": [7], "name": "brief", "ttl": 1.5}, headers={"Prefer": "wait=0"})
    page.goto(f"{cluster.url}/#/groups/brief")
    expect(page.get_by_role("heading", name="brief has ended")).to_be_visible()
    expect(page.locator(".error")).to_contain_text(re.compile('lease.*set "Release after" to "never"'))


def test_errors_name_the_fields_of_their_form(cluster, group, page, tmp_path):
    page.goto(cluster.page_url)
    form = region(page, "New group")
    form.get_by_label("How many GPUs").fill("6")
    press(form, "Create group")
    expect(form.locator(".error")).to_contain_text('Set "Seconds to queue", ask for less')
    form.get_by_label("GPUs for each rank").fill("1.5")
    press(form, "Create group")
    expect(form.locator(".error")).to_contain_text('"GPUs for each rank" is 1.5.')

    path = tmp_path / "key=.npz"
    np.savez(path, a=[1], b=[2])
    page.get_by_role("link", name=group.name).click()
    form = region(page, "Load a tensor")
    form.get_by_label("Files").fill(str(path))
    press(form, "Load")
    expect(form.locator(".error")).to_contain_text(f'{path} holds 2 tensors, so say which with "Key".')


@pytest.mark.slow
def test_an_outcome_goes_when_its_form_or_its_subject_changes(cluster, group, page, tmp_path):
    group.put("table", counting(4))
    open_group(page, cluster, group)
    form = region(page, "Collective")
    for inputs, outcome in (("[[1],[2],[3],[4]]", ".result"), ("[[1]]", ".error")):
        form.get_by_label(INPUTS).fill(inputs)
        press(form, "Run collective")
        expect(form.locator(outcome)).to_be_visible()
        form.get_by_label(INPUTS).fill("table")
        expect(form.locator(outcome)).to_be_hidden()

    held = []
    page.route("**/collectives", lambda route: held.append(route), times=1)
    with page.expect_request("**/collectives"):
        press(form, "Run collective")
    form.get_by_label("Op").select_option("max")
    held[0].continue_()
    expect(form).to_contain_text("The form has changed since this was asked.")
    page.get_by_role("link", name="Cluster").click()
    page.get_by_role("link", name=group.name).click()
    expect(form.get_by_role("status")).to_be_empty()

    press(page, "Gather rows")
    expect(region(page, "Gather rows").locator(".result")).to_be_visible()
    group.put("table", counting(8), replace=True)
    expect(region(page, "Gather rows").locator(".result")).to_be_hidden()

    def wait_at_the_gate():
        while not (tmp_path / "gate").exists():
            time.sleep(0.02)

    run = group.submit(wait_at_the_gate)
    try:
        expect(region(page, "Runs").locator(".running")).to_be_visible()
        press(page, "Show stacks")
        expect(region(page, "Manage").locator(".result")).to_contain_text("wait_at_the_gate")
    finally:
        (tmp_path / "gate").touch()
    run.result()
    expect(region(page, "Manage").locator(".result")).to_be_hidden()


@pytest.mark.slow
def test_early_lines_can_be_reached_and_the_log_holds_still_while_it_is_read(cluster, group, page):
    def say(rank, *lines):
        group.options(quiet=True).run(lambda: gm.here().rank == rank and print(*lines, sep="\n"))

    say(3, "\x1b[1;31mthe first fault\x1b[0m")
    say(0, *(f"step {step}" for step in range(600)))
    open_group(page, cluster, group)
    log, logs = page.get_by_role("log"), region(page, "Logs")
    expect(logs).to_contain_text(re.compile(r"The last 500 of [\d,]+ lines"))
    expect(log).not_to_contain_text("the first fault")
    logs.get_by_label("Lines of rank").select_option("3")
    expect(log.locator("div").last).to_have_text("[rank 3] the first fault")
    logs.get_by_label("Lines of rank").select_option("all")
    logs.get_by_label("Lines with").fill("FIRST fault")
    expect(log).to_have_text("[rank 3] the first fault")
    logs.get_by_label("Lines with").clear()

    def view():
        return log.evaluate("log => [log.scrollTop, log.textContent]")

    holds = {
        "scrolled": "log => log.scrollTop = 1000",
        "selected": "log => getSelection().selectAllChildren(log.lastChild)",
    }
    for name, hold in holds.items():
        log.evaluate(hold)
        before = view()
        say(1, f"{name} 1", f"{name} 2")
        expect(logs).to_contain_text("Paused while you read. 2 new lines.")
        assert view() == before
        press(logs, "Follow")
        expect(log.locator("div").last).to_have_text(f"[rank 1] {name} 2")
        assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") <= 2

    press(logs, "Show all lines")
    expect(log).to_contain_text("[rank 3] the first fault")
    assert page.errors == []


def test_lists_say_what_they_leave_out_and_errors_have_no_colour_codes(cluster, group, page):
    failure = {"detail": "\x1b[31mValueError\x1b[0m: \x1b]8;;file:///a\x1b\\early\x1b]8;;\x1b\\"}
    runs = [{"id": str(n), "name": f"run-{n}", "state": "failed", "error": None if n else failure} for n in range(25)]
    lines = [{"number": n, "rank": 0, "stream": "stdout", "text": str(n), "finished": True} for n in range(10_001)]
    objects = [{"name": "wide", "type": "Wide", "rank": 0, "methods": list("abcdefghijklmno")}]
    page.route("**/runs", lambda route: route.fulfill(json=runs))
    page.route("**/objects", lambda route: route.fulfill(json=objects))
    page.route("**/logs?*", lambda route: route.fulfill(json=lines))
    open_group(page, cluster, group)
    expect(region(page, "Logs")).to_contain_text("Only a group's last 10,000 lines are kept.")
    expect(region(page, "Objects")).to_contain_text("k, l and 3 more")
    expect(region(page, "Runs")).to_contain_text("The last 20 of 25 runs.")
    press(page, "Show all runs")
    expect(region(page, "Runs").locator(".error")).to_have_text("ValueError: early")


def test_long_names_leave_the_other_columns_in_view(cluster, group, http, page):
    shown = http.get(f"/v1/groups/{group.id}").json() | {"name": "a" * 128}
    waiting = shown | {"id": "b", "name": "b" * 50, "state": "waiting", "place": 1, "waiting_for": "a" * 128}
    nodes = http.get("/v1/topology").json()["nodes"]
    events = f"event: nodes\ndata: {json.dumps(nodes)}\n\nevent: groups\ndata: {json.dumps([shown, waiting])}\n\n"
    page.route("**/v1/events", lambda route: route.fulfill(body=events, content_type="text/event-stream"))
    group.share("c" * 128, dict)
    page.goto(cluster.page_url)
    for path, title in (("", "Groups"), ("", "Queue"), (f"groups/{group.id}", "Objects")):
        page.goto(f"{cluster.url}/#/{path}")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert region(page, title).locator(".scroll").evaluate("box => box.scrollWidth - box.clientWidth") == 0
            assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_token_field_has_the_focus_and_the_banner_stays_in_view(cluster, page):
    page.set_viewport_size({"width": 800, "height": 300})
    page.clock.install()
    page.goto(f"{cluster.url}/#/")
    for token in ("wrong", cluster.token):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        expect(page.get_by_text("That token is wrong.")).to_be_hidden()
        page.keyboard.press("Enter")
        expect(page.get_by_text("That token is wrong." if token == "wrong" else "8 GPUs on 2 nodes")).to_be_visible()
    region(page, "Queue").scroll_into_view_if_needed()
    page.context.set_offline(True)
    page.clock.fast_forward(15_000)
    expect(page.get_by_text("Disconnected.")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("heading", level=1)).not_to_be_in_viewport()
