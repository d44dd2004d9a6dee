"""Preemption, idle groups, sharing by memory, jobs, the history and drains, on real ranks."""

import time

import pytest
import torch

import gpumuster as gm
from cluster.conftest import PREEMPT_GRACE
from support.programs import script
from support.waiting import eventually

SAVES_ON_SIGTERM = """
    import os, signal, sys, time

    def save(*_):
        if os.environ["RANK"] == "0":
            time.sleep(4)  # Longer than a command may otherwise outlive a failed peer.
            print("saved", os.path.exists(os.environ["GPUMUSTER_PREEMPTION_FILE"]))
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    print("training")
    time.sleep(600)
    """


class Clock:
    def sleep(self, seconds):
        time.sleep(seconds)


def ended(cluster, group):
    """The group's entry in the history, once it has one."""
    return eventually(lambda: cluster.history(group=group, kind="group"))[0]


@pytest.mark.slow
def test_preempted_groups_are_warned_and_save_and_their_owner_is_told_why(cluster, group, new_user, tmp_path):
    def train():
        while not gm.here().preempted:
            time.sleep(0.02)
        return "saved"

    ada = new_user("ada")
    job = ada.launch(["python", script(tmp_path, SAVES_ON_SIGTERM)], gpus=[0], ranks=2, preemptible=True)
    notebook = ada.group(gpus=[1], name="notebook", preemptible=True)
    run, queued = notebook.submit(train), notebook.launch(["sleep", 600], wait=False)
    eventually(lambda: job.logs().count("training") == 2)
    with pytest.raises(gm.CapacityError):
        cluster.group(gpus=[1, 2], priority=1)  # The shared group cannot be taken, so nothing is.
    assert notebook.info().preempted is None

    asked = time.monotonic()
    urgent = cluster.request(gpus=[0, 1], name="urgent", priority=1)
    assert "'notebook', which has been preempted, holds GPU 1" in urgent.info().waiting_for
    assert (run.result(), queued.result(), notebook.launch(["sleep", 0.2])) == (["saved"], [-15], [0])
    why = "Group 'notebook', of priority 0, was preempted for group 'urgent' of 'admin', which has priority 1."
    assert notebook.info().preempted == why
    eventually(lambda: urgent.info().state != "waiting")
    assert time.monotonic() - asked >= PREEMPT_GRACE
    for late in (notebook.info, lambda: notebook.run(print), lambda: ada.find("notebook")):
        with pytest.raises(gm.NotFoundError, match=why):
            late()
    assert [(e.kind, e.outcome, "saved True" in e.logs) for e in ada.history(group=job.id)] == [
        ("group", "preempted", True),
        ("run", "preempted", True),
    ]
    assert group.run(lambda: gm.here().preempted) == [False] * 4


@pytest.mark.slow
@pytest.mark.parametrize("use", ["local read", "remote read", "write", "long call", "short calls"])
def test_each_kind_of_use_shows_in_last_used(group, use):
    table, clock = group.put("table", torch.arange(8)), group.share("clock", Clock)
    local, remote = (0, 7) if table._table.link.home.number == 0 else (7, 0)
    work = {
        "local read": lambda: table[local],
        "remote read": lambda: table[remote],
        "write": lambda: table.__setitem__(remote, 1),
        "long call": lambda: clock.sleep.future(4),
        "short calls": lambda: [clock.sleep(0) for _ in range(3)],
    }[use]
    table[local]  # The first read maps the memory, which takes a request.
    prepared = time.time()
    eventually(lambda: time.time() - max(prepared, group.info().last_used) > 1.3)  # All that has been reported.
    before = group.info().last_used
    pending = work()
    eventually(lambda: group.info().last_used > before + (2.5 if use == "long call" else 0), 10)
    if use == "long call":
        pending.result()


@pytest.mark.slow
def test_a_forgotten_group_is_released_although_it_is_renewed_and_watched(cluster, http):
    forgotten = cluster.group(ranks=1, name="forgotten", idle_timeout=2, ttl=4)
    table = forgotten.put("table", torch.arange(4))
    assert forgotten.run(time.sleep, 4) == [None]
    until = time.monotonic() + 5
    eventually(lambda: table[1] != 1 or time.monotonic() > until)  # From shared memory, with no request at all.
    assert forgotten.info().state == "ready"

    def look():
        routes = ["/metrics", *(f"/v1/groups/forgotten/{part}" for part in ("tensors", "objects", "logs", "diagnosis"))]
        return all(http.get(route).is_success for route in routes)

    eventually(lambda: not look(), 30)
    assert ended(cluster, forgotten.id).outcome == "idle"
    for late in (forgotten.info, forgotten.tensors, lambda: table[1]):
        with pytest.raises(gm.NotFoundError, match="not been used for 2 s, which is its idle_timeout"):
            late()


def test_a_detached_command_waits_runs_in_its_share_of_a_gpu_and_leaves_its_history(
    cluster, cli, http, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = """
        import os, sys
        print(os.environ["PYTORCH_ALLOC_CONF"], sys.argv[1])
        sys.exit(3 * int(os.environ["RANK"]))
        """
    cli("drain", 0, "--reason", "<b>fan\x1b[2J")
    options = ["--gpus", "0,", "--ranks", 2, "--memory-per-rank", "4GiB", "--name", "night", "--timeout", 60]
    options += ["--env", "PYTORCH_ALLOC_CONF=expandable_segments:True"]
    printed = cli("run", "--detach", *options, "--", "python", script(tmp_path, source).name, "$HOME")
    assert "night is waiting" in printed and r"is drained: '<b>fan\x1b[2J'" in printed
    assert "drained" in cli("topology").splitlines()[1]
    assert [finding.level for finding in cluster.doctor() if finding.check == "nodes"] == ["warning"]
    job = cluster.find("night")
    script(tmp_path, source.replace("import os, sys", "import os, sys; open('checkpoint', 'w').close()"))
    cli("resume", cluster.topology().nodes[0].host)
    assert cluster.topology().gpus[0].free == 0.5

    entry = ended(cluster, job.id)
    assert (entry.owner, entry.gpus, entry.outcome) == ("admin", 0.5, "failed")
    assert entry.created < entry.started < entry.ended
    assert entry.gpu_hours == pytest.approx((entry.ended - entry.started) / 7200)
    assert "Rank 1" in entry.reason and "code 3" in entry.reason
    assert "[rank 0] expandable_segments:True,per_process_memory_fraction:0.250000000 $HOME\n" in entry.logs
    eventually(lambda: cluster.topology().gpus[0].free == 1)
    assert (tmp_path / "checkpoint").exists()  # It would be lost with a copy of the folder.
    assert cli("history", "night").count(entry.logs) == 1
    last = http.get(f"/v1/groups/{job.id}/logs", params={"wait": 1}).json()  # As one who follows the logs asks.
    assert (len(last), http.get(f"/v1/groups/{job.id}/logs?wait=1&after={last[-1]['number']}").status_code) == (2, 404)
    assert [(found["kind"], found["outcome"]) for found in cli("history", job.id, "--json")] == [
        ("group", "failed"),
        ("run", "failed"),
    ]
    assert "its command failed" in cli("group", "logs", "night", code=3)


def test_a_cancelled_job_never_runs_and_a_bad_one_is_refused_at_once(cluster, group, http):
    job = http.post("/v1/jobs", json={"gpus": [2], "command": ["true"]}).json()
    assert (job["state"], job["ttl"]) == ("waiting", None)
    cluster.find(job["id"]).close()
    assert [(e.outcome, e.started, e.gpu_hours) for e in cluster.history(group=job["id"])] == [
        ("cancelled", None, 0)
    ] * 2
    for terms, kind in [({"gpus": 9}, gm.CapacityError), ({"gpus": [2], "wait": 0}, gm.CapacityError)]:
        with pytest.raises(kind):
            cluster.launch(["true"], **terms)
    with pytest.raises(gm.InvalidError, match="cannot be passed to a process"):
        cluster.launch(["\ud800"], gpus=1)
    with pytest.raises(gm.InvalidError, match="ttl"):
        cluster.launch(["true"], gpus=1, ttl=5)
    assert [found.name for found in cluster.groups()] == ["shared"]


@pytest.mark.slow
def test_following_a_job_tells_how_it_ended_and_a_late_repeat_of_its_request_starts_nothing(cluster, cli, http):
    def post():
        body = {"ranks": 1, "command": ["sh", "-c", "sleep 1; echo last; exit 7"]}
        return http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "once"}).json()["id"]

    job = post()
    printed = cli("group", "logs", "--follow", job)
    assert printed.startswith("[rank 0] last\n") and "its command failed" in printed
    assert post() == job


def test_runs_enter_the_history_with_the_end_of_their_own_output(cluster, group):
    def talk():
        for line in range(80):
            print(line)
        raise ValueError("\udcff" + "long " * 9000)

    group.options(quiet=True).run(print, "earlier")
    with pytest.raises(gm.RankError):
        group.options(quiet=True, ranks=[0]).run(talk)
    group.options(name="silent").run(int)
    silent, failed = cluster.history(2, kind="run", group=group.id)
    assert (silent.name, silent.outcome, silent.logs, silent.reason, silent.gpus) == ("silent", "succeeded", "", "", 4)
    assert failed.logs.splitlines() == [f"[rank 0] {line}" for line in range(30, 80)]
    assert failed.reason.startswith("Rank 0") and len(failed.reason.encode()) <= 8192
    assert cluster.history(1, group=group.id, before=silent.ended) == [failed]


def test_a_drained_node_keeps_its_groups_and_cannot_be_forgotten(cluster, group, cli):
    assert "still on it: shared (admin)" in cli("drain", 1)
    assert group.all_reduce([1, 2, 3, 4]) == 10
    assert [rank.gpus for rank in cluster.dry_run(gpus=2, strategy="spread").ranks] == [(0,), (1,)]
    with pytest.raises(gm.StateError, match="while groups are on it: 'shared'"):
        cluster.forget(1)
    for node, kind in [(2, gm.NotFoundError), ("no such?host", gm.NotFoundError), ("../users", gm.InvalidError)]:
        with pytest.raises(kind):
            cluster.drain(node)
