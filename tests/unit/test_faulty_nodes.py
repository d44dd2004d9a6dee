"""How a node whose GPUs cannot be read shows in the topology and in refusals."""

from dataclasses import replace

import pytest

from gpumuster_core.errors import CapacityError, NotFoundError
from gpumuster_core.models import Topology
from gpumuster_service.scheduler.ledger import Ledger
from gpumuster_service.scheduler.numbering import lose
from unit.made_up import ask, cluster, gpus_of

FAULT = "NVML does not start."


def with_faults(nodes, *faulty):
    return tuple(replace(node, fault=FAULT) if node.id in faulty else node for node in nodes)


def test_the_topology_marks_faulty_nodes_and_gives_an_equal_cause_once():
    topology = Topology(with_faults(cluster(1, 0, 1, 0), 1, 2))
    lines = str(topology).splitlines()
    assert [line.split()[-1] for line in lines[1:6]] == ["free", "faulty", "free", "faulty", "-"]
    for shown in (str(topology), topology._repr_html_()):
        assert f"Nodes 1, 2 (node-b, node-c) are faulty. {FAULT}" in shown
        assert (shown.count(FAULT), shown.count("gpumuster/simulated")) == (1, 1)


def test_a_node_that_has_been_lost_is_no_longer_called_faulty():
    assert "faulty" not in str(Topology(lose(with_faults(cluster(1, 0), 1), 1)))


@pytest.mark.parametrize(("sizes", "gpus"), [((0,), 1), ((0,), "all"), ((0,), [0]), ((1, 2), 4), ((1, 2), [3])])
def test_a_refusal_for_want_of_gpus_gives_the_fault_and_does_not_suggest_simulating(sizes, gpus):
    with pytest.raises((CapacityError, NotFoundError)) as caught:
        ask(Ledger(with_faults(cluster(*sizes), 0)), "group", gpus=gpus)
    assert f"Node 0 (node-a) is faulty. {FAULT}" in str(caught.value)
    assert "--simulate 2x4" not in str(caught.value)


def test_the_readable_gpus_of_a_faulty_node_are_still_used():
    (start,) = ask(Ledger(with_faults(cluster(2), 0)), "group", gpus="all")
    assert gpus_of(start.ranks) == [(0,), (1,)]
