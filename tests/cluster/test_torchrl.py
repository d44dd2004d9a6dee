"""TorchRL's own replay buffer as a shared object."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer

import gpumuster as gm


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_four_ranks_fill_and_sample_one_buffer(group, storage):
    def fill():
        me = gm.here()
        buffer = me.share("buffer", lambda: TensorDictReplayBuffer(storage=storage(1000), batch_size=8))
        steps = torch.arange(10) + 10 * me.rank
        buffer.extend(TensorDict(step=steps, next=TensorDict(state=steps[:, None] * torch.ones(3)), batch_size=[10]))
        torch.distributed.barrier()
        batch = buffer.sample(256)
        assert torch.equal(batch["next", "state"][:, 2], batch["step"].float())
        return len(buffer), sorted(set((batch["step"] // 10).tolist()))

    assert group.run(fill) == [(40, [0, 1, 2, 3])] * 4
    buffer = group.object("buffer")
    assert sorted(buffer[:]["step"].tolist()) == list(range(40))
    assert type(buffer[3]["step"]) is torch.Tensor
    assert buffer[3]["next", "state"].untyped_storage().nbytes() == 12
    assert [len(batch) for batch in itertools.islice(buffer, 20)] == [8] * 20
    assert (buffer.write_count, buffer._batch_size, len(buffer.storage), buffer.storage.max_size) == (40, 8, 40, 1000)
    assert isinstance(buffer.sampler, gm.SharedObject)
    buffer.storage[0] = buffer[1]
    assert buffer[0]["step"] == buffer[1]["step"]
    assert buffer.append_transform(lambda batch: batch.set("seen", batch["step"] + 1)) == buffer
    assert "seen" in buffer.sample()
    buffer.empty()
    assert not buffer
