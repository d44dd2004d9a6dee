"""Calls to objects on 2 simulated nodes of 2 ranks, made by rank 0, and two agents beside a plain loop."""

import tempfile
from pathlib import Path

import ray
import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer, TensorDictReplayBuffer

import gpumuster as gm
from benchmarks.peers import ray_actors, torch_rpc
from benchmarks.timing import OURS, Timing, race, show

FAR = 2  # A rank on the other node.
LAYERS, WIDTH = 50, 1024

Results = dict[str, dict[str, Timing]]


def nothing() -> None:
    pass


class Idle:
    def nothing(self) -> None:
        pass


def filled_buffer(kind: type) -> TensorDictReplayBuffer:
    """100,000 transitions with 17 numbers in a state and 6 in an action."""
    buffer, steps = kind(storage=LazyTensorStorage(100_000)), torch.arange(100_000.0)[:, None]
    after = TensorDict(observation=steps.repeat(1, 17) + 1, reward=steps, done=steps < 0, batch_size=[100_000])
    buffer.extend(
        TensorDict(observation=steps.repeat(1, 17), action=steps.repeat(1, 6), next=after, batch_size=[100_000])
    )
    return buffer


def sample(buffer: rpc.RRef, count: int) -> TensorDict:
    """One round trip, where `buffer.rpc_sync().sample` may take two."""
    return buffer.local_value().sample(count)


def is_batch(count: int, batch: TensorDict) -> bool:
    return len(batch) == count and torch.equal(batch["observation"] + 1, batch["next", "observation"])


def measure(idle: gm.Spawn) -> Results:
    ours = gm.here().options(rank=FAR).share("buffer", filled_buffer, TensorDictReplayBuffer)
    theirs = rpc.remote(FAR, filled_buffer, (RemoteTensorDictReplayBuffer,))
    with ray_actors(Idle, dict.fromkeys((1, 2, 3), ())) as actors:
        one = {
            OURS: lambda _: idle[FAR].nothing(),
            "torch RPC": lambda _: rpc.rpc_sync(FAR, nothing),
            "Ray actors": lambda _: ray.get(actors[FAR].nothing.remote()),
        }
        three = {
            OURS: lambda _: idle.nothing(),
            "torch RPC": lambda _: torch.futures.wait_all([rpc.rpc_async(rank, nothing) for rank in actors]),
            "Ray actors": lambda _: ray.get([actor.nothing.remote() for actor in actors.values()]),
        }
        batches = {OURS: ours.sample, "torch RPC": lambda count: rpc.rpc_sync(FAR, sample, (theirs, count))}
        return {
            "Empty call": race(one, range(300), lambda _, got: got is None),
            "Empty call to 3 ranks": race(three, range(200), lambda _, got: got == [None] * 3),
            "Sample 256 from a TorchRL buffer": race(batches, [256] * 100, is_batch),
        }


def on_rank(folder: Path, idle: gm.Spawn) -> Results | None:
    with torch_rpc(folder):
        results = measure(idle) if gm.here().rank == 0 else None
        dist.barrier()
    return results


class Agent:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    @torch.no_grad()
    def act(self, state: torch.Tensor) -> torch.Tensor:
        return self.policy(state)


def race_agents(group: gm.Group) -> Results:
    """An agent has one core, as it would have one GPU. The loop is also shown with every core for each agent."""
    agents, own, state = group.spawn(Agent), [Agent(), Agent()], torch.ones(WIDTH)
    expected, cores = own[0].act(state), torch.get_num_threads()

    def loop(threads: int) -> list[torch.Tensor]:
        torch.set_num_threads(threads)
        return [agent.act(state) for agent in own]

    contenders = {OURS: agents.act, "Loop": lambda _: loop(1), f"Loop on {cores} threads": lambda _: loop(cores)}
    work = f"Two agents, {LAYERS} layers of {WIDTH} × {WIDTH}"
    return {work: race(contenders, [state] * 15, lambda _, got: torch.allclose(torch.stack(got), expected, atol=1e-5))}


def main() -> None:
    with gm.local(nodes=2, gpus_per_node=4, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        with cluster.group(gpus=[0, 1, 4, 5]) as callers, cluster.group(gpus=[2, 6, 7]) as called:
            results = callers.options(quiet=True).run(on_rank, Path(folder), called.spawn(Idle))[0]
        show("Calls", results, ["torch RPC", "Ray actors"])
        show("Agents", race_agents(cluster.group(gpus=2, cpus_per_rank=1)), ["Loop"])
