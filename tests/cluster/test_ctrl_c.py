"""Ctrl-C in a client that waits for a run, wherever it lands."""

import signal
import subprocess
import sys

import pytest

import gpumuster as gm
from support.programs import ROOT, output_of, pointing_at, script, start_python


def test_ctrl_c_cancels_the_run(cluster, group, tmp_path):
    source = "import time, gpumuster as gm; gm.connect().find('shared').run(lambda: (print('up'), time.sleep(600)))"
    client = start_python(script(tmp_path, source), env=pointing_at(cluster), stderr=subprocess.PIPE)
    assert "up" in client.stdout.readline()
    client.send_signal(signal.SIGINT)
    _, errors = client.communicate()
    assert (group.runs()[-1].status, errors.splitlines()[-1]) == ("cancelled", "KeyboardInterrupt"), errors
    assert group.options(timeout=60).run(lambda: gm.here().rank) == [0, 1, 2, 3]


def test_after_ctrl_c_at_any_place_a_cancel_arrives_and_the_result_can_be_fetched(cluster, group):
    command = sys.executable, "-m", "support.ctrl_c_everywhere", group.name
    places = output_of(*command, cwd=ROOT / "tests", env=pointing_at(cluster))
    assert int(places) > 500


def test_ctrl_c_says_so_if_the_run_could_not_be_cancelled(cluster, group, monkeypatch):
    client = gm.connect(cluster.url, cluster.token)

    def lose_the_connection_and_press(run):
        client.close()
        raise KeyboardInterrupt

    monkeypatch.setattr(gm.Run, "result", lose_the_connection_and_press)
    with pytest.raises(KeyboardInterrupt, match=r"Run r-\w+ could not be cancelled, and may go on\. The connection"):
        client.find(group.name).run(print)
