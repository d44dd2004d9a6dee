"""The handshake and the server behind it, on loopback sockets that these tests open."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumuster_core import limits
from gpumuster_core.errors import AuthError, InvalidError, LimitError, NotFoundError
from gpumuster_core.wire import handshake
from gpumuster_core.wire.frames import HEAD, Connection, Frame, Kind
from gpumuster_core.wire.server import Server
from unit.made_up import repeatable

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

CHALLENGE, ANSWER = 24, 80  # Bytes.
SECRETS = {"red": "secret of red", "blue": "secret of blue"}
REQUEST = Frame.of_json("request")


class Echo:
    """A server that answers each JSON frame with its group and its content, and remembers what it handled."""

    def __init__(self):
        self.server = Server("127.0.0.1")
        self.handled = []
        for group in SECRETS:
            self.admit(group, SECRETS[group])

    def admit(self, group, secret):
        def echo(session, frame):
            self.handled.append(frame)
            return Frame.of_json([group, frame.json()])

        self.server.admit(group, secret, {Kind.JSON: echo})

    @contextmanager
    def dial(self, group=None, secret=None, *, local=False):
        endpoint = self.server.endpoint
        with socket.socket(socket.AF_UNIX if local else socket.AF_INET) as sock:
            sock.settimeout(20)
            sock.connect("\0" + endpoint.local if local else (endpoint.address, endpoint.port))
            connection = Connection(sock)
            if group:
                handshake.introduce(connection, group, secret or SECRETS[group])
            yield connection


@pytest.fixture(scope="module")
def echo():
    serving = Echo()
    yield serving
    serving.server.close()


def ask(connection, frame=REQUEST):
    connection.send(frame)
    return connection.receive().json()


def say_and_hear_out(connection, data):
    """All that the server sends until it hangs up."""
    heard = b""
    with suppress(OSError):  # It may have hung up already.
        connection.stream.sendall(data)
        connection.stream.shutdown(socket.SHUT_WR)
    with suppress(ConnectionResetError):
        while part := connection.stream.recv(1 << 16):
            heard += part
    return heard


@contextmanager
def client_introducing_itself():
    """The server's end of a connection, and the future of a client's handshake on the other."""
    ours, theirs = socket.socketpair()
    ours.settimeout(20)
    with theirs, ThreadPoolExecutor(1) as pool, ours:
        yield Connection(ours), pool.submit(handshake.introduce, Connection(theirs), "red", SECRETS["red"])


@pytest.mark.parametrize("local", [False, True])
def test_each_secret_opens_its_own_group(echo, local):
    for group in SECRETS:
        with echo.dial(group, local=local) as connection:
            assert ask(connection) == [group, "request"]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("secret", ["wrong", SECRETS["blue"], handshake.relay_pass(SECRETS["red"])])
def test_a_client_with_a_wrong_secret_is_refused_and_not_listened_to(echo, secret, local):
    echo.handled.clear()
    with echo.dial(local=local) as connection:
        with pytest.raises(AuthError, match="secret of group red was refused"):
            handshake.introduce(connection, "red", secret)
        assert say_and_hear_out(connection, REQUEST.to_bytes()) == b""
    assert not echo.handled


@repeatable
@given(st.sampled_from([b"", b"red".ljust(32, b"\0")]), st.binary(max_size=100) | st.binary(min_size=48, max_size=48))
def test_nothing_is_handled_before_the_handshake(echo, group, noise):
    echo.handled.clear()
    with echo.dial() as connection:
        heard = say_and_hear_out(connection, group + noise + REQUEST.to_bytes() * 4)
    assert heard[CHALLENGE:] in (b"", b"-" + bytes(32), b"?" + bytes(32))
    assert not echo.handled


def test_an_answer_is_good_only_for_the_challenge_that_it_was_made_for(echo):
    with echo.dial() as first, echo.dial() as second, client_introducing_itself() as (client, _):
        client.stream.sendall(first.read(CHALLENGE))
        answer = bytes(client.read(ANSWER))
        assert say_and_hear_out(second, answer)[CHALLENGE:][:1] == b"-"
        assert say_and_hear_out(first, answer)[:1] == b"+"


@settings(repeatable, max_examples=50)
@given(st.sampled_from([b"+", b"-", b"\0"]), st.none() | st.binary(min_size=32, max_size=32))
def test_a_server_without_the_secret_is_refused_even_if_it_returns_the_proof_of_the_client(outcome, proof):
    with client_introducing_itself() as (client, introduced):
        client.stream.sendall(b"gpumstr5" + bytes(range(16)))
        answer = bytes(client.read(ANSWER))
        client.stream.sendall(outcome + (proof or answer[-32:]))
        assert isinstance(introduced.exception(), AuthError)
        assert SECRETS["red"].encode() not in answer


def test_a_client_says_nothing_to_another_kind_of_server():
    with client_introducing_itself() as (client, introduced):
        client.stream.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        assert "not this version of gpumuster" in str(introduced.exception())
        client.stream.setblocking(False)
        with pytest.raises(BlockingIOError):
            client.stream.recv(1)


def test_an_expelled_group_loses_its_connections_and_is_reported_as_released(echo):
    echo.admit("green", "secret of green")
    with echo.dial("green", "secret of green") as expelled, echo.dial("red") as other:
        assert ask(expelled) == ["green", "request"]
        echo.server.expel("green")
        assert expelled.stream.recv(1) == b""
        assert ask(other) == ["red", "request"]
    with pytest.raises(NotFoundError, match="green has been released"), echo.dial("green", "secret of green"):
        pass


def test_silent_connections_do_not_keep_a_client_out(echo, monkeypatch):
    monkeypatch.setattr(limits, "UNAUTHENTICATED_CONNECTIONS", 3)
    with ExitStack() as stack:
        silent = []
        for _ in range(3):
            silent.append(stack.enter_context(echo.dial()))
            silent[-1].read(CHALLENGE)
        with echo.dial("red") as connection:
            assert ask(connection) == ["red", "request"]
        assert silent[0].stream.recv(1) == b""


def test_a_silent_connection_is_hung_up_on_in_the_end(echo, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.01)
    with echo.dial() as connection:
        connection.read(CHALLENGE)
        assert connection.stream.recv(1) == b""


def test_a_bad_request_is_answered_and_the_connection_stays_usable(echo):
    with echo.dial("red") as connection:
        for frame, message in ((Frame(Kind.PICKLE), "no frames of kind 2"), (Frame(Kind.JSON, b"{"), "valid JSON")):
            with pytest.raises(InvalidError, match=message):
                ask(connection, frame)
        assert ask(connection) == ["red", "request"]


def test_a_frame_over_the_limit_is_answered_and_ends_the_connection(echo):
    with echo.dial("red") as connection:
        connection.stream.sendall(HEAD.pack(Kind.JSON, 0, 0, limits.FRAME_BYTES + 1))
        with pytest.raises(LimitError, match="over the limit"):
            connection.receive().json()
        assert connection.stream.recv(1) == b""


@settings(repeatable, max_examples=50)
@given(st.tuples(st.integers(0, 8), st.integers(0, 2), st.just(0), st.integers(0, 40)), st.binary(max_size=60))
def test_noise_after_the_handshake_harms_no_other_connection(echo, head, noise):
    with echo.dial("blue") as bystander, echo.dial("red") as connection:
        say_and_hear_out(connection, HEAD.pack(*head) + noise)
        assert ask(bystander) == ["blue", "request"]
