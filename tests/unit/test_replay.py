"""A shared replay buffer's items, length and cursor, on real node servers."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl.data import LazyTensorStorage, RoundRobinWriter, TensorDictReplayBuffer

import gpumuster as gm
from gpumuster.torchrl import replay_buffer
from gpumuster_core.link.pool import Link
from gpumuster_core.replay import client
from gpumuster_core.rows.protocol import CountServed
from support.replay import items, numbers_of, with_priorities
from support.tables import place_on_nodes
from support.values import DTYPES, bits, random_bits

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(params=[False, True], ids=["uniform", "prioritized"])
def buffer(place, request):
    return replay_buffer(place, "replay", 10, items(0), batch_size=64, prioritized=request.param)


@given(st.integers(1, 14), st.lists(st.sampled_from(["add", "empty", 1, 2, 5, 14, 31]), max_size=8), st.booleans())
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, derandomize=True)
def test_handles_on_all_nodes_act_as_one_of_torchrls_own_buffers(place, capacity, steps, prioritized):
    handles = [
        replay_buffer(place.seen_from(node), "replay", capacity, items(0), prioritized=prioritized)
        for node in (0, 1, 2, None)
    ]
    theirs, added = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity)), 0
    try:
        for turn, step in enumerate(steps):
            ours, other = handles[turn % 4], handles[(turn + 1) % 4]
            if step == "add":
                assert ours.add(items(added)) == theirs.add(items(added))
            elif step == "empty":
                ours.empty(empty_write_count=turn % 2), theirs.empty(empty_write_count=turn % 2)
            else:
                slots = [theirs.add(item) for item in items(range(added, added + step))]
                assert ours.extend(items(range(added, added + step))).tolist() == slots
            added += 100
            assert (len(other), other.write_count) == (len(theirs), theirs.write_count)
            if len(theirs):
                assert numbers_of(other[:]) == numbers_of(theirs[:])
                batch = other.sample(20)
                assert numbers_of(batch) == theirs[batch["index"]]["number"].tolist()
    finally:
        gm.drop(handles[0])


def test_it_is_torchrls_class_and_a_sample_is_an_ordinary_tensordict(buffer):
    buffer.extend(items(range(7)))
    batch, info = buffer.sample(return_info=True)
    assert isinstance(buffer, TensorDictReplayBuffer)
    assert (type(batch), batch.batch_size, batch["next"].batch_size) == (TensorDict, (64,), (64,))
    assert numbers_of(batch) == batch["index"].tolist() == info["index"].tolist()
    assert set(batch.keys()) == set(buffer.sample().keys()) == {*items(0).keys(), *info}
    assert all(tensor.is_contiguous() for tensor in batch.values(True, True))
    assert numbers_of(torch.cat([batch, buffer.sample()]).reshape(2, 64)[0]) == numbers_of(batch)
    assert (buffer.stats()["size"], buffer.stats()["capacity"], buffer.storage.max_size) == (7, 10, 10)
    assert (3 in buffer.storage, 7 in buffer.storage) == (True, False)


def test_a_uniform_sample_follows_its_seed_and_covers_uneven_shards_evenly():
    with place_on_nodes(2, rank_nodes=(0, 1, 1, 1)) as place:
        buffer = replay_buffer(place, "replay", 100, items(0), generator=torch.Generator().manual_seed(0))
        buffer.extend(items(range(10)))
        drawn = buffer.sample(50_000)["number"]
        assert (drawn.bincount() - 5000).abs().max() < 4 * 5000**0.5
        buffer.set_rng(torch.Generator().manual_seed(0))
        assert torch.equal(buffer.sample(50_000)["number"], drawn)


def test_a_young_buffer_lies_on_all_nodes(place):
    buffer = replay_buffer(place.seen_from(None), "replay", 3000, items(0))
    buffer.extend(items(range(30)))
    before = [place._link.ask(node, CountServed()).rows for node in place._link.nodes]
    buffer[:]
    after = [place._link.ask(node, CountServed()).rows for node in place._link.nodes]
    assert (np.array(after) - before).tolist() == [1 + 10, 10, 10]  # The first also gives the length.


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("keys", [1, 50])
def test_a_sample_asks_each_node_once_and_the_first_once_more_however_many_keys_there_are(
    place, monkeypatch, keys, prioritized
):
    many = TensorDict({("level", f"key{key}"): torch.rand(30, 2) for key in range(keys)}, [30])
    buffer = replay_buffer(place.seen_from(None), "replay", 30, many[0], prioritized=prioritized)
    buffer.extend(many)
    asked, take = [], Link.take
    monkeypatch.setattr(Link, "take", lambda link, peer, *rest: asked.append(peer.number) or take(link, peer, *rest))
    buffer.sample(256)
    assert sorted(asked) == [0, 0, 1, 2]


def test_every_dtype_comes_back_bit_for_bit(place):
    batch = TensorDict({str(dtype): random_bits((6, 3), dtype) for dtype in DTYPES}, [6])
    batch["strided"], batch["nothing"] = torch.rand(2, 6, requires_grad=True).T, torch.zeros(6, 0)
    buffer = replay_buffer(place, "replay", 6, batch[0])
    buffer.extend(batch[:5]), buffer.add(batch[5])
    for key, values in batch.items():
        assert bits(buffer[:][key]) == bits(values.detach()), key


def test_items_and_their_parts_keep_batch_dimensions_of_their_own(place):
    agents = TensorDict(action=torch.rand(6, 4, 3, 2), batch_size=[6, 4, 3])
    episodes = TensorDict(agents=agents, empty=TensorDict(batch_size=[6, 4]), batch_size=[6, 4])
    buffer = replay_buffer(place, "replay", 6, episodes[0], prioritized=True)
    buffer.extend(episodes)
    batch = buffer.sample(5)
    assert (batch.shape, batch["agents"].shape, batch["empty"].shape) == ((5, 4), (5, 4, 3), (5, 4))
    assert batch["index"].shape == batch["priority_weight"].shape == episodes["index"][:5].shape == (5, 4)
    assert torch.equal(batch["agents", "action"], agents["action"][batch["index"][:, 0]])
    assert torch.equal(buffer.storage[2, 1]["agents", "action"], agents["action"][2, 1])


def test_keys_in_another_order_lazy_stacks_dictionaries_and_samples_can_be_added(buffer):
    buffer.extend(TensorDict(dict(reversed(list(items([0, 1]).items()))), [2]))
    buffer.extend(LazyStackedTensorDict(items(2), items(3)))
    buffer.add(items(4).to_dict())
    buffer.extend(items([5]).lock_())
    buffer.extend(batch := buffer.sample()[:2])
    buffer.extend(items([]))
    assert numbers_of(buffer[:]) == [0, 1, 2, 3, 4, 5, *numbers_of(batch)]
    assert batch["index"].tolist() == [6, 7]


def test_a_large_batch_goes_in_pieces(buffer, monkeypatch):
    monkeypatch.setattr(client, "_PIECE_BYTES", 200)
    assert buffer.extend(items(range(13))).tolist() == [*range(10), 0, 1, 2]
    buffer[3:] = items(range(23, 30))
    assert numbers_of(buffer[:]) == [10, 11, 12, *range(23, 30)]


INDICES = [2, -1, np.int32(0), slice(1, None, 2), slice(50), slice(0), [4, 0, -2], torch.tensor([[1], [3]]), []]


@pytest.mark.parametrize("index", [*INDICES, torch.arange(6) % 2 == 0, (3,)], ids=str)
def test_it_is_indexed_as_a_tensor_of_its_length_is(buffer, index):
    buffer.extend(items(range(10, 16)))
    assert numbers_of(buffer[index]) == torch.arange(10, 16)[index].tolist()
    buffer[index] = items(torch.arange(20, 26)[index])
    expected = torch.arange(10, 16)
    expected[index] += 10
    assert numbers_of(buffer[:]) == buffer["number"].tolist() == expected.tolist()


@pytest.mark.parametrize("index", [6, -7, [0, 9], 1.5, torch.ones(3, dtype=torch.bool)], ids=str)
def test_a_slot_without_an_item_can_be_neither_read_nor_assigned(buffer, index):
    buffer.extend(items(range(10)))
    buffer.empty()
    buffer.extend(items(range(6)))
    with pytest.raises(gm.BadIndexError):
        buffer[index]
    with pytest.raises(gm.BadIndexError):
        buffer[index] = items(50)
    assert numbers_of(buffer[:]) == list(range(6))


def test_single_keys_are_changed_in_the_shared_items_and_not_in_a_copy(buffer):
    buffer.extend(expected := items(range(4)))
    expected = expected.select(*items(0).keys())
    for target in (buffer, expected):
        target["number"] = torch.arange(4) + 7
        target.set_(("next", "done"), torch.ones(4, 1, dtype=torch.bool))
        target.set_at_("state", torch.ones(2, 5), [1, 3])
        target.update_(items(range(20, 24)).select("reward", ("next", "state")))
    assert (buffer[:].select(*expected.keys()) == expected).all()
    with pytest.raises(gm.MismatchError, match="has 'more' too"):
        buffer["more"] = torch.zeros(4)
    with pytest.raises(gm.MismatchError, match=r"shape \(4,\), but the values of 'number'"):
        buffer["number"] = torch.arange(3)


MISFITS = {
    r"lacks \('next', 'done'\)": lambda batch: batch.exclude(("next", "done")),
    "has 'more' too": lambda batch: batch.set("more", batch["number"]),
    r"'state' is \(4,\) float32 in place of \(5,\) float32": lambda batch: batch.set("state", batch["state"][..., 1:]),
    r"'number' is \(\) int32 in place of \(\) int64": lambda batch: batch.set("number", batch["number"].int()),
    "'note' is not a tensor": lambda batch: batch.set_non_tensor("note", "text"),
    "'state' is sparse": lambda batch: batch.set("state", batch["state"].to_sparse()),
}


@pytest.mark.parametrize("said", MISFITS)
def test_an_item_that_does_not_fit_is_refused_by_its_key_and_changes_nothing(buffer, said):
    buffer.extend(items([0, 1]))
    one, two = MISFITS[said](items(5)), MISFITS[said](items([5, 6]))
    for use in (lambda: buffer.add(one), lambda: buffer.extend(two), lambda: buffer.__setitem__(0, one)):
        with pytest.raises(gm.InvalidError, match=said):
            use()
    assert (numbers_of(buffer[:]), buffer.write_count, buffer.add(items(2))) == ([0, 1], 2, 2)


def test_add_and_extend_are_told_apart(buffer):
    with pytest.raises(gm.MismatchError, match=r"'number' is \(2,\) int64 in place of \(\) int64"):
        buffer.add(items([0, 1]))
    with pytest.raises(gm.InvalidError, match="For one item, use add"):
        buffer.extend(items(0))
    with pytest.raises(gm.InvalidError, match="must be a TensorDict, and not a list"):
        buffer.extend([items(0)])


def test_a_priority_is_no_key_of_a_uniform_buffers_items(place):
    with pytest.raises(gm.MismatchError, match="has 'td_error' too"):
        replay_buffer(place, "replay", 5, items(0)).add(with_priorities(items(0), 1))


@pytest.mark.parametrize("error", [gm.StateError, RuntimeError])
def test_sampling_an_empty_buffer_raises(buffer, error):
    for _ in range(2):
        with pytest.raises(error, match="empty replay buffer 'replay'"):
            buffer.sample()
        buffer.extend(items([1]))
        buffer.empty()


def test_a_sample_can_wait_for_an_item_from_another_handle(buffer):
    with pytest.raises(TimeoutError):
        buffer.sample(wait=True, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(buffer.sample, wait=True)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        copy.copy(buffer).add(items(8))
        assert set(numbers_of(waiting.result())) == {8}


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"capacity": 11}, "the capacity 10, and this call has 11"),
        ({"example": items(0, width=4)}, r"'state' is \(4,\) float32"),
        ({"prioritized": False}, "this call has prioritized=False"),
        ({"alpha": 0.5}, r"alpha=0\.7"),
    ],
)
def test_getting_a_buffer_with_other_terms_is_refused(place, changed, said):
    terms = {"capacity": 10, "example": items(0), "prioritized": True}
    replay_buffer(place, "replay", **terms).extend(items([3]))
    with pytest.raises(gm.MismatchError, match=said):
        replay_buffer(place, "replay", **terms | changed)
    assert numbers_of(replay_buffer(place, "replay", **terms, beta=1, batch_size=2).sample()) == [3, 3]


BAD_ARGUMENTS = [
    *({"place": None}, {"name": "a/b"}, {"capacity": 0}, {"capacity": 1e6}, {"example": torch.zeros(3)}),
    *({"example": TensorDict()}, {"example": {"note": "text"}}, {"batch_size": 0}, {"alpha": -1}, {"eps": 0}),
    *({"beta": float("nan")}, {"reduction": "most"}, {"generator": 7}, {"prefetch": 2}, {"transform": 3}),
    {"priority_key": 3},
]


@pytest.mark.parametrize("bad", BAD_ARGUMENTS, ids=lambda bad: next(iter(bad)))
def test_bad_arguments_are_refused_and_make_nothing(place, bad):
    with pytest.raises(gm.InvalidError):
        replay_buffer(**{"place": place, "name": "replay", "capacity": 5, "example": items(0), **bad})
    assert place.tensors() == {}


def test_the_name_of_something_else_is_refused(place):
    place.weights("policy")
    replay_buffer(place, "replay", 5, items(0))
    with pytest.raises(gm.NameTakenError, match="belongs to a set of weights, and not to a replay buffer"):
        replay_buffer(place, "policy", 5, items(0))
    with pytest.raises(gm.NameTakenError, match="belongs to a replay buffer"):
        place.weights("replay")


def test_items_and_priorities_count_against_a_nodes_memory_and_are_given_back():
    with place_on_nodes(1, variables={"GPUMUSTER_TENSOR_MEMORY": "1MiB"}) as place:
        with pytest.raises(gm.CapacityError, match="Keeping the priorities of 'replay'"):
            replay_buffer(place, "replay", 15_000, items(0), prioritized=True)
        for _ in range(3):
            gm.drop(replay_buffer(place, "replay", 10_000, items(0), prioritized=True))
        assert place.segments() == [0]


def test_processes_that_ask_at_once_get_the_same_buffer(place):
    def add(number):
        return replay_buffer(place.seen_from(number % 3), "replay", 10, items(0)).add(items(number))

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(add, range(6))) == list(range(6))
    assert list(place.tensors()) == ["replay"]


def test_the_handles_of_a_dropped_buffer_say_so(buffer):
    buffer.add(items(0))
    gm.drop(buffer)
    for use in (buffer.sample, buffer.__len__, buffer.empty, lambda: buffer.add(items(1))):
        with pytest.raises(gm.NotFoundError, match="replay buffer has been dropped"):
            use()


def test_a_pickle_is_a_handle_with_this_processs_settings(buffer):
    buffer.append_transform(torch.nn.Identity())
    other = pickle.loads(pickle.dumps(buffer))
    other.extend(items([4]))
    assert (numbers_of(buffer[:]), len(other.sample()), len(other.transform)) == ([4], 64, 1)
    with pytest.warns(UserWarning, match="no items of the replay buffer 'replay'"):
        torch.save(buffer, io.BytesIO())


def test_what_all_processes_share_cannot_be_replaced_in_one(buffer):
    with pytest.raises(gm.InvalidError, match="another writer"):
        buffer.set_writer(RoundRobinWriter())
    with pytest.raises(gm.InvalidError, match="another storage"):
        buffer.set_storage(LazyTensorStorage(10))
