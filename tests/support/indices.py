"""Random indices of every form, right and wrong, each as a handle gets it and as torch is asked for the same."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

INDEX_SHAPES = [(0,), (1,), (1,), (2,), (2,), (2,), (3,), (33,), (1, 1), (2, 1), (1, 2), (2, 2), (2, 0), (33, 1)]
NOT_INDICES = [0.0, "a", {0}, slice(0.5), slice(None, None, 0), slice(None, None, -1), [[0], []], torch.zeros(1), 2**70]


@dataclass
class Index:
    """The two differ only where the manual says that a handle follows NumPy."""

    ours: Any
    torchs: Any


def same(index):
    return Index(index, index)


def random_index(random, shape, as_handle):
    """`as_handle` makes a sharded tensor from a plain one."""
    items, dimension = [], 0
    for _ in range(random.choice([0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5])):
        if dimension >= len(shape) and random.random() < 0.9:
            if random.random() < 0.3:
                items.append(dimensionless(random))
        elif random.random() < 0.1:
            items.append(same(...))
            dimension = random.randint(min(dimension, len(shape)), len(shape))
        else:
            item, taken = random_item(random, shape[dimension:] or (2,), as_handle)
            items.append(item)
            dimension += taken
    if len(items) == 1 and not isinstance(items[0].ours, tuple) and random.random() < 0.7:
        return alone(items[0])
    if len(items) > 1:
        items = [Index(item.ours, wide_mask_as_tensor(item.torchs)) for item in items]
    return Index(tuple(item.ours for item in items), tuple(item.torchs for item in items))


def wide_mask_as_tensor(item):
    """Beside other items, torch counts any list or array as one dimension. A handle counts as NumPy does."""
    with suppress(ValueError):
        if isinstance(item, list | tuple | np.ndarray) and np.ndim(item) > 1 and np.array(item).dtype == bool:
            return torch.from_numpy(np.array(item))
    return item


def alone(item):
    """torch takes a short nested list for a tuple. For a handle it is the array that NumPy makes of it."""
    if isinstance(item.ours, list) and len(item.ours) < 32 and not all(map(np.isscalar, item.ours)):
        try:
            array = np.array(item.ours)
        except ValueError:
            return Index(item.ours, (item.torchs,))
        if array.dtype == np.uint8:  # It is made of torch's uint8.
            return Index(item.ours, torch.from_numpy(array).bool())
        return Index(item.ours, torch.from_numpy(array if array.dtype == bool and array.size else array.astype("i8")))
    return item


def random_item(random, lengths, as_handle):
    """One item for the dimensions with these lengths, and how many of them it takes."""
    (kind,) = random.choices(["int", "slice", "numbers", "mask", "dimensionless", "wrong"], [4, 5, 6, 3, 3, 0.3])
    if kind == "int":
        forms = [int, int, np.int64, np.int8, np.array, torch.tensor, lambda n: torch.tensor(n, dtype=torch.int16)]
        return same(random.choice(forms)(position(random, lengths[0]))), 1
    if kind == "slice":
        ends = [None, None, None, *range(-lengths[0] - 1, lengths[0] + 2), np.int32(1), torch.tensor(2), 2**40]
        return same(slice(random.choice(ends), random.choice(ends), random.choice([None, None, 1, 2, 3]))), 1
    if kind == "numbers":
        return numbers(random, lengths[0], as_handle), 1
    if kind == "mask":
        width = random.randint(1, len(lengths))
        return mask(random, lengths[:width], as_handle), width
    return (dimensionless(random), 0) if kind == "dimensionless" else (same(random.choice(NOT_INDICES)), 1)


def position(random, length, mistakes=0.05):
    if not length or random.random() < mistakes:
        return random.choice([length, -length - 1])
    return random.randrange(-length, length)


def dimensionless(random):
    truth = random.random() < 0.8
    forms = [truth, torch.tensor(truth), torch.tensor(truth, dtype=torch.uint8)]
    return random.choice(
        [same(None)] * 4 + [*map(same, forms), Index(np.bool_(truth), truth), Index(np.array(truth), truth)]
    )


def tuples(nested):
    return tuple(map(tuples, nested)) if isinstance(nested, list) else nested


def numbers(random, length, as_handle):
    shape = random.choice(INDEX_SHAPES)
    values = [position(random, length, 0.05 / math.prod(shape)) for _ in range(math.prod(shape))]
    plain = torch.tensor(values, dtype=torch.int64).view(shape)
    natural = plain.abs() % max(length, 1)
    forms = [
        lambda: same(plain),
        lambda: same(plain.int()),
        lambda: same(plain.repeat_interleave(2, -1)[..., ::2]),
        lambda: same(plain.numpy()),
        lambda: same(plain.numpy().astype("i2")),
        lambda: same(plain.tolist()),
        lambda: same(plain.tolist()),
        lambda: same(tuples(plain.tolist())),
        lambda: same([tuples(row) for row in plain.tolist()]),
        lambda: same(list(plain.numpy())),
        lambda: same(list(plain) if math.prod(shape[1:]) == 1 else plain),
        lambda: same([value if at % 2 == 0 else torch.tensor(value) for at, value in enumerate(values)]),
        lambda: same([0, True]),
        lambda: same(range(position(random, length), random.randint(-1, length), random.choice([1, 2, -1]))),
        lambda: Index(as_handle(plain), plain),
        lambda: Index(plain.to(random.choice([torch.int8, torch.int16])), plain),
        lambda: Index(natural.numpy().astype(random.choice(["u1", ">u2", "u8"])), natural),
    ]
    return random.choice(forms)()


def mask(random, lengths, as_handle):
    shape = [length + (random.random() < 0.04) for length in lengths]
    share = random.choice([0, 0.3, 0.5, 0.5, 1])
    plain = torch.tensor([random.random() < share for _ in range(math.prod(shape))], dtype=torch.bool).view(shape)
    forms = [
        lambda: same(plain),
        lambda: same(plain),
        lambda: Index(plain.byte() * 3, plain),  # torch reads with it, but fails to write a single value.
        lambda: same(plain.numpy()),
        lambda: same(plain.tolist()),
        lambda: same(tuples(plain.tolist())),
        lambda: same(list(plain.numpy()) if plain.numel() else plain),
        lambda: Index(list(plain.byte()) if plain.ndim == 1 and len(plain) else plain, plain),
        lambda: Index(as_handle(random.choice([plain, plain.byte()])), plain),
    ]
    return random.choice(forms)()
