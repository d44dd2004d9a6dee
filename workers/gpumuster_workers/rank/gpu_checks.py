"""What `gpumuster doctor --gpus` runs on every rank. A check that finds a wrong value raises."""

import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gpumuster_core.errors import StateError
from gpumuster_workers.rank.here import here
from gpumuster_workers.torch_compat.world import own_subgroup

ALL_REDUCE_BYTES = 16 << 20
SHARD_NAME = "gpumuster-doctor"
_ROUNDS = 3
_SHARD_ROWS = 64


class DeliberateError(Exception):
    """Raised on purpose, to see the other ranks come free."""


@dataclass(frozen=True)
class RankFacts:
    """`uuid` is that of the GPU on which the rank computes, without NVML's prefix. A simulated GPU has none."""

    rank: int
    host: str
    device: str
    uuid: str | None
    torch: str
    cuda: str | None
    nccl: str | None
    variables: dict[str, str]


def describe_rank() -> RankFacts:
    me, uuid, nccl = here(), None, None
    if me.device.type == "cuda":
        index = torch.ones(1, device="cuda").device.index
        uuid = str(torch.cuda.get_device_properties(index).uuid)
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    prefixes = ("CUDA_", "NCCL_", "TORCH_NCCL_", "GLOO_")
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}
    return RankFacts(
        me.rank, me.host, str(me.device), uuid, str(torch.__version__), torch.version.cuda, nccl, variables
    )


def all_reduce_within(ranks_by_node: list[list[int]]) -> float:
    """Among the ranks of each list. Returns this rank's bus bandwidth, in 10**9 bytes a second as in nccl-tests."""
    me = here()
    ranks = next(ranks for ranks in ranks_by_node if me.rank in ranks)
    ramp = torch.arange(ALL_REDUCE_BYTES // 4, device=me.device) % 1000
    total = (ramp + me.rank).float()
    with own_subgroup(ranks_by_node) as group:
        dist.all_reduce(total, group=group)
        if not torch.equal(total, (ramp * len(ranks) + sum(ranks)).float()):
            raise StateError("The all-reduce gave a wrong sum.")
        start = time.perf_counter()
        for _ in range(_ROUNDS):
            dist.all_reduce(total, group=group)
        total[0].item()  # NCCL's calls return once they are queued.
        seconds = (time.perf_counter() - start) / _ROUNDS
    return total.nbytes / seconds / 1e9 * 2 * (len(ranks) - 1) / len(ranks)


def use_gpu_shards() -> None:
    me = here()
    whole = torch.arange(me.world_size * _SHARD_ROWS * 4, device="cpu").view(-1, 4)
    table = me.stitch(SHARD_NAME, whole.tensor_split(me.world_size)[me.rank].to(me.device), device="cuda")
    rows = torch.arange(len(whole), device="cpu").flip(0)
    for found in (table.gather(rows, device=me.device), table.collective_gather(rows)):
        if not torch.equal(found.cpu(), whole[rows]):
            raise StateError("A gather from GPU shards gave wrong rows.")


def add_up_ranks(raising_rank: int | None = None) -> int:
    me = here()
    if me.rank == raising_rank:
        raise DeliberateError
    total = torch.tensor([me.rank + 1], device=me.device)
    dist.all_reduce(total)
    return int(total.item())
