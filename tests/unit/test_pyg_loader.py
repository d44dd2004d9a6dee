"""`pyg.NeighborLoader` on generated graphs: its edges are real, its choices uniform, and its gathers few."""

import math
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler.base import SubgraphType

import gpumuster as gm
from gpumuster import pyg
from gpumuster.pyg._choosing import choose
from gpumuster_core.rows.client.table import Table
from support.graphs import check_batch, random_edges, stores

NODES = 30
EDGES = random_edges(NODES, 150)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def data(place):
    return stores(place, EDGES, NODES)


def star(degree):
    """Edge i leads from node i + 1 to node 0."""
    return torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.int64)])


def edges_by_batch(loader):
    return [tuple(batch.e_id.tolist()) for batch in loader]


@pytest.mark.parametrize(("num_nodes", "num_edges"), [(1, 0), (6, 0), (2, 9), (40, 25), (8, 60), (30, 200)])
def test_every_sampled_edge_is_real_and_every_node_gets_its_share(place, num_nodes, num_edges):
    chance = random.Random(num_edges)
    edges = random_edges(num_nodes, num_edges)
    data = stores(place, edges, num_nodes)
    for _ in range(25):
        counts = chance.choices([-1, 0, 1, 2, 3, 7], k=chance.randrange(4))
        options = {"replace": chance.random() < 0.4, "disjoint": chance.random() < 0.4}
        seeds = chance.choices(range(num_nodes), k=5)
        batches = pyg.NeighborLoader(data, counts, seeds, batch_size=3, **options)
        for batch, own in zip(batches, (seeds[:3], seeds[3:]), strict=True):
            check_batch(batch, edges, num_nodes, own, counts, **options)


def test_a_table_of_64_bit_integers_gives_the_same_kind_of_batch(place, data):
    wide = pyg.GraphStore(place.put("wide", data[1].table, dtype=torch.int64))
    check_batch(pyg.NeighborLoader((data[0], wide), [2, 2])([3, 0]), EDGES, NODES, [3, 0], [2, 2])


@pytest.mark.parametrize(("count", "replace"), [(1, False), (2, False), (3, False), (4, False), (2, True)])
def test_every_choice_of_neighbours_is_as_likely_as_any_other(place, count, replace):
    degrees, draws = [5, 6, 9], 5000
    edges = torch.cat([star(degree) + torch.tensor([[2], [hub]]) for hub, degree in enumerate(degrees)], 1)
    data = pyg.FeatureStore(), pyg.GraphStore.put(place, "stars", edges, 12)
    (batch,) = pyg.NeighborLoader(data, [count], [0, 1, 2] * draws, batch_size=3 * draws, replace=replace)
    for hub, degree in enumerate(degrees):
        choices = batch.e_id.view(draws, 3, count)[:, hub].tolist()
        seen = Counter(map(tuple if replace else frozenset, choices))
        possible = degree**count if replace else math.comb(degree, count)
        assert len(seen) == possible
        chi_squared = sum((times - draws / possible) ** 2 for times in seen.values()) * possible / draws
        assert chi_squared < possible + 5 * math.sqrt(2 * possible)


def test_choosing_takes_no_memory_for_edges_that_are_not_chosen():
    generator = np.random.default_rng(0)
    owners, positions = choose(np.array([1 << 50, 0, 2]), 1000, False, generator)
    assert np.bincount(owners).tolist() == [1000, 0, 2]
    assert len(set(positions.tolist())) == 1002
    assert 0.45 < positions.mean() / (1 << 50) < 0.55
    assert choose(np.array([2]), 1 << 70, False, generator)[1].tolist() == [0, 1]


def test_a_batch_takes_one_gather_for_each_hop_and_one_round_for_its_features(place, monkeypatch):
    near, far = torch.arange(1, 10_001).view(2, -1)
    edges = torch.cat([star(5000), torch.stack([far, near]), torch.stack([far * 0, far]).repeat(1, 3)], 1)
    loader = pyg.NeighborLoader(stores(place, edges, 10_001), [10, -1, 2], [0])
    gather, asked, all_features = Table.gather, [], threading.Barrier(3, timeout=30)

    def noting(table, rows, out=None):
        asked.append((table.entry.name, rows.size))
        if table.entry.name != "graph":
            all_features.wait()
        return gather(table, rows, out)

    monkeypatch.setattr(Table, "gather", noting)
    (batch,) = loader
    assert asked[:3] == [("graph", 10), ("graph", 10), ("graph", 20)]
    assert sorted(asked[3:]) == [("edge_attr", 40), ("x", 21), ("y", 21)]
    assert batch.num_sampled_nodes == [1, 10, 10, 0]


def test_with_all_neighbours_a_model_gives_what_it_does_on_the_whole_graph_also_when_trimmed(place, data):
    x, model = torch.randn(NODES, 4), GraphSAGE(4, 8, num_layers=3)
    whole = model(x, EDGES)
    for batch in pyg.NeighborLoader((pyg.FeatureStore(x=place.put("floats", x)), data[1]), [-1] * 3, batch_size=4):
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        for scores in (model(batch.x, batch.edge_index), model(batch.x, batch.edge_index, **hops)):
            torch.testing.assert_close(scores[: batch.batch_size], whole[batch.input_id])


def test_seeds_may_be_all_nodes_numbers_or_a_mask_and_input_id_says_where_they_were(place, data):
    def seeds_and_places(input_nodes):
        batches = list(pyg.NeighborLoader(data, [1], input_nodes, batch_size=2))
        return [(int(b.n_id[i]), int(b.input_id[i])) for b in batches for i in range(b.batch_size)]

    ids = torch.tensor([29, 4, 4])
    mask = torch.isin(torch.arange(NODES), ids)
    assert seeds_and_places(None) == [(node, node) for node in range(NODES)]
    for given in (ids, ids.int(), ids.numpy(), ids.tolist(), place.put("ids", ids)):
        assert seeds_and_places(given) == [(29, 0), (4, 1), (4, 2)]
    for given in (mask, mask.numpy(), place.put("mask", mask)):
        assert seeds_and_places(given) == [(4, 4), (29, 29)]
    for given in ([], mask & False, place.put("none", ids[:0])):
        assert seeds_and_places(given) == []


def test_shuffling_and_samplers_order_the_seeds(data):
    def order(**options):
        loader = pyg.NeighborLoader(data, [2], torch.arange(10, 30), batch_size=8, **options)
        batches = list(loader)
        for batch in batches:
            check_batch(batch, EDGES, NODES, (batch.input_id + 10).tolist(), [2])
        return torch.cat([batch.input_id for batch in batches]).tolist()

    shuffled = order(shuffle=True)
    assert shuffled != sorted(shuffled) == list(range(20))
    assert order(drop_last=True) == list(range(16))
    assert order(sampler=DistributedSampler(range(20), 2, 1, shuffle=False)) == list(range(1, 20, 2))


def test_bidirectional_adds_the_reverse_of_each_edge(data):
    def pairs(seed, subgraph_type):
        torch.manual_seed(1)
        (batch,) = pyg.NeighborLoader(data, [3, 3], [seed], subgraph_type=subgraph_type)
        assert torch.equal(batch.n_id[batch.edge_index].sort(0).values, EDGES[:, batch.e_id].sort(0).values)
        return set(zip(*batch.edge_index.tolist(), strict=True))

    one_way = pairs(0, "directional")
    assert one_way < pairs(0, SubgraphType.bidirectional) == one_way | {pair[::-1] for pair in one_way}
    assert pairs(NODES - 1, "bidirectional") == set()


@pytest.mark.parametrize("filter_per_worker", [True, False])
def test_transforms_see_the_sample_and_then_the_batch(data, filter_per_worker):
    def without_edges(sample):
        sample.row = sample.col = sample.edge = sample.edge[:0]
        return sample

    options = {"transform_sampler_output": without_edges, "transform": lambda batch: (batch.num_edges, int(batch.y[0]))}
    loader = pyg.NeighborLoader(data, [2], [3, 5], filter_per_worker=filter_per_worker, **options)
    assert list(loader) == [(0, -3), (0, -5)]


def test_a_seed_repeats_the_samples_and_they_differ_between_epochs_and_workers(place):
    data = stores(place, star(1000), 1001)

    def two_epochs(**options):
        torch.manual_seed(7)
        loader = pyg.NeighborLoader(data, [5], [0] * 4, **options)
        samples = edges_by_batch(loader) + edges_by_batch(loader)
        loader._iterator = None  # Persistent workers that are left to the garbage collector take seconds to end.
        assert len(set(samples)) == 8
        return samples

    assert two_epochs() == two_epochs()
    assert two_epochs(num_workers=2) == two_epochs(num_workers=2, filter_per_worker=False)
    lasting = {"num_workers": 1, "persistent_workers": True}
    assert two_epochs(multiprocessing_context="fork", **lasting) == two_epochs(
        multiprocessing_context="spawn", **lasting
    )


def test_a_copy_that_is_made_from_the_attributes_as_lightning_does_samples_alike(data):
    loader = pyg.NeighborLoader(data, [4], torch.arange(NODES) > 26, replace=True, disjoint=True, batch_size=3)
    names = ["data", "num_neighbors", "input_nodes", "replace", "disjoint", "batch_size", "dataset", "collate_fn"]
    (batch,) = pyg.NeighborLoader(**{name: getattr(loader, name) for name in names})
    check_batch(batch, EDGES, NODES, batch.input_id.tolist(), [4], replace=True, disjoint=True)


def test_a_loader_whose_graph_was_replaced_says_so(place, data):
    loader = pyg.NeighborLoader(data, [2])
    pyg.GraphStore.put(place, "graph", EDGES.flip(0), NODES, replace=True)
    with pytest.raises(gm.NotFoundError):
        next(iter(loader))


def test_bad_and_unsupported_arguments_are_refused_by_name_when_the_loader_is_made(place, data):
    features, graph = data
    short = place.zeros("short", NODES - 1)
    for name, value, error, words in [
        ("input_nodes", [0, NODES], gm.BadIndexError, "input_nodes holds the node 30"),
        ("input_nodes", [-1], gm.BadIndexError, "input_nodes holds the node -1"),
        ("input_nodes", [0.5], gm.BadIndexError, "input_nodes must hold integers"),
        ("input_nodes", [[0]], gm.InvalidError, "input_nodes must have one dimension"),
        ("input_nodes", [True], gm.MismatchError, "input_nodes is a mask of 1"),
        ("input_nodes", "paper", gm.InvalidError, "input_nodes .* homogeneous"),
        ("input_nodes", ("paper", None), gm.InvalidError, "input_nodes .* homogeneous"),
        ("num_neighbors", {("a", "to", "b"): [1]}, gm.InvalidError, "num_neighbors .* homogeneous"),
        ("num_neighbors", 10, gm.InvalidError, "num_neighbors must have a number for each hop"),
        ("num_neighbors", [1, -2], gm.InvalidError, r"num_neighbors\[1\]"),
        ("num_neighbors", [1.5], gm.InvalidError, r"num_neighbors\[0\]"),
        ("data", HeteroData(), gm.InvalidError, "data .* homogeneous"),
        ("data", Data(), gm.InvalidError, "data must be"),
        ("data", (graph, features), gm.InvalidError, "data must be"),
        ("data", (pyg.FeatureStore(x=short), graph), gm.MismatchError, "'x' has 29 rows.* 30 nodes"),
        ("data", (pyg.FeatureStore(edge_weight=short), graph), gm.MismatchError, "'edge_weight' .* 150 edges"),
        ("subgraph_type", "induced", gm.InvalidError, "subgraph_type='induced'"),
        ("input_time", torch.arange(NODES), gm.InvalidError, "input_time"),
        ("time_attr", "y", gm.InvalidError, "time_attr"),
        ("temporal_strategy", "last", gm.InvalidError, "temporal_strategy"),
        ("weight_attr", "edge_attr", gm.InvalidError, "weight_attr"),
        ("directed", False, gm.InvalidError, "directed"),
        ("collate_fn", list, gm.InvalidError, "collate_fn"),
        ("misspelt", 1, TypeError, "misspelt"),
    ]:
        with pytest.raises(error, match=words):
            pyg.NeighborLoader(**{"data": data, "num_neighbors": [1], name: value})
    assert len(pyg.NeighborLoader(data, [1], time_attr=None, is_sorted=False, directed=True)) == NODES
