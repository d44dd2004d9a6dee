"""What the administrator can do to nodes: drain them, resume them and forget them. No number ever changes."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace

from gpumuster_core import text
from gpumuster_core.errors import NotFoundError, StateError
from gpumuster_core.models import Node
from gpumuster_service.scheduler.booking import Booking


def find_nodes(nodes: Sequence[Node], given: str) -> list[Node]:
    """By number, or else all with that host name. A machine that came back with other GPUs is there twice."""
    shown = [node for node in nodes if not node.forgotten]
    found = [node for node in nodes if str(node.id) == given] or [node for node in nodes if node.host == given]
    if not found:
        known = text.some(f"{node.id} ({node.host})" for node in shown)
        raise NotFoundError(f"There is no node {given!r:.200}. The nodes are: {known}.")
    return found


def with_drains(nodes: Sequence[Node], reasons: Mapping[str, str | None]) -> tuple[Node, ...]:
    """`reasons` has the drained hosts."""

    def marked(node: Node) -> Node:
        state = node.host in reasons, reasons.get(node.host)
        if state == (node.drained, node.drain_reason):
            return node
        return replace(node, drained=state[0], drain_reason=state[1])

    return tuple(map(marked, nodes))


def forgettable(chosen: Sequence[Node], served: Iterable[Booking], silent: Set[int]) -> list[Node]:
    """The lost ones among the chosen nodes. Raises `StateError` if there is none, or if one still has a group."""
    lost = [node for node in chosen if not node.alive]
    meant = lost or chosen
    ids = {node.id for node in meant}
    name = f"Node {meant[0].id} ({meant[0].host})"
    holders = [repr(booking.name) for booking in served if any(rank.node in ids for rank in booking.ranks or ())]
    if holders:
        raise StateError(f"{name} cannot be forgotten while groups are on it: {text.some(holders)}. Release them.")
    if not lost:
        state = "does not answer, but is still in Ray" if ids & silent else "is alive"
        raise StateError(f"{name} {state}, and only a lost node can be forgotten. Drain it, and stop it first.")
    return lost


def with_forgotten(nodes: Sequence[Node], ids: Set[int]) -> tuple[Node, ...]:
    return tuple(replace(node, forgotten=True) if node.id in ids else node for node in nodes)


def with_gpu_faults(nodes: Sequence[Node], node_id: int, faults: Mapping[str, str]) -> tuple[Node, ...]:
    """`faults` has all of that node's, by UUID."""
    gpus = tuple(replace(gpu, fault=faults.get(gpu.uuid)) for gpu in nodes[node_id].gpus)
    return (*nodes[:node_id], replace(nodes[node_id], gpus=gpus), *nodes[node_id + 1 :])
