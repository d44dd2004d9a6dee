"""100 MiB of weights go from a learner to 4 agents, two on its own node and two on another, and into their models."""

from contextlib import nullcontext

import numpy as np
import ray
import torch
import torch.distributed as dist

import gpumuster as gm
from benchmarks.peers import ray_actors
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, Timing, race

LAYERS, WIDTH = 25, 1024
GLOO, RAY = "gloo broadcast", "Ray's object store"


class Policy(torch.nn.Module):
    """Its parameters are views of one tensor, so that a broadcast needs one call and no copy."""

    def __init__(self) -> None:
        super().__init__()
        self.flat = torch.rand(LAYERS, WIDTH, WIDTH)
        self.layers = torch.nn.ParameterList(self.flat.unbind())

    def checksum(self) -> int:
        return int(self.flat.view(torch.int64).sum())


class RayAgent:
    def __init__(self) -> None:
        self.policy = Policy()

    def load(self, arrays: dict[str, np.ndarray]) -> None:
        """Ray passes arrays without a copy, and would pickle tensors."""
        for key, tensor in self.policy.state_dict().items():
            np.copyto(tensor.numpy(), arrays[key])

    def checksum(self) -> int:
        return self.policy.checksum()


def race_weights() -> dict[str, Timing]:
    """Rank 0 is the learner, and its times count. The agents are waiting when it begins."""
    me, policy = gm.here(), Policy()
    weights, is_learner, version = me.weights("policy"), me.rank == 0, 0
    with ray_actors(RayAgent, dict.fromkeys(range(4), ())) if is_learner else nullcontext({}) as agents:

        def ours(_: object) -> None:
            nonlocal version
            version = weights.publish(policy.state_dict()) if is_learner else weights.pull(policy, version)
            dist.barrier()

        def by_gloo(_: object) -> None:
            dist.broadcast(policy.flat, 0)
            dist.barrier()

        def by_ray(_: object) -> None:
            if is_learner:
                stored = ray.put({key: tensor.numpy() for key, tensor in policy.state_dict().items()})
                ray.get([agent.load.remote(stored) for agent in agents.values()])

        def check_and_change(name: str, *_: object) -> bool:
            dist.barrier()  # The other ranks must not work during the turn of Ray's agents.
            sums = [None] * me.world_size
            dist.all_gather_object(sums, policy.checksum())
            if name == RAY:
                sums[1:] = ray.get([agent.checksum.remote() for agent in agents.values()])
            if is_learner:
                policy.flat.add_(1)
            dist.barrier()
            return len(set(sums)) == 1

        return race({OURS: ours, GLOO: by_gloo, RAY: by_ray}, range(3), check_and_change)


def race_asking() -> dict[str, Timing]:
    """From a rank that is not on the first node."""
    me, policy = gm.here(), torch.nn.Linear(4, 4)
    weights, table = me.weights("policy"), me.tensor("table")
    version = weights.version
    contenders = {OURS: lambda _: weights.pull(policy, version, timeout=0), "a gather of 5 rows": lambda _: table[:5]}
    return race(contenders, range(300), lambda name, _, got: got == version if name == OURS else len(got) == 5)


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=3, keep_warm=0) as cluster:
        group = cluster.group(gpus=[0, 1, 2, 3, 4]).options(quiet=True)
        timings = group.run(race_weights)[0]
        group.zeros("table", (100, 128))
        (asking,) = group.options(ranks=[4], quiet=True).run(race_asking)
    return [
        within("100 MiB of weights to 4 agents on two nodes", {OURS: timings[OURS], GLOO: timings[GLOO]}, 1),
        faster("The same weights beside Ray", {OURS: timings[OURS], RAY: timings[RAY]}, 1.5),
        within("Asking for weights when none are new", asking, 1),
    ]
