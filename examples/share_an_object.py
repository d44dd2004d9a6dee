"""One replay buffer on rank 0, used by all ranks, with Lightning Fabric starting the processes.

python examples/share_an_object.py
"""

import random

import torch
from lightning_fabric import Fabric

import gpumuster as gm


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.items: list[torch.Tensor] = []

    def add(self, item: torch.Tensor) -> None:
        self.items = [*self.items, item][-self.capacity :]

    def sample(self, count: int) -> torch.Tensor:
        return torch.stack(random.sample(self.items, count))

    def __len__(self) -> int:
        return len(self.items)


fabric = Fabric(accelerator="cpu", devices=4)
fabric.launch()

me = gm.attach()
buffer = me.share("buffer", ReplayBuffer, 10_000)
for step in range(5):
    buffer.add(torch.tensor([me.rank, step]))
fabric.barrier()

distinct = len(buffer.sample(20).unique(dim=0))
print(f"rank {me.rank}: owner {gm.owner(buffer)}, {len(buffer)} items, {distinct} distinct\n", end="")
