"""pdb on a rank: what it shows, where it stops, and that it always lets go."""

import asyncio
import bdb
import gc
import linecache
import os
import pdb
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from dataclasses import replace

import pytest

from gpumuster_core import text
from gpumuster_core.debugging import protocol
from gpumuster_core.debugging.conversation import Conversation, Ending
from gpumuster_core.debugging.protocol import ListStops, Talk
from gpumuster_core.errors import AuthError, InvalidError
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.interrupts import Interrupted
from gpumuster_workers.node import stacks
from gpumuster_workers.rank import stops
from support.debugging import Ranks
from support.waiting import eventually


class Typist:
    """A console that gives these lines. It calls any function among them, and then waits until it is told to stop."""

    is_live = False

    def __init__(self, lines):
        self.lines = list(lines)

    def read(self, prompt, is_wanted):
        if not self.lines:
            raise EOFError
        line = self.lines.pop(0)
        if isinstance(line, str):
            print(prompt + line)
            return line
        line()
        eventually(lambda: not is_wanted(), 10)
        return None


@pytest.fixture
def ranks(monkeypatch):
    with closing(Ranks(monkeypatch)) as made:
        yield made


@pytest.fixture
def talk(ranks, capsys):
    """Types all of these lines at rank 0's stop, and returns what was shown."""

    def type_in(*lines, ending=Ending.OVER):
        typist = Typist(lines)
        ended = Conversation(ranks.link, 0, typist).hold(ranks.held()[0].id, take_over=True)
        shown = capsys.readouterr().out
        assert (ended, typist.lines) == (ending, []), shown
        return shown

    return type_in


def double(number):
    return number * 2


def compute(start=20):
    value = start + 1
    breakpoint()
    value = double(value)
    return int(value)


def loop():
    for turn in range(3):
        breakpoint()
        last = turn
    return last


async def compute_later():
    value = 5
    breakpoint()
    await asyncio.sleep(0)
    value += await asyncio.sleep(0.01, 2)
    return value


def assert_let_go(ranks):
    assert ranks.listed() == []
    assert ranks.start(sys.gettrace).result(10) is None


def test_variables_are_read_and_changed_and_all_that_a_command_prints_is_shown(ranks, talk):
    call = ranks.stop_in(compute)
    shown = talk(
        "p value",
        "print('out', value)",
        "p print('err', value, file=sys.stderr)",
        "!value",
        "1 / 0",
        "!exit()",
        "run",
        r"print('\udc80')",
        "value = 49",
        "where",
        "value += 1",
        "where",
        "c",
    )
    assert call.result(10) == 100
    for expected in ("(Pdb rank 0) p value\n21\n", "\nout 21\n", "\nerr 21\n", "!value\n21\n", "ZeroDivisionError"):
        assert expected in shown
    assert "cannot be started again" in shown
    assert "\n\\udc80\n" in shown
    assert_let_go(ranks)


def test_the_notice_says_where_and_how_and_is_printed_once_for_many_steps(ranks, capsys):
    ranks.stop_in(compute, rank=1)
    stop = ranks.held(1)[0]
    Conversation(ranks.link, 1, Typist(["n", "s", "c"])).hold(stop.id, take_over=False)
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith(f"Rank 1 is at a breakpoint in compute ({__file__}:")
    assert notice.endswith("It waits 20 minutes for a debugger: gpumuster debug team")
    assert protocol.is_notice(notice)
    assert protocol.is_about(notice, stop)


def test_a_cell_is_listed_and_the_stack_has_only_the_users_frames(ranks, talk, monkeypatch):
    source = "def inner():\n    breakpoint()\n    return 'in a cell'\n\ndef outer():\n    return inner()\n"
    monkeypatch.setitem(linecache.cache, "/gone/cell.py", (0, None, source.splitlines(True), "/gone/cell.py"))
    names = {}
    exec(compile(source, "/gone/cell.py", "exec"), names)
    ranks.stop_in(names["outer"])
    dump = ranks.stops[0].added_to(stacks.from_inside(0, None, []))
    assert [line.split()[-1] for line in dump.stack.splitlines() if "File" in line] == ["outer", "inner"]
    assert (dump.breakpoints, dump.debug_command) == ((ranks.held()[0].place,), "gpumuster debug team")

    _, listing, stack, *ups = talk("list", "where", "up", "up", "c").split("(Pdb rank 0) ")
    assert "return 'in a cell'" in listing
    assert [line.rpartition(")")[0][-6:] for line in stack.splitlines() if ".py(" in line] == ["outer(", "inner("]
    assert "Oldest frame" in ups[1]


@pytest.mark.parametrize("command", ["next", "step", "return", "until"])
@pytest.mark.parametrize("is_async", [False, True])
def test_stepping_off_the_end_shows_none_of_our_frames_and_ends_the_tracing(ranks, capsys, command, is_async):
    call = ranks.stop_in(asyncio.run, compute_later()) if is_async else ranks.stop_in(compute)
    typist = Typist([command] * 200)
    assert Conversation(ranks.link, 0, typist).hold(ranks.held()[0].id, take_over=False) is Ending.OVER
    assert call.result(10) == (7 if is_async else 42)
    shown = capsys.readouterr().out
    assert "gpumuster_" not in shown
    assert "base_events.py" not in shown or command == "step"  # That goes into asyncio.sleep, as in any pdb.
    assert_let_go(ranks)


def test_next_follows_a_coroutine_across_its_waits(ranks, talk):
    call = ranks.stop_in(asyncio.run, compute_later())
    shown = talk(f"until {compute_later.__code__.co_firstlineno + 5}", "p value * 11", "c")
    assert "\n77\n" in shown
    assert call.result(10) == 7


def test_step_passes_over_gpumusters_code(ranks, talk):
    def work():
        breakpoint()
        words = text.check_name("a", "tensor")
        return words * 2

    ranks.stop_in(work)
    shown = talk("s", "s", "c")
    assert "-> return words" in shown
    assert "--Call--" not in shown


def test_a_breakpoint_set_at_the_prompt_stops_this_call_and_no_later_one(ranks, talk):
    call = ranks.stop_in(compute)
    assert "\n21\n" in talk("b double", "c", "p number", "c")
    assert call.result(10) == 42
    assert not any(bdb.Breakpoint.bpbynumber)
    assert_let_go(ranks)


def test_stepping_onto_another_breakpoint_goes_on_with_the_conversation(ranks, talk):
    call = ranks.stop_in(loop)
    assert "p turn\n2\n" in talk(*["n"] * (8 if sys.version_info >= (3, 13) else 6), "p turn", "c")
    assert call.result(10) == 2


def test_a_breakpoint_in_what_is_typed_is_passed(ranks, talk):
    ranks.stop_in(compute)
    assert "the debugger is open already.\n8\n" in talk("p compute(3)", "c")


def test_commands_that_ask_questions_get_their_answers(ranks, talk):
    ranks.stop_in(compute)
    assert "Clear all breaks? y\nDeleted" in talk("b double", "clear", "y", "c")


def test_quit_raises_and_says_where(ranks, talk):
    call = ranks.stop_in(compute)
    talk("q")
    with pytest.raises(bdb.BdbQuit, match="told to quit in compute"):
        call.result(10)
    assert_let_go(ranks)


def test_pdbs_own_functions_open_the_same_debugger(ranks, talk):
    def work():
        pdb.set_trace(header="look here")
        try:
            double(None)
        except TypeError:
            pdb.post_mortem()
        return "done"

    call = ranks.stop_in(work)
    assert talk("c").startswith("look here\n")
    eventually(ranks.held)
    assert "\n[None]\n" in talk("p [number]", "c")
    assert call.result(10) == "done"
    assert_let_go(ranks)


def test_the_variable_switches_it_off(ranks):
    def work():
        os.environ["PYTHONBREAKPOINT"] = "0"
        return compute()

    assert ranks.start(work).result(10) == 42


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_children_say_that_they_pass_a_breakpoint(ranks, capfd):
    def work():
        spawned = subprocess.run([sys.executable, "-c", "breakpoint()"], stdin=subprocess.DEVNULL, timeout=30)
        pid = os.fork()
        if not pid:
            os._exit(compute())
        return spawned.returncode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert ranks.start(work).result(40) == (0, 42)
    assert capfd.readouterr().err.count("is a rank's child") == 2


def test_a_slow_step_frees_the_user_and_is_announced_when_it_ends(ranks, talk, capsys, monkeypatch):
    monkeypatch.setattr(stops, "_STEP_SECONDS", 0.1)
    peer_has_come = threading.Event()

    def work():
        breakpoint()
        peer_has_come.wait()
        return "done"

    call = ranks.stop_in(work)
    talk(*["n"] * (2 if sys.version_info >= (3, 13) else 1))
    assert ranks.states() == ["running"]
    peer_has_come.set()
    eventually(lambda: protocol.is_notice(capsys.readouterr().err))
    assert '-> return "done"' in talk("c")
    assert call.result(10) == "done"


def test_an_interruption_frees_the_rank_at_the_prompt(ranks, talk):
    call = ranks.stop_in(compute)
    assert "Rank 0 is no longer at the breakpoint" in talk(lambda: ranks.interrupt(call))
    assert isinstance(call.exception(10), Interrupted)
    assert_let_go(ranks)


@pytest.mark.parametrize("lines", [["spin()"], ["p spin()"], ["interact", "spin()"], ["n", "n"]])
def test_pdb_does_not_swallow_an_interruption(ranks, lines):
    def spin():
        ranks.interrupt(call)
        while True:
            time.sleep(0.01)

    def work(spin):
        breakpoint()
        spin()

    call = ranks.stop_in(work, spin)
    assert Conversation(ranks.link, 0, Typist(lines)).hold(ranks.held()[0].id, take_over=False) is Ending.OVER
    assert isinstance(call.exception(10), Interrupted)
    assert_let_go(ranks)


def test_input_that_ends_after_a_command_lets_the_whole_call_finish_and_the_next_stops_again(ranks, talk):
    call = ranks.stop_in(loop)
    talk("b double", ending=Ending.LEFT)
    assert call.result(10) == 2
    assert not any(bdb.Breakpoint.bpbynumber)
    ranks.stop_in(loop)


def test_input_that_ends_at_once_leaves_the_rank_for_the_next_debugger(ranks, talk):
    ranks.stop_in(compute)
    talk(ending=Ending.LEFT)
    assert ranks.states() == ["waiting"]
    assert "compute()\n-> " in talk("c")


def test_a_rank_goes_on_when_no_debugger_comes(ranks, capsys):
    ranks.stops[0] = stops.Stops("team", 0, patience=0.1)
    assert ranks.start(loop).result(10) == 2
    notice, farewell = capsys.readouterr().err.splitlines()
    assert protocol.is_notice(notice)
    assert "no debugger has come" in farewell


def test_a_later_debugger_takes_over_only_if_it_is_meant_to(ranks, talk):
    call = ranks.stop_in(compute)
    stop = ranks.held()[0].id

    def others_come():
        assert Conversation(ranks.link, 0, Typist(["q"])).hold(stop, take_over=False) is Ending.MISSED
        assert Conversation(ranks.link, 0, Typist(["value = 4", "c"])).hold(stop, take_over=True) is Ending.OVER

    assert "Another debugger has taken over" in talk(others_come, ending=Ending.TAKEN)
    assert call.result(10) == 8


def test_a_flood_of_output_is_cut_short(ranks, talk):
    ranks.stop_in(compute)
    shown = talk("print('x' * 3_000_000)", "p value", "c")
    assert len(shown) < 2_200_000
    assert "characters were dropped]\n(Pdb rank 0) p value\n21\n" in shown


def test_the_locals_are_freed_without_the_garbage_collector(ranks, talk):
    def work():
        tensor = Typist([])
        breakpoint()
        return weakref.ref(tensor)

    gc.disable()
    try:
        call = ranks.stop_in(work)
        talk("p tensor", "n", "c")
        assert call.result(10)() is None
    finally:
        gc.enable()


def test_commands_need_the_groups_secret_and_an_attached_connection(ranks):
    ranks.stop_in(compute)
    stranger = Link(replace(ranks.link.access, secret="wrong"))
    with pytest.raises(AuthError):
        stranger.ask(stranger.ranks[0], ListStops())
    with pytest.raises(InvalidError, match="has not attached"):
        ranks.link.ask(ranks.link.ranks[0], Talk("c"))
    assert ranks.states() == ["waiting"]
