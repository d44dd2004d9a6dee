"""Files and batches go to the ranks' GPUs, and values come from them."""

import numpy as np
import pandas as pd
import torch

import gpumuster as gm
from support.values import bits, counting

WHOLE = counting(9, 2)


def test_files_and_batches_replace_a_table_on_the_ranks_own_gpus(group, tmp_path):
    np.savez(tmp_path / "a.npz", np.asfortranarray(WHOLE.numpy()))
    pd.DataFrame(WHOLE.numpy()).to_parquet(tmp_path / "a.parquet")

    def make():
        me, shards = gm.here(), []
        options = {"dtype": torch.bfloat16, "device": me.device, "replace": True}
        for attempt in (
            lambda: me.load("table", tmp_path / "a.npz", **options),
            lambda: me.load("table", tmp_path / "a.parquet", **options),
            lambda: me.put("table", WHOLE.to(me.device), **options),
            lambda: me.put("table", iter(WHOLE.to(me.device).split(2)), **options),
        ):
            shard = attempt().local
            assert shard.device == me.device
            shards.append(shard.cpu())
        return shards

    for shards, own in zip(group.run(make), WHOLE.tensor_split(group.world_size), strict=True):
        assert list(map(bits, shards)) == [bits(own.bfloat16())] * 4
    group.tensor("table").save(tmp_path / "saved")
    assert bits(group.load("again", tmp_path / "saved", device="cuda")[:]) == bits(WHOLE.bfloat16())
