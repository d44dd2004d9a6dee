"""A loader with the arguments and batches of PyG's `NeighborLoader`, for a graph and features in sharded tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData, TensorAttr
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import SamplerOutput

from gpumuster.pyg._arguments import counts_of, heterogeneous, seeds_of
from gpumuster.pyg._feature_store import FeatureStore
from gpumuster.pyg._graph_store import GraphStore
from gpumuster.pyg._sampling import Sampler
from gpumuster_core.errors import InvalidError, MismatchError

# PyG's other arguments, each with its default, which is the only value that is accepted.
_UNSUPPORTED = {
    "input_time": None,
    "time_attr": None,
    "temporal_strategy": "uniform",
    "weight_attr": None,
    "is_sorted": False,
    "directed": True,
    "neighbor_sampler": None,
    "custom_cls": None,
    "input_id": None,
    "dataset": None,
    "collate_fn": None,
}


class NeighborLoader(NodeLoader):
    """Samples the neighbourhoods of seed nodes, with one gather for each hop and one more round for all features.

    A batch is a `Data` with the features, `edge_index`, `n_id`, `e_id`, `input_id`, `batch_size`, `num_sampled_nodes`
    and `num_sampled_edges`, on the CPU. The seeds are its first `batch_size` nodes, and its edges lead towards them.
    Sampling follows torch's random state, so `torch.manual_seed` repeats it.

    Args:
        data: The features and the graph.
        num_neighbors: For each hop, how many of the edges that lead to a node are taken. -1 takes all.
        input_nodes: The seeds, as node numbers or a mask, which may be a sharded tensor. They are read once, now. None
            is all nodes.
        replace: Sample with replacement.
        subgraph_type: "directional", or "bidirectional" to add the reverse of each sampled edge.
        disjoint: Give each seed a subgraph of its own. `batch.batch` says to which seed a node belongs.
        transform: A function from a batch to the one that is yielded.
        transform_sampler_output: A function that changes PyG's `SamplerOutput`, before the features are gathered.
        filter_per_worker: If false, the main process gathers the features, and the workers only sample.
        **kwargs: Those of torch's `DataLoader`, such as `batch_size`, `shuffle`, `sampler` and `num_workers`.

    Raises:
        BadIndexError: A seed is out of range, or is not an integer.
        InvalidError: The graph is heterogeneous, or an argument is not supported, such as `time_attr` or `weight_attr`.
        MismatchError: A feature or the mask does not have one row for each node, or an edge feature for each edge.

    Example:
        >>> for batch in pyg.NeighborLoader((features, graph), [10, 10], input_nodes=ids, batch_size=64):
        ...     scores = model(batch.x, batch.edge_index)[: batch.batch_size]
    """

    def __init__(
        self,
        data: tuple[FeatureStore, GraphStore],
        num_neighbors: Sequence[int],
        input_nodes: Any = None,
        *,
        replace: bool = False,
        subgraph_type: str = "directional",
        disjoint: bool = False,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: Callable[[SamplerOutput], SamplerOutput] | None = None,
        filter_per_worker: bool | None = None,
        **kwargs: Any,
    ) -> None:
        features, graph = _stores_of(data)
        _check_rows(features, graph)
        options = _for_torch(kwargs)
        # Lightning copies a loader by passing its attributes to the constructor, so each argument is kept by its name.
        self.num_neighbors = counts_of(num_neighbors)
        self.replace = bool(replace)
        self.subgraph_type = _subgraph_type(subgraph_type)
        self.disjoint = bool(disjoint)
        seeds, is_mask = seeds_of(input_nodes, graph.num_nodes)
        sampler = Sampler(graph.table, graph._layout, self.num_neighbors, self.replace, self.disjoint)
        super().__init__(
            (features, graph),
            sampler,
            torch.from_numpy(seeds),
            input_id=torch.from_numpy(seeds) if is_mask else None,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            **options,
        )
        self.input_nodes = input_nodes
        self._seed_spans = sampler.spans_of(seeds)  # Looked up now, so that the first hop too is one gather.

    def collate_fn(self, index: Any) -> Any:
        """Sample from the seeds at these positions. The `DataLoader` calls it, in a worker if there are any."""
        positions = torch.as_tensor(index, dtype=torch.int64, device="cpu").reshape(-1)
        seeds = self.input_data[positions]
        sample = self.node_sampler.sample(seeds.node.numpy(), self._seed_spans[positions.numpy()])
        sample.metadata = (seeds.input_id, None)
        if self.subgraph_type == "bidirectional":
            sample = sample.to_bidirectional()
        return self.filter_fn(sample) if self.filter_per_worker else sample

    def filter_fn(self, out: SamplerOutput) -> Any:
        """Make a batch from a sample. Unlike PyG's own, it also gathers the features of edges."""
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        features, _ = self.data
        attrs = features.get_all_tensor_attrs()
        for attr in attrs:
            attr.index = out.edge if _is_of_edges(attr) else out.node
        batch = Data(edge_index=torch.stack([out.row, out.col]), num_nodes=len(out.node), n_id=out.node, e_id=out.edge)
        for attr, rows in zip(attrs, features.multi_get_tensor(attrs), strict=True):
            batch[attr.attr_name] = rows
        batch.batch = out.batch
        batch.num_sampled_nodes = out.num_sampled_nodes
        batch.num_sampled_edges = out.num_sampled_edges
        batch.input_id = out.metadata[0]
        batch.batch_size = len(batch.input_id)
        if out.orig_row is not None:
            batch._orig_edge_index = torch.stack([out.orig_row, out.orig_col])
        return batch if self.transform is None else self.transform(batch)


def _stores_of(data: Any) -> tuple[FeatureStore, GraphStore]:
    parts = list(data) if isinstance(data, tuple | list) else [data]
    if any(isinstance(part, HeteroData) for part in parts):
        raise heterogeneous("data has types of nodes and edges", "Convert it with to_homogeneous(), and put that.")
    if len(parts) != 2 or not isinstance(parts[0], FeatureStore) or not isinstance(parts[1], GraphStore):
        given = ", ".join(f"{type(part).__module__}.{type(part).__name__}" for part in parts)
        raise InvalidError(f"data must be gpumuster's (pyg.FeatureStore, pyg.GraphStore), but is ({given:.200}).")
    return parts[0], parts[1]


def _is_of_edges(attr: TensorAttr) -> bool:
    return bool(attr.attr_name.startswith("edge_"))


def _check_rows(features: FeatureStore, graph: GraphStore) -> None:
    for attr in features.get_all_tensor_attrs():
        rows = features.get_tensor_size(attr)[0]
        needed, of = (graph.num_edges, "edges") if _is_of_edges(attr) else (graph.num_nodes, "nodes")
        if rows != needed:
            raise MismatchError(
                f"The feature {attr.attr_name!r} has {rows:,} rows, but the graph has {needed:,} {of}. A feature has "
                "a row for each edge if its name starts with 'edge_', and otherwise one for each node."
            )


def _subgraph_type(given: Any) -> str:
    name = getattr(given, "value", given)  # PyG also takes a member of its SubgraphType.
    if name not in ("directional", "bidirectional"):
        raise InvalidError(f"subgraph_type={name!r:.80} is not supported. Use 'directional' or 'bidirectional'.")
    return str(name)


def _for_torch(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are left for the `DataLoader`, which itself refuses those that it does not know."""
    original = getattr(kwargs.get("collate_fn"), "__self__", None)
    is_copy = isinstance(original, NeighborLoader) and kwargs.get("dataset") is original.dataset
    for name, default in _UNSUPPORTED.items():
        value = kwargs.get(name, default)
        is_default = type(value) is type(default) and value == default
        if not is_default and not (is_copy and name in ("dataset", "collate_fn")):
            raise InvalidError(f"gpumuster's NeighborLoader does not support {name}. Leave it out.")
    return {name: value for name, value in kwargs.items() if name not in _UNSUPPORTED}
