"""Walks from seeds against the direction of the edges, with one gather for each hop."""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.sampler import SamplerOutput

from gpumuster.pyg._choosing import choose
from gpumuster.pyg._layout import DEGREE, EDGE, FIRST, NODE, Layout
from gpumuster_core.rows.client.table import steps
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import Array


@dataclass(frozen=True)
class Sampler:
    table: ShardedTensor
    layout: Layout
    counts: list[int]
    replace: bool
    disjoint: bool

    def spans_of(self, nodes: Array) -> Array:
        """Each node's first row and degree. Only seeds need this: other nodes get theirs with an edge."""
        spans = torch.empty((len(nodes), 2), dtype=self.table.dtype, device="cpu").numpy()
        for start, stop in steps(0, len(nodes), self.layout.spec.row_bytes):
            spans[start:stop] = self._rows(nodes[start:stop] + self.layout.node_rows.start)[:, [FIRST, DEGREE]]
        return spans

    def sample(self, seeds: Array, spans: Array) -> SamplerOutput:
        """Nodes are numbered in the order in which they are found, and each is sampled from once, in the next hop."""
        random = np.random.default_rng(torch.randint(1 << 62, (2,), device="cpu").tolist())
        # A node's key is its number. With `disjoint` each seed adds its own offset, so no two seeds share a node.
        stride = self.layout.num_nodes
        keys = seeds + np.arange(len(seeds)) * stride if self.disjoint else seeds
        firsts, degrees = spans.astype(np.int64).T
        sources, targets, edges = ([np.empty(0, np.int64)] for _ in range(3))
        node_counts, edge_counts = [len(seeds)], []

        for count in self.counts:
            owners, positions = choose(degrees, count, self.replace, random)
            found = self._rows(firsts[owners] + positions)
            hop_targets = owners + len(keys) - len(degrees)
            found_keys = found[:, NODE] + keys[hop_targets] // stride * stride
            hop_sources, new = _numbered(keys, found_keys)
            keys = np.concatenate([keys, found_keys[new]])
            firsts, degrees = found[new, FIRST], found[new, DEGREE]
            sources.append(hop_sources)
            targets.append(hop_targets)
            edges.append(found[:, EDGE])
            node_counts.append(len(new))
            edge_counts.append(len(found))

        return SamplerOutput(
            node=torch.from_numpy(keys % stride),
            row=torch.from_numpy(np.concatenate(sources)),
            col=torch.from_numpy(np.concatenate(targets)),
            edge=torch.from_numpy(np.concatenate(edges)),
            batch=torch.from_numpy(keys // stride) if self.disjoint else None,
            num_sampled_nodes=node_counts,
            num_sampled_edges=edge_counts,
        )

    def _rows(self, numbers: Array) -> Array:
        return self.table.gather(numbers).numpy().astype(np.int64, copy=False)


def _numbered(known: Array, found: Array) -> tuple[Array, Array]:
    """The number in the batch of each key in `found`, and the positions in `found` of those that get a new number."""
    _, first_seen, distinct = np.unique(np.concatenate([known, found]), return_index=True, return_inverse=True)
    is_new = first_seen >= len(known)
    new = np.sort(first_seen[is_new])
    numbers = np.where(is_new, len(known) + new.searchsorted(first_seen), first_seen)
    return numbers[distinct[len(known) :]], new - len(known)
