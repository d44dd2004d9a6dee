"""Progress bars of the ranks, in a terminal, a pipe, a notebook and the page."""

import os
import pty
import re
import select
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

import pytest
from jupyter_client.manager import run_kernel
from playwright.sync_api import expect

from gpumuster_core.system import console
from support.browser import browsing
from support.programs import BIN, pointing_at, script
from support.waiting import eventually

TRAINING = """
import os, pathlib, time
from tqdm import tqdm

def train(folder):
    def reach(name):
        while not pathlib.Path(folder, name).exists():
            time.sleep(0.01)

    with tqdm(desc="epochs", total=2, mininterval=0) as outer:
        with tqdm(desc="batches", total=9, mininterval=0, leave=False, postfix="x" * 100) as inner:
            inner.update(1 + int(os.environ["RANK"]))
            reach("on")
            print("halfway")
            inner.update(4)
            while not pathlib.Path(folder, "end").exists():
                inner.set_postfix_str(f"{time.monotonic()}" + "x" * 100)
                time.sleep(0.05)
        outer.update(2)
"""

EARLY = [row for rank in range(4) for row in (f"[rank {rank}] epochs 0/2", f"[rank {rank}] batches {1 + rank}/9")]
LATE = [row for rank in range(4) for row in (f"[rank {rank}] epochs 0/2", f"[rank {rank}] batches {5 + rank}/9")]
HALFWAY = [f"[rank {rank}] halfway" for rank in range(4)]
FINISHED = [f"[rank {rank}] epochs 2/2" for rank in range(4)]


def brief(rows):
    return [re.sub(r": +\d+%\|.*\| (\d+/\d+) \[[^\]]*\]?$", r" \1", row) for row in rows if row]


@pytest.fixture
def train(group):
    """Whatever a test that fails has left running is cancelled."""
    namespace = {"__name__": "__main__"}
    exec(TRAINING, namespace)
    yield namespace["train"]
    for run in group.runs():
        run.done() or run.cancel()


class Terminal:
    """What a program has drawn on a pseudo-terminal of 70 columns, which wraps lines as a real one does."""

    def __init__(self, master):
        self._master, self._received = master, b""

    def rows(self):
        with suppress(OSError):  # The program has ended.
            while select.select([self._master], [], [], 0)[0]:
                self._received += os.read(self._master, 1 << 16)
        rows, row, column = [""], 0, 0
        for token in re.findall(r"\x1b\[\d*[A-Z]|.", self._received.decode(errors="ignore"), re.DOTALL):
            if token == "\r":
                column = 0
            elif token == "\x1b[J":
                rows[row:] = [rows[row][:column]]
            elif token.startswith("\x1b["):
                assert token.endswith("A")
                row -= int(token[2:-1])
            elif token == "\n":
                row += 1
                rows.append("")
            else:
                if column == 70:
                    row, column = row + 1, 0
                    rows.append("")
                rows[row] = rows[row][:column].ljust(column) + token + rows[row][column + 1 :]
                column += 1
        return brief(rows)


@contextmanager
def in_a_terminal(command, env):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 70))
    with subprocess.Popen(command, stdout=slave, stderr=slave, env=env | {"TERM": "xterm"}) as process:
        os.close(slave)
        try:
            yield process, Terminal(master)
        finally:
            process.terminate()
    os.close(master)


def test_bars_of_all_ranks_move_in_a_terminal_below_ordinary_lines(cluster, group, train, tmp_path):
    main = script(tmp_path, f"{TRAINING}\ntrain({str(tmp_path)!r})")
    run = [BIN / "gpumuster", "run", "--group", group.name, "--", "python", main]
    follow = [BIN / "gpumuster", "group", "logs", "--follow", group.name]
    with (
        in_a_terminal(run, pointing_at(cluster)) as (process, terminal),
        in_a_terminal(follow, pointing_at(cluster)) as (_, follower),
    ):
        eventually(lambda: terminal.rows() == EARLY == follower.rows()[-8:])
        (tmp_path / "on").touch()
        eventually(lambda: terminal.rows()[4:] == LATE == follower.rows()[-8:])
        (tmp_path / "end").touch()
        eventually(lambda: terminal.rows() and process.poll() == 0)
        assert (sorted(terminal.rows()[:4]), sorted(terminal.rows()[4:])) == (HALFWAY, FINISHED)
        eventually(lambda: follower.rows()[-8:] == terminal.rows())
    assert sorted(brief(group.runs()[-1].logs().splitlines())) == sorted(HALFWAY + FINISHED)


def test_a_pipe_gets_a_bar_now_and_then_and_old_clients_get_none(group, train, http, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_FIRST_REPORT_SECONDS", 0.3)
    (tmp_path / "on").touch()
    began, run, printed = time.monotonic(), group.options(ranks=[1]).submit(train, tmp_path), []

    def has_shown_progress():
        with suppress(TimeoutError):
            run.result(0.3)
        printed.extend(capsys.readouterr().err.split("\n"))
        return brief(printed).count("[rank 1] batches 6/9") >= 2

    eventually(has_shown_progress)
    assert brief(printed).count("[rank 1] batches 6/9") <= (time.monotonic() - began) / 0.45
    assert all(row.isprintable() for row in printed)
    path = f"/v1/groups/{group.id}"
    assert [line["text"] for line in http.get(f"{path}/runs/{run.id}?after=0").json()["lines"]] == ["halfway"]
    assert all(line["finished"] for line in http.get(f"{path}/logs").json())
    (tmp_path / "end").touch()
    run.result()
    assert brief(capsys.readouterr().err.split("\n"))[-1] == "[rank 1] epochs 2/2"


def test_bars_move_in_one_output_of_a_notebook(cluster, group, train, tmp_path):
    streams, displays = {"stdout": "", "stderr": ""}, {}

    def note(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            streams[content["name"]] += content["text"]
        elif message["msg_type"] in ("display_data", "update_display_data"):
            rows = displays[content["transient"]["display_id"]] = brief(content["data"]["text/plain"].split("\n"))
            if rows in (EARLY, LATE):
                (tmp_path / ("on" if rows == EARLY else "end")).touch()

    cell = f"{TRAINING}\nimport gpumuster as gm\ngm.connect().find({group.name!r}).run(train, {str(tmp_path)!r});"
    with run_kernel(env=pointing_at(cluster, IPYTHONDIR=str(tmp_path))) as kernel:
        assert kernel.execute_interactive(cell, output_hook=note, timeout=100)["content"]["status"] == "ok"
    assert list(displays.values()) == [[]]
    assert sorted(streams["stdout"].splitlines()) == HALFWAY
    assert sorted(brief(streams["stderr"].split("\n"))) == FINISHED


def test_bars_move_in_the_page(cluster, group, train, tmp_path):
    run = group.options(quiet=True).submit(train, tmp_path)
    with browsing() as page:
        page.goto(f"{cluster.url}/#token={cluster.token}")
        page.get_by_role("link", name=group.name).first.click()
        log = page.get_by_role("log")
        expect(log).to_be_visible()

        def last_rows():
            return brief(log.inner_text().splitlines())[-8:]

        eventually(lambda: last_rows() == EARLY)
        (tmp_path / "on").touch()
        eventually(lambda: last_rows() == LATE)
        (tmp_path / "end").touch()
        run.result()
        eventually(lambda: sorted(last_rows()) == sorted(HALFWAY + FINISHED))
        assert page.errors == []
