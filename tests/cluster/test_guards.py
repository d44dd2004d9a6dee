"""What the service refuses before any route is reached."""

import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

from gpumuster_core import limits


def dial(cluster):
    return socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port), 10)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
    ],
    ids=str,
)
def test_another_site_creates_nothing_even_with_the_token(cluster, http, headers):
    assert http.post("/v1/groups", json={"gpus": 1, "name": "foreign"}, headers=headers).status_code == 403
    assert "foreign" not in [group.name for group in cluster.groups()]


def test_the_servers_own_names_and_page_are_let_in(cluster, http):
    for headers in (
        {"Origin": cluster.url},
        {"Host": "localhost:1"},
        {"Host": socket.gethostname()},
        {"Host": "[::1]"},
    ):
        assert http.get("/v1/topology", headers=headers).status_code == 200


def test_json_is_refused_by_its_depth_and_not_by_brackets_in_its_strings(group, http):
    deep = "[" * (limits.JSON_DEPTH + 1) + "]" * (limits.JSON_DEPTH + 1)
    for method, path in (("POST", "/v1/dry-run"), ("PUT", "/v1/groups/shared/tensors/deep")):
        assert http.request(method, path, content=f'{{"data": {deep}}}').status_code == 413
    assert http.post("/v1/dry-run", json={"gpus": 1, "model": f'"{deep}'}).status_code == 200


@pytest.mark.parametrize("line", ["POST /v1/groups", "PUT /v1/groups/shared/tensors/t"])
def test_a_body_that_announces_too_much_is_refused_before_it_is_sent(cluster, group, line):
    with dial(cluster) as sock:
        sock.sendall(
            f"{line} HTTP/1.1\r\nAuthorization: Bearer {cluster.token}\r\nContent-Length: {1 << 50}\r\n\r\n".encode()
        )
        assert sock.recv(12) == b"HTTP/1.1 413"


def test_endless_headers_are_cut_off(cluster):
    with dial(cluster) as sock, pytest.raises(ConnectionError):
        sock.sendall(b"GET / HTTP/1.1\r\nCookie: ")
        for _ in range(1000):
            sock.sendall(b"a" * limits.HEADER_BYTES)


def test_silent_and_slow_clients_are_bounded_and_delay_nobody(cluster, group, http):
    table = group.zeros("table", (64, 1 << 20))
    assert http.get("/v1/topology").status_code == 200
    with ExitStack() as stack:
        slow = stack.enter_context(dial(cluster))
        head = f"POST /v1/groups/shared/tensors/table/gather HTTP/1.1\r\nAuthorization: Bearer {cluster.token}\r\n"
        slow.sendall(f'{head}Accept: application/x-npy\r\nContent-Length: 16\r\n\r\n{{"rows": [0,63]}}'.encode())
        assert slow.recv(12) == b"HTTP/1.1 200"  # It reads no more.
        silent = [stack.enter_context(dial(cluster)) for _ in range(limits.UNAUTHENTICATED_CONNECTIONS + 1)]
        with suppress(ConnectionResetError):
            assert silent[0].recv(1) == b""
        assert http.get("/v1/topology").status_code == 200
        table[63] = 1
        assert table[63, 0] == 1


def test_a_gather_that_would_fill_the_service_is_refused(group, http):
    group.zeros("table", (4, 1 << 20))
    assert http.post("/v1/groups/shared/tensors/table/gather", json={"rows": [0] * 257}).status_code == 413
