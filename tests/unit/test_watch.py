"""How `gpumuster topology --watch` turns the service's events into topologies."""

import json

from gpumuster._cli.cluster import topologies
from gpumuster_core import codec
from gpumuster_core.models import Gpu, Node


def node(number, **gpu):
    gpus = (Gpu(number, number, 0, f"GPU-{number}", "H100", 80 << 30, **gpu),)
    return Node(number, f"host-{number}", f"10.0.0.{number}", 8, 1 << 40, gpus)


def nodes_event(*nodes):
    return "nodes", json.loads(codec.encode(nodes))


def test_changed_nodes_and_readings_are_merged_and_only_changes_are_shown():
    held, busy = node(0, free=0.0, groups=("g",)), node(1, utilization=0.5, memory_used=7)
    events = [
        nodes_event(node(1), node(0)),
        ("groups", []),
        ("readings", [[1, 0.5, 7], [99, 0.25, 3]]),
        ("activity", ["g-1"]),
        nodes_event(held),
        nodes_event(held, busy),  # As after a reconnection.
        nodes_event(node(2)),
    ]
    assert [topology.nodes for topology in topologies(events)] == [
        (node(0), node(1)),
        (node(0), busy),
        (held, busy),
        (held, busy, node(2)),
    ]
