"""Random reads, writes and comparisons give torch's result or a clear refusal, and never another result.

`ROUNDS=100 pytest tests/unit/test_against_torch.py` tries a hundred times as many.
"""

import math
import operator
import os
from collections import Counter
from contextlib import contextmanager
from random import Random

import numpy as np
import pytest
import torch

import gpumuster as gm
from gpumuster_core.coordination import names
from gpumuster_core.rows import selection
from support.indices import random_index
from support.peers import node_servers
from support.tables import sharded
from support.values import bits, counting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(int(os.environ.get("ROUNDS", "1")))
REFUSALS = (IndexError, TypeError, ValueError, RuntimeError, OverflowError)
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float32]
DTYPES += [torch.float64, torch.complex64]
NUMBERS = [0, 1, 3, True, -1, -200, 300, 2**24 + 1, 2**62 + 1, 0.1, 2.5, -1.0, 1e10, 1e300, math.inf, math.nan, 2 + 0j]
NUMBERS += [1j, np.int64(300), np.int8(3), np.float64(0.1)]
RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(scope="module")
def link():
    with node_servers(2) as (started, _):
        yield started


@pytest.fixture(params=["at once", "in small steps"])
def random(request, monkeypatch, seed):
    """Small steps take small tensors the way that large ones go."""
    if request.param == "in small steps":
        monkeypatch.setattr("gpumuster_core.rows.client.table._FILL_BYTES", 40)
        monkeypatch.setattr(selection, "_AT_ONCE_BYTES", 0)
        monkeypatch.setattr(selection, "_PLACE_BYTES", 0)
    return Random(f"{request.param} {seed}")


@contextmanager
def handles(link):
    """Yields a function that makes handles, which are dropped afterwards."""
    made = []

    def as_handle(tensor):
        made.append(sharded(link, tensor))
        return made[-1]

    yield as_handle
    for handle in made:
        names.remove(link, handle._table.entry)


def random_shape(random):
    row = random.choices([0, 1, 2, 3], [1, 3, 8, 8], k=random.choice([0, 1, 1, 2, 2, 3]))
    return (random.choice([0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 33]), *row)


def broadcast_from(random, shape):
    """Mostly a shape that broadcasts to this one."""
    kept = [random.choice([length, length, 1]) for length in shape[random.randint(0, len(shape)) :]]
    if kept and random.random() < 0.08:
        kept[random.randrange(len(kept))] += 1
    return (*random.choices([1, 1, 1, 1, 2, 0], k=random.choice([0, 0, 0, 1, 2])), *kept)


def attempt(work, *arguments, refusals=REFUSALS):
    """The result, or the exception."""
    try:
        return work(*arguments)
    except refusals as error:
        return error


def is_ambiguous(refusal):
    """After a second `...`, torch lets some slices pass that are for no dimension. NumPy refuses them too."""
    return "more than one ..." in str(refusal)


def check_read(table, plain, index):
    expected = attempt(operator.getitem, plain, index.torchs)
    found = attempt(operator.getitem, table, index.ours, refusals=gm.BadIndexError)
    if isinstance(expected, Exception):
        assert isinstance(found, Exception), f"torch refuses it: {expected}"
        return "both refuse"
    if isinstance(found, Exception):
        # torch does not look at row numbers if the result is empty.
        assert is_ambiguous(found) or (not expected.numel() and "out of range" in str(found)), found
        return "only torch accepts"
    assert bits(found) == bits(expected)
    return "same"


def random_values(random, shape, dtype, as_handle):
    """As a handle gets them, and as torch does, which takes neither lists nor arrays nor always another dtype."""
    if random.random() < 0.25:
        return (random.choice(NUMBERS),) * 2
    values = counting(*broadcast_from(random, shape) or (1,), start=random.randint(40, 90)) % 127
    values = values.to(random.choice([dtype, dtype, torch.int16, torch.float64]))
    forms = [
        values,
        values,
        values.permute(*reversed(range(values.ndim))).contiguous().permute(*reversed(range(values.ndim))),
    ]
    forms += [values.tolist()] * bool(values.numel() and not values.is_floating_point())
    forms += [values.numpy()] if values.dtype is not torch.bfloat16 else []
    return as_handle(values) if random.random() < 0.05 else random.choice(forms), values.to(dtype)


def check_write(table, plain, index, ours, torchs):
    expected = plain.clone()
    refusal = attempt(operator.setitem, expected, index.torchs, torchs)
    found = attempt(operator.setitem, table, index.ours, ours, refusals=(gm.BadIndexError, gm.InvalidError))
    places = attempt(operator.getitem, counting(*plain.shape), index.torchs)
    if found:
        # torch does not check everything if there is nothing to write.
        assert refusal or is_ambiguous(found) or isinstance(places, Exception) or not places.numel(), found
        assert bits(table[:]) == bits(plain)
        return "both refuse" if refusal else "only torch accepts"
    assert not refusal, f"torch refuses it: {refusal}"
    if isinstance(torchs, torch.Tensor) and len(places.unique()) < places.numel():
        # Of the values for one place, torch keeps any, and a handle the last.
        spread = torch.empty(places.shape, dtype=plain.dtype)
        spread[...] = torchs
        for place, value in zip(places.flatten().tolist(), spread.flatten(), strict=True):
            expected.view(-1)[place] = value
    assert bits(table[:]) == bits(expected)
    plain.copy_(expected)
    return "same"


@contextmanager
def naming(*case):
    try:
        yield
    except Exception as error:
        error.add_note(f"The case: {case}")
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_and_writes_with_any_index(link, random):
    reads, writes = Counter(), Counter()
    for _ in range(25):
        with handles(link) as as_handle:
            dtype = random.choice([torch.int64] * 9 + DTYPES)
            plain = counting(*random_shape(random)).to(dtype)
            table = as_handle(plain)
            for _ in range(30):
                index = random_index(random, plain.shape, as_handle)
                shape = getattr(attempt(operator.getitem, plain, index.torchs), "shape", ())
                values = random_values(random, shape, dtype, as_handle)
                with naming(plain.shape, dtype, index, values):
                    reads[check_read(table, plain, index)] += 1
                    writes[check_write(table, plain, index, *values)] += 1
    for outcomes in (reads, writes):
        assert outcomes["same"] > 250
        assert outcomes["both refuse"] > 25


def random_operand(random, shape):
    if random.random() < 0.3:
        return (random.choice(NUMBERS),) * 2
    longer = [length if length != 1 else random.choice([1, 3]) for length in shape]
    theirs = broadcast_from(random, random.choice([longer, [2, *longer]]))
    values = torch.tensor(random.choices([0, 1, 2, 3, 0.1], k=math.prod(theirs)), dtype=torch.float64).view(theirs)
    values = values.to(random.choice(DTYPES))
    is_array = values.dtype is not torch.bfloat16 and not values.is_complex() and random.random() < 0.4
    return values.numpy() if is_array else values, values


@pytest.mark.parametrize("seed", SEEDS)
def test_comparisons_from_either_side(link, random):
    compared = 0
    for _ in range(25):
        with handles(link) as as_handle:
            shape, dtype = random_shape(random), random.choice(DTYPES)
            values = random.choices([0, 1, 2, 3, 0.1, 2**24], k=math.prod(shape))
            plain = torch.tensor(values, dtype=torch.float64).view(shape).to(dtype)
            table = as_handle(plain)
            for _ in range(20):
                (ours, torchs), relation = random_operand(random, shape), random.choice(RELATIONS)
                if dtype.is_complex and isinstance(ours, np.ndarray | np.generic):
                    relation = operator.eq  # NumPy orders complex numbers, and torch does not.
                side = random.choice([1, -1])
                with naming(plain, relation, ours, side):
                    expected = attempt(relation, *(plain, torchs)[::side])
                    found = attempt(relation, *(table, ours)[::side], refusals=gm.InvalidError)
                    assert isinstance(found, Exception) == isinstance(expected, Exception), (found, expected)
                    if not isinstance(found, Exception):
                        assert isinstance(found, np.ndarray) == isinstance(ours, np.ndarray | np.generic)
                        assert bits(torch.as_tensor(found)) == bits(expected)
                        assert (ours in table) == (torchs in plain)
                        compared += 1
    assert compared > 250
