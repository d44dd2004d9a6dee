"""Train on a sharded table through a DataLoader, save the table from 4 ranks, and reopen it on 3.

Set GPUMUSTER_URL to use a running cluster, whose nodes should share the temporary folder. Otherwise one is simulated.
"""

import os
import tempfile

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import gpumuster as gm

ROWS, FEATURES = 4000, 16


def make_table() -> gm.ShardedTensor:
    """Each rank makes a part. The last column is what the model has to predict."""
    me = gm.here()
    features = torch.randn(ROWS // me.world_size, FEATURES, generator=torch.Generator().manual_seed(me.rank))
    return me.stitch("samples", torch.column_stack([features, features @ torch.linspace(-1, 1, FEATURES)]))


def train(table: gm.ShardedTensor) -> list[float]:
    device = gm.here().device
    model = DistributedDataParallel(torch.nn.Linear(FEATURES, 1, device=device))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in DataLoader(table, 25, sampler=DistributedSampler(table)):  # Each batch is one gather, from all nodes.
        features, targets = batch.to(device).split(FEATURES, 1)
        loss = torch.nn.functional.mse_loss(model(features), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


cluster = gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=2)
with cluster, tempfile.TemporaryDirectory() as folder:
    with cluster.group(gpus=4, strategy="spread") as group:
        table = group.run(make_table)[0]
        losses = group.run(train, table)[0]
        print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}")
        table.save(folder)
        before = table[:]

    with cluster.group(gpus=3) as group:
        table = group.load("samples", folder)
        print("shards:", [shard.rows for shard in table.shards])
        print("same as before:", torch.equal(table[:], before))
