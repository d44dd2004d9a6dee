"""Train GraphSAGE on two nodes, on neighbourhoods that are sampled from a graph in a sharded table. It needs PyG.

Set GPUMUSTER_URL to use a running cluster. Otherwise one is simulated.
"""

import os

import torch
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE

import gpumuster as gm
from gpumuster import pyg

NODES, EDGES, CLASSES, HELD_OUT = 2000, 40_000, 4, 400


def make_graph(group: gm.Group) -> tuple[pyg.FeatureStore, pyg.GraphStore]:
    """A node's own features say little about its class, but most of its neighbours are in the same one."""
    torch.manual_seed(0)
    y = torch.arange(NODES) % CLASSES
    x = torch.nn.functional.one_hot(y) + torch.randn(NODES, CLASSES)
    sources, targets = torch.randint(NODES, (2, EDGES))
    sources = torch.where(torch.rand(EDGES) < 0.8, sources - y[sources] + y[targets], sources)
    features = pyg.FeatureStore(x=group.put("x", x), y=group.put("y", y))
    return features, pyg.GraphStore.put(group, "links", torch.stack([sources, targets]), NODES)


@torch.no_grad()
def accuracy(model: torch.nn.Module, data: tuple[pyg.FeatureStore, pyg.GraphStore]) -> float:
    (batch,) = pyg.NeighborLoader(data, [-1, -1], torch.arange(HELD_OUT), batch_size=HELD_OUT)
    batch = batch.to(gm.here().device)
    right = model(batch.x, batch.edge_index).argmax(1) == batch.y
    return right[: batch.batch_size].float().mean().item()


def train(data: tuple[pyg.FeatureStore, pyg.GraphStore]) -> tuple[float, float]:
    me = gm.here()
    torch.manual_seed(me.rank)
    model = DistributedDataParallel(GraphSAGE(CLASSES, 16, num_layers=2, out_channels=CLASSES).to(me.device))
    optimizer, before = torch.optim.Adam(model.parameters(), lr=0.05), accuracy(model.module, data)
    own_nodes = torch.arange(HELD_OUT + me.rank, NODES, me.world_size)
    for batch in pyg.NeighborLoader(data, [10, 5], own_nodes, batch_size=80, shuffle=True):
        batch = batch.to(me.device)
        scores = model(batch.x, batch.edge_index)[: batch.batch_size]  # The seeds come first.
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
        optimizer.step()
    return before, accuracy(model.module, data)


cluster = gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=1)
with cluster, cluster.group(gpus=2, strategy="spread") as group:
    features, graph = make_graph(group)
    print(graph)
    before, after = group.run(train, (features, graph))[0]
    print(f"accuracy on held-out nodes from {before:.0%} to {after:.0%}")
