"""The web page of a cluster that a team shares, in a real browser."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

import gpumuster as gm
from support.browser import (
    MARKUP,
    browser_fixture,  # noqa: F401
    open_group,
    open_with_made_up_events,
    page_fixture,  # noqa: F401
    paste,
    press,
    region,
    send_events,
    snippets,
)

pytestmark = pytest.mark.slow

GIB = 1 << 30


@pytest.fixture
def run_snippet(cluster, monkeypatch, capsys):
    """Runs a form's curl or Python equivalent, and gives its output. Python runs here, which saves its start."""

    def run(form, language, user=cluster):
        curl, python = snippets(form)
        if language == "curl":
            return paste(user, "bash", curl)
        monkeypatch.setenv("GPUMUSTER_TOKEN", user.token)
        capsys.readouterr()
        names = {}
        exec(python, names)
        names["cluster"].close()
        return capsys.readouterr().out

    return run


@pytest.fixture
def nodes(http):
    return http.get("/v1/topology").json()["nodes"]


def form_with(page, button):
    return page.locator("form", has=page.get_by_role("button", name=button, exact=True))


def tile(page, gpu):
    return page.get_by_role("button", name=f"GPU {gpu},")


def row(page, title, name):
    return region(page, title).get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def fill(form, values):
    for label, value in values.items():
        form.get_by_label(label, exact=True).fill(value)


def assert_no_markup(page):
    assert (page.title(), page.locator("main img, main script").count()) == ("gpumuster", 0)


def test_ages_follow_the_servers_clock_and_tick_without_disturbing_focus_or_selection(
    cluster, group, http, nodes, page
):
    now = time.time()
    shown = http.get(f"/v1/groups/{group.id}").json() | {"owner": "ada", "created": now - 7500, "last_used": now - 190}
    page.clock.install(time=now + 86_400)
    open_with_made_up_events(page, cluster)
    send_events(page, nodes=nodes, groups=[shown])
    listed = row(page, "Groups", group.name)
    for place in (listed, tile(page, 2)):
        expect(place).to_contain_text(re.compile("ada.*2 h 5 min old.*used 3 min ago"))

    tile(page, 2).focus()
    listed.locator(".age").first.evaluate("age => getSelection().selectAllChildren(age)")
    page.clock.fast_forward(60_000)
    expect(tile(page, 2)).to_contain_text(re.compile("2 h 6 min old.*used 4 min ago"))
    expect(listed).to_contain_text("used 4 min ago")
    expect(tile(page, 2)).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "2 h 5 min"
    page.evaluate("getSelection().removeAllRanges()")
    expect(listed).to_contain_text("2 h 6 min old")

    terms = {"running": MARKUP, "priority": -2, "preemptible": True, "idle_timeout": 600, "preempted": "For bob."}
    send_events(page, groups=[shown | terms])
    expect(tile(page, 2)).to_contain_text(f"running {MARKUP}")
    facts = ("preempted", "For bob.", f"running {MARKUP}", "priority -2 · preemptible · idle timeout of 10 min")
    for fact in facts:
        expect(listed).to_contain_text(fact)
    assert_no_markup(page)
    listed.get_by_role("link").click()
    expect(page.get_by_text("Owned by ada · 2 h 6 min old")).to_be_visible()
    for fact in facts:
        expect(page.locator("main")).to_contain_text(fact)
    assert page.errors == []


def test_a_named_user_sees_every_group_and_controls_only_their_own(cluster, group, new_user, page):
    ada = new_user("ada", max_gpus=2, max_priority=1)
    cluster.request(gpus=[2], name="earlier", wait=600)
    open_group(page, ada, group)
    expect(page.locator(".caller")).to_have_text("ada holds 0 of 2 GPUs")
    expect(page.get_by_text("Only admin and the administrator can use this group")).to_be_visible()
    expect(region(page, "Ranks").get_by_role("row")).to_have_count(5)
    expect(page.locator("form, [role=log]")).to_have_count(0)
    page.goto(f"{cluster.url}/#/groups/earlier")
    expect(page.get_by_text("Number 1 in the queue.")).to_be_visible()
    expect(page.locator("form")).to_have_count(0)
    page.goto(f"{cluster.url}/#/users")
    expect(page.get_by_text("Only the administrator can see and change the users.")).to_be_visible()
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Cluster", "History", "API"])

    page.get_by_role("link", name="Cluster").click()
    tile(page, 2).click()
    expect(page.get_by_role("button", name="Maintain")).to_have_count(0)
    assert page.errors == []
    form = region(page, "New group")
    form.get_by_text("More options").click()
    fill(form, {"Name": "urgent", "Seconds to queue": "600", "Priority": "2"})
    press(form, "Create group")
    expect(form.locator(".error")).to_contain_text("the highest that 'ada' may have is 1")
    expect(page.locator(".caller")).to_contain_text("ada")

    ada.request(gpus=[2], name="urgent", wait=600, priority=1)
    expect(region(page, "Queue").get_by_role("link")).to_have_text(["urgent", "earlier"])
    expect(row(page, "Queue", "urgent")).to_contain_text(re.compile("^1urgent.*priority 1.*ada.*'shared' holds GPU 2"))
    page.get_by_role("link", name="urgent").click()
    press(page, "Cancel the request")
    expect(region(page, "Queue").get_by_role("link")).to_have_text(["earlier"])

    cluster.replace_token("ada")
    expect(page.get_by_role("alert").filter(has_text="has been revoked. Ask the administrator")).to_be_visible()
    expect(page.get_by_label("Token")).to_be_focused()
    expect(page.locator(".caller")).to_have_count(0)


def test_the_form_for_a_group_and_its_snippets_ask_for_the_same_terms(cluster, group, run_snippet, page):
    page.goto(cluster.page_url)
    form = region(page, "New group")
    tile(page, 2).click()
    expect(form.get_by_label("Priority")).to_be_hidden()
    form.get_by_text("More options").click()
    form.get_by_label("Preemptible").select_option("yes")
    fill(form, {"Seconds to queue": "600", "Priority": "3", "Idle timeout in seconds": "0", "GiB for each rank": "0"})
    expect(form.get_by_text("More options (4 set)")).to_be_visible()
    expect(form.get_by_label("GPUs for each rank")).to_have_count(0)
    press(form, "Create group")
    expect(form.locator(".error")).to_contain_text('"Idle timeout in seconds": Input should be greater than 0.')
    fill(form, {"Idle timeout in seconds": "90"})
    press(form, "Create group")
    expect(form.locator(".error")).to_have_text('"GiB for each rank" must be more than 0.')

    # On a free GPU, since the program waits until the group is ready.
    press(form, "Clear")
    tile(page, 7).click()
    fill(form, {"Name": "small", "GiB for each rank": "0.5", "How many ranks": "1"})
    terms = {"gpus": [7], "ranks": 1, "memory_per_rank": GIB // 2, "priority": 3, "preemptible": True}
    with page.expect_request("**/v1/groups") as sent:
        page.route("**/v1/groups", lambda route: route.abort())
        press(form, "Create group")
    assert sent.value.post_data_json == terms | {"name": "small", "wait": 600, "idle_timeout": 90, "ttl": 3600}
    assert json.dumps(sent.value.post_data_json, separators=(",", ":")) in snippets(form)[0]
    run_snippet(form, "python")
    made = cluster.find("small").info()
    assert (made.gpus, made.priority, made.preemptible, made.idle_timeout) == ((7,), 3, True, 90)
    assert "512 MiB of a GPU for each rank" in made.asked_for
    expect(row(page, "Groups", "small")).to_contain_text("priority 3 · preemptible · idle timeout of 90 s")


def test_a_users_job_runs_without_a_shell_and_leaves_its_logs_in_the_history(cluster, new_user, page, tmp_path):
    ada, bob = new_user("ada", max_gpus=1), new_user("bob")
    page.goto(ada.page_url)
    press(page, "Queue a job instead")
    form = region(page, "New job")
    fill(form, {"Command": "echo 'open"})
    expect(form).to_contain_text("A quote in the command is not closed.")
    expect(form.get_by_role("button", name="Queue job")).to_be_disabled()
    program = 'until [ -e gate ]; do sleep 0.05; done; echo "$@"; exit 3'
    form.get_by_text("More options").click()
    fill(form, {"Command": f"""sh -c '{program}' sh "{MARKUP}" $HOME""", "Folder on the nodes": str(tmp_path)})
    fill(form, {"Name": "night"})
    assert_no_markup(page)
    press(form, "Queue job")
    expect(page.get_by_text(re.compile("Owned by ada.*running sh.*job"))).to_be_visible()
    expect(page.locator(".caller")).to_have_text("ada holds 1 of 1 GPU")
    (tmp_path / "gate").touch()
    expect(page.get_by_role("heading", name="night has ended")).to_be_visible()
    expect(page.locator(".caller")).to_have_text("ada holds 0 of 1 GPU")

    page.get_by_role("link", name="See its history.").click()
    entries = region(page, "Entries").get_by_role("listitem")
    expect(entries).to_have_count(2)
    page.get_by_label("Kind").select_option("runs")
    expect(entries).to_have_text([re.compile(r"failed run sh.* in night.*ada · 1 GPU · for \d+ s · .*GPU-hours")])
    entries.get_by_text("End of the logs").click()
    expect(entries.locator("pre").last).to_contain_text(f"{MARKUP} $HOME")
    assert_no_markup(page)

    history = page.url
    page.goto(bob.page_url)
    page.goto(history)
    expect(entries.first).to_contain_text("Only ada and the administrator can read its logs.")
    expect(page.get_by_text("End of the logs")).to_have_count(0)


def test_the_snippets_of_a_job_queue_it_and_those_of_the_history_find_it(cluster, group, new_user, run_snippet, page):
    cleo = new_user("cleo", max_priority=2)
    page.goto(cleo.page_url)
    press(page, "Queue a job instead")
    form = region(page, "New job")
    tile(page, 2).click()
    form.get_by_text("More options").click()
    fill(form, {"Command": """echo "it's" $(a)""", "Priority": "2", "Seconds to run": "60", "Retries": "1"})
    for language in ("curl", "python"):
        fill(form, {"Name": f"by-{language}"})
        assert json.dumps(["echo", "it's", "$(a)"]) in snippets(form)[1]
        run_snippet(form, language, cleo)
        expect(row(page, "Queue", f"by-{language}")).to_contain_text(re.compile("job · priority 2.*cleo.*GPU 2"))
        cleo.find(f"by-{language}").close()

    region(page, "Ended").get_by_role("listitem").filter(has_text="by-curl").get_by_role("link").click()
    entries = region(page, "Entries").get_by_role("listitem")
    expect(entries.filter(has_text="group by-curl")).to_contain_text(re.compile("^cancelled.*never started"))
    expect(entries.filter(has_text="group by-curl")).not_to_contain_text("0 GPU")
    expect(entries.filter(has_text="by-python")).to_have_count(0)
    fill(page, {"Group": "", "Owner": "cleo"})
    page.get_by_label("Kind").select_option("groups")
    expect(entries.get_by_role("link")).to_have_text(["by-python", "by-curl"])
    form = form_with(page, "Refresh")
    assert [entry["name"] for entry in json.loads(run_snippet(form, "curl", cleo))] == ["by-python", "by-curl"]
    assert [line.split()[1] for line in run_snippet(form, "python", cleo).splitlines()] == ["by-python", "by-curl"]

    cleo.request(gpus=[2], name="later", wait=600).close()
    press(page, "Refresh")
    expect(entries.get_by_role("link")).to_have_text(["later", "by-python", "by-curl"])
    fill(page, {"Owner": "nobody"})
    expect(page.get_by_text("Nothing that has ended matches.")).to_be_visible()


def test_older_entries_follow_without_a_gap_even_if_they_ended_in_one_instant(cluster, page):
    common = {"kind": "run", "group": "g", "group_id": "g-1", "owner": "ada", "gpus": 2, "gpu_hours": 1.234}
    common |= {"started": 1.7e9 - 2221, "outcome": "failed", "reason": f"{MARKUP}\nits traceback", "logs": ""}
    made_up = [common | {"id": str(n), "name": f"run-{n}", "ended": 1.7e9 - n // 3} for n in range(70)]

    def answer(route):
        before = re.search(r"before=([\d.]+)", route.request.url)
        route.fulfill(json=[entry for entry in made_up if not before or entry["ended"] < float(before[1])][:50])

    page.route("**/v1/history?*", answer)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(cluster.page_url)
    page.get_by_role("link", name="History").click()
    entries = region(page, "Entries").get_by_role("listitem")
    expect(entries).to_have_count(50)
    expect(entries.first).to_contain_text("ada · 2 GPUs · for 37 min · 1.23 GPU-hours")
    expect(entries.first.locator("summary")).to_have_text(MARKUP)
    press(page, "Show older")
    expect(entries.locator("strong")).to_have_text([entry["name"] for entry in made_up])
    expect(page.get_by_role("button", name="Show older")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert_no_markup(page)


def test_a_node_is_drained_and_resumed_by_the_form_by_curl_and_by_python(cluster, nodes, run_snippet, page):
    reason = f"""it's "hot" $(a) {MARKUP}"""
    page.goto(cluster.page_url)
    card = region(page, nodes[1]["host"])
    tile(page, 0).click()
    tile(page, 7).click()
    press(card, "Maintain")
    expect(card.get_by_role("button", name="Forget")).to_have_count(0)

    def do(button, way):
        if way == "form":
            press(card, button)
        else:
            run_snippet(form_with(page, button), way)

    for way in ("form", "curl", "python"):
        fill(card, {"Reason": reason[1:]})
        page.keyboard.press("Home")
        page.keyboard.press("ArrowRight")
        page.keyboard.press("ArrowLeft")  # Here the arrows move the caret, and not the focus.
        page.keyboard.type(reason[0])
        do("Drain", way)
        expect(card).to_contain_text(f"Drained, so it gets no new groups: {reason}")
        expect(card.locator(".tile:enabled")).to_have_count(0)
        expect(page.get_by_text("4 out of service")).to_be_visible()
        assert [node.drain_reason for node in cluster.topology().nodes] == [None, reason]
        assert_no_markup(page)
        do("Resume", way)
        expect(card.locator(".tile:enabled")).to_have_count(4)
    assert "gpus=[0]," in snippets(region(page, "New group"))[1]
    assert page.errors == []


def test_faulty_gpus_cannot_be_picked_and_a_forgotten_node_is_gone(cluster, group, nodes, run_snippet, page):
    nodes[0]["gpus"][0] |= {"fault": f"It has uncorrectable errors. {MARKUP}", "free": 0}
    nodes[1]["alive"] = False
    open_with_made_up_events(page, cluster)
    send_events(page, nodes=nodes, groups=[])
    first, lost = (region(page, node["host"]) for node in nodes)
    expect(first).to_contain_text(f"GPU 0 is faulty, and is given to nobody. It has uncorrectable errors. {MARKUP}")
    expect(tile(page, 0)).to_be_disabled()
    first.get_by_role("button", name="Maintain").focus()
    page.keyboard.press("Tab")
    expect(tile(page, 1)).to_be_focused()
    assert_no_markup(page)

    # The node is lost only in the page, so each way gets the refusal that only the route for forgetting gives.
    refusal = "cannot be forgotten while groups are on it"
    press(lost, "Maintain")
    press(lost, "Forget")
    expect(lost.locator(".error")).to_contain_text(re.compile(f"Node 1 .* {refusal}"))
    for language, failure in (("curl", AssertionError), ("python", gm.StateError)):
        with pytest.raises(failure, match=f"Node 1 .* {refusal}"):
            run_snippet(form_with(page, "Forget"), language)

    send_events(page, nodes=[nodes[1] | {"forgotten": True}])
    expect(page.get_by_role("heading", level=1)).to_have_text("4 GPUs on 1 node")
    expect(page.get_by_text("1 out of service, 4 simulated")).to_be_visible()
    expect(lost).to_have_count(0)


def test_the_administrator_adds_changes_and_removes_a_user(cluster, group, page):
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    page.goto(cluster.page_url)
    expect(page.locator(".caller")).to_have_text("admin holds 4 GPUs")
    page.get_by_role("link", name="Users").click()
    form = region(page, "New user")
    fill(form, {"Name": MARKUP, "Quota of GPUs": "-1"})
    press(form, "Add user")
    expect(form.locator(".error")).to_contain_text('"Quota of GPUs": Input should be greater than or equal to 0.')
    fill(form, {"Quota of GPUs": "2"})
    press(form, "Add user")
    expect(form.locator(".error")).to_contain_text("<script>")
    assert_no_markup(page)
    fill(form, {"Name": "ada"})
    press(form, "Add user")
    shown = region(page, "Token of ada").locator("pre")
    first = shown.text_content()
    expect(region(page, "Named users")).to_contain_text("0 of 2 GPUs")

    press(page, "Change ada")
    fill(region(page, "Change ada"), {"Quota of GPUs": "", "Highest priority": "5"})
    press(page, "Save limits")
    expect(region(page, "Named users")).to_contain_text(re.compile("ada0 GPUsup to 5"))
    press(page, "Change ada")
    fill(region(page, "Change ada"), {"Quota of GPUs": "3"})
    cluster.update_user("ada", max_priority=6)  # The page has not heard of this, and must not undo it.
    press(page, "Save limits")
    expect(region(page, "Named users")).to_contain_text(re.compile("ada0 of 3 GPUsup to 6"))
    press(page, "Change ada")
    press(page, "Replace token")
    expect(shown).not_to_have_text(first)
    with pytest.raises(gm.AuthError):
        gm.connect(cluster.url, first)
    with gm.connect(cluster.url, shown.text_content()) as ada:
        assert (ada.whoami().max_gpus, ada.whoami().max_priority) == (3, 6)
        ada.request(gpus=[2], name="hers", wait=600, detach=True)
    page.get_by_role("link", name="Cluster").click()
    expect(row(page, "Queue", "hers")).to_be_visible()
    page.get_by_role("link", name="Users").click()
    expect(region(page, "Named users")).to_be_visible()
    expect(shown).to_have_count(0)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    press(page, "Remove user")
    expect(page.get_by_text("No users yet.")).to_be_visible()
    assert questions[-1] == "Remove ada? This ends their token, and releases their groups. They have 1 group."
    assert (cluster.users(), [found.name for found in cluster.groups()]) == ([], [group.name])


@pytest.mark.parametrize("language", ["curl", "python"])
def test_the_snippets_add_change_and_remove_a_user(cluster, run_snippet, page, language):
    def user_made_by(button):
        token = re.search(r"gmu-\w+", run_snippet(form_with(page, button), language))[0]
        with gm.connect(cluster.url, token) as connection:
            user = connection.whoami()
        return user.name, user.max_gpus, user.max_priority

    page.goto(cluster.page_url)
    page.get_by_role("link", name="Users").click()
    fill(region(page, "New user"), {"Name": "ada", "Quota of GPUs": "1.5", "Highest priority": "2"})
    assert user_made_by("Add user") == ("ada", 1.5, 2)
    page.reload()
    press(page, "Change ada")
    fill(region(page, "Change ada"), {"Quota of GPUs": ""})
    run_snippet(form_with(page, "Save limits"), language)
    assert user_made_by("Replace token") == ("ada", None, 2)
    run_snippet(form_with(page, "Remove user"), language)
    assert cluster.users() == []


def test_a_graph_holds_each_reading_until_the_next_and_keeps_two_minutes(cluster, nodes, page):
    def let_pass(seconds):
        for _ in range(seconds // 10):
            send_events(page, activity=[])  # A silent stream would be given up.
            page.clock.run_for(10_000)

    nodes[0]["gpus"][1] |= {"memory": 8 * GIB, "utilization": 0.9, "memory_used": 2 * GIB}
    page.clock.install(time=0)
    open_with_made_up_events(page, cluster)
    page.clock.pause_at(5)
    send_events(page, nodes=nodes, groups=[])
    let_pass(60)
    send_events(page, readings=[[1, 0.2, 6 * GIB]])
    let_pass(30)
    graph = page.locator("main svg")
    expect(graph).to_have_count(1)
    expect(tile(page, 1)).to_have_accessible_description("In the last 1 min: load 20% to 90%, memory 2 GiB to 6 GiB.")
    expect(graph.locator(".load")).to_have_attribute("d", re.compile(r"^M3[01]\.\d 10H9[01]\.\dV80H120\.0$"))
    expect(graph.locator(".memory")).to_have_attribute("d", re.compile(r" 75H.*V25H120\.0$"))
    let_pass(100)
    expect(tile(page, 1)).to_have_accessible_description("In the last 2 min: load 20%, memory 6 GiB.")
    expect(graph.locator(".load")).to_have_attribute("d", "M0.0 80H120.0")
    assert page.errors == []


def test_a_large_cluster_draws_graphs_only_for_the_nodes_that_are_filtered(cluster, nodes, page):
    gpus = [nodes[0]["gpus"][0] | {"id": id, "utilization": 0.1, "memory_used": GIB} for id in range(2048)]
    racks = [nodes[0] | {"id": n, "host": f"rack-{n:03}", "gpus": gpus[8 * n : 8 * n + 8]} for n in range(256)]
    open_with_made_up_events(page, cluster)
    send_events(page, nodes=racks, groups=[], readings=[[id, 0.7, GIB] for id in range(2048)])
    expect(page.locator(".tile").last).to_contain_text("70% busy")
    assert page.locator("[data-live]").count() == 0
    page.locator("#filter").fill("rack-255")
    expect(page.locator("main svg")).to_have_count(8)
    expect(tile(page, 2047)).to_have_accessible_description(re.compile("load 10% to 70%"))


def test_a_tile_names_a_group_that_is_being_released_and_an_empty_cluster_that_grows_offers_gpus(
    cluster, group, http, nodes, page
):
    page.route("**/v1/cluster", lambda route: route.fulfill(json=http.get("/v1/cluster").json() | {"autoscale": True}))
    open_with_made_up_events(page, cluster)
    send_events(page, nodes=nodes, groups=[])
    expect(tile(page, 2)).to_contain_text("shared · being released")
    send_events(page, nodes=[node | {"gpus": []} for node in nodes])
    expect(page.get_by_role("heading", name="0 GPUs on 2 nodes")).to_be_visible()
    expect(region(page, "New group").get_by_label("How many GPUs")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("--simulate")


def test_a_release_that_leaves_memory_behind_says_so_after_its_group_has_gone(cluster, group, page):
    def release_but_warn(route):
        if route.request.method != "DELETE":
            route.fallback()
            return
        waiting.close()
        expect(page.get_by_role("button", name="Cancel the request")).to_have_count(0)
        problem = gm.UnavailableError("Its memory there is freed later.").to_problem()
        route.fulfill(status=503, json=problem, content_type="application/problem+json")

    waiting = cluster.request(gpus=[2], name="waiting", wait=600)
    open_group(page, cluster, waiting)
    page.route(f"**/v1/groups/{waiting.id}", release_but_warn)
    press(page, "Cancel the request")
    expect(page.locator("main")).to_contain_text("Its memory there is freed later.")
