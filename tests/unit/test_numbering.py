from hypothesis import given
from hypothesis import strategies as st

from gpumuster_core.models import Node, Topology
from gpumuster_service.scheduler.numbering import admit, lose
from gpumuster_workers.node.probe import FoundGpu
from unit.made_up import repeatable


def join(nodes, host, uuids, peers=None):
    gpus = [FoundGpu(str(i), uuid, "L4", 1, nvlink_peers=(peers or {}).get(uuid, ())) for i, uuid in enumerate(uuids)]
    return admit(nodes, Node(-1, host, "192.0.2.1", 4, 1), gpus)


def numbers(nodes):
    return [{gpu.uuid: gpu.id for gpu in node.gpus} for node in nodes]


def test_gpus_are_numbered_node_by_node_and_peers_by_their_ids():
    nodes, first = join((), "one", "ab")
    nodes, second = join(nodes, "two", "cde", peers={"c": ("e", "unseen"), "e": ("c",)})
    assert (first, second) == (0, 1)
    assert [(gpu.id, gpu.node, gpu.index, gpu.uuid, gpu.nvlink_peers) for gpu in Topology(nodes).gpus] == [
        (0, 0, 0, "a", ()),
        (1, 0, 1, "b", ()),
        (2, 1, 0, "c", (4,)),
        (3, 1, 1, "d", ()),
        (4, 1, 2, "e", (2,)),
    ]


def test_a_node_that_returns_has_its_old_numbers_whatever_its_name_and_order():
    nodes, _ = join((), "one", "ab")
    nodes, _ = join(lose(nodes, 0), "two", "c")
    nodes, returned = join(nodes, "renamed", "ba")
    assert (returned, nodes[0].alive, nodes[0].host) == (0, True, "renamed")
    assert numbers(nodes) == [{"a": 0, "b": 1}, {"c": 2}]


def test_a_node_that_returns_with_other_gpus_keeps_the_numbers_of_those_it_had():
    nodes, _ = join((), "one", "abc")
    nodes, _ = join(lose(nodes, 0), "one", "cda")
    assert numbers(nodes) == [{"b": 1}, {"c": 2, "d": 3, "a": 0}]


def test_a_node_without_gpus_is_known_by_its_host_name():
    nodes = lose(join((), "one", "")[0], 0)
    assert (join(nodes, "one", "")[1], join(nodes, "two", "")[1]) == (0, 1)


def test_a_node_that_had_no_gpus_keeps_its_number_when_it_returns_with_some():
    nodes = lose(join((), "one", "")[0], 0)
    assert (join(nodes, "one", "ab")[1], join(nodes, "two", "ab")[1]) == (0, 1)


def test_a_gpu_that_is_offered_twice_is_listed_once():
    nodes, _ = join((), "one", "aba")
    nodes, _ = join(nodes, "one", "bc")
    assert [gpu.uuid for gpu in Topology(nodes).gpus] == ["a", "b", "c"]
    assert numbers(nodes) == [{"a": 0, "b": 1}, {"c": 2}]


@repeatable
@given(st.lists(st.text("abcdefg", max_size=4) | st.integers(0, 3), max_size=12))
def test_numbers_have_no_gaps_and_never_change_while_nodes_come_and_go(events):
    nodes, before = (), []
    for event in events:
        nodes = lose(nodes, event) if isinstance(event, int) else join(nodes, "host", event)[0]
        gpus = Topology(nodes).gpus
        assert [gpu.id for gpu in gpus] == list(range(len(gpus)))
        assert [gpu.uuid for gpu in gpus][: len(before)] == before
        assert all(node.id == i and gpu.node == i for i, node in enumerate(nodes) for gpu in node.gpus)
        before = [gpu.uuid for gpu in gpus]
