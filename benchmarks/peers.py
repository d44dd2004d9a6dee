"""Sets up torch RPC and Ray actors beside a group's ranks, so that one process can time all three in turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import torch.distributed.rpc as rpc

import gpumuster as gm


@contextmanager
def torch_rpc(folder: Path) -> Iterator[None]:
    """On every rank. The default transports are kept, though they use shared memory between our simulated nodes."""
    me = gm.here()
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc", rpc_timeout=600)
    rpc.init_rpc(f"rank{me.rank}", rank=me.rank, world_size=me.world_size, rpc_backend_options=options)
    yield
    rpc.shutdown()


@contextmanager
def ray_actors(kind: type, arguments: dict[int, tuple[Any, ...]]) -> Iterator[dict[int, Any]]:
    """One actor for each rank that is given, on that rank's node. For 2 nodes of 2 ranks, called from rank 0."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node["NodeID"] for node in ray.nodes()), key=lambda node: node != here)
    actors = {
        rank: ray.remote(kind).options(num_cpus=0, label_selector={"ray.io/node-id": nodes[rank // 2]}).remote(*args)
        for rank, args in arguments.items()
    }
    try:
        yield actors
    finally:
        for actor in actors.values():
            ray.kill(actor)
