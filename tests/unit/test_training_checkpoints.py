"""optimizer.save and optimizer.load, on real node servers."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpumuster as gm
from gpumuster_core.rows.io import manifest, restoring, saving
from support.peers import node_servers
from support.programs import ROOT
from support.tables import Place
from support.training import KINDS, everything, made_up_job, ours, train
from support.values import bits, counting
from support.waiting import eventually


@pytest.fixture(scope="module")
def five_shards():
    with node_servers(2, 30, rank_nodes=(0, 1, 0, 1, 1)) as started:
        yield Place(*started)


def contents(optimizer):
    return [bits(tensor) for module in optimizer._modules.values() for tensor in everything(module, optimizer).values()]


def trained(place, kind="Adagrad", names=("users", "items"), shape=(7, 2), dtype=torch.bfloat16, lr=0.5, **options):
    """With another `lr`, it takes a second step, so that its state differs too."""
    modules = [
        gm.nn.Embedding(place.put(name, counting(*shape, start=20 * number).to(dtype), replace=True))
        for number, name in enumerate(names)
    ]
    optimizer = getattr(gm.optim, kind)(modules, lr=lr, **options)
    for _ in range(1 if lr == 0.5 else 2):
        sum(module(torch.tensor([1, 6, 6])).sum() for module in modules).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_training_resumed_on_other_shards_equals_training_that_went_on(place, five_shards, tmp_path, kind, dtype):
    job = made_up_job(5, kind, steps=10, dtype=dtype, rows=23)
    module, optimizer = ours(job, place.put("words", job.weights))
    optimizer.param_groups[0]["lr"] *= 0.7
    train(module, optimizer, job.batches[:5])
    optimizer.save(tmp_path)
    train(module, optimizer, job.batches[5:])
    module, resumed = ours(job, five_shards.zeros("renamed", job.weights.shape, dtype, replace=True))
    resumed.load(tmp_path)
    train(module, resumed, job.batches[5:])
    assert contents(resumed) == contents(optimizer)
    assert resumed.param_groups[0] | {"params": []} == optimizer.param_groups[0] | {"params": []}


def test_the_stored_sample_opens(place):
    sample = ROOT / "tests" / "samples" / "checkpoint-v1"
    expected, optimizer = contents(trained(place)), trained(place, names=("a", "b"), lr=3)
    optimizer.load(sample)
    assert contents(optimizer) == expected
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert place.loaded(sample, "items") == bits(place.tensor("items")[:])
    assert place.loaded(sample, "items/step") == bits(torch.tensor([1]))
    with pytest.raises(gm.InvalidError, match=r"'items', 'users'\.$"):
        place.load("which", sample)


def test_the_only_table_of_a_checkpoint_needs_no_key(place, tmp_path):
    trained(place, names=["words"]).save(tmp_path)
    assert place.loaded(tmp_path) == bits(place.tensor("words")[:])


@pytest.mark.parametrize(
    ("difference", "naming"),
    [
        ({"kind": "SGD"}, "adagrad"),
        ({"names": ["users"]}, "items"),
        ({"names": ["items", "users"]}, "groups of tables"),
        ({"shape": (8, 2)}, r"\(7, 2\)"),
        ({"dtype": torch.float16}, "bfloat16"),
        ({"master_weights": False}, "master_weights=True"),
    ],
    ids=str,
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(place, tmp_path, difference, naming):
    trained(place).save(tmp_path)
    optimizer = trained(place, lr=3, **difference)
    before = contents(optimizer)
    with pytest.raises(gm.MismatchError, match=naming):
        optimizer.load(tmp_path)
    assert (contents(optimizer), optimizer.param_groups[0]["lr"]) == (before, 3)


def edit_manifest(folder, change):
    content = json.loads((folder / manifest.FILE).read_text())
    change(content)
    (folder / manifest.FILE).write_text(json.dumps(content))


def first_settings(content):
    return content["optimizer"]["param_groups"][0]["settings"]


def last_part(folder):
    return max(folder.glob("part-*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: last_part(folder).write_bytes(last_part(folder).read_bytes()[:-1] + b"!"),
        lambda folder: last_part(folder).write_bytes(last_part(folder).read_bytes()[:-1]),
        lambda folder: last_part(folder).unlink(),
        lambda folder: (folder / manifest.FILE).unlink(),
        lambda folder: (folder / manifest.FILE).write_text('{"format": "gpumuster.checkpoint", "ver'),
        lambda folder: edit_manifest(folder, lambda content: content.update(version=2)),
        lambda folder: edit_manifest(folder, lambda content: content.pop("optimizer")),
        lambda folder: edit_manifest(folder, lambda content: content["tensors"]["items"]["parts"].pop()),
        lambda folder: edit_manifest(folder, lambda content: content["tensors"]["items"].update(dtype="float3")),
        lambda folder: edit_manifest(folder, lambda content: first_settings(content).update(lr="fast")),
        shutil.rmtree,
    ],
)
def test_a_damaged_checkpoint_changes_nothing(place, tmp_path, damage):
    trained(place).save(tmp_path)
    damage(tmp_path)
    optimizer = trained(place, lr=3)
    before = contents(optimizer)
    with pytest.raises((gm.FileError, gm.NotFoundError), match=tmp_path.name):
        optimizer.load(tmp_path)
    assert (contents(optimizer), optimizer.param_groups[0]["lr"]) == (before, 3)


def test_a_save_that_dies_leaves_the_earlier_checkpoint_whole(place, tmp_path):
    first = trained(place)
    first.save(tmp_path)
    expected, parts, second = contents(first), len(list(tmp_path.glob("part-*"))), trained(place, lr=3)
    if not (child := os.fork()):
        saving.manifest.encode = lambda *_: os._exit(9)  # The new parts are there by then, and the manifest is not.
        second.save(tmp_path)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    second.load(tmp_path)
    assert contents(second) == expected
    second.save(tmp_path)
    assert len(list(tmp_path.glob("part-*"))) == parts


def test_a_checkpoint_and_a_saved_tensor_never_replace_each_other(place, tmp_path):
    optimizer = trained(place)
    optimizer.save(tmp_path / "checkpoint")
    place.tensor("users").save(tmp_path / "tensor")
    with pytest.raises(gm.FileError, match="holds a saved tensor"):
        optimizer.save(tmp_path / "tensor")
    with pytest.raises(gm.FileError, match="holds an optimizer's checkpoint"):
        place.tensor("items").save(tmp_path / "checkpoint")
    with pytest.raises(gm.MismatchError, match=r"group\.load"):
        optimizer.load(tmp_path / "tensor")
    assert place.loaded(tmp_path / "tensor") == place.loaded(tmp_path / "checkpoint", "users")


def test_what_cannot_be_saved_is_refused_before_anything_is_written(place, tmp_path):
    optimizer = trained(place)
    with pytest.raises(gm.InvalidError, match="URL"):
        optimizer.save("s3://bucket/checkpoint")
    optimizer.param_groups[0]["hook"] = print
    with pytest.raises(gm.InvalidError, match="'hook'"):
        optimizer.save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_only_the_cluster_has_is_saved_and_loaded_there(place, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_has_parent", lambda folder: False)
    monkeypatch.setattr(restoring.paths, "is_here", lambda path: False)
    first = trained(place, "SparseAdam", lr=torch.tensor([0.5]), betas=(0.5, 0.6))
    first.save(tmp_path)
    expected, second = contents(first), trained(place, "SparseAdam", lr=torch.tensor(3.0))
    second.load(tmp_path)
    assert contents(second) == expected
    assert [second.param_groups[0][name] for name in ("lr", "betas")] == [torch.tensor(0.5), (0.5, 0.6)]


def test_a_load_forgets_prefetched_rows(place, tmp_path):
    trained(place, names=["words"]).save(tmp_path)
    expected, optimizer = place.tensor("words")[[6]], trained(place, names=["words"], lr=3)
    (embedding,) = optimizer._modules.values()
    embedding.prefetch(torch.tensor([6]))
    embedding._lookups._ahead[0].rows.result(30)
    optimizer.load(tmp_path)
    assert torch.equal(embedding(torch.tensor([6])), expected)


@pytest.mark.parametrize(("failure", "expected"), [(None, ["first"]), (ConnectionResetError, ["first", "second"])])
def test_a_holder_reads_once_for_all_who_ask_at_once_unless_the_first_goes(failure, expected):
    restorer, reads, may_end = restoring.Restorer(None), [], threading.Event()

    def read(name):
        reads.append(name)
        assert may_end.wait(30)
        if failure and name == "first":
            raise failure
        return name

    with ThreadPoolExecutor(2) as pool:
        pool.submit(restorer._once, "key", lambda: read("first"))
        eventually(lambda: reads)
        second = pool.submit(restorer._once, "key", lambda: read("second"))
        eventually(lambda: restorer._under_way["key"]._condition._waiters)
        may_end.set()
        assert (second.result(30), reads) == (expected[-1], expected)
    assert restorer._once("key", lambda: "again") == "again"
