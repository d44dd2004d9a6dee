"""Learn ratings with tables of users and items under DDP on 3 ranks, save them, and go on with 2.

Set GPUMUSTER_URL to use a running cluster, whose nodes should share the temporary folder. Otherwise one is simulated.
"""

import os
import tempfile

import torch
from torch.nn.parallel import DistributedDataParallel

import gpumuster as gm

USERS, ITEMS, WIDTH, STEPS = 300, 200, 8, 20


class Recommender(torch.nn.Module):
    def __init__(self, users: gm.ShardedTensor, items: gm.ShardedTensor) -> None:
        super().__init__()
        self.users, self.items = gm.nn.Embedding(users), gm.nn.Embedding(items)
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return (self.users(users) * self.items(items)).sum(1) + self.bias


def made_up_ratings(count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    users, items = torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,))
    return users, items, 2 * torch.cos(users - items)


def train(folder: str, resume: bool) -> list[float]:
    me = gm.here()
    torch.manual_seed(100 * me.world_size + me.rank)
    tables = me.zeros("users", (USERS, WIDTH)), me.zeros("items", (ITEMS, WIDTH))
    for table in tables:
        table.local.normal_(std=0.1)  # Each rank fills its own rows.
    torch.distributed.barrier()
    model = Recommender(*tables).to(me.device)
    dense = torch.optim.SGD(model.parameters(), lr=0.01)
    sparse = gm.optim.Adagrad([model.users, model.items], lr=0.2, collective=True)
    if resume:
        sparse.load(f"{folder}/tables")
        model.bias.data.copy_(torch.load(f"{folder}/bias.pt"))

    parallel, losses = DistributedDataParallel(model), []
    for _ in range(STEPS):
        users, items, ratings = (tensor.to(me.device) for tensor in made_up_ratings(1000))
        loss = torch.nn.functional.mse_loss(parallel(users, items), ratings)
        loss.backward()
        for optimizer in (dense, sparse):
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

    if me.rank == 0:
        sparse.save(f"{folder}/tables")
        torch.save(model.bias.detach().cpu(), f"{folder}/bias.pt")
    return losses


cluster = gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=2)
with cluster, tempfile.TemporaryDirectory() as folder:
    for ranks, resume in ((3, False), (2, True)):
        with cluster.group(gpus=ranks, strategy="spread") as group:
            losses = group.run(train, folder, resume)[0]
            print(f"on {ranks} ranks, loss from {losses[0]:.3f} to {losses[-1]:.3f}")
