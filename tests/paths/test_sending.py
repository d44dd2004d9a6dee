"""Wherever the compiled round trip of a call stops, each rank gets the call once and the caller gets every reply."""

import random
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gpumuster_core.compiled import core
from gpumuster_core.link.connection import Lost, PeerConnection, deadline_in
from gpumuster_core.link.membership import Peer
from gpumuster_core.objects import sending
from gpumuster_core.objects.protocol import AS_JSON
from gpumuster_core.objects.sending import Pickled, send
from gpumuster_core.wire.frames import Connection, Frame, Kind
from support.waiting import require

REQUEST = Pickled(7, 0, (), b"message")


@pytest.fixture(params=["compiled", "python"])
def path(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(sending, "core", None)
    else:
        require(core, "the compiled core, which is not built or is turned off")
    return request.param


@pytest.fixture
def connect():
    """Gives the caller's connections to so many ranks over TCP, and the ranks' ends."""
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:

        def connect(count):
            ours, theirs = [], []
            for rank in range(count):
                sock = stack.enter_context(socket.create_connection(listener.getsockname()))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
                ours.append(PeerConnection(sock, Peer("ranks", rank), 30, lambda *_: []))
                ours[-1].deadline = deadline_in(30)
                theirs.append(Connection(stack.enter_context(listener.accept()[0])))
                theirs[-1].stream.settimeout(30)
                theirs[-1].stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return ours, theirs

        yield connect


def plain(frame):
    return frame.kind, bytes(frame.body), [bytes(buffer) for buffer in frame.buffers], frame.key


def test_results_that_are_there_are_returned_at_once_but_never_to_the_service(connect, path):
    ours, theirs = connect(3)
    for flags, is_returned in ((0, path == "compiled"), (AS_JSON, False)):
        for rank, end in enumerate(theirs):
            end.send(Frame(Kind.PICKLE, b"x" * rank))
        pickles = send(ours, Pickled(7, flags, (), b"message"), b"header ")
        assert (pickles is not None) == is_returned
        assert (pickles or [connection.receive().body for connection in ours]) == [b"", b"x", b"xx"]
        assert [plain(end.receive()) for end in theirs] == [(Kind.CALL, b"header message", [], 7)] * 3


def test_replies_of_any_kind_size_and_delay_arrive_whole(connect, path):
    chance, (ours, theirs) = random.Random(0), connect(3)

    def draw():
        result = Frame(Kind.PICKLE, chance.randbytes(chance.choice([0, 5, 5, 30_000, 70_000])))
        others = (
            [Frame(Kind.OUTPUT, b"text", key=1), result],
            [result._replace(buffers=[b"1234"])],
            [Frame(Kind.RAISED)],
        )
        return chance.choice([[result]] * 6 + list(others)), chance.choice([None] * 6 + [0, 10, 26])

    def answer(end, frames, pause_at):
        request, data = end.receive(), b"".join(frame.to_bytes() for frame in frames)
        end.write(data[:pause_at])
        if pause_at is not None:
            time.sleep(0.015)
            end.write(data[pause_at:])
        return plain(request)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(100):
            plans = [draw() for _ in theirs]
            answers = [pool.submit(answer, end, *plan) for end, plan in zip(theirs, plans, strict=True)]
            pickles = send(ours, REQUEST, b"")
            for rank, (frames, _) in enumerate(plans):
                got = [Frame(Kind.PICKLE, pickles[rank])] if pickles else [ours[rank].receive() for _ in frames]
                assert list(map(plain, got)) == list(map(plain, frames))
            assert [answer.result() for answer in answers] == [(Kind.CALL, b"message", [], 7)] * 3
    assert not any(connection.has_input() for connection in ours)


@pytest.mark.parametrize("room", [0, 5000])
def test_a_call_is_sent_whole_when_a_socket_is_full(connect, path, room):
    (first, last), (first_end, last_end) = connect(2)
    sock, full_end = socket.socketpair()
    with sock, full_end:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        full, filled = PeerConnection(sock, Peer("ranks", 5), 30, lambda *_: []), 0
        with pytest.raises(BlockingIOError):
            while True:
                filled += sock.send(bytes(1000), socket.MSG_DONTWAIT)
        end, body, received = Connection(full_end), random.Random(0).randbytes(16_000), []
        full_end.settimeout(30)
        filled -= len(full_end.recv(room)) if room else 0
        reader = threading.Timer(0.05, lambda: received.extend([end.read(filled), end.receive()]))
        reader.start()
        assert send([first, full, last], Pickled(7, 0, (), body), b"") is None
        reader.join()
        frames = [first_end.receive(), received[1], last_end.receive()]
        assert list(map(plain, frames)) == [(Kind.CALL, body, [], 7)] * 3


@pytest.mark.parametrize("how", ["closed", "reset before the call", "reset after it"])
def test_the_rank_that_has_gone_is_named(connect, path, how):
    ours, theirs = connect(3)
    theirs[0].send(Frame(Kind.PICKLE, b"result"))
    if how != "closed":
        theirs[1].stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    closer = threading.Thread(target=lambda: (how == "reset after it" and theirs[1].receive(), theirs[1].close()))
    closer.start()
    if how != "reset after it":
        closer.join()
    with pytest.raises(Lost) as caught:
        send(ours, REQUEST, b"")
        for connection in ours:
            connection.receive()
    closer.join()
    assert (caught.value.peer.number, caught.value.why) == (1, "closed")
