"""An S3-compatible server on loopback, in a process of its own."""

import socket
from contextlib import contextmanager

from support.programs import BIN
from support.servers import Command

NOTHING_ELSE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_SHARED_CREDENTIALS_FILE": "/dev/null"}
"""With these, a process without credentials gives up and asks nobody."""


@contextmanager
def s3_server(folder):
    """Yields the variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Command([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], "Running on", folder / "s3.log"):
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        yield {**NOTHING_ELSE, **keys, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_CONFIG_FILE": "/dev/null"}
