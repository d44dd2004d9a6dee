"""The table that all contenders gather from: 1,000,000 × 128 random float32 values in 4 shards."""

from collections.abc import Iterable

import numpy as np
import torch

ROWS, COLUMNS, RANKS = 1_000_000, 128, 4
SHARD = ROWS // RANKS


def make_shard(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).random((SHARD, COLUMNS), np.float32)


def joined_shards(ranks: Iterable[int]) -> np.ndarray:
    return np.concatenate([make_shard(rank) for rank in ranks])


def whole_table() -> torch.Tensor:
    return torch.from_numpy(joined_shards(range(RANKS)))
