"""Generated graphs, and what every sampled batch must satisfy."""

from collections import Counter
from itertools import accumulate, pairwise

import torch

from gpumuster import pyg
from support.values import counting


def random_edges(num_nodes, num_edges, seed=0):
    """With self loops and repeated edges. Low nodes have many edges, and the last has none."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(2, num_edges, generator=generator) ** 2 * (num_nodes - 1)).long()


def stores(place, edge_index, num_nodes, **options):
    values = {"x": counting(num_nodes, 3), "y": -torch.arange(num_nodes), "edge_attr": counting(edge_index.shape[1], 2)}
    tables = {name: place.put(name, rows, **options) for name, rows in values.items()}
    return pyg.FeatureStore(**tables), pyg.GraphStore.put(place, "graph", edge_index, num_nodes, **options)


def check_batch(batch, edge_index, num_nodes, seeds, counts, *, replace=False, disjoint=False):
    """Follows the batch hop by hop in plain Python. Its features are those of `stores`."""
    assert batch.validate()
    assert torch.equal(batch.n_id[batch.edge_index], edge_index[:, batch.e_id])
    assert torch.equal(batch.x, counting(num_nodes, 3)[batch.n_id])
    assert torch.equal(batch.y, -batch.n_id)
    assert torch.equal(batch.edge_attr, counting(edge_index.shape[1], 2)[batch.e_id])
    assert {batch[name].dtype for name in ("n_id", "e_id", "edge_index", "input_id")} == {torch.int64}
    assert batch.batch_size == batch.num_sampled_nodes[0] == len(seeds)
    assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (batch.num_nodes, batch.num_edges)

    degrees = Counter(edge_index[1].tolist())
    edges = list(zip(*batch.edge_index.tolist(), batch.e_id.tolist(), strict=True))
    nodes = [(position if disjoint else 0, seed) for position, seed in enumerate(seeds)]
    frontier = range(len(nodes))
    hops = pairwise(accumulate(batch.num_sampled_edges, initial=0))
    for count, (start, stop), new in zip(counts, hops, batch.num_sampled_nodes[1:], strict=True):
        hop, targets = edges[start:stop], []
        for target in frontier:
            degree = degrees[nodes[target][1]]
            targets += [target] * (count if degree and count >= 0 and (replace or count < degree) else degree)
        assert [target for _, target, _ in hop] == targets
        assert (replace and count >= 0) or len(set(hop)) == len(hop)
        for source, target, edge in hop:
            node = (nodes[target][0], int(edge_index[0, edge]))
            if node not in nodes:
                nodes.append(node)
            assert source == nodes.index(node)
        frontier = range(frontier.stop, len(nodes))
        assert len(frontier) == new
    assert batch.n_id.tolist() == [node for _, node in nodes]
    assert batch.batch.tolist() == [seed for seed, _ in nodes] if disjoint else batch.batch is None
