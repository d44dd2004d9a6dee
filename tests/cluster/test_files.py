"""Loading the files that other libraries write, and saving."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpumuster as gm
from gpumuster_core.rows import progress
from gpumuster_core.rows.io import paths, saving
from support.programs import ROOT
from support.values import DTYPES, bits, counting, random_bits

SAMPLE = ROOT / "tests" / "samples" / "saved-v1"


def loaded(group, path, key=None, **options):
    table = group.load("loaded", path, key, **options)
    rows = table[:]
    gm.drop(table)
    return bits(rows)


@pytest.fixture
def unseen(tmp_path):
    """A folder that only this process has: for the nodes, the same path leads elsewhere."""
    (tmp_path / "unseen").mkdir()
    descriptor = os.open(tmp_path / "unseen", os.O_RDONLY)
    os.dup2(descriptor, 900)
    yield Path("/proc/self/fd/900")
    os.close(descriptor)
    os.close(900)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_files_of_every_dtype_and_layout_load_bit_for_bit(group, tmp_path, dtype):
    whole, path = random_bits((7, 3, 2), dtype), tmp_path / "data.txt"
    if dtype != torch.complex128:
        safetensors.torch.save_file({"a": counting(3), "b": whole}, path)
        assert loaded(group, path, "b") == bits(whole)
    too_new = "float8" in str(dtype) or dtype in (torch.uint16, torch.uint32, torch.uint64)
    for zipped in [True] if too_new else [True, False]:  # torch cannot read those back from its old format.
        torch.save(
            {"model": {"view": whole[1:].transpose(0, 1)}, "step": 3}, path, _use_new_zipfile_serialization=zipped
        )
        assert loaded(group, path) == bits(whole[1:].transpose(0, 1))
    for order in "CF" if "float8" not in str(dtype) and dtype != torch.bfloat16 else "":
        for array in (whole.numpy(), whole.numpy().byteswap().view(whole.numpy().dtype.newbyteorder())):
            with path.open("wb") as file:
                np.save(file, np.asarray(array, order=order))
            assert loaded(group, path) == bits(whole)
    group.put("table", whole).save(tmp_path / "saved")
    assert loaded(group, tmp_path / "saved") == bits(whole)


def test_torchs_files_are_read_by_key_whatever_their_name_or_compression(group, tmp_path):
    weight = torch.nn.Parameter(counting(5, 2).float())
    torch.save({"layers": [{"weight": weight}, {"weight": -weight}]}, path := tmp_path / "really.safetensors")
    with pytest.raises(gm.InvalidError, match=r"Its keys: 'layers\.0\.weight', 'layers\.1\.weight'"):
        group.load("table", path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for file in (path, tmp_path / "packed"):
        assert loaded(group, file, "layers.1.weight") == bits(-weight.detach())


def test_code_in_a_file_is_never_run(group, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": counting(2), "trap": Trap()}, tmp_path / "trap.pt")
    np.save(tmp_path / "trap.npy", np.array([Trap()]))
    assert loaded(group, tmp_path / "trap.pt") == bits(counting(2))
    with pytest.raises(gm.InvalidError, match="dtype object"):
        group.load("table", tmp_path / "trap.npy")
    assert not (tmp_path / "ran").exists()


def test_a_hugging_face_index_leads_to_the_file_with_the_key(group, tmp_path):
    from huggingface_hub import save_torch_state_dict

    save_torch_state_dict({"a": counting(50, 2), "b": counting(50, 2, start=100)}, tmp_path, max_shard_size=900)
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert loaded(group, path, "b") == bits(counting(50, 2, start=100))
    with pytest.raises(gm.InvalidError, match="Its keys: 'a', 'b'"):
        group.load("table", tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(gm.FileError, match=r"00002-of-00002\.safetensors is missing"):
        group.load("table", tmp_path, "b")


def test_damaged_and_unknown_files_are_refused_with_the_cause(group, tmp_path):
    np.save(tmp_path / "a.npy", counting(99).numpy())
    np.savez(tmp_path / "a.npz", counting(99).numpy())
    torch.save(counting(99), tmp_path / "a.pt")
    safetensors.torch.save_file({"a": counting(99)}, tmp_path / "a.safetensors")
    cases = [((tmp_path / f"a.{kind}").read_bytes()[:-30], "cut short") for kind in ("npy", "npz", "pt", "safetensors")]
    cases += [(b"", "empty"), (b"version https://git-lfs", "LFS")]
    cases += [(b"1,2\n3,4\n", r"safetensors.*\.npy.*\.pt"), (b'{"weight_map": {"a": "../a"}}', "outside its folder")]
    for content, said in cases:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(gm.FileError, match=said):
            group.load("table", tmp_path / "bad")
    assert group.tensors() == {}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_files_that_the_nodes_cannot_see_pass_through_the_client(group, tmp_path, unseen, device):
    whole = counting(300_000, 8)
    np.save(unseen / "table.npy", whole.numpy())
    assert group.run(lambda: (unseen / "table.npy").exists()) == [False] * 4
    table = group.load("table", unseen / "table.npy", device=device)
    for folder in (unseen / "saved", tmp_path / "saved"):
        table.save(folder)
        assert loaded(group, folder, device=device) == bits(whole)


def test_a_long_load_shows_progress_and_a_short_one_nothing(group, tmp_path, capsys, monkeypatch):
    np.save(tmp_path / "table.npy", np.arange(4 << 20))
    monkeypatch.setattr(progress, "SILENT_SECONDS", 1000)
    group.load("short", tmp_path / "table.npy")
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    group.options(quiet=True).load("quiet", tmp_path / "table.npy")
    group.load("long", tmp_path / "table.npy")
    lines = [line.partition(",")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["Loading 'long': 25% of 32 MiB", "Loading 'long': 100% of 32 MiB"]


def test_a_saved_tensor_is_plain_safetensors_and_a_new_save_replaces_it(group, tmp_path, http):
    table = group.put("table", counting(9, 2))
    (tmp_path / "notes.txt").write_text("mine")
    table.save(tmp_path)
    table[0] = -1
    assert http.post("/v1/groups/shared/tensors/table/save", json={"path": str(tmp_path)}).status_code == 204
    names = [part["file"] for part in json.loads((tmp_path / "manifest.json").read_text())["parts"]]
    assert torch.equal(torch.cat([safetensors.torch.load_file(tmp_path / name)["rows"] for name in names]), table[:])
    assert {path.name for path in tmp_path.iterdir()} == {*names, "manifest.json", ".lock", "notes.txt"}


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)], ids=str)
def test_an_empty_tensor_is_saved_with_its_shape(group, tmp_path, shape):
    group.zeros("table", shape).save(tmp_path)
    assert loaded(group, tmp_path) == bits(torch.zeros(shape))


def test_an_interrupted_save_leaves_the_earlier_one_whole(group, tmp_path):
    table = group.put("table", counting(9, 2))
    table.save(tmp_path)
    table[:] = 0
    if not (child := os.fork()):
        saving.manifest.encode = lambda *_: os._exit(9)  # The new parts are there by then, and the manifest is not.
        table.save(tmp_path)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert len(list(tmp_path.glob("part-*"))) == 4
    assert loaded(group, tmp_path) == bits(counting(9, 2))
    table.save(tmp_path)
    assert len(list(tmp_path.glob("part-*"))) == 2


def test_saving_never_replaces_somebody_elses_file(group, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    table = group.put("table", counting(4))
    for path, said in ((tmp_path, "not the manifest of a saved tensor"), (tmp_path / "manifest.json", "is a file")):
        with pytest.raises(gm.FileError, match=said):
            table.save(path)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "a web app"}'


def test_a_tensor_that_was_saved_in_format_1_opens(group):
    assert loaded(group, SAMPLE) == bits(counting(7, 3).bfloat16())


def test_a_part_that_is_cut_short_swapped_or_missing_is_detected(group, tmp_path):
    first, last = sorted(Path(shutil.copytree(SAMPLE, tmp_path / "saved")).glob("part-*"))
    for content, said in (
        (last.read_bytes()[:-1], "cut short"),
        (first.read_bytes(), r"expects \(3, 3\)"),
        (None, "missing"),
    ):
        last.write_bytes(content) if content else last.unlink()
        with pytest.raises(gm.FileError, match=f"{last.name}.*{said}"):
            group.load("table", tmp_path / "saved")


def test_a_distributed_checkpoint_of_tensors_that_are_split_by_rows_and_columns_loads(group, tmp_path):
    whole = counting(7, 5, 2).float()

    def save():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2))
        splits = {"rows": [Shard(0), Shard(0)], "both": [Shard(1), Shard(0)], "copies": [Replicate(), Shard(2)]}
        dcp.save({key: distribute_tensor(whole, mesh, split) for key, split in splits.items()}, checkpoint_id=tmp_path)

    group.run(save)
    for key in ("rows", "both", "copies"):
        assert loaded(group, tmp_path, key) == bits(whole)
        assert loaded(group, tmp_path, key, device="cuda", dtype="float16") == bits(whole.half())


def test_files_that_only_the_nodes_see_are_loaded_by_them(group, tmp_path, monkeypatch, capsys):
    for number, rows in enumerate(counting(12, 2).split(1)):
        np.save(tmp_path / f"{number}.npy", rows.numpy())
    monkeypatch.setattr(paths, "is_here", lambda path: False)
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    assert loaded(group, tmp_path / "*.npy") == bits(counting(12, 2))
    assert "100% of 192 bytes" in capsys.readouterr().err
