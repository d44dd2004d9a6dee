"""A graph and its features lie on the ranks' GPUs."""

import torch

from gpumuster import pyg
from support.graphs import check_batch, random_edges, stores

EDGES = random_edges(20, 80)


def test_a_graph_on_gpus_is_sampled_with_edges_and_seeds_that_come_from_a_gpu(group):
    features, graph = stores(group, EDGES.cuda(), 20, device="cuda")
    assert graph.table.device == "cuda"
    seeds = torch.tensor([0, 19, 3], device="cuda")
    (batch,) = pyg.NeighborLoader((features, graph), [3, -1], seeds, batch_size=3, pin_memory=True)
    assert batch.x.is_pinned()
    check_batch(batch, EDGES, 20, [0, 19, 3], [3, -1])
