"""PyG's stores over sharded tensors, and a loader that samples from them. Graphs are homogeneous.

>>> from gpumuster import pyg
>>> features = pyg.FeatureStore(x=group.put("x", torch.rand(3, 16)))
>>> graph = pyg.GraphStore.put(group, "cites", torch.tensor([[1, 2], [0, 1]]), 3)
>>> next(iter(pyg.NeighborLoader((features, graph), num_neighbors=[10, 10]))).n_id
tensor([0, 1, 2])
"""

try:
    import torch_geometric  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch_geometric":
        raise
    raise ModuleNotFoundError(
        'gpumuster.pyg needs PyG, which is not installed here. Run "pip install torch-geometric" on every machine '
        "that uses it.",
        name=error.name,
    ) from None

from gpumuster.pyg._feature_store import FeatureStore
from gpumuster.pyg._graph_store import GraphStore
from gpumuster.pyg._loader import NeighborLoader

__all__ = ["FeatureStore", "GraphStore", "NeighborLoader"]
