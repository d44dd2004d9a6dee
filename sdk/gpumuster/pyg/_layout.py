"""How a graph lies in one table of integers with four columns.

    row 0              MARK    VERSION  number of nodes  number of edges
    one for each node  node    -1       first            degree
    one for each edge  source  edge     first            degree

Edges are sorted by target. `first` and `degree` say in which rows the edges that lead to the node in column 0 are. An
edge's row repeats them for its source, so the gather that finds a neighbour also finds where the next hop has to look.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gpumuster_core.serialization.arrays import Array, Spec

MARK = int.from_bytes(b"gmgr", "big")
VERSION = 1
NODE, EDGE, FIRST, DEGREE = range(4)


@dataclass(frozen=True)
class Layout:
    num_nodes: int
    num_edges: int

    @property
    def node_rows(self) -> range:
        return range(1, 1 + self.num_nodes)

    @property
    def edge_rows(self) -> range:
        return range(self.node_rows.stop, self.node_rows.stop + self.num_edges)

    @property
    def spec(self) -> Spec:
        rows = self.edge_rows.stop
        return Spec((rows, 4), "int32" if rows < 1 << 31 else "int64")

    def reader(self, sources: Array, targets: Array) -> Callable[[int, int], Array]:
        """A function that makes rows `start` to `stop`, so that the whole table is never in this process."""
        order = stable_order(targets)
        firsts = pointers(targets, self.num_nodes) + self.edge_rows.start

        def read(start: int, stop: int) -> Array:
            own_nodes = np.arange(*_within(self.node_rows, start, stop).indices(self.num_nodes))
            edges = order[_within(self.edge_rows, start, stop)]
            nodes = np.concatenate([own_nodes, sources[edges]])
            edges = np.concatenate([np.full(len(own_nodes), -1), edges])
            rows = np.column_stack([nodes, edges, firsts[nodes], firsts[nodes + 1] - firsts[nodes]])
            if start == 0:
                rows = np.vstack([[MARK, VERSION, self.num_nodes, self.num_edges], rows])
            return rows.astype(self.spec.dtype)

        return read


def stable_order(nodes: Array) -> Array:
    return torch.tensor(nodes, device="cpu").argsort(stable=True).numpy()


def pointers(nodes: Array, num_nodes: int) -> Array:
    """Where each node's edges begin once they are sorted by these nodes, and where the last one's end."""
    return np.concatenate([[0], np.bincount(nodes, minlength=num_nodes).cumsum()])


def _within(section: range, start: int, stop: int) -> slice:
    """Which of a section's rows are among the table's rows `start` to `stop`."""
    return slice(max(start - section.start, 0), max(stop - section.start, 0))
