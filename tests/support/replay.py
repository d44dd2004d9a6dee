"""Items for a replay buffer, whose every value follows from the item's number."""

import torch
from tensordict import TensorDict

MARKS = ("index", "index_generation", "priority_weight", "td_error")


def items(numbers, width=5):
    number = torch.as_tensor(numbers, dtype=torch.int64)
    state = (number % 100_003)[..., None] + torch.arange(width, device=number.device) / 8
    after = TensorDict(state=state + 1, done=(number % 3 == 0)[..., None], batch_size=number.shape)
    reward = (number % 251).to(torch.bfloat16)
    return TensorDict(number=number, state=state, reward=reward, next=after, batch_size=number.shape)


def numbers_of(batch):
    """It fails unless each item is whole."""
    expected = items(batch["number"], batch["state"].shape[-1])
    found = batch.exclude(*MARKS)
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    for key, values in expected.items(True, True):
        assert found[key].dtype == values.dtype, key
        assert torch.equal(found[key], values), key
    return batch["number"].tolist()


def with_priorities(batch, priorities):
    return batch.set("td_error", torch.as_tensor(priorities, dtype=torch.float64))


def priorities_of(buffer):
    """By slot, as they are saved."""
    return buffer.state_dict()["_storage"]["rows"][:, :8].numpy().view("f8").flatten().tolist()
