"""A check of `min` and `max` that holds under gloo and NCCL alike."""

import functools
import itertools
import math

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def check_min_and_max(group, dtype):
    """Every order of NaN, infinities and both signs over the ranks gives what torch gives."""
    size = group.world_size
    values = [math.nan, math.inf, -math.inf, 1.5, -2.5, torch.finfo(dtype).min]
    mixed = torch.tensor(list(itertools.product(values, repeat=size)), dtype=dtype).t()
    no_nan = mixed[:, ~mixed.isnan().any(0)]
    one_nan = no_nan.clone()
    one_nan[-1, 1] = math.nan
    # Two ranks, or four, split the rows of `mixed` evenly, and those of the others unevenly.
    for stacked in (mixed.reshape(size, -1, 3), no_nan, one_nan):
        inputs = list(stacked)
        for op, pairwise in (("min", torch.minimum), ("max", torch.maximum)):
            results = [
                group.all_reduce(inputs, op),
                group.reduce(inputs, op, root=size - 1),
                torch.cat(group.reduce_scatter(inputs, op)),
            ]
            expected = functools.reduce(pairwise, inputs)
            torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0, equal_nan=True)
    assert group.all_reduce([torch.tensor(1, dtype=dtype)] * (size - 1) + [mixed[0, 0]], "max").isnan()
