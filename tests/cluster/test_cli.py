"""Every command, against the real service."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from support.programs import BIN, output_of, pointing_at


def start(cluster, *arguments, **options):
    return subprocess.Popen([BIN / "gpumuster", *arguments], env=pointing_at(cluster), text=True, **options)


def test_topology_is_plain_in_a_pipe_coloured_on_a_terminal_or_json(cli, cluster):
    assert cli("topology") == f"{cluster.topology()}\n"
    assert [len(node["gpus"]) for node in cli("topology", "--json")["nodes"]] == [4, 4]
    screen, terminal = pty.openpty()
    with start(cluster, "topology", stdout=terminal):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while True:
                shown += os.read(screen, 9999)
    assert "─".encode() in shown


def test_watch_prints_each_change_and_logs_are_followed_until_release(cli, cluster):
    with start(cluster, "topology", "--watch", "--json", stdout=subprocess.PIPE) as watching:
        assert "watched" not in watching.stdout.readline()
        group = cluster.group(gpus=[0], name="watched")
        assert "watched" in watching.stdout.readline()
        watching.send_signal(signal.SIGINT)
    assert watching.returncode == 130
    with start(cluster, "group", "logs", "watched", "--follow", stdout=subprocess.PIPE) as following:
        group.run(print, "\x1b[2Jhello")
        assert following.stdout.readline() == "[rank 0] \\x1b[2Jhello\n"
        group.close()
    assert following.returncode == 0


def test_a_group_outlives_its_command_until_it_is_released(cli, cluster, group):
    assert "holds GPUs 2, 3, 4, 5" in cli("group", "create", "--gpus", "all", "--dry-run", code=4)
    made = cli("group", "create", "--gpus", "7,", "--name", "mine", "--ttl", 600, "--min-memory", "8GiB", "--json")
    assert (made["gpus"], made["state"]) == ([7], "ready")
    assert "mine    ready  1      7 (simulated)" in cli("group", "list")
    assert str(made["ranks"][0]["pid"]) in cli("group", "show", "mine")
    assert cli("group", "diagnose", "mine") == "Rank 0:\n  idle\n"
    assert cli("group", "restart", "mine", "--ranks", 0, "--json")["ranks"][0]["pid"] != made["ranks"][0]["pid"]
    assert cli("group", "release", "mine") == ""
    assert [found["name"] for found in cli("group", "list", "--json")] == ["shared"]


def test_tensors_and_collectives(cli, group, tmp_path):
    np.save(tmp_path / "a b.npy", np.arange(16).reshape(8, 2))
    assert "(8, 2)  int64" in cli("tensor", "load", "shared", "table", tmp_path / "a b.npy")
    assert cli("tensor", "gather", "shared", "table", "0-1", "-1") == "[0, 1]\n[2, 3]\n[14, 15]\n"
    assert cli("collective", "shared", "all_reduce", "[[1], [2], [3], [4]]", "--op", "max") == "[4]\n"
    assert cli("collective", "shared", "scatter", "[[1, 2, 3, 4]]").splitlines()[3] == "[rank 3] [4]"
    assert cli("collective", "shared", "all_reduce", "table", "--json")["result"]["data"] == [[24, 28], [32, 36]]
    cli("tensor", "save", "shared", "table", tmp_path / "saved")
    cli("tensor", "drop", "shared", "table")
    cli("tensor", "load", "shared", "again", tmp_path / "saved")
    assert [(found["name"], found["shape"]) for found in cli("tensor", "list", "shared", "--json")] == [
        ("again", [8, 2])
    ]


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["group", "create", "--gpus=--3"], 2, "such as 1,2,6"),
        (["collective", "shared", "all_reduce", "[1,"], 2, "not valid JSON"),
        (["run", "--group", "shared", "--gpus", "1", "true"], 2, "leave out --gpus"),
        (["group", "show", "absent"], 3, "There is no group 'absent'"),
        (["group", "create", "--gpus", "12"], 4, "the cluster has 8"),
        (["topology", "--url", "127.0.0.1:1"], 6, "No answer"),
    ],
)
def test_an_error_is_one_message_with_a_code_of_its_kind(cli, group, arguments, code, said):
    (line,) = cli(*arguments, code=code).splitlines()
    assert line.startswith("gpumuster: ")
    assert said in line


def test_run_streams_the_logs_and_exits_with_the_first_failure(cli, group):
    source = "echo $WORD $RANK; [ $RANK != 2 ] || exit 42"
    printed = cli("run", "--group", "shared", "--env", "WORD=a=b", "--", "sh", "-c", source, code=42)
    assert "[rank 3] a=b 3\n" in printed
    assert "gpumuster: Rank 2" in printed
    *lines, outcome = map(json.loads, cli("run", "--group", "shared", "--json", "echo", "-n", "hi").splitlines())
    assert ([line["text"] for line in lines], outcome["exit_codes"]) == (["hi"] * 4, [0] * 4)


def test_run_releases_its_gpus_on_ctrl_c(cluster):
    with start(
        cluster, "run", "--gpus", "1", "--name", "brief", "--", "sh", "-c", "echo up; sleep 600", stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == "[rank 0] up\n"
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    assert "brief" not in [group.name for group in cluster.groups()]


def test_doctor_looks_at_all_nodes(cli):
    findings = {finding["check"]: finding for finding in cli("doctor", "--json")}
    assert list(findings) == ["nodes", "versions", "reachability", "interfaces", "driver", "memory", "data path"]
    assert (findings["nodes"]["detail"], findings["reachability"]["level"]) == ("2 nodes answered.", "ok")


def test_doctor_names_the_data_paths_and_only_warns_of_a_python_one(cluster):
    shown = output_of(BIN / "gpumuster", "doctor", "--json", env=pointing_at(cluster, GPUMUSTER_COMPILED="0"))
    (found,) = [finding for finding in json.loads(shown) if finding["check"] == "data path"]
    describe = "from gpumuster_core import compiled; print(compiled.describe())"
    on_nodes = output_of(sys.executable, "-c", describe).strip()
    assert found["level"] == "warning"
    assert found["detail"].startswith(f"This client: Python (GPUMUSTER_COMPILED=0). Nodes: {on_nodes} on ")


@pytest.mark.slow
def test_doctor_says_that_the_gpus_which_it_tries_are_simulated(cli, empty_cluster):
    empty_cluster.group(gpus=[0, 1, 2, 4, 5])
    report = cli("doctor", "--gpus", "--json")
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert (report["simulated"], report["errors"], findings["group"]["level"]) == (True, {}, "warning")
    assert findings["group"]["detail"].startswith("Took GPUs 3, 6, 7 on 2 nodes. They are simulated")
    assert (len(report["ranks"]), len(report["nodes"]), len(report["bus_gbps"])) == (3, 2, 2)


@pytest.mark.slow
def test_doctor_fails_if_it_is_to_try_gpus_and_none_is_free(cli, empty_cluster):
    empty_cluster.group(gpus="all", gpus_per_rank=4)
    assert "No GPU is free" in cli("doctor", "--gpus", code=1)


def test_bench_gives_bus_bandwidth_as_nccl_tests_does_and_every_pair_of_nodes(cli, empty_cluster):
    measured = cli("bench", "--gpus", "0,1,4", "--largest", 1, "--json")
    factors = {(c["collective"], round(c["bus_gbps"] / c["algorithm_gbps"], 3)) for c in measured["collectives"]}
    assert factors == {("all_reduce", 1.333), ("all_gather", 0.667)}
    assert len({(link["reader"], link["holder"]) for link in measured["links"]}) == 4
    assert empty_cluster.groups() == []


def test_load_takes_patterns_lists_columns_and_a_dtype(cli, group, tmp_path):
    for number in (2, 10):
        pd.DataFrame({"a": [number], "b": [-number]}).to_parquet(tmp_path / f"part-{number}")
    load = ("tensor", "load", "shared", "table")
    cli(*load, tmp_path / "part-*", "--key", "b")
    assert group.tensor("table")[:].tolist() == [-2, -10]
    as_a_shell_expands_it = sorted(tmp_path.iterdir())
    assert "(2, 2)  float16" in cli(
        *load, *as_a_shell_expands_it, "--key", "b", "--key", "a", "--dtype", "float16", "--replace"
    )
    assert group.tensor("table")[:].tolist() == [[-2, 2], [-10, 10]]
    assert "Protocol not known" in cli(*load, "nosuchstore://bucket/a.npy", code=2)
