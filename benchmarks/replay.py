"""Samples of 256 from a replay buffer on 2 nodes, beside TorchRL's own buffers on the other node."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RayReplayBuffer, RemoteTensorDictReplayBuffer, TensorDictReplayBuffer

import gpumuster as gm
from benchmarks.peers import ray_nodes, torch_rpc
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, Timing, race
from gpumuster.torchrl import replay_buffer

ITEMS, BATCH = 100_000, 256
PRIORITIZED, RPC, RAY = "prioritized", "TorchRL over RPC", "RayReplayBuffer"


def transitions() -> TensorDict:
    """With 17 numbers in a state and 6 in an action."""
    steps = torch.arange(float(ITEMS))[:, None]
    after = TensorDict(observation=steps.repeat(1, 17) + 1, reward=steps, done=steps < 0, batch_size=[ITEMS])
    return TensorDict(observation=steps.repeat(1, 17), action=steps.repeat(1, 6), next=after, batch_size=[ITEMS])


def filled_buffer(kind: type) -> TensorDictReplayBuffer:
    buffer = kind(storage=LazyTensorStorage(ITEMS))
    buffer.extend(transitions())
    return buffer


def sample(buffer: rpc.RRef, count: int) -> TensorDict:
    """One round trip, where `buffer.rpc_sync().sample` may take two."""
    return buffer.local_value().sample(count)


def is_batch(_: str, count: int, batch: TensorDict) -> bool:
    return len(batch) == count and torch.equal(batch["observation"] + 1, batch["next", "observation"])


def race_samples() -> dict[str, Timing]:
    me, items = gm.here(), transitions()
    other = 1 - me.rank
    uniform = replay_buffer(me, "uniform", ITEMS, items[0])
    prioritized = replay_buffer(me, "prioritized", ITEMS, items[0], prioritized=True)
    uniform.extend(items)
    prioritized.extend(items.clone().set("td_error", torch.rand(ITEMS)))
    over_rpc = rpc.remote(other, filled_buffer, (RemoteTensorDictReplayBuffer,))
    in_ray = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=lambda: LazyTensorStorage(ITEMS),
        remote_config={"num_cpus": 0, "label_selector": {"ray.io/node-id": ray_nodes()[1]}},
    )
    try:
        in_ray.extend(transitions())
        contenders = {
            OURS: uniform.sample,
            PRIORITIZED: prioritized.sample,
            RPC: lambda count: rpc.rpc_sync(other, sample, (over_rpc, count)),
            RAY: in_ray.sample,
        }
        return race(contenders, [BATCH] * 100, is_batch)
    finally:
        in_ray.close()


def on_rank(folder: Path) -> dict[str, Timing]:
    """The ranks take turns."""
    with torch_rpc(folder):
        for rank in range(2):
            if rank == gm.here().rank:
                timings = race_samples()
            dist.barrier()
    return timings


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=1, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        on_first, timings = cluster.group(gpus=2).options(quiet=True).run(on_rank, Path(folder))
    return [
        faster(f"Sample {BATCH} from a replay buffer on two nodes", {OURS: timings[OURS], RPC: timings[RPC]}, 3),
        faster("The same sample beside Ray", {OURS: timings[OURS], RAY: timings[RAY]}, 8),
        within("The same sample by priority", {OURS: timings[PRIORITIZED], "uniform": timings[OURS]}, 2.5),
        within("By priority, on the first node", {OURS: on_first[PRIORITIZED], "uniform": on_first[OURS]}, 2.5),
    ]
