"""Sets up the peers beside a group's ranks, so that one process can time them all in turns."""

import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
import torch.distributed.rpc as rpc

import gpumuster as gm


@contextmanager
def torch_rpc(folder: Path) -> Iterator[None]:
    """On every rank, over TCP, as between real nodes. Large tensors still take its faster way within one machine.

    Its shared-memory transport would poll without a pause and take every core from the other contenders.
    """
    me = gm.here()
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc", rpc_timeout=600, _transports=["uv"])
    rpc.init_rpc(f"rank{me.rank}", rank=me.rank, world_size=me.world_size, rpc_backend_options=options)
    yield
    rpc.shutdown()


@contextmanager
def ray_actors(kind: type, arguments: dict[int, tuple[Any, ...]]) -> Iterator[dict[int, Any]]:
    """One actor for each rank that is given, on that rank's node. For 2 nodes of 2 ranks, called from rank 0."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node["NodeID"] for node in ray.nodes()), key=lambda node: node != here)
    actors = {
        rank: ray.remote(kind).options(num_cpus=0, label_selector={"ray.io/node-id": nodes[rank // 2]}).remote(*args)
        for rank, args in arguments.items()
    }
    try:
        yield actors
    finally:
        for actor in actors.values():
            ray.kill(actor)


@contextmanager
def monarch_actors(count: int) -> Iterator[Any]:
    """A mesh of actors with an empty endpoint, each in a process of its own. None if Monarch is not installed."""
    if not find_spec("monarch"):
        yield None
        return
    from monarch.actor import Actor, endpoint, this_host

    class Idle(Actor):
        @endpoint
        def nothing(self) -> None:
            pass

    processes = this_host().spawn_procs(per_host={"ranks": count})
    yield processes.spawn("idle", Idle)
    processes.stop().get()


_SOCKET_SERVER = """
import socket, struct, sys
connection, _ = socket.socket(fileno=int(sys.argv[1])).accept()
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
memory = memoryview(bytearray(b"x") * (64 << 20))
while head := connection.recv(16):
    coming, going = struct.unpack("QQ", head)
    if coming:
        connection.recv_into(memory, coming, socket.MSG_WAITALL)
    connection.sendall(memory[:going])
"""


@contextmanager
def bare_socket() -> Iterator[Callable[[int, int], int]]:
    """Yields a function that sends so many bytes to another process and gets so many back, in memory that is reused."""
    memory = memoryview(bytearray(b"x") * (64 << 20))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", _SOCKET_SERVER, str(listener.fileno())]
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()]),
            socket.create_connection(listener.getsockname()) as sock,
        ):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def exchange(going: int, coming: int) -> int:
                sock.sendall(struct.pack("QQ", going, coming))
                if going:
                    sock.sendall(memory[:going])
                return sock.recv_into(memory, coming, socket.MSG_WAITALL)

            yield exchange
