"""Descriptors, mappings, threads, locks and memory stay bounded, also around forks and failures."""

import os
import resource
import secrets
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from gpumuster_core import limits
from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError, LimitError, NotFoundError
from gpumuster_core.link import dialing, fanout
from gpumuster_core.link.membership import ListStoppedRanks
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import futures
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.io import loading, saving
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire import relay
from gpumuster_core.wire.frames import Connection, Frame, Kind
from gpumuster_core.wire.handshake import introduce
from gpumuster_core.wire.server import Server
from support.peers import node_servers
from support.waiting import eventually

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(scope="module")
def nodes():
    with node_servers(2) as started:
        yield started


@pytest.fixture
def link(nodes):
    return nodes[0]


def zeros(link, *shape):
    return create.zeros(link, secrets.token_hex(4), Spec(shape, "int64"), "cpu")


@contextmanager
def room_for(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def little_memory():
    return room_for(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (512 << 20))


@contextmanager
def no_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        yield


def test_a_reader_keeps_no_descriptor_for_a_tensor_and_no_mapping_of_a_dropped_one():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:gpumuster-")

    with ExitStack() as stack:
        with room_for(resource.RLIMIT_NOFILE, 1024):  # The node server inherits it.
            link, _ = stack.enter_context(node_servers(1))
        tables, before = [zeros(link, 1) for _ in range(1030)], mappings()
        with room_for(resource.RLIMIT_NOFILE, 1024):
            assert [table.gather(np.array(0)) for table in tables] == [0] * 1030
        for table in tables:
            names.remove(link, table.entry)
        zeros(link, 1).gather(np.array(0))
        assert mappings() <= before + 1
        with pytest.raises(NotFoundError, match="dropped"):
            tables[0].gather(np.array(0))


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("row", [0, 1])
def test_running_out_of_descriptors_is_not_blamed_on_a_node(link, connected, row):
    entry, link = zeros(link, 2).entry, Link(link.access)
    if connected:
        link.ask(link.nodes[0], ListStoppedRanks())
    with room_for(resource.RLIMIT_NOFILE, 1), pytest.raises(LimitError, match=r"This process .*ulimit -n"):
        Table(link, entry).gather(np.array(row))
    assert (Table(link, entry).gather(np.array(row)), link.home) == (0, link.nodes[0])


def test_callers_that_have_ended_leave_few_threads_on_their_peer(nodes):
    link, server = Link(nodes[0].access), psutil.Process(nodes[1][1])
    before = server.num_threads()
    for connection in [link.take(link.nodes[1]) for _ in range(100)]:
        link.give_back(connection)
    eventually(lambda: server.num_threads() <= before + limits.IDLE_CONNECTIONS, 10)


def test_writes_over_the_row_limit_are_refused_before_memory_is_spent(link):
    table, count = ShardedTensor(zeros(link, 4, 2)), limits.ROWS_PER_REQUEST + 1
    values = torch.ones(1, 2, dtype=torch.int8).expand(count, 2)
    for dtype in (torch.int64, torch.int32):
        rows = torch.zeros(1, dtype=dtype).expand(count)
        for write, *arguments in [
            (table.__setitem__, rows, values),
            (table.__setitem__, (rows, 0), 1),
            (table.index_add_, rows, values),
            (table._table.write, rows.numpy(), values.numpy()),
        ]:
            with little_memory(), pytest.raises(LimitError, match="rows are over the limit"):
                write(*arguments)


def test_countless_empty_rows_are_saved_and_loaded(link, tmp_path):
    with little_memory():
        saving.save(zeros(link, 2**50, 0), tmp_path)
        loaded = ShardedTensor(loading.load(link, loading.LoadSpec("empty", (str(tmp_path),))))
        assert (loaded.shape, next(iter(loaded)).shape) == ((2**50, 0), (0,))


@contextmanager
def children_that_linger():
    """Yields a function that forks a child, which stays until the block ends."""
    children = []

    def fork(*_):
        children.append(os.fork())
        while not children[-1]:
            signal.pause()

    try:
        yield fork
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def test_a_child_of_a_failed_constructor_does_not_keep_the_name(link, monkeypatch):
    monkeypatch.setattr(link, "own_rank", 0)  # A rank's claim never lapses.
    with children_that_linger() as fork:
        with pytest.raises(ZeroDivisionError), names.claiming(link, "name"):
            fork()
            raise ZeroDivisionError
        with names.claiming(link, "name") as claim:
            assert claim.holder is None


def test_a_child_that_is_forked_during_a_save_does_not_keep_its_lock(link, tmp_path):
    table = zeros(link, 4)
    with children_that_linger() as fork:
        saving._save(table.link, saving.Contents({"": table.entry}), tmp_path, fork)
        saving.save(table, tmp_path)


def test_a_listener_outlives_a_thread_that_fails_to_start(monkeypatch):
    server = Server("127.0.0.1")
    server.admit("group", "secret", {})
    with no_threads(monkeypatch), dialing.dial_local(server.endpoint, 10) as refused:
        assert refused.recv(1) == b""
    with dialing.dial_local(server.endpoint, 10) as sock:
        introduce(Connection(sock), "group", "secret")
    server.close()


def test_without_threads_requests_still_work_and_futures_fail_cleanly(link, monkeypatch):
    done = []
    with no_threads(monkeypatch):
        assert list(fanout.ask_all(link, dict.fromkeys(link.nodes, ListStoppedRanks())).values()) == [[], []]
        zeros(link, 2)
        with pytest.raises(LimitError, match="cannot start a thread"):
            futures.in_background(lambda: done.append("refused"), "order")
    futures.in_background(lambda: done.append("later"), "order").result(10)
    assert done == ["later"]


def test_ctrl_c_at_any_line_of_starting_a_future_leaves_later_calls_working():
    def interrupted_at(line):
        lines = iter(range(line))

        def trace(frame, event, _):
            # Python takes no signal as it leaves a `with`, though it reports that as a line.
            source = Path(futures.__file__).read_text().splitlines()[frame.f_lineno - 1] if event == "line" else "with "
            if "with " not in source and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename == futures.__file__ else None)
        try:
            futures.in_background(bool, "order")
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
            assert futures.in_background(lambda: "later", "order").result(5) == "later"
            futures.catch_up("order", 5)
        return False

    line = 0
    with ThreadPoolExecutor(1) as caller:
        while caller.submit(interrupted_at, line).result():
            line += 1
    assert line > 5


def test_a_client_leaves_the_relay_when_the_direct_way_works_again(link, monkeypatch):
    node, dial, relayed = link.nodes[1], dialing.dial_remote, []
    link = Link(replace(link.access, relay="http://127.0.0.1/relay"))

    class Relay:
        """A stream that is no socket, as the relay's is none."""

        def __init__(self, *_):
            self._socket = dial(link.endpoint(node), 10, 10)

        def __getattr__(self, name):
            relayed.append(name)
            return getattr(self._socket, name)

    def refuse(*_):
        raise ConnectionRefusedError

    def asks_directly():
        relayed.clear()
        return link.ask(node, ListStoppedRanks()) == [] and not relayed

    monkeypatch.setattr(relay, "RelayStream", Relay)
    monkeypatch.setattr(limits, "REDIAL_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(dialing, "dial_remote", refuse)
        assert not asks_directly()
    eventually(asks_directly, 10)


def test_a_view_of_a_frame_copies_nothing_and_is_checked_as_strictly():
    data = bytearray(Frame(Kind.PICKLE, b"body", [b"first", b""], 7).to_bytes())
    frame = Frame.view(data)
    data[-1:] = b"!"
    assert (frame.key, bytes(frame.body), list(map(bytes, frame.buffers))) == (7, b"body", [b"firs!", b""])
    for damaged in (b"", data[:-1], data + b"x"):
        with pytest.raises(InvalidError):
            Frame.view(damaged)
