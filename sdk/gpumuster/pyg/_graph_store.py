"""PyG's `GraphStore` over a sharded tensor."""

from typing import Any, Self

import torch
import torch_geometric.data
from torch_geometric.data import EdgeAttr, EdgeLayout

from gpumuster._handles import drop
from gpumuster.pyg import _graph_table
from gpumuster.pyg._arguments import edges_of, heterogeneous, integer
from gpumuster.pyg._layout import pointers, stable_order
from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.rows.tables import Tables
from gpumuster_core.rows.tensor import ShardedTensor

Converted = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


class _Attr(EdgeAttr):
    """There is only one edge type, so it need not be named."""

    def __init__(self, edge_type: Any = None, layout: Any = "coo", is_sorted: bool = False, size: Any = None) -> None:
        super().__init__(edge_type, layout, is_sorted, size)


class GraphStore(torch_geometric.data.GraphStore):
    """PyG's `GraphStore` for a homogeneous graph in one sharded tensor. It can be pickled, and holds no edges.

    `put` makes a graph, and the constructor opens one. In PyG's methods `edge_type` is None or left out.
    `get_edge_index`, `coo`, `csr` and `csc` bring all edges into this process, in any layout. `put_edge_index` replaces
    the graph, and `remove_edge_index` drops it. One process calls those, and other stores of that graph stop working.

    Args:
        table: A graph's table, such as `group.tensor(name)` or `group.load(name, folder)`.

    Attributes:
        table: The sharded tensor. Save it to save the graph, and drop it to drop the graph. Do not write to it.
        num_nodes: The number of nodes.
        num_edges: The number of edges.

    Raises:
        InvalidError: The table does not hold a graph.
        VersionError: A newer gpumuster has made it, in a format that this one does not know.

    Example:
        >>> graph = pyg.GraphStore(group.tensor("cites"))
        >>> graph.table.save("checkpoints/cites")
    """

    def __init__(self, table: ShardedTensor) -> None:
        super().__init__(_Attr)
        if not isinstance(table, ShardedTensor):
            raise InvalidError(
                f"GraphStore takes a graph's sharded tensor, such as group.tensor(name), not a {type(table).__name__}. "
                "To make a graph, use GraphStore.put."
            )
        self._layout = _graph_table.layout_of(table)
        self.table = table

    @classmethod
    def put(
        cls,
        place: Tables,
        name: str,
        edge_index: Any,
        num_nodes: int | None,
        *,
        device: torch.device | str = "cpu",
        replace: bool = False,
    ) -> Self:
        """Sort a graph's edges in this process, and copy them to the ranks. A failure changes nothing.

        On a `Here` every rank calls it, and rank 0's edges are used. An error on one rank is raised on all.

        Args:
            place: A `Group` or a `Here`.
            name: The name of the graph's table in the group.
            edge_index: Sources and targets, as a tensor or an array of shape `(2, num_edges)`, or as a pair. Ranks
                other than 0 may pass None.
            num_nodes: The number of nodes, with those that have no edges. A rank that passes no edges may pass None.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.
            replace: Take the place of a graph or tensor with this name. That one stays whole until the new one is.

        Raises:
            BadIndexError: An edge has a node that is out of range, or is not an integer.
            InvalidError: The graph is heterogeneous, or an argument is not allowed.
            MismatchError: The ranks differ in their arguments.
            NameTakenError: An object has this name, or a tensor and `replace` is false.
            CapacityError: A node of the cluster has no room for its shards.

        Example:
            >>> pyg.GraphStore.put(group, "cites", torch.tensor([[1, 2], [0, 1]]), 3).num_edges
            2
        """
        if not isinstance(place, Tables):
            raise InvalidError(f"place must be a group, gm.here() or gm.attach(), not a {type(place).__name__}.")
        return cls(_graph_table.make(place, name, edge_index, num_nodes, device, bool(replace)))

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return self._layout.num_nodes

    @property
    def num_edges(self) -> int:
        """The number of edges."""
        return self._layout.num_edges

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        """One `EdgeAttr` for the edges as they were put, in COO layout. The list is empty once the graph is dropped."""
        return [_Attr(size=(self.num_nodes, self.num_nodes))] if _graph_table.exists(self.table) else []

    def coo(self, edge_types: None = None, store: bool = False) -> Converted:
        """The sources and targets in the order in which they were put, and None.

        Args:
            edge_types: Must be None.
            store: Must be false.

        Raises:
            InvalidError: `edge_types` or `store` was given.
        """
        _refuse(edge_types, store)
        return self._converted(EdgeLayout.COO)

    def csr(self, edge_types: None = None, store: bool = False) -> Converted:
        """The pointers of the sources, the targets, and each edge's position in `coo`. Arguments are as for `coo`."""
        _refuse(edge_types, store)
        return self._converted(EdgeLayout.CSR)

    def csc(self, edge_types: None = None, store: bool = False) -> Converted:
        """The sources, the pointers of the targets, and each edge's position in `coo`. Arguments are as for `coo`."""
        _refuse(edge_types, store)
        return self._converted(EdgeLayout.CSC)

    def _converted(self, layout: EdgeLayout, *, is_sorted: bool = False) -> Converted:
        rows, columns = _graph_table.read_edges(self.table, self._layout)
        if layout is EdgeLayout.COO and not is_sorted:
            return torch.from_numpy(rows), torch.from_numpy(columns), None
        order = stable_order(rows if layout is EdgeLayout.CSR else columns)
        rows = pointers(rows, self.num_nodes) if layout is EdgeLayout.CSR else rows[order]
        columns = pointers(columns, self.num_nodes) if layout is EdgeLayout.CSC else columns[order]
        return torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(order)

    def _get_edge_index(self, edge_attr: EdgeAttr) -> tuple[torch.Tensor, torch.Tensor] | None:
        if _nodes_in(edge_attr) not in (None, self.num_nodes):
            raise MismatchError(f"size is {edge_attr.size}, but the graph has {self.num_nodes:,} nodes.")
        if not _graph_table.exists(self.table):
            return None
        return self._converted(edge_attr.layout, is_sorted=edge_attr.is_sorted)[:2]

    def _put_edge_index(self, edge_index: Any, edge_attr: EdgeAttr) -> bool:
        asked = _nodes_in(edge_attr)
        num_nodes = self.num_nodes if asked is None else asked
        edges = edges_of(edge_index, num_nodes, edge_attr.layout.value)
        # If this store's graph has gone, a tensor that has its name now is somebody else's.
        old, is_ours = self.table, _graph_table.exists(self.table)
        new = _graph_table.make(_graph_table.GroupOf(old), old.name, edges, num_nodes, old.device, replace=is_ours)
        self.table, self._layout = new, _graph_table.layout_of(new)
        return True

    def _remove_edge_index(self, edge_attr: EdgeAttr) -> bool:
        """Other layouts than COO are worked out on demand, so there is nothing of them to remove."""
        is_stored = _nodes_in(edge_attr) in (None, self.num_nodes) and edge_attr.layout is EdgeLayout.COO
        if not (is_stored and _graph_table.exists(self.table)):
            return False
        drop(self.table)
        return True

    def __repr__(self) -> str:
        return f"GraphStore({self.table.name!r}, num_nodes={self.num_nodes}, num_edges={self.num_edges})"


def _refuse(edge_types: object, store: bool) -> None:
    if edge_types is not None:
        raise heterogeneous(f"edge_types is {edge_types!r:.80}", "Leave it out.")
    if store:
        raise InvalidError("store=True is not supported, since the table has one layout. Keep the result yourself.")


def _nodes_in(attr: EdgeAttr) -> int | None:
    """How many nodes the attribute asks for, if it says. It must be that of a homogeneous graph."""
    if attr.edge_type is not None:
        raise heterogeneous(f"edge_type is {attr.edge_type!r:.80}", "Pass None, or name layout by keyword.")
    if attr.size is None:
        return None
    sources, targets = (integer(count, "size", 0) for count in attr.size)
    if sources != targets:
        raise heterogeneous(f"size has {sources:,} sources and {targets:,} targets", "Number all nodes together.")
    return sources
