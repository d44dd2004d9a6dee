"""Patterns, lists and folders lead to the right files, and every refusal names the true cause."""

import gzip
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpumuster as gm
from support.values import bits, counting

WHOLE = counting(12, 2)


def write_parts(folder):
    folder.mkdir(exist_ok=True)
    for number in range(12):
        np.save(folder / f"part-{number}.npy", WHOLE[number : number + 1].numpy())


def test_a_pattern_and_a_list_of_numbered_files_are_joined_in_natural_order(place, tmp_path, monkeypatch):
    write_parts(folder := tmp_path / "run [1]")
    (folder / "._part-3.npy").write_bytes(b"\x00\x05\x16\x07")
    monkeypatch.chdir(folder)
    for path in (folder / "part-*.npy", "*.npy", tmp_path / "**" / "*.npy", tmp_path / "**", f"file://{folder}/p*"):
        assert place.loaded(path) == bits(WHOLE), path
    assert place.loaded(sorted(folder.glob("part-*"))) == place.loaded(folder.glob("part-*")) == bits(WHOLE)


def test_any_other_list_keeps_its_order_and_may_mix_formats(place, tmp_path):
    np.savez(tmp_path / "train.npz", WHOLE[:5].numpy())
    torch.save(WHOLE[5:9], tmp_path / "test.pt")
    place.put("rest", WHOLE[9:]).save(tmp_path / "rest")
    paths = [tmp_path / "train.npz", tmp_path / "test.pt", tmp_path / "rest"]
    assert place.loaded(paths) == bits(WHOLE)
    assert place.loaded(paths * 2) == bits(WHOLE.repeat(2, 1))


def test_a_path_that_exists_is_never_a_pattern(place, tmp_path):
    np.save(tmp_path / "a1.npy", counting(2).numpy())
    assert place.loaded(tmp_path / "a[1].npy") == bits(counting(2))
    np.save(tmp_path / "a[1].npy", counting(3).numpy())
    assert place.loaded(tmp_path / "a[1].npy") == bits(counting(3))


def test_parts_that_disagree_are_refused_by_name(place, tmp_path):
    write_parts(tmp_path)
    np.save(tmp_path / "part-7.npy", WHOLE[7:8].int().numpy())
    with pytest.raises(gm.MismatchError, match=r"part-7\.npy holds \(1, 2\) int32, but .*part-0\.npy.*dtype="):
        place.load("table", tmp_path / "*.npy")
    assert place.loaded(tmp_path / "*.npy", dtype="float16") == bits(WHOLE.half())
    np.save(tmp_path / "part-7.npy", counting(2, 1).numpy())
    with pytest.raises(gm.MismatchError, match=r"part-7\.npy holds \(2, 1\) int64.*shape"):
        place.load("table", tmp_path / "*.npy", dtype="float16")


def test_what_is_missing_is_named(place, tmp_path):
    write_parts(tmp_path)
    for path, error, said in (
        (tmp_path / "*.parquet", gm.NotFoundError, r"\*\.parquet on .* none matches"),
        ([tmp_path / "part-1.npy", tmp_path / "part-99.npy"], gm.NotFoundError, r"no file .*part-99\.npy"),
        ([], gm.InvalidError, "empty"),
        (WHOLE.numpy(), gm.InvalidError, "use put"),
        (Path("s3://bucket/x.npy"), gm.InvalidError, "lost a slash"),
        ("nosuchstore://bucket/x.npy", gm.FileError, "Protocol not known"),
        (f"{tmp_path}/a\0*", gm.InvalidError, "NUL"),
        ("~nosuchuser/x.npy", gm.NotFoundError, "~nosuchuser/x.npy"),
    ):
        with pytest.raises(error, match=said):
            place.load("table", path)


def test_a_folder_with_one_model_loads_beside_other_files(place, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    torch.save({"weight": WHOLE}, tmp_path / "model.pt")
    assert place.loaded(tmp_path) == bits(WHOLE)
    torch.save({"weight": WHOLE}, tmp_path / "best.ckpt")
    with pytest.raises(gm.FileError, match=r"holds best\.ckpt, model\.pt\. Name one"):
        place.load("table", tmp_path)
    safetensors.torch.save_file({"weight": -WHOLE}, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07")
    assert place.loaded(tmp_path) == bits(-WHOLE)


def test_only_a_folder_with_a_saves_parts_is_called_an_unfinished_save(place, tmp_path):
    with pytest.raises(gm.FileError, match="is empty"):
        place.load("table", tmp_path)
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(gm.FileError, match=r"holds cat\.jpg, so it has no saved tensor"):
        place.load("table", tmp_path)
    place.put("saved", WHOLE).save(tmp_path)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(gm.FileError, match="did not finish"):
        place.load("table", tmp_path)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\x89HDF\r\n\x1a\n", "HDF5.*put"),
        (WHOLE.numpy().tobytes(), r"unknown format.*put.*np\.memmap"),
        (np.full(9, -1).tobytes(), "unknown format"),
        (gzip.compress(b"\x93NUMPY"), "gzip"),
        (pickle.dumps(WHOLE.numpy()), "plain pickle"),
        (b"<!DOCTYPE html>", "web page"),
        (b'{"hidden_size": 3}', "is JSON, but neither"),
        (b'{"x": 1}\n{"x": 2}\n', "JSON"),
    ],
    ids=range(8),
)
def test_a_file_in_another_format_is_called_what_it_is(place, tmp_path, content, said):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(gm.FileError, match=rf"a\.npy .*{said}"):
        place.load("table", tmp_path / "a.npy")


def test_a_pattern_over_a_save_gives_its_rows_once(place, tmp_path):
    place.put("saved", WHOLE).save(tmp_path)
    assert place.loaded(tmp_path / "*") == place.loaded(list(tmp_path.glob("[!.]*"))) == bits(WHOLE)


def test_files_load_from_inside_an_archive(place, tmp_path):
    write_parts(tmp_path / "parts")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "parts")
    assert place.loaded(f"zip://part-1.npy::{archive}") == bits(WHOLE[1:2])
    assert place.loaded(f"zip://part-*.npy::{archive}") == bits(WHOLE)


def test_a_missing_temporary_folder_is_not_called_a_missing_file(place, tmp_path, monkeypatch):
    safetensors.torch.save_file({"weight": WHOLE}, tmp_path / "a")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(gm.FileError, match="takes a temporary file"):
        place.load("table", tmp_path / "a")
