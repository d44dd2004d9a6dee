"""Makes, recognises and reads back the table that holds a graph."""

from typing import Any

import numpy as np
import torch

from gpumuster.pyg._arguments import edges_of, integer
from gpumuster.pyg._layout import DEGREE, EDGE, MARK, NODE, VERSION, Layout
from gpumuster_core.errors import InvalidError, NotFoundError, VersionError
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table, steps
from gpumuster_core.rows.progress import showing
from gpumuster_core.rows.tables import Plan, Tables
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import Array


class GroupOf(Tables):
    """The group that a table is in, for one process to make tables in without the others."""

    def __init__(self, table: ShardedTensor) -> None:
        self._own_link = table._table.link

    @property
    def _link(self) -> Link:
        return self._own_link


def make(place: Tables, name: str, edge_index: Any, num_nodes: Any, device: object, replace: bool) -> ShardedTensor:
    """The arguments are checked inside the plan, so that on the ranks one rank's error is raised on all."""

    def plan() -> Plan:
        where = place._device_named(device)
        terms: dict[str, object] = {"call": "GraphStore.put", "name": name, "device": where, "replace": replace}
        if edge_index is None:
            given = {} if num_nodes is None else {"num_nodes": integer(num_nodes, "num_nodes", 0)}
            return Plan(terms | given, _refuse_none)
        nodes = integer(num_nodes, "num_nodes", 0)
        sources, targets = edges_of(edge_index, nodes)
        layout = Layout(nodes, len(sources))

        def fill() -> Table:
            with (
                create.creating(place._link, name, layout.spec, where, replace=replace) as table,
                showing(f"Sending {name!r}", layout.spec.nbytes, quiet=place._is_quiet) as progress,
            ):
                table.fill(layout.reader(sources, targets), progress)
            return table

        return Plan(terms | {"num_nodes": nodes, "number of edges": layout.num_edges}, fill)

    return ShardedTensor(place._make_table(plan))


def _refuse_none() -> Table:
    raise InvalidError("GraphStore.put needs an edge_index, and got None. Only ranks other than 0 may pass that.")


def layout_of(table: ShardedTensor) -> Layout:
    if len(table) and table.shape[1:] == (4,) and table.dtype in (torch.int32, torch.int64):
        mark, version, num_nodes, num_edges = table[0].tolist()
        if mark == MARK and version > VERSION:
            raise VersionError(
                f"The graph {table.name!r} has format version {version}, and this gpumuster reads up to {VERSION}. "
                "Upgrade gpumuster."
            )
        if mark == MARK and len(table) == Layout(num_nodes, num_edges).edge_rows.stop:
            return Layout(num_nodes, num_edges)
    raise InvalidError(f"The tensor {table.name!r} does not hold a graph. Make one with GraphStore.put.")


def exists(table: ShardedTensor) -> bool:
    try:
        table._table.require_listed()
    except NotFoundError:
        return False
    return True


def read_edges(table: ShardedTensor, layout: Layout) -> tuple[Array, Array]:
    """The sources and targets, in the order in which they were put."""
    degrees = _read_columns(table, layout.node_rows, [DEGREE])[0]
    sources, edges = _read_columns(table, layout.edge_rows, [NODE, EDGE])
    edge_index = np.empty((2, layout.num_edges), np.int64)
    edge_index[0, edges] = sources
    edge_index[1, edges] = np.repeat(np.arange(layout.num_nodes), degrees)
    return edge_index[0], edge_index[1]


def _read_columns(table: ShardedTensor, rows: range, columns: list[int]) -> Array:
    pieces = steps(rows.start, rows.stop, table.nbytes // len(table))
    read = [table[start:stop].numpy()[:, columns] for start, stop in pieces]
    return np.concatenate([np.empty((0, len(columns)), np.int64), *read]).T
