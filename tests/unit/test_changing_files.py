"""A load gives one version of its files or a FileError, and damage to a save is found."""

import json
import os
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import gpumuster as gm
from gpumuster_core.rows.io import loading
from support.programs import ROOT
from support.values import bits, counting

WRITERS = {
    "npy": lambda rows, path: np.save(path, rows.numpy()),
    "columns.npy": lambda rows, path: np.save(path, np.asfortranarray(rows.numpy())),
    "npz": lambda rows, path: np.savez(path, rows.numpy()),
    "pt": torch.save,
    "safetensors": lambda rows, path: path.write_bytes(safetensors.torch.save({"rows": rows})),
    "parquet": lambda rows, path: pd.DataFrame(rows.numpy()).to_parquet(path, use_dictionary=False, compression=None),
}


@contextmanager
def meanwhile(step):
    """Repeat a step in another thread, with a count."""
    done = threading.Event()

    def repeat():
        for count in range(1 << 30):
            step(count)
            if done.wait(0.004 * (count % 7)):
                return

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()


def after(monkeypatch, function, change):
    """Make a change right after the loader's next call of one of its own functions."""
    owner, name = function
    original = getattr(owner, name)

    def changing(*args, **kwargs):
        result = original(*args, **kwargs)
        monkeypatch.setattr(owner, name, original)
        change()
        return result

    monkeypatch.setattr(owner, name, changing)


MOMENTS = {"inspected": (loading.formats, "inspect"), "read": (loading.copying, "copy")}


@pytest.mark.parametrize("moment", MOMENTS.values(), ids=MOMENTS)
@pytest.mark.parametrize("how", ["rewritten", "replaced by a twin", "cut short", "removed"])
@pytest.mark.parametrize("kind", ["npy", "pt", "parquet"])
def test_a_file_that_changes_during_its_load_is_an_error(place, tmp_path, monkeypatch, kind, how, moment):
    path, twin = tmp_path / f"a.{kind}", tmp_path / f"b.{kind}"
    WRITERS[kind](counting(99, 2), path)
    WRITERS[kind](-counting(99, 2), twin)
    for file in (path, twin):
        os.utime(file, ns=(0, 0))
    changes = {
        "rewritten": lambda: WRITERS[kind](-counting(99, 2), path),
        "replaced by a twin": lambda: twin.replace(path),
        "cut short": lambda: os.truncate(path, 10),
        "removed": path.unlink,
    }
    old = place.put("table", counting(3))
    after(monkeypatch, moment, changes[how])
    with pytest.raises(gm.FileError, match=rf"a\.{kind} changed while it was being loaded"):
        place.load("table", path, replace=True)
    assert bits(old[:]) == bits(counting(3))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_rewritten_all_the_time_gives_one_version_and_harms_nobody(place, tmp_path, kind):
    path, bystander = tmp_path / f"a.{kind}", place.put("bystander", counting(9))
    WRITERS[kind](torch.zeros(200_000, 4), path)
    with meanwhile(lambda count: WRITERS[kind](torch.full((200_000, 4), float(count)), path)):
        for _ in range(25):
            try:
                rows = place.load("table", path, replace=True)[:]
            except gm.FileError:
                continue
            assert rows.shape == (200_000, 4)
            assert (rows == rows[0, 0]).all()
    assert bits(bystander[:]) == bits(counting(9))


def test_a_folder_that_is_being_saved_to_always_loads_as_one_of_the_saves(place, tmp_path):
    table = place.zeros("source", (100_000, 4))
    table.save(tmp_path)

    def save(count):
        table[:] = count
        table.save(tmp_path)

    with meanwhile(save):
        for _ in range(25):
            rows = place.load("table", tmp_path, replace=True)[:]
            assert (rows == rows[0, 0]).all()


def test_a_save_leaves_the_parts_that_are_being_loaded_to_the_next_save(place, tmp_path, monkeypatch):
    place.put("earlier", counting(9)).save(tmp_path)
    later = place.put("later", -counting(9))
    after(monkeypatch, (loading.copying, "bands"), lambda: later.save(tmp_path))
    assert place.loaded(tmp_path) == bits(counting(9))
    assert len(list(tmp_path.glob("part-*"))) == 6
    after(monkeypatch, MOMENTS["inspected"], lambda: later.save(tmp_path))  # Before the load has its lock.
    assert place.loaded(tmp_path) == bits(-counting(9))
    assert len(list(tmp_path.glob("part-*"))) == 3


def test_a_changed_value_or_swapped_parts_of_a_save_are_found(place, tmp_path):
    place.put("saved", counting(30, 2)).save(tmp_path / "saved")
    np.save(tmp_path / "before.npy", counting(7, 2).numpy())  # After these, the nodes split each part anew.
    paths, parts = [tmp_path / "before.npy", tmp_path / "saved"], sorted(tmp_path.glob("saved/part-*"))
    assert place.loaded(paths) == bits(torch.cat([counting(7, 2), counting(30, 2)]))
    for part in parts:
        whole = part.read_bytes()
        other = parts[parts.index(part) - 1].read_bytes()
        for damaged in (whole[:-1] + b"\1", whole[:-160] + b"\xff" + whole[-159:], other):
            part.write_bytes(damaged)
            with pytest.raises(gm.FileError, match=f"{part.name} is damaged.*checksum"):
                place.load("table", paths, dtype="float32")
        part.write_bytes(whole)


def test_the_stored_sample_with_checksums_opens(place):
    sample = ROOT / "tests" / "samples" / "saved-v1-checksums"
    assert all(part["crc32"] for part in json.loads((sample / "manifest.json").read_text())["parts"])
    assert place.loaded(sample) == bits(counting(7, 3).bfloat16())
