"""Writers and readers at once, and writes that are given up."""

import itertools
import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from gpumuster_core.errors import UnavailableError
from gpumuster_core.link.pool import Link
from support.peers import SILENCE, ctrl_c_after, stopped

pytestmark = pytest.mark.timeout(120)

FORK = multiprocessing.get_context("fork")
ADDITIONS, BATCH = 1_000_000, 500
ROWS, WIDTH = 1024, 32
WIDE_ROWS, WIDE = 8, 4096


def started(work, *arguments):
    process = FORK.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def batches_of(seed):
    return np.random.default_rng(seed).integers(ROWS, size=(ADDITIONS // 2 // BATCH, BATCH))


def add_to(sums, half, batches):
    """One to every other value of each row."""
    ones = np.zeros((BATCH, WIDTH), np.int32)
    ones[:, half::2] = 1
    for rows in batches:
        sums.write(rows, ones, add=True)


def overwrite(wide):
    """With rows whose values are all equal, by turns as whole rows and as single values."""
    rows, columns = np.arange(WIDE_ROWS), np.arange(WIDE)
    for value in itertools.count(os.getpid() << 8):
        wide.write(rows, np.full((WIDE_ROWS, WIDE), value, np.int32))
        wide.write(np.full(WIDE, value % WIDE_ROWS), np.full(WIDE, -value, np.int32), columns=columns)


def check_rows(sums, wide):
    added, written = sums.gather(np.arange(ROWS)), wide.gather(np.arange(WIDE_ROWS).repeat(4))
    assert (added[:, 2:] == added[:, :-2]).all()
    assert (written == written[:, :1]).all()
    return written[0, 0]


def test_with_kills_among_writers_and_readers_no_row_is_torn_and_a_million_additions_sum_exactly(ends):
    """Those that are killed add to the odd columns of the same rows, since nobody knows how far they came."""
    sums, wide = ends.zeros((ROWS, WIDTH), "int32"), ends.zeros((WIDE_ROWS, WIDE), "int32")
    works = [
        lambda: add_to(sums, 1, itertools.cycle(batches_of(2))),
        lambda: overwrite(wide),
        lambda: [check_rows(sums, wide) for _ in itertools.count()],
    ]
    doomed, ends_of_doomed, seen = list(map(started, works)), [], set()
    adders = [started(add_to, sums, 0, batches_of(seed)) for seed in (0, 1)]
    try:
        while any(adder.is_alive() for adder in adders) or len(ends_of_doomed) < 9 or len(seen) < 50:
            seen |= {check_rows(sums, wide) for _ in range(40)}
            turn = len(ends_of_doomed) % len(works)
            doomed[turn].kill()
            doomed[turn].join()
            ends_of_doomed.append(doomed[turn].exitcode)
            doomed[turn] = started(works[turn])
    finally:
        for process in doomed + adders:
            process.kill()
            process.join()
    assert (set(ends_of_doomed), [adder.exitcode for adder in adders]) == ({-signal.SIGKILL}, [0, 0])
    expected = np.bincount(np.ravel([batches_of(0), batches_of(1)]), minlength=ROWS)
    added = sums.gather(np.arange(ROWS))
    assert (added[:, 0].sum(), added[:, 1].any()) == (ADDITIONS, True)
    assert (added[:, ::2] == expected[:, None]).all()


def test_a_busy_writer_does_not_push_the_readers_of_other_rows_onto_the_socket(ends):
    table = ends.zeros((2048, 512), "int32")  # The first 512 rows are on the reader's node.
    busy, quiet, ones = np.arange(256), np.arange(256, 512), np.ones((256, 512), np.int32)
    before = ends.rows_served_at_home()
    writer = started(lambda: [table.write(busy, ones, add=True) for _ in range(500)])
    while writer.is_alive():
        assert not table.gather(quiet).any()
    assert (ends.rows_served_at_home() - before, table.gather(busy[:1])[0, 0]) == (0, 500)


def keep_connections_ready(link, node, count):
    """Then no write has to wait for a handshake with the stopped server."""
    for connection in [link.take(link.nodes[node]) for _ in range(count)]:
        link.give_back(connection)


@pytest.mark.parametrize("node", [0, 1])
def test_an_interrupted_write_to_a_stopped_server_never_lands_after_the_next(alike, node):
    table, row = alike.zeros((4,), "int64"), np.array([node])
    for _ in range(10):
        keep_connections_ready(alike.link, node, 2)
        with ThreadPoolExecutor(1) as pool, stopped(alike.pids[node]):
            with ctrl_c_after(0.02):
                table.write(row, np.array([-1]))
            pool.submit(lambda: time.sleep(0.02) or os.kill(alike.pids[node], signal.SIGCONT))
            table.write(row, np.array([5]))
        table.require_listed()  # That gives the first write time to land.
        assert table.gather(row) == 5


@pytest.mark.parametrize("given_up_by", ["Ctrl-C", "silence"])
def test_bytes_of_a_given_up_write_that_arrive_late_are_never_applied(alike, given_up_by):
    """A network or the relay may hold them back. Here a pair of sockets does, until the next write has returned."""
    link = Link(replace(alike.link.access, silence_timeout=SILENCE))
    table, row = replace(alike, link=link).put(np.arange(8)), np.array([2])
    connection = link.take(link.nodes[1])
    network, held_back = connection.stream.dup(), socket.socketpair()
    held_back[0].setsockopt(
        socket.SOL_SOCKET, socket.SO_RCVTIMEO, network.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)
    )
    os.dup2(held_back[0].fileno(), connection.descriptor())
    link.give_back(connection)
    with network, held_back[0], held_back[1]:
        with ctrl_c_after(0.1) if given_up_by == "Ctrl-C" else pytest.raises(UnavailableError):
            table.write(row, np.array([-1]))
        table.write(row, np.array([5]))
        with suppress(ConnectionError):
            network.sendall(held_back[1].recv(1000))
            assert network.recv(100) == b""
    assert table.gather(row) == 5
