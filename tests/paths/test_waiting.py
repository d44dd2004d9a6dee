"""Nobody stalls the compiled node server, and a compiled call that waits can be interrupted, timed out and forked."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest

from gpumuster_core.coordination import names
from gpumuster_core.errors import UnavailableError
from gpumuster_core.link.connection import Lost
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import protocol
from gpumuster_core.wire.frames import HEAD, Kind
from support.peers import PROMISED, SILENCE, ctrl_c_after, fails_in_time, in_child, stopped
from support.waiting import eventually

pytestmark = pytest.mark.timeout(60)

ROWS = np.arange(8)


@contextmanager
def connections(ends, count):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(ends.link.connect(ends.link.nodes[1]))) for _ in range(count)]


def test_readers_need_no_threads_and_leave_no_descriptors(compiled):
    table, server = compiled.put(ROWS), psutil.Process(compiled.pids[1])
    threads, descriptors = server.num_threads(), server.num_fds()
    with connections(compiled, 200) as readers:
        for reader in readers:
            reader.write(protocol.pack_gather(table.entry.generation, np.array([3])))
        assert {bytes(reader.receive().body) for reader in readers} == {np.array([7]).tobytes()}
        eventually(lambda: server.num_threads() <= threads, 10)
    eventually(lambda: server.num_fds() <= descriptors and server.num_threads() <= threads, 10)


def test_clients_that_stop_reading_or_writing_stall_neither_others_nor_a_drop(alike):
    wide, table = alike.zeros((4, 1 << 16), "uint8"), alike.put(ROWS)
    with connections(alike, 16) as readers, connections(alike, 16) as writers:  # Several for each of its threads.
        for reader, writer in zip(readers, writers, strict=True):
            reader.write(protocol.pack_gather(wide.entry.generation, np.zeros(100_000, np.int64)))
            protocol.receive_rows_head(reader, 100_000 << 16)
            writer.write(HEAD.pack(Kind.WRITE, 0, table.entry.generation, 16) + b"half")
        table.write(ROWS, -ROWS)
        assert np.array_equal(table.gather(ROWS), -ROWS)
        names.remove(alike.link, wide.entry)
        with pytest.raises(Lost, match="closed"):  # The rest must not come as zeros.
            readers[0].read(64 << 20)


def test_an_idle_server_does_not_spin(compiled):
    table, server = compiled.put(ROWS), psutil.Process(compiled.pids[1])
    for _ in range(100):
        table.gather(ROWS)
    eventually(lambda: all(psutil.Process(thread.id).status() == "sleeping" for thread in server.threads()), 10)


@pytest.fixture(params=["gather", "small write", "large write"])
def use(request, compiled):
    """Waits in the compiled code if node 1 is stopped: for a reply, or for room to send."""
    link = Link(replace(compiled.link.access, silence_timeout=SILENCE))
    table = replace(compiled, link=link).open(
        compiled.zeros((4, 16 << 20 if "large" in request.param else 1), "uint8").entry
    )
    row, ones = np.array([1]), np.ones((1, *table.entry.spec.shape[1:]), np.uint8)
    table.write(row, ones)

    def use():
        if request.param != "gather":
            table.write(row, ones)
        assert table.gather(row).all()

    yield use
    use()
    names.remove(compiled.link, table.entry)


def test_ctrl_c_ends_a_wait_at_once(compiled, use):
    with stopped(compiled.pids[1]), ctrl_c_after(0.1):
        use()


def test_silence_ends_a_wait_in_time_whatever_signals_come(compiled, use):
    """A signal's handler runs during the wait, and neither ends it nor starts its time afresh."""
    handled, began = [], time.monotonic()
    earlier = signal.signal(signal.SIGUSR1, lambda *_: handled.append(time.monotonic() - began))

    def keep_signalling():
        while not is_over and time.monotonic() < began + 2 * PROMISED:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.01)

    is_over = False
    with ThreadPoolExecutor(1) as pool, stopped(compiled.pids[1]):
        pool.submit(keep_signalling)
        with fails_in_time(UnavailableError, r"node 1 \(host-1\)"):
            use()
        is_over = True
    signal.signal(signal.SIGUSR1, earlier)
    assert time.monotonic() - began >= SILENCE
    assert len(handled) > 3


def test_a_child_that_is_forked_during_a_wait_has_connections_of_its_own(compiled):
    """The main thread runs meanwhile, so the waiting one does not have the GIL."""
    table = compiled.put(ROWS)
    table.gather(ROWS)
    idle = compiled.link._idle[compiled.link.nodes[1]]
    before = len(idle)

    def in_the_child():
        assert np.array_equal(table.gather(ROWS[::-1]), ROWS[::-1])

    with ThreadPoolExecutor(1) as pool, stopped(compiled.pids[1]):
        waiting = pool.submit(table.gather, ROWS)
        eventually(lambda: len(idle) < before)
        with in_child(in_the_child):
            assert not waiting.done()
            os.kill(compiled.pids[1], signal.SIGCONT)
        assert np.array_equal(waiting.result(10), ROWS)


def test_ctrl_c_during_the_spin_of_a_call_is_not_held_back():
    """In a process of its own, where no earlier wait has made the spin rest."""
    source = """
import os, signal, socket, threading
from gpumuster_core.compiled import core
ours, theirs = socket.socketpair()
signal.signal(signal.SIGINT, signal.default_int_handler)
core.set_spin(500_000)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    core.receive_into(ours.fileno(), bytearray(1))
except KeyboardInterrupt:
    print("interrupted")
"""
    assert subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=20).stdout == b"interrupted\n"
