"""Where a client finds its user: a terminal, a pipe, a notebook or nowhere. And the loop of `gpumuster debug`."""

import io
import os
import pty
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from jupyter_client.manager import start_new_kernel

from gpumuster_core.debugging import client, console, protocol, watching
from gpumuster_core.debugging.client import on_line
from gpumuster_core.errors import NotFoundError
from gpumuster_core.link.pool import NODE_VARIABLE
from gpumuster_workers.rank import stops
from support.debugging import Ranks
from support.waiting import eventually

PROMPT = "(Pdb rank 0) "
TAKE_THE_TERMINAL = "import fcntl, os, termios\nos.setsid()\nfcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(client, "_has_spoken", False)
    monkeypatch.setattr(watching, "_LINGER_SECONDS", 0.3)
    monkeypatch.setattr(watching, "_LOOK_SECONDS", 0.02)
    with closing(Ranks(monkeypatch)) as made:
        yield made


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w", 1) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


class Terminal:
    """A Python program whose controlling terminal is a new one."""

    def __init__(self, source):
        self._screen, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self.process = subprocess.Popen([sys.executable, "-c", TAKE_THE_TERMINAL + source], **streams)
        os.close(terminal)
        self.shown = ""

    def expect(self, words):
        def is_shown():
            with suppress(OSError):
                while select.select([self._screen], [], [], 0)[0]:
                    self.shown += os.read(self._screen, 9999).decode()
            return words in self.shown

        eventually(is_shown, 30)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture
def terminal():
    with ExitStack() as stack:
        yield lambda source: stack.enter_context(closing(Terminal(source)))


def compute(value=21):
    breakpoint()
    return value * 2


def loop():
    for turn in range(3):
        breakpoint()
        last = turn
    return last


def test_a_terminal_holds_the_conversation_and_needs_no_torch(ranks, terminal):
    call = ranks.stop_in(compute)
    user = terminal(ranks.client() + "import sys; print('torch:', 'torch' in sys.modules)")
    user.expect(PROMPT)
    user.type("p value + 100\n")
    user.expect(f"p value + 100\r\n121\r\n{PROMPT}")
    user.type("c\n")
    user.expect("held: False\r\ntorch: False")
    assert call.result(10) == 42


def test_ctrl_c_leaves_the_rank_waiting_and_ctrl_d_lets_it_go_on(ranks, terminal):
    call = ranks.stop_in(compute)
    source = ranks.client()
    user = terminal(f"try:\n    exec({source!r})\nexcept KeyboardInterrupt:\n    input('again?')\n{source}")
    user.expect(PROMPT)
    user.type("\x03")
    user.expect("again?")
    assert ranks.states() == ["waiting"]
    user.shown = ""
    user.type("\n")
    user.expect(PROMPT)
    user.type("\x04")
    assert call.result(10) == 42


def test_a_killed_debugger_lets_the_rank_finish(ranks, terminal, monkeypatch):
    monkeypatch.setattr(stops, "_GRACE_SECONDS", 0.1)
    call = ranks.stop_in(loop)
    user = terminal(ranks.client())
    user.expect(PROMPT)
    user.process.kill()
    assert call.result(10) == 2


def test_a_background_job_leaves_the_terminal_alone(ranks, terminal):
    ranks.stop_in(compute)
    user = terminal(f"if os.fork():\n    os.wait()\n    os._exit(0)\nos.setpgid(0, 0)\n{ranks.client()}")
    user.expect("held: True")
    assert PROMPT not in user.shown
    assert ranks.states() == ["waiting"]


def test_a_pipe_is_shared_with_the_scripts_own_reads(ranks, pipe, capsys):
    call = ranks.stop_in(compute)
    pipe.write("before\np value\nc\nafter\n")
    assert sys.stdin.readline() == "before\n"
    assert not on_line(ranks.link, 0, ranks.notice())
    assert sys.stdin.readline() == "after\n"
    assert f"{PROMPT}p value\n21\n{PROMPT}c\n" in capsys.readouterr().out
    assert call.result(10) == 42


def test_once_a_pipe_has_ended_later_breakpoints_do_not_hold_the_script(ranks, pipe):
    call = ranks.stop_in(loop)
    pipe.write("c")
    pipe.close()
    on_line(ranks.link, 0, ranks.notice())
    eventually(ranks.held)
    on_line(ranks.link, 0, ranks.notice())
    assert call.result(10) == 2


@pytest.mark.parametrize("kind", ["captured", "null", "closed", "none", "empty"])
def test_without_input_the_rank_is_left_waiting_and_even_a_quiet_client_says_so(ranks, monkeypatch, capsys, kind):
    ranks.stop_in(compute)
    eventually(lambda: capsys.readouterr().err)
    with open(os.devnull) as null:  # noqa: PTH123
        streams = {"captured": sys.stdin, "null": null, "closed": null, "none": None, "empty": io.StringIO()}
        monkeypatch.setattr(sys, "stdin", streams[kind])
        if kind == "closed":
            null.close()
        assert on_line(ranks.link, 0, ranks.notice(), quiet=True)
    assert ranks.states() == ["waiting"]
    assert capsys.readouterr().err == ranks.notice() + "\n"


def test_old_notices_other_lines_and_ranks_open_nothing(ranks, pipe, monkeypatch):
    ranks.stop_in(compute)
    pipe.write("c\n")
    on_line(ranks.link, 0, "loss 0.25")
    on_line(ranks.link, 0, protocol.notice("team", 0, "elsewhere (old.py:3)", 60))
    on_line(ranks.link, 1, ranks.notice())
    monkeypatch.setenv(NODE_VARIABLE, ranks.link.access.nodes[0].endpoint.local)
    on_line(ranks.link, 0, ranks.notice())
    assert ranks.states() == ["waiting"]


def test_the_wait_for_a_line_ends_with_the_callers_patience_or_with_the_call(ranks, pipe):
    call = ranks.stop_in(compute)
    pipe.write("p val")
    assert on_line(ranks.link, 0, ranks.notice(), deadline=time.monotonic() + 0.3)
    assert ranks.states() == ["waiting"]
    assert on_line(ranks.link, 0, ranks.notice(), is_abandoned=lambda: ranks.states() == ["attached"])
    assert ranks.states() == ["waiting"]
    with ThreadPoolExecutor(1) as pool:
        is_held = pool.submit(on_line, ranks.link, 0, ranks.notice())
        eventually(lambda: ranks.states() == ["attached"])
        ranks.interrupt(call)
        assert is_held.result(10) is False


def test_threads_of_a_client_take_turns(ranks, pipe):
    calls = [ranks.stop_in(compute, rank=rank) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        pool.submit(on_line, ranks.link, 1, ranks.notice(1))
        eventually(lambda: ranks.states(1) == ["attached"])
        assert on_line(ranks.link, 0, ranks.notice(), deadline=time.monotonic() + 0.1)
        pool.submit(on_line, ranks.link, 0, ranks.notice())
        pipe.write("value = 1\nc\nvalue = 2\nc\n")
    assert [call.result(10) for call in calls] == [4, 2]


def test_a_notebook_asks_in_its_input_box_and_gives_that_up_with_the_call(ranks):
    kernel, front_end = start_new_kernel(kernel_name="python3")

    def run_cell(answer, **options):
        shown = []
        hooks = {"stdin_hook": answer, "output_hook": lambda message: shown.append(message["content"].get("text", ""))}
        reply = front_end.execute_interactive(ranks.client(), timeout=60, **hooks, **options)
        assert reply["content"]["status"] == "ok", reply
        return "".join(shown)

    def answer(request):
        prompts.append(request["content"]["prompt"])
        front_end.input(next(lines))

    try:
        call = ranks.stop_in(compute)
        assert "held: True" in run_cell(None, allow_stdin=False)
        assert ranks.states() == ["waiting"]

        prompts, lines = [], iter(["p value + 100", "c"])
        assert "121\n" in run_cell(answer, allow_stdin=True)
        assert (call.result(10), prompts) == (42, [PROMPT] * 2)

        call = ranks.stop_in(compute)
        assert "no longer at the breakpoint" in run_cell(lambda _: ranks.interrupt(call), allow_stdin=True)
    finally:
        front_end.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_command_waits_for_a_stop_goes_on_to_other_ranks_and_ends(ranks, pipe, capsys):
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(watching.debug, ranks.link, [0, 1], console.find(), bool)
        eventually(lambda: "Waiting for a rank of group 'team'" in capsys.readouterr().out)
        first = ranks.stop_in(compute, rank=1)
        eventually(lambda: ranks.states(1) == ["attached"])
        second = ranks.stop_in(compute, rank=0)
        pipe.write("value = 1\nc\nvalue = 2\nc\n")
        assert (first.result(10), second.result(10)) == (2, 4)
        command.result(10)
    assert capsys.readouterr().out.endswith("No rank is at a breakpoint any more.\n")


@pytest.mark.parametrize(("chosen", "left"), [([0, 1], 1), ([1], 0)])
def test_the_command_leaves_ranks_waiting_that_it_has_no_input_or_order_for(ranks, pipe, chosen, left):
    calls = [ranks.stop_in(compute, rank=rank) for rank in (0, 1)]
    pipe.write("c\n")
    pipe.close()
    watching.debug(ranks.link, chosen, console.find(), bool)
    assert calls[1 - left].result(10) == 42
    assert ranks.states(left) == ["waiting"]


def test_the_command_stops_waiting_when_the_group_is_released(ranks, pipe):
    def check_group():
        raise NotFoundError("It has been released.")

    ranks.close()
    with pytest.raises(NotFoundError):
        watching.debug(ranks.link, [0, 1], console.find(), check_group)
