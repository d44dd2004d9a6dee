"""Feeds any bytes to the frame parser and to both ends of the handshake. `make fuzz` has atheris choose them."""

import io
import sys
from contextlib import suppress


class Recording(io.BytesIO):
    recv_into = io.BytesIO.readinto

    def sendall(self, data):
        pass


def feed(data):
    """Only our own errors may come out, a frame must encode to its bytes, and no stranger may be let in."""
    from gpumuster_core.errors import Error
    from gpumuster_core.wire import handshake
    from gpumuster_core.wire.frames import Connection, Frame

    with suppress(Error):
        frame = Frame.from_bytes(data)
        assert frame.to_bytes() == data
        frame.json()
    with suppress(Error, ConnectionError):
        connection = Connection(Recording(data))
        while True:
            connection.receive()
    with suppress(ConnectionError):
        assert handshake.challenge(Connection(Recording(data)), {"g": "secret"}.get, handshake.new_nonce()) is None
    with suppress(Error, ConnectionError):
        handshake.introduce(Connection(Recording(data)), "g", "secret")
        raise AssertionError("a server without the secret was believed")


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["gpumuster_core"]):
        feed(b"")
    atheris.Setup(sys.argv, feed)
    atheris.Fuzz()
