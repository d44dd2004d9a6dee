"""Weights that go from GPU to GPU, and a replay buffer whose items come from GPUs."""

import pytest
import torch

import gpumuster as gm
from support.gpus import keep_busy
from support.weights import Policy, stamp_of, stamped


def test_agents_on_gpus_see_only_whole_versions_in_rising_order_during_a_stream_of_them(group):
    def learn_or_follow():
        me, model, version, seen = gm.here(), Policy(256).cuda(), 0, 0
        weights = me.weights("policy")
        while me.rank == 0 and not finished[0]:
            assert weights.publish(stamped(model, version + 1)) == version + 1
            version += 1
        while me.rank == 1 and seen < 20:
            earlier, version, seen = version, weights.pull(model, version), seen + 1
            assert earlier < version == stamp_of(model)
        finished[0] = 1
        return version >= 20, model.head.weight is model.words.weight, {p.is_cuda for p in model.parameters()}

    finished = group.zeros("finished", 1)
    assert group.run(learn_or_follow) == [(True, True, {True})] * 2


def test_a_publish_waits_for_the_learners_kernels_and_a_pull_for_its_own_copies(group):
    weights, learner, agent = group.weights("policy"), Policy().cuda(), Policy().cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(1)
        weights.publish(stamped(learner, 1))
        keep_busy(1)
        weights.pull(agent)
        for number in range(2, 6):  # These use the memory of the first version again.
            weights.publish(stamped(Policy(), number))
        assert stamp_of(agent) == 1
    weights.publish(stamped(learner, 6))
    assert (weights.pull(on_cpu := Policy()), stamp_of(on_cpu)) == (6, 6)


def test_items_and_priorities_come_from_a_gpu_and_samples_go_to_one(group):
    pytest.importorskip("torchrl")
    from gpumuster.torchrl import replay_buffer
    from support.replay import items, numbers_of, priorities_of

    buffer = replay_buffer(group, "replay", 8, items(0).cuda(), prioritized=True, pin_memory=True)
    added = items(range(8)).cuda()
    keep_busy(1)
    added["td_error"] = added["number"] + 1.0
    buffer.extend(added)
    assert (numbers_of(buffer[:]), priorities_of(buffer)) == (list(range(8)), list(range(1, 9)))
    batch = buffer.sample(200)
    assert batch["next", "state"].is_pinned()
    batch = batch.cuda()
    buffer.update_tensordict_priority(batch.set("td_error", batch["number"] / 2))
    assert priorities_of(buffer) == [number / 2 for number in range(8)]
    with torch.device("cuda"):
        assert not buffer.sample(4)["index"].is_cuda
        assert buffer.add(added[0]) == 0
