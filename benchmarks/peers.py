"""Sets up the peers beside a group's ranks, so that one process can time them all in turns."""

import os
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed.rpc as rpc
from ray.dag import InputNode, MultiOutputNode

import gpumuster as gm
from benchmarks.timing import SelfTimed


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


def ray_nodes() -> list[str]:
    """Their ids, with this process's own first."""
    here = ray.get_runtime_context().get_node_id()
    return sorted((node["NodeID"] for node in ray.nodes()), key=lambda node: node != here)


@contextmanager
def ray_actors(kind: type, arguments: dict[int, tuple[Any, ...]]) -> Iterator[dict[int, Any]]:
    """One actor for each rank that is given, on that rank's node. For 2 nodes of 2 ranks, called from rank 0."""
    nodes = ray_nodes()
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


class _GraphActor:
    def nothing(self, _: bytes) -> None:
        pass

    def pid(self) -> int:
        return os.getpid()


@dataclass(frozen=True)
class CompiledGraph:
    """An empty call to each of a graph's actors. They poll without a pause, so they are stopped outside `running`."""

    call: Callable[[Any], Any]
    processes: Sequence[psutil.Process]

    @contextmanager
    def running(self) -> Iterator[None]:
        self.resume()
        self.call(None)  # The first timed call should not pay for waking them.
        yield
        self.suspend()

    def suspend(self) -> None:
        for process in self.processes:
            process.suspend()
        while any(process.status() != psutil.STATUS_STOPPED for process in self.processes):
            os.sched_yield()

    def resume(self) -> None:
        for process in self.processes:
            process.resume()


@contextmanager
def compiled_graph(count: int) -> Iterator[CompiledGraph]:
    """Ray Compiled Graph over so many actors. They are on the caller's node, where its channels are shared memory."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actors = [ray.remote(_GraphActor).options(num_cpus=0, label_selector=here).remote() for _ in range(count)]
    processes = [psutil.Process(pid) for pid in ray.get([actor.pid.remote() for actor in actors])]
    with InputNode() as given:
        outputs = [actor.nothing.bind(given) for actor in actors]
    compiled = (MultiOutputNode(outputs) if count > 1 else outputs[0]).experimental_compile()

    # Bytes skip Ray's serializer, and a reference's own `get` skips the checks of `ray.get`.
    def call_one(_: object) -> None:
        return compiled.execute(b"").get()

    def call_all(_: object) -> list[None]:
        return [reference.get() for reference in compiled.execute(b"")]

    graph = CompiledGraph(call_all if count > 1 else call_one, processes)
    try:
        graph.call(None)
        graph.suspend()
        yield graph
    finally:
        graph.resume()
        compiled.teardown(kill_actors=True)


_MPI_SETTINGS = {
    "MPIR_CVAR_NOLOCAL": "1",  # No shared memory, as between real nodes.
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    # The owner packs the rows into one reply. With libfabric's own remote reads, a gather takes twice as long.
    "MPIR_CVAR_CH4_OFI_ENABLE_RMA": "0",
}


@contextmanager
def one_sided_mpi() -> Iterator[SelfTimed | None]:
    """Gathers by two MPI processes, each on a core of its own. None if mpi4py or MPICH is not installed."""
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    if not (find_spec("mpi4py") and mpiexec.exists()):
        yield None
        return
    with ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/mpi"
        listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        listener.settimeout(120)
        launch = [mpiexec, "-hosts", "127.0.0.1", "-bind-to", "core", "-n", "2"]
        command = [*launch, sys.executable, "-m", "benchmarks.mpi_ranks", address]
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, cwd=Path(__file__).parents[1], env=os.environ | _MPI_SETTINGS
        )
        stack.enter_context(job)
        stack.callback(job.terminate)
        pipes = [stack.enter_context(Connection(listener.accept()[0].detach())) for _ in range(2)]
        for pipe in pipes:
            pipe.recv()  # It has made its rows.

        def take_turn(batches: Sequence[torch.Tensor]) -> list[float]:
            for pipe in pipes:
                pipe.send([rows.numpy() for rows in batches])
            return [seconds for pipe in pipes for seconds in pipe.recv()]  # Only the origin has any.

        yield SelfTimed(take_turn)
        for pipe in pipes:
            pipe.send(None)
        job.wait(60)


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
