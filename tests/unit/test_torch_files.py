"""Checkpoints load as torch reads them, whatever else they hold, and none of their code runs."""

import argparse
import collections
import dataclasses
import datetime
import enum
import os
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpumuster as gm
from support.values import bits, counting

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])
Batch = collections.namedtuple("Batch", "x y")


class Split(enum.Enum):
    TRAIN = 1


class Options(dict):
    pass


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass(slots=True)
class State:
    weight: torch.Tensor


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_tensor_loads_from_among_other_things(place, tmp_path, zipped, protocol):
    others = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), device=torch.device("cpu"), dtype=torch.float16),
        "loss": np.float64(0.25),
        "random": (np.random.default_rng(0), np.random.RandomState(0).get_state()),
        "when": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        "kinds": [{1, 2}, frozenset("a"), range(3), b"\xff", bytearray(2), 1j, Split.TRAIN, torch.Size([1]), len],
        "containers": (collections.defaultdict(list, a=[1]), collections.deque([1]), collections.Counter("aab")),
        "options": Options(a=1),
        "trap": Trap(tmp_path / "ran"),
    }
    others["itself"] = others
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    torch.save({"before": others, "weight": counting(7, 3), "after": others}, tmp_path / "a.pt", **options)
    assert place.loaded(tmp_path / "a.pt") == place.loaded(tmp_path / "a.pt", "weight") == bits(counting(7, 3))
    assert not (tmp_path / "ran").exists()


@BOTH_FORMATS
def test_tensors_inside_objects_have_keys_too(place, tmp_path, zipped):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.BatchNorm1d(2))
    noted = counting(3, start=7)
    noted.note = "an attribute"
    content = {
        "state": State(counting(2, start=1)),
        "options": Options(x=counting(2, start=2)),
        "batch": Batch(counting(2, start=3), None),
        "splits": {Split.TRAIN: counting(2, start=4), 7: counting(2, start=5)},
        "tagged": counting(2, start=6).as_subclass(Tagged),
        "noted": noted,
        "model": model,
    }
    with warnings.catch_warnings(action="ignore"):  # The old format looks for the source of classes.
        torch.save(content, path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    for start, key in enumerate(["state.weight", "options.x", "batch.0", "splits.Split(1)", "splits.7", "tagged"], 1):
        assert place.loaded(path, key) == bits(counting(2, start=start))
    assert place.loaded(path, "noted") == bits(noted)
    for key in ("0.weight", "1.running_var"):
        assert place.loaded(path, f"model.{key}") == bits(model.state_dict()[key])


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.booleans(), st.integers(0, 99))
def test_any_view_of_a_storage_loads(place, tmp_path, data, shape, zipped, offset):
    strides = [data.draw(st.sampled_from([0, 1, 2, 7, 41, 1700, 9000])) for _ in shape]
    storage = counting(offset + 1 + sum(n * stride for n, stride in zip(shape, strides, strict=True))).int()
    view = storage.as_strided(shape, strides, offset)
    torch.save([counting(3), view], tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert place.loaded(tmp_path / "a.pt", "1") == bits(view)


def test_conjugated_and_negated_views_load_with_their_values(place, tmp_path):
    numbers = torch.complex(counting(4, 2).float(), counting(4, 2, start=9).float())
    torch.save({"conj": numbers.conj(), "neg": numbers.clone().conj().imag}, tmp_path / "a.pt")
    for key, tensor in torch.load(tmp_path / "a.pt").items():
        assert place.loaded(tmp_path / "a.pt", key) == bits(tensor.resolve_neg())


def test_a_file_without_checksums_or_from_a_big_endian_machine_loads(place, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(counting(5, 2), tmp_path / "plain.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert place.loaded(tmp_path / "plain.pt") == bits(counting(5, 2))
    torch.save(counting(5, 2), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as little, zipfile.ZipFile(tmp_path / "big.pt", "w") as big:
        changed = {"a/byteorder": b"big", "a/data/0": counting(10).numpy().byteswap().tobytes()}
        for name in reversed(little.namelist()):
            big.writestr(name, changed.get(name) or little.read(name))
    assert place.loaded(tmp_path / "big.pt") == bits(torch.load(tmp_path / "big.pt")) == bits(counting(5, 2))


def test_tensors_without_plain_values_are_refused_and_their_neighbours_load(place, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        content = {
            "sparse": torch.eye(3).to_sparse(),
            "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
            "meta": torch.ones(3, device="meta"),
            "handle": place.zeros("table", 3),
            "scalar": torch.tensor(1),
        }
        torch.save({**content, "dense": counting(3)}, tmp_path / "a.pt")
    assert place.loaded(tmp_path / "a.pt", "dense") == bits(counting(3))
    for key in content:
        with pytest.raises(gm.FileError, match=rf"'{key}' of .*a\.pt holds .*{key}"):
            place.load("other", tmp_path / "a.pt", key)


@BOTH_FORMATS
def test_several_saves_in_one_file_are_not_taken_for_one(place, tmp_path, zipped):
    with (tmp_path / "a.pt").open("wb") as file:
        for start in range(3):
            torch.save(counting(4, start=start), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(gm.FileError, match="several saves"):
        place.load("table", tmp_path / "a.pt")


@pytest.fixture
def checkpoint(tmp_path):
    state = {"model": {"a": counting(7, 3), "b": counting(5, 2).bfloat16().T, "none": counting(0, 2)}, "step": 3}
    dcp.save(state, checkpoint_id=tmp_path / "step")
    return tmp_path / "step"


def test_a_distributed_checkpoint_loads_by_its_folder_and_not_by_a_part(place, checkpoint):
    assert place.loaded(checkpoint, "model.a") == bits(counting(7, 3))
    assert place.loaded(checkpoint / ".metadata", "model.b") == bits(counting(5, 2).bfloat16().T)
    assert place.loaded(checkpoint, "model.none") == bits(counting(0, 2))
    with pytest.raises(gm.InvalidError, match=r"Its keys: 'model\.a', 'model\.b', 'model\.none'\."):
        place.load("table", checkpoint)
    with pytest.raises(gm.FileError, match=r"__0_0\.distcp holds several saves.*folder"):
        place.load("table", checkpoint / "__0_0.distcp")


def test_code_in_a_distributed_checkpoints_metadata_is_never_run(place, checkpoint):
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    metadata.planner_data = Trap(checkpoint / "ran")
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
    assert place.loaded(checkpoint, "model.a") == bits(counting(7, 3))
    assert not (checkpoint / "ran").exists()


def test_an_incomplete_distributed_checkpoint_is_refused_with_the_cause(place, checkpoint):
    part = checkpoint / "__0_0.distcp"
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(gm.FileError, match=r"__0_0\.distcp is damaged or cut short"):
        place.load("table", checkpoint, "model.a")
    part.rename(checkpoint / "__1_0.distcp")
    with pytest.raises(gm.FileError, match=r"__0_0\.distcp is missing"):
        place.load("table", checkpoint, "model.a")
    (checkpoint / ".metadata").unlink()
    with pytest.raises(gm.FileError, match=r"has no \.metadata"):
        place.load("table", checkpoint, "model.a")


def test_reading_a_checkpoint_imports_nothing_that_it_names(place, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save([__import__("planted").Thing(), counting(3)], tmp_path / "a.pt")
    del sys.modules["planted"]
    assert place.loaded(tmp_path / "a.pt") == bits(counting(3))
    assert "planted" not in sys.modules


class Listed:
    def __getstate__(self):
        return [counting(2), counting(3)]


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_only_tensor_is_not_loaded_in_the_place_of_something_else(place, tmp_path, protocol):
    torch.save({"emb": np.ones((3, 2)), "rng": torch.get_rng_state()}, path := tmp_path / "a", pickle_protocol=protocol)
    with pytest.raises(gm.InvalidError, match="'emb', 'rng'"):
        place.load("table", path)
    with pytest.raises(gm.FileError, match="holds a NumPy array"):
        place.load("table", path, "emb")
    torch.save(collections.OrderedDict(own=Listed(), _store=counting(4)), path, pickle_protocol=protocol)
    assert [place.loaded(path, key) for key in ("own.1", "_store")] == [bits(counting(3)), bits(counting(4))]
