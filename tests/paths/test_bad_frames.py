"""Neither end trusts a length or a row number from the other."""

import secrets
import socket
import threading
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import BadIndexError, InvalidError, LimitError, NotFoundError, UnavailableError
from gpumuster_core.link.membership import Access, ListStoppedRanks, NodeAccess
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.protocol import Allocate
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire.frames import HEAD, Frame, Kind
from gpumuster_core.wire.server import Server
from gpumuster_workers.node.server import NodeServer
from support.waiting import eventually

VALUES = np.arange(16, dtype=np.int64).reshape(8, 2)  # Node 1 has four of the rows: 2, 3, 6 and 7.


def numbers(*values):
    return np.array(values, np.int64).tobytes()


@pytest.fixture
def table(alike):
    return alike.put(VALUES)


@pytest.fixture
def connection(alike):
    with closing(alike.link.connect(alike.link.nodes[1])) as connection:
        yield connection


@pytest.mark.parametrize(
    ("kind", "body", "error"),
    [
        (Kind.GATHER, numbers(0, 4), BadIndexError),
        (Kind.GATHER, numbers(-1), BadIndexError),
        (Kind.GATHER, numbers(2**60), BadIndexError),
        (Kind.GATHER, numbers(*[0] * 100_000, 4), BadIndexError),
        (Kind.GATHER, numbers(0) + b"\0", BadIndexError),
        (Kind.WRITE, numbers(0, 4, 9, 9, 9, 9), InvalidError),
        (Kind.WRITE, numbers(0, 9), InvalidError),
        (Kind.WRITE, b"", InvalidError),
        (Kind.ADD, numbers(-1, 9, 9), InvalidError),
        (Kind.PATCH, numbers(0, 8, 9, 9), InvalidError),
        (99, numbers(0), InvalidError),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, bytes) else None,
)
def test_a_bad_request_gets_an_error_changes_nothing_and_leaves_the_connection_usable(
    table, connection, kind, body, error
):
    connection.send(Frame(kind, body, key=table.entry.generation))
    with pytest.raises(error):
        connection.receive().json()
    connection.send(Frame(Kind.GATHER, numbers(0, 1, 2, 3), key=table.entry.generation))
    assert bytes(connection.receive().body) == VALUES[[2, 3, 6, 7]].tobytes()


def test_a_second_allocation_of_a_tensor_is_refused_and_leaves_its_rows(alike, table):
    with pytest.raises(InvalidError, match="allocated already"):
        alike.link.ask(alike.link.nodes[1], Allocate(table.entry))
    assert np.array_equal(table.gather(np.arange(8)), VALUES)


def test_an_addition_to_float8_is_refused(alike, connection):
    table = alike.zeros((8, 8), "float8_e5m2")
    connection.send(Frame(Kind.ADD, numbers(0, 1), key=table.entry.generation))
    with pytest.raises(InvalidError):
        connection.receive().json()


@pytest.mark.parametrize("size", [17 << 30, 2**64 - 24, 2**64 - 1])
def test_a_size_over_the_limit_is_refused(table, connection, size):
    connection.write(HEAD.pack(Kind.WRITE, 0, table.entry.generation, size))
    with pytest.raises(LimitError):
        connection.receive().json()


def test_a_write_that_is_cut_short_changes_nothing(alike, table):
    with closing(alike.link.connect(alike.link.nodes[1])) as connection:
        connection.write(Frame(Kind.WRITE, numbers(0, 1, 9, 9, 9, 9), key=table.entry.generation).to_bytes()[:-1])
        connection.stream.shutdown(socket.SHUT_WR)
        assert connection.stream.recv(1) == b""
    assert np.array_equal(table.gather(np.arange(8)), VALUES)


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_requests_are_answered_in_order_however_their_bytes_arrive(table, connection, piece):
    key, other = table.entry.generation, ListStoppedRanks().to_frame()
    gather = Frame(Kind.GATHER, numbers(1), key=key)
    frames = [gather, Frame(Kind.ADD, numbers(1, 10, 20), key=key), other, gather, Frame(Kind.GATHER, key=key), other]
    data = b"".join(frame.to_bytes() for frame in frames)
    for start in range(0, len(data), piece):
        connection.write(data[start : start + piece])
    assert [bytes(connection.receive().body) for _ in frames] == [
        numbers(6, 7),
        b"",
        b"[]",
        numbers(16, 27),
        b"",
        b"[]",
    ]


def link_to(endpoint, secret):
    """A link that has no node of its own, so it maps no memory."""
    link = Link(Access(secret, secret, secret, (NodeAccess(0, "host", endpoint),), (0,), silence_timeout=10))
    link.home = None
    return link


@pytest.fixture(scope="module")
def two_groups():
    """Links to a node server in this process."""
    server, groups = NodeServer("127.0.0.1"), ("ours", "theirs")
    for group in groups:
        server.open(group, group, 0, (0,))
    yield [link_to(server.endpoint, group) for group in groups]
    for group in groups:
        server.close(group)


def test_a_group_gets_no_rows_of_another_groups_tensor(two_groups):
    theirs = create.put(two_groups[1], "t", Spec.of(VALUES), "cpu", lambda a, b: VALUES[a:b])
    ours = Table(two_groups[0], theirs.entry)
    for use in (lambda: ours.gather(np.arange(8)), lambda: ours.write(np.arange(8), -VALUES)):
        with pytest.raises(NotFoundError):
            use()
    assert np.array_equal(theirs.gather(np.arange(8)), VALUES)


def test_a_group_cannot_end_another_groups_session(two_groups):
    ours, theirs = (link.connect(link.nodes[0]) for link in two_groups)
    with closing(ours), closing(theirs):
        ours.send(Frame(Kind.SETTLE, theirs.session_id))
        ours.receive().json()
        theirs.send(ListStoppedRanks().to_frame())
        assert theirs.receive().json() == []


def test_a_node_server_that_can_start_no_thread_says_so_and_still_serves_rows(two_groups, monkeypatch):
    link, earlier = two_groups[0], set(threading.enumerate())
    table = create.put(link, "t", Spec.of(VALUES), "cpu", lambda a, b: VALUES[a:b])
    for connection in [link.take(link.nodes[0]) for _ in range(2)]:
        link.give_back(connection)
    eventually(lambda: set(threading.enumerate()) <= earlier)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
        assert np.array_equal(table.gather(np.arange(8)), VALUES)
        with pytest.raises(LimitError, match=r"The node server on .* cannot start a thread"):
            link.ask(link.nodes[0], ListStoppedRanks())
    assert link.ask(link.nodes[0], ListStoppedRanks()) == []


@pytest.mark.parametrize("use_compiled", [True, False], ids=["compiled", "python"])
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Frame(Kind.ROWS, bytes(33), key=7).to_bytes(), InvalidError),
        (Frame(Kind.ROWS, bytes(16), key=7).to_bytes(), InvalidError),
        (Frame(Kind.ROWS, bytes(32), [b"more"], key=7).to_bytes(), InvalidError),
        (HEAD.pack(Kind.ROWS, 0, 7, 2**64 - 1), InvalidError),
        (Frame(Kind.PICKLE, bytes(32), key=7).to_bytes(), InvalidError),
        (Frame.of_error(NotFoundError("long " * 50_000)).to_bytes(), NotFoundError),
        (Frame(Kind.ROWS, bytes(32), key=7).to_bytes()[:20], UnavailableError),
    ],
    ids=["long", "short", "buffers", "endless", "other kind", "error", "cut short"],
)
def test_a_bad_reply_is_an_error_and_touches_nothing_beside_the_result(use_compiled, reply, error):
    def answer(session, request):
        session.write(reply)
        raise ConnectionResetError

    server, secret, memory = Server("127.0.0.1"), secrets.token_hex(4), np.full((4, 2), -1)
    server.admit(secret, secret, {Kind.GATHER: answer, Kind.WRITE: answer})
    entry = TensorEntry("t", 7, Spec.of(VALUES), (8,), "cpu")
    table = Table(link_to(server.endpoint, secret), entry, use_compiled=use_compiled)
    for use in (lambda: table.gather(np.arange(2), memory[1:3]), lambda: table.write(np.arange(2), VALUES[:2])):
        with pytest.raises(error):
            use()
    assert (memory == -1).all()
    server.close()
