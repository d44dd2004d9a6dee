"""TorchRL's transforms, collectors, losses and samplers, and torch's DataLoader, with a shared replay buffer."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, MultiStepTransform, RenameTransform, RewardScaling, SerialEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

from gpumuster.torchrl import replay_buffer
from support.programs import output_of
from support.replay import items, numbers_of, priorities_of

pytestmark = pytest.mark.timeout(180)

cart_pole = partial(GymEnv, "CartPole-v1")


@pytest.fixture(scope="module")
def steps():
    """What a collector yields."""
    collector = Collector(cart_pole, frames_per_batch=40, total_frames=40)
    (batch,) = collector
    collector.shutdown()
    return batch


def test_transforms_give_what_they_give_with_torchrls_own_buffer(place, steps):
    def transform():
        return Compose(RewardScaling(1, 2, in_keys=[("next", "reward")]), MultiStepTransform(3, 0.9))

    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(100), transform=transform())
    theirs.extend(steps[:25].clone()), theirs.extend(steps[25:].clone())
    ours = replay_buffer(place, "replay", 100, theirs.storage[0], transform=transform())
    assert ours.extend(steps[:2].clone()).numel() == 0  # The transform waits for the steps that follow.
    ours.extend(steps[2:25].clone()), ours.extend(steps[25:].clone())
    for buffer in (ours, theirs):
        buffer.append_transform(RenameTransform(["observation"], ["state"]))
    batch = ours.sample(50)
    assert len(ours) == len(theirs) == 37
    assert (batch == theirs[batch["index"]]).all()
    assert batch["next", "reward"].max() > 6


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_fills_it(place, steps, extend_buffer):
    buffer = replay_buffer(place, "replay", 100, steps[0])
    collector = Collector(
        cart_pole, frames_per_batch=20, total_frames=60, replay_buffer=buffer, extend_buffer=extend_buffer
    )
    assert list(collector) == [None] * 3
    collector.shutdown()
    stored = buffer[:]
    goes_on = ~stored["next", "done"][:-1, 0]
    assert len(stored) == 60
    assert torch.equal(stored["observation"][1:][goes_on], stored["next", "observation"][:-1][goes_on])


def test_a_collector_with_a_batch_of_environments_adds_single_steps(place, steps):
    buffer = replay_buffer(place, "replay", 100, steps[0])
    collector = Collector(SerialEnv(2, cart_pole), frames_per_batch=20, total_frames=40, replay_buffer=buffer)
    assert list(collector) == [None] * 2
    collector.shutdown()
    assert buffer[:].shape == (40,)
    assert buffer["collector", "traj_ids"][[0, 10]].tolist() == [0, 1]


def test_a_compiled_function_adds_samples_and_updates(place):
    buffer = replay_buffer(place, "replay", 100, items(0), batch_size=8, prioritized=True)

    @torch.compile(backend="eager")
    def step(new):
        buffer.extend(new)
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", batch["state"][:, 0] * 2))
        return len(buffer), buffer[0]

    length, first = step(items([3]))
    assert (length, numbers_of(first), priorities_of(buffer)) == (1, 3, [6])


def test_a_collectors_processes_fill_it(place, steps):
    buffer = replay_buffer(place, "replay", 100, steps[0], prioritized=True)
    collector = MultiSyncCollector([cart_pole] * 2, frames_per_batch=20, total_frames=60, replay_buffer=buffer)
    try:
        assert list(collector) == [None] * 3
    finally:
        collector.shutdown()
    assert len(buffer) == len(buffer["observation"].unique(dim=0)) == 60


def test_a_loss_weighs_a_sample_and_its_errors_become_priorities(place, steps):
    buffer = replay_buffer(place, "replay", 40, steps[0], batch_size=500, prioritized=True)
    buffer.extend(steps.clone().set("td_error", torch.arange(40.0) + 20))
    loss = DQNLoss(QValueActor(torch.nn.Linear(4, 2), action_space="one_hot"), action_space="one_hot")
    HardUpdate(loss, value_network_update_interval=1)
    batch = buffer.sample()
    weighted = loss(batch)["loss"]
    weights, errors = batch["priority_weight"], batch["td_error"].flatten()
    assert weights.min() < weights.max()
    torch.testing.assert_close(weighted, (weights * errors).sum() / weights.sum())
    buffer.update_tensordict_priority(batch)
    torch.testing.assert_close(torch.tensor(priorities_of(buffer))[batch["index"]], errors)


def test_a_handle_may_take_a_sampler_of_torchrls(place):
    buffer = replay_buffer(place, "replay", 100, items(0), batch_size=5, prioritized=True)
    buffer.extend(items(range(20)))
    buffer.set_sampler(SamplerWithoutReplacement())
    for handle in (copy.deepcopy(buffer), buffer):
        assert sorted(numbers_of(torch.cat(list(handle)))) == list(range(20))


def test_samples_can_be_prefetched(place):
    buffer = replay_buffer(place, "replay", 100, items(0), batch_size=5, prioritized=True, prefetch=2)
    buffer.extend(items(range(20)))
    assert [len(numbers_of(buffer.sample())) for _ in range(10)] == [5] * 10
    buffer.shutdown()


class Adding(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 20

    def __getitem__(self, number):
        return self.buffer.add(items(number)), numbers_of(self.buffer.sample(3))


@pytest.mark.parametrize("prioritized", [False, True])
def test_forked_workers_of_a_data_loader_add_and_sample(place, prioritized):
    buffer = replay_buffer(place, "replay", 100, items(0), prioritized=prioritized)
    buffer.add(items(0))  # So the workers inherit open connections.
    loader = DataLoader(Adding(buffer), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert sorted(slot for slot, _ in loader) == list(range(1, 21))
    assert sorted(numbers_of(buffer[1:])) == list(range(20))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_it_is_a_dataset_whose_workers_draw_different_samples(place, context, workers):
    buffer = replay_buffer(place, "replay", 100, items(0), batch_size=20, prioritized=True)
    buffer.extend(items(range(100)))
    dataset = buffer.as_dataset(num_batches=4)
    loader = DataLoader(dataset, None, num_workers=workers, collate_fn=numbers_of, multiprocessing_context=context)
    assert len(set(map(tuple, loader))) == 4


def test_without_torchrl_the_import_says_what_to_install():
    code = "import sys; sys.modules['torchrl'] = None\ntry: import gpumuster.torchrl\nexcept ImportError as e: print(e)"
    assert '"pip install torchrl"' in output_of(sys.executable, "-c", code)
