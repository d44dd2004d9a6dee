"""Calls to objects on 2 simulated nodes of 2 ranks, made by rank 0, and two agents beside a plain loop."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import ray
import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc
from torchrl.data import RemoteTensorDictReplayBuffer, TensorDictReplayBuffer

import gpumuster as gm
from benchmarks.load import Spinner, spinning
from benchmarks.peers import bare_socket, compiled_graph, monarch_actors, ray_actors, torch_rpc
from benchmarks.replay import filled_buffer, is_batch, sample
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, Timing, race

FAR = 2  # A rank on the other node.
LAYERS, WIDTH = 50, 1024


def nothing() -> None:
    pass


class Idle:
    def nothing(self) -> None:
        pass

    def count(self, values: torch.Tensor) -> int:
        return values.nbytes


def race_with_graph(contenders: dict[str, Callable], actors: int, calls: int, expected: object) -> dict[str, Timing]:
    name = "Ray Compiled Graph"
    with compiled_graph(actors) as graph:
        everyone = {**contenders, name: graph.call}
        return race(everyone, range(calls), lambda _, __, got: got == expected, during={name: graph.running})


def empty_calls(idle: gm.Spawn) -> Iterator[Row]:
    with ray_actors(Idle, dict.fromkeys((1, 2, 3), ())) as actors, monarch_actors(3) as mesh, bare_socket() as exchange:
        one = {
            OURS: lambda _: idle[FAR].nothing(),
            "torch RPC": lambda _: rpc.rpc_sync(FAR, nothing),
            "Ray actors": lambda _: ray.get(actors[FAR].nothing.remote()),
            "bare socket": lambda _: exchange(0, 1) - 1 or None,
        }
        three = {
            OURS: lambda _: idle.nothing(),
            "torch RPC": lambda _: torch.futures.wait_all([rpc.rpc_async(rank, nothing) for rank in actors]),
            "Ray actors": lambda _: ray.get([actor.nothing.remote() for actor in actors.values()]),
        }
        if mesh is not None:
            single = mesh.slice(ranks=0)
            one["Monarch"] = lambda _: single.nothing.call_one().get()
            three["Monarch"] = lambda _: list(mesh.nothing.call().get().values())
        yield faster("Empty call", race_with_graph(one, 1, 300, None), 2.5, plotted=True)
        yield faster("Empty call to 3 ranks", race_with_graph(three, 3, 200, [None] * 3), 4.3, plotted=True)


def other_calls() -> Iterator[Row]:
    far = gm.here().options(rank=FAR)
    ours = far.share("buffer", filled_buffer, TensorDictReplayBuffer)
    theirs = rpc.remote(FAR, filled_buffer, (RemoteTensorDictReplayBuffer,))
    batches = {OURS: ours.sample, "torch RPC": lambda count: rpc.rpc_sync(FAR, sample, (theirs, count))}
    yield faster("Sample 256 from a TorchRL buffer", race(batches, [256] * 100, is_batch), 1.8)

    idle = far.share("idle", Idle)
    with spinning([far.share("spinner", Spinner)]):
        busy = {OURS: lambda _: idle.nothing(), "torch RPC": lambda _: rpc.rpc_sync(FAR, nothing)}
        # The pause lets the rank take its interpreter back.
        timings = race(busy, range(30), lambda _, __, got: time.sleep(0.002) or got is None)
        yield within("Call to a rank that runs pure Python", timings, 1)
    with bare_socket() as exchange:
        large = {OURS: idle.count, "bare socket": lambda values: exchange(values.nbytes, 1) * values.nbytes}
        timings = race(large, [torch.ones(16 << 20)] * 4, lambda _, __, got: got == 64 << 20)
        yield within("Call that carries 64 MiB", timings, 1.3)


def on_rank(folder: Path, idle: gm.Spawn) -> list[Row]:
    with torch_rpc(folder):
        rows = [*empty_calls(idle), *other_calls()] if gm.here().rank == 0 else []
        dist.barrier()
    return rows


class Agent:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    @torch.no_grad()
    def act(self, state: torch.Tensor) -> torch.Tensor:
        return self.policy(state)


def act_when_told(pipe: Connection) -> None:
    torch.set_num_threads(1)
    agent = Agent()
    while state := pipe.recv_bytes():
        pipe.send_bytes(agent.act(torch.frombuffer(bytearray(state), dtype=torch.float32)).numpy())


@contextmanager
def bare_agents() -> Iterator[Callable[[torch.Tensor], list[torch.Tensor]]]:
    """Two processes with nothing between them and the caller but a socket each."""
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    for _, theirs in pipes:
        multiprocessing.get_context("spawn").Process(target=act_when_told, args=(theirs,)).start()

    def act(state: torch.Tensor) -> list[torch.Tensor]:
        for ours, _ in pipes:
            ours.send_bytes(state.numpy())
        return [torch.frombuffer(bytearray(ours.recv_bytes()), dtype=torch.float32) for ours, _ in pipes]

    try:
        yield act
    finally:
        for ours, _ in pipes:
            ours.send_bytes(b"")


def race_agents(group: gm.Group) -> Row:
    """An agent has one core, as it would have one GPU."""
    agents, own, state = group.spawn(Agent), [Agent(), Agent()], torch.ones(WIDTH)
    expected, cores = own[0].act(state), torch.get_num_threads()
    contenders = {OURS: agents.act, "a loop": lambda state: [agent.act(state) for agent in own]}
    torch.set_num_threads(1)
    with bare_agents() as contenders["bare socket"]:
        timings = race(
            contenders, [state] * 15, lambda _, __, got: torch.allclose(torch.stack(got), expected, atol=1e-5)
        )
    torch.set_num_threads(cores)
    return faster(f"Two agents with {LAYERS} layers of {WIDTH} × {WIDTH}", timings, 1.6)


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=4, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        with cluster.group(gpus=[0, 1, 4, 5]) as callers, cluster.group(gpus=[2, 6, 7]) as called:
            rows = callers.options(quiet=True).run(on_rank, Path(folder), called.spawn(Idle))[0]
        return [*rows, race_agents(cluster.group(gpus=2, cpus_per_rank=1))]
