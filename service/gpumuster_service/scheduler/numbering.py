"""Numbers nodes and GPUs in the order in which they first appear. A GPU keeps its number, by UUID."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from gpumuster_core.models import Gpu, Node
from gpumuster_workers.node.probe import FoundGpu


def admit(nodes: Sequence[Node], found: Node, gpus: Sequence[FoundGpu]) -> tuple[tuple[Node, ...], int]:
    """Add a node, or bring back the lost one that it was. Returns all nodes, and its id."""
    # Two Ray nodes on one machine may both offer a GPU. It is listed, and so used, only once.
    in_use = {gpu.uuid for node in nodes if node.alive for gpu in node.gpus}
    gpus = list({gpu.uuid: gpu for gpu in gpus if gpu.uuid not in in_use}.values())
    uuids = {gpu.uuid for gpu in gpus}

    def is_same(node: Node) -> bool:
        return {gpu.uuid for gpu in node.gpus} == uuids and (bool(uuids) or node.host == found.host)

    lost = [node for node in nodes if not node.alive]
    # A faulty node that has been mended comes back with GPUs, where it had none.
    earlier = [node for node in lost if is_same(node)] or [n for n in lost if n.host == found.host and not n.gpus]
    node_id = earlier[0].id if earlier else len(nodes)
    known = {gpu.uuid: gpu.id for node in nodes for gpu in node.gpus}
    fresh = count(len(known))
    ids = {gpu.uuid: known[gpu.uuid] if gpu.uuid in known else next(fresh) for gpu in gpus}
    numbered = tuple(
        Gpu(
            id=ids[gpu.uuid],
            node=node_id,
            index=index,
            uuid=gpu.uuid,
            model=gpu.model,
            memory=gpu.memory,
            simulated=gpu.simulated,
            numa_node=gpu.numa_node,
            nvlink_peers=tuple(sorted(ids[peer] for peer in gpu.nvlink_peers if peer in ids)),
        )
        for index, gpu in enumerate(gpus)
    )
    others = [replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu.uuid not in uuids)) for node in nodes]
    others[node_id : node_id + 1] = [replace(found, id=node_id, gpus=numbered, alive=True)]
    return tuple(others), node_id


def lose(nodes: Sequence[Node], node_id: int) -> tuple[Node, ...]:
    return tuple(as_lost(node) if node.id == node_id else node for node in nodes)


def as_lost(node: Node) -> Node:
    """Its faults are found afresh if it comes back."""
    return replace(node, alive=False, fault=None, gpus=tuple(replace(gpu, fault=None) for gpu in node.gpus))
