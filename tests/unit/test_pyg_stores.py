"""PyG's stores over tables: making, opening and dropping a graph, and the methods that PyG defines."""

import importlib
import pickle
import sys

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import TensorAttr

import gpumuster as gm
from gpumuster import pyg
from gpumuster.pyg import _layout
from gpumuster_core.rows.client import table as table_module
from support.graphs import random_edges
from support.programs import ROOT
from support.values import counting

EDGES = torch.tensor([[2, 0, 1, 2, 1], [1, 1, 1, 0, 3]])
X = counting(5, 2)


def edges_in(graph):
    return torch.stack(graph.get_edge_index(layout="coo")).tolist()


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.fixture
def graph(place):
    return pyg.GraphStore.put(place, "graph", EDGES, 5)


@pytest.fixture
def features(place):
    return pyg.FeatureStore(x=place.put("x", X), y=place.put("y", -torch.arange(5)))


def test_without_pyg_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.delitem(sys.modules, "gpumuster.pyg")
    with pytest.raises(ImportError, match="pip install torch-geometric"):
        importlib.import_module("gpumuster.pyg")


def test_the_table_has_format_version_1_which_saved_graphs_rely_on(graph):
    header = [[0x676D6772, 1, 5, 5]]
    nodes = [[0, -1, 6, 1], [1, -1, 7, 3], [2, -1, 10, 0], [3, -1, 10, 1], [4, -1, 11, 0]]
    edges = [[2, 3, 10, 0], [2, 0, 10, 0], [0, 1, 6, 1], [1, 2, 7, 3], [1, 4, 7, 3]]
    assert (graph.table[:].tolist(), graph.table.dtype) == (header + nodes + edges, torch.int32)
    assert [_layout.Layout(10, (1 << 31) - short).spec.dtype for short in (12, 11)] == ["int32", "int64"]


@pytest.mark.parametrize(("num_nodes", "num_edges"), [(0, 0), (1, 0), (9, 0), (2, 30), (40, 3), (20, 60)])
def test_a_graph_that_is_sent_and_read_in_pieces_gives_its_edges_back(place, monkeypatch, num_nodes, num_edges):
    monkeypatch.setattr(table_module, "_FILL_BYTES", 7 * 16)
    edges = random_edges(num_nodes, num_edges)
    graph = pyg.GraphStore.put(place, "graph", edges, num_nodes)
    assert (graph.num_nodes, graph.num_edges, edges_in(graph)) == (num_nodes, num_edges, edges.tolist())


def test_edges_may_come_in_any_usual_form(place):
    read_only = EDGES.numpy().copy()
    read_only.flags.writeable = False
    forms = [EDGES.int(), EDGES.T.contiguous().T, read_only, EDGES.tolist(), tuple(EDGES), EdgeIndex(EDGES)]
    for form in [*forms, (place.put("sources", EDGES[0]), place.put("targets", EDGES[1]))]:
        assert edges_in(pyg.GraphStore.put(place, "graph", form, np.int64(5), replace=True)) == EDGES.tolist()


@pytest.mark.parametrize(
    ("edges", "num_nodes", "error", "words"),
    [
        (EDGES, 3, gm.BadIndexError, "node 3, but the graph has 3 nodes"),
        (EDGES - 1, 5, gm.BadIndexError, "node -1"),
        (EDGES.float(), 5, gm.BadIndexError, "integers"),
        (EDGES.bool(), 5, gm.BadIndexError, "integers"),
        (EDGES.T, 5, gm.InvalidError, r"\(5, 2\)"),
        (EDGES.T.tolist(), 5, gm.InvalidError, "two rows"),
        ((EDGES[0], EDGES[1, :4]), 5, gm.MismatchError, "5 sources and 4 targets"),
        ({("a", "to", "b"): EDGES}, 5, gm.InvalidError, "homogeneous"),
        (None, 5, gm.InvalidError, "needs an edge_index"),
        (EDGES, None, gm.InvalidError, "num_nodes"),
        (EDGES, -1, gm.InvalidError, "num_nodes"),
        (EDGES, 1 << 45, gm.CapacityError, None),
    ],
)
def test_a_bad_graph_is_refused_and_the_old_one_stays(place, graph, edges, num_nodes, error, words):
    with pytest.raises(error, match=words):
        pyg.GraphStore.put(place, "graph", edges, num_nodes, replace=True)
    assert (list(place.tensors()), edges_in(graph)) == (["graph"], EDGES.tolist())


def test_an_interrupted_put_leaves_no_graph(place, monkeypatch):
    write = table_module.Table.write

    def write_one_piece(table, rows, values):
        if rows[0]:
            raise KeyboardInterrupt
        write(table, rows, values)

    monkeypatch.setattr(table_module.Table, "write", write_one_piece)
    with pytest.raises(KeyboardInterrupt):
        pyg.GraphStore.put(place, "graph", EDGES, 5)
    assert place.tensors() == {}


def test_a_graph_is_reopened_saved_replaced_and_dropped_as_its_table(place, graph, tmp_path):
    graph.table.save(tmp_path)
    for same in (pyg.GraphStore(place.tensor("graph")), pickle.loads(pickle.dumps(graph))):
        assert (same.num_nodes, edges_in(same)) == (5, EDGES.tolist())
    with pytest.raises(gm.NameTakenError):
        pyg.GraphStore.put(place, "graph", EDGES, 5)
    new = pyg.GraphStore.put(place, "graph", EDGES.flip(0), 4, replace=True)
    assert edges_in(new) == EDGES.flip(0).tolist()
    with pytest.raises(gm.NotFoundError):
        graph.coo()
    gm.drop(new.table)
    assert place.tensors() == {}
    assert edges_in(pyg.GraphStore(place.load("loaded", tmp_path))) == EDGES.tolist()


def test_only_a_graphs_table_opens_as_a_graph(place, graph):
    rows = graph.table[:]
    for other in (rows[:0], rows[:-1], rows[1:], rows[:, :3], rows.double(), rows[:, 0]):
        with pytest.raises(gm.InvalidError, match="does not hold a graph"):
            pyg.GraphStore(place.put("other", other, replace=True))
    with pytest.raises(gm.InvalidError, match=r"GraphStore\.put"):
        pyg.GraphStore(EDGES)
    graph.table[0, 1] = 2
    with pytest.raises(gm.VersionError, match="version 2"):
        pyg.GraphStore(graph.table)


def test_the_edges_come_in_every_layout(graph):
    (attr,) = graph.get_all_edge_attrs()
    assert (attr.edge_type, attr.layout.value, attr.size) == (None, "coo", (5, 5))
    assert lists(graph[attr]) == lists(graph.coo()[:2]) == EDGES.tolist()
    assert lists(graph.csr()) == [[0, 1, 3, 5, 5, 5], [1, 1, 3, 1, 0], [1, 2, 4, 0, 3]]
    assert lists(graph.csc()) == [[2, 2, 0, 1, 1], [0, 1, 4, 4, 5, 5], [3, 0, 1, 2, 4]]
    assert lists(graph[None, "csr"]) == lists(graph.csr()[:2])
    assert lists(graph[None, "csc"]) == lists(graph.csc()[:2])
    assert lists(graph.get_edge_index(is_sorted=True)) == [[2, 2, 0, 1, 1], [0, 1, 1, 1, 3]]


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_put_edge_index_replaces_the_graph_from_any_layout(place, graph, layout):
    rows, columns, order = getattr(graph, layout)()
    with pytest.raises(gm.InvalidError, match="pointers"):
        graph.put_edge_index((rows.flip(0), columns.flip(0)), layout=layout)
    assert graph.put_edge_index((rows, columns), layout=layout)
    assert edges_in(graph) == edges_in(pyg.GraphStore(place.tensor("graph"))) == EDGES[:, order].tolist()


def test_a_removed_graph_can_be_put_again_but_never_over_another_tensor(place, graph):
    assert [graph.remove_edge_index(None, layout) for layout in ("csr", "coo", "coo")] == [False, True, False]
    assert (graph.get_all_edge_attrs(), place.tensors()) == ([], {})
    with pytest.raises(KeyError):
        graph.get_edge_index(None, "coo")
    other = place.zeros("graph", 1)
    with pytest.raises(gm.NameTakenError):
        graph[None, "coo"] = EDGES
    gm.drop(other)
    graph[None, "coo", False, (9, 9)] = EDGES + 5
    assert (graph.num_nodes, edges_in(graph)) == (9, (EDGES + 5).tolist())


def test_what_the_stores_do_not_support_is_refused_by_name(place, graph, features):
    cites = ("paper", "cites", "paper")
    for words, attempt in [
        ("edge_type .* homogeneous", lambda: graph.get_edge_index(cites, "coo")),
        ("edge_type .* homogeneous", lambda: graph.put_edge_index(EDGES, cites, "coo")),
        ("edge_type .* homogeneous", lambda: graph.remove_edge_index(cites, "coo")),
        ("edge_types .* homogeneous", lambda: graph.csc([cites])),
        ("size .* homogeneous", lambda: graph.put_edge_index(EDGES, size=(5, 6))),
        ("size is", lambda: graph.get_edge_index(size=(6, 6))),
        ("store=True", lambda: graph.csr(store=True)),
        ("place must be", lambda: pyg.GraphStore.put("group", "graph", EDGES, 5)),
        ("group_name .* homogeneous", lambda: features.get_tensor("paper", "x", None)),
        ("group_name .* homogeneous", lambda: features.put_tensor(X, "paper", "x", None)),
        ("'x' .* homogeneous", lambda: pyg.FeatureStore(x={"paper": X})),
        ("'x' must be a sharded tensor", lambda: pyg.FeatureStore(x=X)),
        ("'z' must be a sharded tensor", lambda: features.put_tensor(X, None, "z", None)),
        ("'n_id' cannot name", lambda: pyg.FeatureStore(n_id=place.tensor("y"))),
        ("index must be None", lambda: features.remove_tensor(None, "x", 0)),
    ]:
        with pytest.raises(gm.InvalidError, match=words):
            attempt()


@pytest.mark.parametrize("index", [None, 3, slice(1, 4), torch.tensor([4, 0, 4]), np.array([2, 1]), X[:, 0] > 3])
def test_features_are_read_with_any_of_pygs_indices(features, index):
    expected = X if index is None else X[index]
    copy = pickle.loads(pickle.dumps(features))
    for found in (features.get_tensor(attr_name="x", index=index), copy[None, "x", index], features.view().x[index]):
        assert torch.equal(found, expected)
    assert features.get_tensor_size(None, "x", index) == expected.shape


def test_several_features_are_read_at_once_and_one_that_is_missing_is_none(features):
    attrs = features.get_all_tensor_attrs()
    for attr in attrs:
        attr.index = np.array([3, 1])
    x, y, z = features.multi_get_tensor([*attrs, TensorAttr(None, "z", None)], convert_type=True)
    assert (type(x), x.tolist(), y.tolist(), z) == (np.ndarray, X[[3, 1]].tolist(), [-3, -1], None)
    assert not any(attr.is_set("index") for attr in features.get_all_tensor_attrs())
    assert features[None, "z", 0] is features.get_tensor_size(attr_name="z") is None


def test_a_write_reaches_the_table_and_one_that_is_refused_changes_nothing(place, features):
    assert features.put_tensor(X + 10, None, "x", None)
    assert features.update_tensor(-X[:2].numpy(), None, "x", torch.tensor([4, 0]))
    for error, rows, name, index in [
        (gm.BadIndexError, X[:2], "x", torch.tensor([1, 5])),
        (gm.MismatchError, X[:1], "x", None),
        (gm.NotFoundError, X[:1], "z", 0),
    ]:
        with pytest.raises(error):
            features.update_tensor(rows, None, name, index)
    assert place.tensor("x")[:].tolist() == features[None, "x", None].tolist()
    assert place.tensor("x")[:, 1].tolist() == [-3, 13, 15, 17, -1]


def test_adding_and_removing_a_feature_leaves_the_tables_alone(place, features):
    features[None, "z", None] = place.tensor("y")
    features[None, "y", None] = place.tensor("x")
    del features[None, "x"]
    assert not features.remove_tensor(None, "x", None)
    assert repr(features) == "FeatureStore(y=[5, 2], z=[5])"
    assert lists(table[:] for table in place.tensors().values()) == [X.tolist(), [0, -1, -2, -3, -4]]


def test_the_stored_sample_opens(place):
    graph = pyg.GraphStore(place.load("sample", ROOT / "tests" / "samples" / "graph-v1"))
    assert graph.num_nodes == 4
    assert torch.stack(graph.coo()[:2]).tolist() == [[1, 2, 0, 2], [0, 1, 1, 2]]
    loader = pyg.NeighborLoader((pyg.FeatureStore(), graph), [-1, -1], [0])
    assert next(iter(loader)).e_id.tolist() == [0, 1, 2]
