"""The client's end of the relay, against a WebSocket server that echoes."""

import ssl
import threading
import time
from contextlib import closing

import pytest
from websockets.sync.server import serve

from gpumuster_core.wire.relay import RelayStream
from support.programs import new_certificate


@pytest.fixture
def tls_url(tmp_path, monkeypatch):
    cert, key = new_certificate(tmp_path)
    monkeypatch.setenv("GPUMUSTER_CA_FILE", str(cert))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    with serve(lambda websocket: websocket.send(websocket.recv()), "127.0.0.1", 0, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.socket.getsockname()[1]}"


def test_session_tickets_are_not_read_while_the_request_is_being_written(tls_url, monkeypatch):
    steps, sendall, recv = [], ssl.SSLSocket.sendall, ssl.SSLSocket.recv

    def write_slowly(sock, *arguments):
        time.sleep(0.1)
        sendall(sock, *arguments)
        if not sock.server_side:
            steps.append("written")

    def read(sock, *arguments):
        if not sock.server_side:
            steps.append("reading")
        return recv(sock, *arguments)

    monkeypatch.setattr(ssl.SSLSocket, "sendall", write_slowly)
    monkeypatch.setattr(ssl.SSLSocket, "recv", read)
    with closing(RelayStream(tls_url, "pass")) as stream:
        stream.settimeout(10)
        stream.sendall(b"rows")
        echo = bytearray(4)
        stream.recv_into(echo)
    assert (steps[:2], echo) == (["written", "reading"], b"rows")
