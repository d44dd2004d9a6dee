"""One distribution over all of a buffer's shards, with TorchRL's importance weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data.replay_buffers.scheduler import LinearScheduler

import gpumuster as gm
from gpumuster.torchrl import replay_buffer
from gpumuster_core.replay.priorities import SumTree, depth_for
from support.replay import items, numbers_of, priorities_of, with_priorities
from support.tables import place_on_nodes

pytestmark = pytest.mark.timeout(60)

DRAWS = 200_000


def prioritized(place, capacity=4, **options):
    generator = torch.Generator().manual_seed(0)
    return replay_buffer(place, "replay", capacity, items(0), prioritized=True, generator=generator, **options)


def assert_follows(drawn, masses):
    """By Pearson's test, which a right sampler fails once in a million."""
    drawn, masses = drawn.numpy(), torch.as_tensor(masses).numpy()
    drawn, masses = masses.nonzero()[0].searchsorted(drawn), masses[masses > 0]
    expected = len(drawn) * masses / masses.sum()
    statistic = ((np.bincount(drawn, minlength=len(expected)) - expected) ** 2 / expected).sum()
    freedom = len(expected) - 1
    assert statistic < freedom + 7.5 * freedom**0.5 + 28


@pytest.mark.parametrize("capacity", [23, 20_000, 200_000], ids=["one level", "two levels", "three levels"])
def test_samples_follow_the_priorities_across_uneven_shards(capacity):
    with place_on_nodes(3, rank_nodes=(0, 1, 1, 1, 2)) as place:
        buffer, count = prioritized(place.seen_from(2), capacity, alpha=0.6, beta=0.4, eps=0.01), capacity - 2
        slots = torch.arange(count)
        priorities = (1 + slots % 7) * torch.where(slots % 5 == 4, 50.0, 1) * (1 + 9 * slots / count)  # Most on node 2.
        buffer.extend(with_priorities(items(slots), priorities))
        masses = (priorities.double() + 0.01) ** 0.6
        batch = buffer.sample(DRAWS)
        for bins in (slots % 35, slots * 20 // count):
            assert_follows(bins[batch["number"]], bins.bincount(masses))
        # The weight of the paper, (N * P) ** -beta, over its greatest value in the buffer.
        weights = (count * masses / masses.sum()) ** -0.4
        torch.testing.assert_close(batch["priority_weight"], (weights / weights.max()).float()[batch["number"]])


@given(st.sampled_from([1, 5, 8192, 8193, 140_000]), st.integers(0, 99))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_a_tree_draws_only_leaves_that_have_a_mass_whatever_was_there_before(size, seed):
    dice, tree, masses = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    some = dice.integers(size, size=12)
    for _ in range(6):
        leaves = dice.choice(some, 8)
        masses[leaves] = new = dice.choice([0, 0, 1e-150, 1, 3, 1e150], 8)
        tree.set(leaves, new)
        if masses.any():
            uniforms = dice.choice([0, 0.3, 0.5, np.nextafter(1, 0)], (depth_for(size), 100))
            drawn, multiples = tree.draw(uniforms)
            assert masses[drawn].all()
            assert multiples.tolist() == (masses[drawn] / masses[masses > 0].min()).tolist()


def test_an_item_without_a_priority_gets_the_highest_so_far(place):
    buffer = prioritized(place, 5)
    buffer.add(items(0))
    buffer.extend(with_priorities(items([1, 2]), [6, 0.5]))
    buffer.update_priority(1, 2)
    prioritized(place.seen_from(1), 5).add(items(3))
    buffer.extend(with_priorities(items([4]), [3]), update_priority=False)
    assert (priorities_of(buffer), buffer.sampler.default_priority) == ([1, 2, 0.5, 6, 6], 6)
    buffer.empty()
    buffer.add(items(5))
    assert priorities_of(buffer) == [1]
    assert set(numbers_of(buffer.sample(100))) == {5}


def test_an_update_from_one_handle_changes_the_samples_of_all(place):
    learner, other = prioritized(place, alpha=1), prioritized(place.seen_from(2), alpha=1)
    learner.extend(items(range(4)))
    batch = learner.sample(100)
    learner.update_tensordict_priority(batch.set("td_error", 1.0 + batch["number"].float().requires_grad_()))
    assert_follows(other.sample(DRAWS)["number"], [1, 2, 3, 4])


@pytest.mark.parametrize("overwrite", ["extend", "a whole lap", "assign", "empty", "load"])
@pytest.mark.parametrize("source", ["sample", "extend", "index"])
def test_a_late_update_never_lands_on_a_newer_item(place, overwrite, source):
    buffer, other = prioritized(place), prioritized(place.seen_from(1))
    buffer.extend(added := items(range(4)))
    late = {"sample": buffer.sample(100), "extend": added, "index": buffer[:]}[source]
    if overwrite == "assign":
        other[:2] = items([4, 5])
    elif overwrite == "load":
        other.load_state_dict(other.state_dict())
    else:
        other.empty() if overwrite == "empty" else None
        other.extend(items(range(4, 10 if overwrite == "a whole lap" else 6)))
    buffer.update_tensordict_priority(with_priorities(late, [0.25] * len(late)))
    expected = {"a whole lap": [1] * 4, "load": [1] * 4, "empty": [1] * 2}.get(overwrite, [1, 1, 0.25, 0.25])
    assert priorities_of(buffer) == expected


def test_an_update_by_slot_is_for_the_item_that_is_there_now(place):
    buffer = prioritized(place)
    buffer.extend(items(range(6)))
    buffer.update_priority(torch.tensor([0, -1, 3, 0]), [5, 9, 0.1, 7])
    buffer.update_tensordict_priority(with_priorities(buffer[1].select("index"), 2))
    assert priorities_of(buffer) == [7, 2, 1, 0.1]
    with pytest.raises(gm.BadIndexError, match="Index 4"):
        buffer.update_priority([0, 4], 1)
    with pytest.raises(gm.MismatchError, match="does not fit 2 items"):
        buffer.update_priority([0, 1], [1, 2, 3])
    with pytest.raises(gm.InvalidError, match="no 'index'"):
        buffer.update_tensordict_priority(with_priorities(items([0]), [1]))
    assert priorities_of(buffer) == [7, 2, 1, 0.1]


@pytest.mark.parametrize(("reduction", "expected"), [("max", 6), ("min", 1), ("mean", 3), ("median", 2), ("sum", 9)])
def test_several_values_for_one_item_are_reduced(place, reduction, expected):
    episodes = items([[0, 1, 2], [3, 4, 5]])
    buffer = replay_buffer(place, "replay", 2, episodes[0], prioritized=True, reduction=reduction)
    buffer.extend(with_priorities(episodes, [[1, 2, 6], [0, 0, 0]]))
    assert priorities_of(buffer) == [expected, 0]
    buffer.update_tensordict_priority(with_priorities(buffer[1], [2, 6, 1]))
    assert priorities_of(buffer) == [expected, expected]


@pytest.mark.parametrize("reduction", ["max", "sum"])
@pytest.mark.parametrize("change", ["cropped", "one step", "transposed", "regrouped"])
def test_priorities_reach_their_items_in_a_batch_whose_steps_were_cut_or_moved(place, change, reduction):
    episodes = items(torch.arange(32).view(4, 8))
    buffer = replay_buffer(place, "replay", 4, episodes[0], prioritized=True, reduction=reduction)
    buffer.extend(episodes)
    batch = buffer[[2, 0, 3, 1]]
    changed = {"cropped": batch[:, :3], "one step": batch[:, 0], "transposed": batch.transpose(0, 1)}
    batch = changed.get(change, batch.reshape(2, 2, 8))
    buffer.update_tensordict_priority(with_priorities(batch, 10 + batch["number"] // 8))
    steps = batch.numel() // 4 if reduction == "sum" else 1
    assert priorities_of(buffer) == [steps * priority for priority in (10, 11, 12, 13)]


def test_a_batch_of_an_earlier_buffer_changes_no_priority(place):
    earlier = prioritized(place)
    earlier.extend(late := items(range(4)))
    gm.drop(earlier)
    buffer = prioritized(place)
    buffer.extend(items(range(4)))
    buffer.update_tensordict_priority(with_priorities(late, [0.25] * 4))
    assert priorities_of(buffer) == [1] * 4


def test_the_priority_key_may_be_nested_and_may_be_stored(place):
    batch = items([1, 2]).set(("next", "error"), torch.tensor([3.0, 4]))
    buffer = replay_buffer(place, "replay", 2, batch[0], prioritized=True, priority_key=("next", "error"))
    buffer.extend(batch)
    assert priorities_of(buffer) == buffer["next", "error"].tolist() == [3, 4]


@pytest.mark.parametrize("bad", [-1e-9, float("nan"), float("inf")])
def test_a_priority_that_is_negative_or_not_finite_is_refused_and_changes_nothing(place, bad):
    buffer = prioritized(place)
    buffer.extend(with_priorities(items([0, 1]), [2, 3]))
    uses = [
        lambda: buffer.add(with_priorities(items(2), bad)),
        lambda: buffer.extend(with_priorities(items(range(2, 11)), [9] * 8 + [bad])),
        lambda: buffer.update_tensordict_priority(with_priorities(buffer[:], [[9, 9], [9, bad]])),
    ]
    for use in uses:
        with pytest.raises(gm.InvalidError, match="priority 'td_error' must be finite and not negative"):
            use()
    with pytest.raises(gm.InvalidError, match="must be finite and not negative"):
        buffer.update_priority([0, 1], [9, bad])
    assert (numbers_of(buffer[:]), priorities_of(buffer), buffer.sampler.default_priority) == ([0, 1], [2, 3], 3)


def test_extreme_priorities_give_finite_weights(place):
    buffer = prioritized(place, alpha=50)
    buffer.extend(with_priorities(items(range(3)), [0, 0, 0]))
    assert buffer.sample(50)["priority_weight"].tolist() == [1] * 50
    buffer.update_priority(1, 1e300)
    batch = buffer.sample(50)
    assert (set(numbers_of(batch)), batch["priority_weight"].isfinite().all()) == ({1}, True)


def test_schedulers_change_alpha_for_all_and_beta_for_their_own_handle(place):
    buffer, other = prioritized(place, 2, alpha=0, beta=0), prioritized(place.seen_from(1), 2, alpha=0, beta=0)
    buffer.extend(with_priorities(items([0, 1]), [1, 4]))
    assert_follows(other.sample(DRAWS)["number"], [1, 1])
    for name in ("alpha", "beta"):
        LinearScheduler(buffer, name, final_value=1.0, num_steps=1).step()
    assert_follows(other.sample(DRAWS)["number"], [1, 4])
    assert set(other.sample(50)["priority_weight"].tolist()) == {1}
    assert set(buffer.sample(50)["priority_weight"].tolist()) == {1, 0.25}
    assert prioritized(place, 2, alpha=0).sampler.alpha == 1


def test_a_uniform_buffer_ignores_updates_as_torchrls_does(place):
    buffer = replay_buffer(place, "replay", 2, items(0))
    buffer.extend(items([0, 1]))
    buffer.update_tensordict_priority(with_priorities(buffer[:], [1, 100]))
    with pytest.warns(UserWarning, match="not prioritized"):
        buffer.update_priority(0, 5)
    assert "priority_weight" not in buffer.sample(1)
