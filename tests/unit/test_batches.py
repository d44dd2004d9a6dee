"""`put` of an iterator, whose length nobody knows beforehand, and of arrays that are read piece by piece."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gpumuster as gm
from gpumuster_core.rows import staging
from support.tables import place_on_nodes
from support.values import bits, counting
from support.waiting import eventually


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(1, 200), st.integers(0, 3))
def test_batches_of_any_lengths_are_joined_and_split_evenly(place, monkeypatch, lengths, block_bytes, width):
    monkeypatch.setattr(staging, "BLOCK_BYTES", block_bytes)
    whole = counting(sum(lengths), width)
    table = place.put("table", iter(whole.split(lengths)), replace=True)
    assert bits(table[:]) == bits(whole)
    assert [shard.rows for shard in table.shards] == [len(rows) for rows in whole.tensor_split(3)]


def test_batches_may_be_of_any_kind_and_may_reuse_their_memory(place, monkeypatch):
    monkeypatch.setattr(staging, "BLOCK_BYTES", 48)  # As large as a batch, and sent while the next is made.
    whole = counting(12, 2)

    def reusing():
        buffer = torch.empty(3, 2, dtype=torch.int64)
        yield from (buffer.copy_(rows) for rows in whole.split(3))

    mixed = [whole[:3].T.contiguous().T, whole[3:6].numpy(), whole[6:9].tolist(), pd.DataFrame(whole[9:].numpy())]
    for batches in (reusing(), iter(mixed), DataLoader(whole, batch_size=5)):
        assert place.sent(batches) == bits(whole)
    assert place.sent(iter([whole.float(), whole]), dtype=torch.bfloat16) == bits(whole.repeat(2, 1).bfloat16())


@pytest.mark.parametrize(
    ("batches", "said"),
    [
        ([], "no batch"),
        ([counting(2, 2), counting(2, 3)], r"Batch 1 is \(2, 3\) int64, but batch 0 is \(2, 2\) int64"),
        ([counting(2), counting(2), counting(2).float()], r"Batch 2 is \(2,\) float32.*dtype="),
        ([(counting(2), counting(2))], "Batch 0: It is a tuple of tensors"),
        (DataLoader(TensorDataset(counting(2), counting(2))), r"list of tensors.*batch\[0\]"),
        ([pd.DataFrame({"a": [1, "x"]})], "row 1 of the column 'a'"),
        ([np.zeros(2, "i4,f4")], "structured, with the fields"),
        ([counting(2), 3], "Batch 1: It is a scalar"),
        ([counting(2), {"x": counting(2)}], r"Batch 1: .*dictionary with the keys \['x'\]"),
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})], "Batch 1: It has the columns"),
    ],
)
def test_a_batch_that_does_not_fit_is_named(place, batches, said):
    with pytest.raises(gm.InvalidError, match=said):
        place.put("table", iter(batches))
    assert place.tensors() == {}


def test_an_iterator_is_not_used_up_for_a_name_that_is_taken(place):
    place.zeros("table", 1)
    batches = iter([counting(2)])
    with pytest.raises(gm.NameTakenError):
        place.put("table", batches)
    assert len(list(batches)) == 1


def test_batches_need_little_more_room_than_their_table_and_a_failure_frees_it(monkeypatch):
    monkeypatch.setenv("GPUMUSTER_TENSOR_MEMORY", str(110_000))
    monkeypatch.setattr(staging, "BLOCK_BYTES", 4000)
    whole = counting(25_000)  # 100,000 bytes for each node.

    def fits():
        try:
            return place.sent(iter(whole.split(777))) == bits(whole)
        except gm.CapacityError:
            return False

    with place_on_nodes(2) as place:
        assert fits()
        with pytest.raises(gm.CapacityError, match="The next batch"):
            place.put("table", iter(lambda: whole, None))
        eventually(fits)
        eventually(lambda: place.segments() == [0, 0])


def test_a_dataset_on_a_disk_is_read_in_slices(place):
    class Dataset:
        """As h5py's and Zarr's are."""

        shape, dtype = (9, 2), np.dtype(">i8")

        def __getitem__(self, rows):
            assert rows.stop - rows.start == 3
            return counting(9, 2).numpy().astype(self.dtype)[rows]

    assert place.sent(Dataset()) == bits(counting(9, 2))


def test_what_is_not_values_is_refused_with_the_remedy(place):
    for given_values, said in (("a.npy", "Use load"), (None, "got None"), (np.ma.masked_equal([1, 2, 3], 2), "Row 1")):
        with pytest.raises(gm.InvalidError, match=said):
            place.put("table", given_values)


def test_an_iterable_dataset_gives_batches_of_which_some_may_be_empty(place):
    whole = counting(6, 2)
    frame = pd.DataFrame({"x": list(whole.numpy())})

    class Filtered(IterableDataset):
        def __iter__(self):
            return iter([frame[:0], frame[:4], [], frame[:0], frame[4:]])

    assert place.sent(Filtered()) == bits(whole)


def test_pythons_numbers_keep_their_digits(place):
    numbers = [0.1, 2.0**24 + 1, 1e300]
    expected = bits(torch.tensor(numbers, dtype=torch.float64))
    assert place.sent(numbers, dtype="float64") == place.sent(iter([numbers]), dtype="float64") == expected
