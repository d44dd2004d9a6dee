"""The modules of gm.nn, on real node servers."""

import io
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gpumuster as gm
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.rows.training.sparse import Repeats

WEIGHTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[11, 0, 5], [5, 5, 11]])


@pytest.fixture
def table(place):
    return place.put("words", WEIGHTS)


@pytest.fixture
def embedding(table):
    return gm.nn.Embedding(table)


def rows_served(place):
    """By the nodes that are not this process's own. They have rows 4 to 11."""
    return sum(place._link.ask(node, CountServed()).rows for node in place._link.nodes[1:])


def test_each_distinct_row_is_gathered_once(place, embedding):
    before = rows_served(place)
    assert torch.equal(embedding(IDS), WEIGHTS[IDS])
    assert rows_served(place) - before == 2


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 5, 7])
def test_bags_and_their_gradients_are_torchs(table, mode, padding_idx):
    torchs = torch.nn.EmbeddingBag.from_pretrained(WEIGHTS.clone(), False, mode=mode, padding_idx=padding_idx)
    bag, results = gm.nn.EmbeddingBag(table, mode=mode, padding_idx=padding_idx), []
    for module in (bag, torchs):
        shares = torch.linspace(1, 2, 6, requires_grad=True)
        found = module(IDS.flatten(), torch.tensor([0, 2, 2, 5]), shares if mode == "sum" else None)
        found.square().sum().backward()
        results.append((found, shares.grad))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(bag.grad.to_dense(), torchs.weight.grad)


def test_gradients_of_repeated_half_rows_are_summed_in_float32(place):
    embedding = gm.nn.Embedding(place.put("half", WEIGHTS.bfloat16()))
    found = embedding(torch.zeros(1001, dtype=torch.int64))
    found.sum().backward()
    assert found.dtype == torch.bfloat16
    assert embedding.grad.values().tolist() == [[1001] * 3]


def test_the_result_and_the_input_may_be_changed_and_backward_may_run_twice(embedding):
    ids = IDS.clone()
    loss = embedding(ids).mul_(2).sum()
    ids.zero_()
    loss.backward(retain_graph=True)
    loss.backward()
    assert embedding.grad.to_dense()[:, 0].tolist() == (4 * IDS.flatten().bincount()).tolist()


def test_a_result_without_a_gradient_may_be_changed_by_one_that_has_one(embedding):
    with torch.no_grad():
        found = embedding(IDS)
    positions = torch.zeros(3, requires_grad=True)
    found.add_(positions).sum().backward()
    assert positions.grad.tolist() == [6] * 3


def test_no_gradient_is_collected_unless_it_is_wanted(table, embedding):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not embedding(IDS).requires_grad
    assert not gm.nn.Embedding(table, freeze=True)(IDS).requires_grad
    found = embedding(IDS)
    torch.autograd.grad(found.square().sum(), found)
    assert embedding.grad is None
    assert not embedding.requires_grad_(False)(IDS).requires_grad
    assert list(embedding.parameters()) == []


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, backend="aot_eager"),
        lambda model: partial(checkpoint, model, use_reentrant=False),
    ],
    ids=["compiled", "checkpointed"],
)
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_wrapped_model_trains_as_with_torchs_module(table, wrap, kind):
    module, head = getattr(gm.nn, kind)(table), torch.nn.Linear(3, 2)
    torchs = getattr(torch.nn, kind).from_pretrained(WEIGHTS.clone(), freeze=False)
    for model, optimizer in (
        (wrap(torch.nn.Sequential(module, head, torch.nn.Tanh())), gm.optim.SGD([module], lr=0.5)),
        (torch.nn.Sequential(torchs, head, torch.nn.Tanh()), torch.optim.SGD(torchs.parameters(), lr=0.5)),
    ):
        for ids in (IDS, IDS // 2, IDS[:1]):
            model(ids).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(table[:], torchs.weight)


@pytest.mark.parametrize("ids", [torch.tensor([0, 12]), torch.tensor([3, -1]), torch.ones(2), IDS > 0, [1, 2]], ids=str)
@pytest.mark.parametrize("kind", [gm.nn.Embedding, gm.nn.EmbeddingBag])
def test_a_bad_row_raises_in_the_lookup(table, kind, ids):
    for look_up in (kind(table), kind(table).prefetch):
        with pytest.raises(gm.BadIndexError, match="embedding"):
            look_up(ids)


@pytest.mark.parametrize(
    "arguments",
    [{"max_norm": 1}, {"norm_type": 1}, {"scale_grad_by_freq": True}, {"sparse": False}, {"padding_idx": 12}],
    ids=str,
)
@pytest.mark.parametrize("kind", [gm.nn.Embedding, gm.nn.EmbeddingBag])
def test_an_argument_that_is_not_supported_is_refused_by_name(table, kind, arguments):
    with pytest.raises(gm.InvalidError, match=f"^{next(iter(arguments))}"):
        kind(table, **arguments)


def test_only_a_matrix_of_floats_is_taken(place, table):
    for wrong in (WEIGHTS, 12, place.zeros("flat", 3), place.zeros("integers", (3, 3), torch.int64)):
        with pytest.raises(gm.InvalidError, match="An embedding"):
            gm.nn.Embedding(wrong)
    with pytest.raises(gm.InvalidError, match="mode"):
        gm.nn.EmbeddingBag(table, "median")


def test_asking_for_the_weight_points_to_the_table(embedding):
    with pytest.raises(AttributeError, match="`table`"):
        embedding.weight.detach()
    embedding.register_buffer("weight", WEIGHTS)
    assert embedding.weight is WEIGHTS


def test_a_state_dict_holds_no_rows_and_says_so(table, embedding):
    model, optimizer = torch.nn.Sequential(embedding, torch.nn.Linear(3, 1)), gm.optim.Adagrad([embedding], lr=0.3)
    with pytest.warns(UserWarning, match=r"no rows of the table 'words'.*optimizer\.save") as caught:
        state = model.state_dict()
    assert caught[0].filename == __file__
    assert list(state) == ["1.weight", "1.bias"]
    with pytest.warns(UserWarning, match=r"optimizer\.load"):
        model.load_state_dict(state)
    with pytest.warns(UserWarning, match=r"table\[:\] ="), pytest.raises(RuntimeError, match=r"0\.weight"):
        model.load_state_dict(state | {"0.weight": WEIGHTS})
    with pytest.warns(UserWarning, match="no rows"):
        torch.save(model, io.BytesIO())
    with pytest.warns(UserWarning, match=r"optimizer\.save"):
        settings = optimizer.state_dict()
    other = gm.optim.Adagrad([embedding])
    other.load_state_dict(settings)
    embedding(IDS).sum().backward()
    other.step()
    torch.testing.assert_close(table[IDS], WEIGHTS[IDS] - 0.3)
    with pytest.raises(gm.InvalidError, match="state_tables"):
        other.load_state_dict(torch.optim.Adagrad([WEIGHTS]).state_dict())


def await_prefetches(embedding):
    for ahead in embedding._lookups._ahead:
        ahead.rows.result(30)


def test_prefetched_rows_are_used_once_and_only_for_their_own_batch(place, table, embedding):
    ids = IDS.clone()
    embedding.prefetch(ids)
    await_prefetches(embedding)
    table[:] = 0
    assert not embedding(ids.fill_(1)).any()
    assert not pickle.loads(pickle.dumps(embedding))(IDS).any()
    before, found = rows_served(place), embedding(IDS)
    assert torch.equal(found, WEIGHTS[IDS])
    assert rows_served(place) == before
    found.sum().backward()
    assert embedding.grad.indices().tolist() == [[0, 5, 11]]
    assert not embedding(IDS).any()


@pytest.mark.parametrize(("steps", "seen"), [(1, 0), (2, 2)])
def test_prefetched_rows_miss_one_step_at_most(embedding, steps, seen):
    optimizer = gm.optim.SGD([embedding], lr=1)
    embedding.prefetch(torch.tensor([3, 3]))
    await_prefetches(embedding)
    for _ in range(steps):
        embedding(torch.tensor([3])).sum().backward()
        optimizer.step()
    torch.testing.assert_close(embedding(torch.tensor([3, 3]))[0], WEIGHTS[3] - seen)


def test_ids_that_another_thread_changes_during_a_lookup_count_as_they_were(embedding):
    ids, find_repeats = torch.tensor([5, 5]), Repeats.of
    with mock.patch.object(Repeats, "of", lambda numbers: (find_repeats(numbers), ids[0].fill_(9))[0]):
        found = embedding(ids)
    assert (ids.tolist(), found.tolist()) == ([9, 5], WEIGHTS[[5, 5]].tolist())
