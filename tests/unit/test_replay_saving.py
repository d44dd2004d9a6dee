"""Saving a replay buffer and loading it again, in a folder and in a state_dict."""

import io
import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ObservationNorm

import gpumuster as gm
from gpumuster.torchrl import replay_buffer
from support.peers import in_child
from support.programs import ROOT
from support.replay import items, numbers_of, priorities_of, with_priorities
from support.tables import place_on_nodes

pytestmark = pytest.mark.timeout(60)

SAMPLES = ROOT / "tests" / "samples"


def new(place, name="copy", capacity=7, **options):
    return replay_buffer(place, name, capacity, items(0), **{"prioritized": True, **options})


def filled(place, count):
    buffer = new(place, "saved", batch_size=3, alpha=0.9, beta=0.25)
    buffer.extend(with_priorities(items(range(count)), [20 - number for number in range(count)]))
    return buffer


def shifting(by):
    return ObservationNorm(torch.tensor(by), torch.tensor(1.0), in_keys=["state"])


def contents(buffer):
    sampler = buffer.sampler
    settings = sampler.alpha, sampler.beta, sampler.default_priority
    return numbers_of(buffer[:]), priorities_of(buffer), buffer.write_count, settings


def through_a_folder(buffer, other, folder):
    buffer.dumps(folder)
    other.loads(folder)


def through_a_file(buffer, other, folder):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


@pytest.fixture(scope="module")
def other_nodes():
    with place_on_nodes(2, rank_nodes=(0, 0, 1, 1, 1)) as place:
        yield place


@pytest.mark.parametrize("carry", [through_a_folder, through_a_file])
@pytest.mark.parametrize(("count", "before"), [(0, 3), (4, 0), (4, 9), (7, 2), (10, 2)])
def test_a_buffer_goes_on_as_it_was_on_another_number_of_ranks(place, other_nodes, tmp_path, carry, count, before):
    other_nodes.clear()
    buffer, other = filled(place, count), new(other_nodes)
    other.extend(with_priorities(items(range(100, 100 + before)), [99] * before))
    carry(buffer, other, tmp_path)
    assert contents(other) == contents(buffer)
    assert other.add(items(50)) == buffer.add(items(50))
    for each in (buffer, other):
        each.set_rng(torch.Generator().manual_seed(1))
    assert (other.sample(3).exclude("index_generation") == buffer.sample(3).exclude("index_generation")).all()


@pytest.mark.parametrize("carry", [through_a_folder, through_a_file])
def test_uniform_and_prioritized_buffers_load_each_others_saves(place, tmp_path, carry):
    uniform, prioritized = new(place, "uniform", prioritized=False), new(place)
    carry(filled(place, 4), uniform, tmp_path)
    carry(uniform, prioritized, tmp_path)
    assert (numbers_of(prioritized[:]), priorities_of(prioritized)) == ([0, 1, 2, 3], [1] * 4)


@pytest.mark.parametrize("carry", [through_a_folder, through_a_file])
def test_a_load_restores_the_transforms_and_leaves_a_handle_its_batch_size_and_random_numbers(place, tmp_path, carry):
    def generator(seed):
        return torch.Generator().manual_seed(seed)

    saved = new(place, "saved", batch_size=2, prefetch=2, generator=generator(1), transform=shifting(5.0))
    saved.extend(items(range(7)))
    saved.sample()
    loaders = [new(place, batch_size=50, generator=generator(seed), transform=shifting(0.0)) for seed in (2, 3)]
    for loader in loaders:
        carry(saved, loader, tmp_path)
    first, second = (loader.sample() for loader in loaders)
    assert torch.equal(first["state"], items(first["number"])["state"] + 5)
    assert len(first) == 50
    assert first["number"].tolist() != second["number"].tolist()


def test_all_ranks_may_save_and_load_at_once(place, tmp_path):
    buffer = filled(place, 5)
    savers = [new(place.seen_from(node), "saved", batch_size=3, alpha=0.9, beta=0.25) for node in range(3)]
    loaders = [new(place.seen_from(node)) for node in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda saver: saver.dumps(tmp_path), savers))
        list(pool.map(lambda loader: loader.loads(tmp_path), loaders))
    assert contents(loaders[0]) == contents(buffer)
    assert len(list(tmp_path.glob("storage/part-*"))) == 1


def test_the_formats_that_were_released_load(place):
    expected = [7, 8, 9, 3, 4, 5, 6], [13, 12, 11, 17, 16, 15, 14], 10, (0.9, 0.25, 20)
    from_folder, from_file = new(place, "folder"), new(place, "file")
    from_folder.loads(SAMPLES / "replay-v1")
    from_file.load_state_dict(torch.load(SAMPLES / "replay-v1.pt"))
    assert contents(from_folder) == contents(from_file) == expected
    assert from_folder.add(items(0)) == from_file.add(items(0)) == 3


def flip_last_byte(storage):
    (part,) = storage.glob("part-*")
    part.write_bytes(part.read_bytes()[:-1] + b"\x55")


def rewritten(change):
    def rewrite(storage):
        manifest = json.loads((storage / "manifest.json").read_text())
        change(manifest)
        (storage / "manifest.json").write_text(json.dumps(manifest))

    return rewrite


DAMAGES = {
    "checksum": flip_last_byte,
    "is missing": lambda storage: next(storage.glob("part-*")).unlink(),
    "There is no": shutil.rmtree,
    "damaged or cut short": lambda storage: (storage / "manifest.json").write_text('{"format": "gpumu'),
    "Upgrade": rewritten(lambda manifest: manifest.update(version=2)),
    "do not fit each other": rewritten(lambda manifest: manifest["replay"].update(cursor=7)),
    "has the capacity 8": rewritten(lambda manifest: manifest["replay"].update(capacity=8)),
    "lacks 'number'": rewritten(lambda manifest: manifest["replay"]["fields"][0].update(key=["other"])),
    "settings.json": lambda storage: (storage.parent / "sampler" / "settings.json").write_text("{"),
}


@pytest.mark.parametrize("said", DAMAGES)
def test_a_save_that_is_damaged_or_does_not_fit_is_refused_and_changes_nothing(place, tmp_path, said):
    filled(place, 10).dumps(tmp_path)
    buffer = new(place)
    buffer.extend(items([40, 41]))
    before = contents(buffer)
    DAMAGES[said](tmp_path / "storage")
    with pytest.raises(gm.Error, match=said):
        buffer.loads(tmp_path)
    assert contents(buffer) == before


@pytest.mark.parametrize("carry", [through_a_folder, through_a_file])
def test_a_save_whose_transforms_do_not_fit_leaves_the_items_alone(place, tmp_path, carry):
    saved, buffer = new(place, "saved", alpha=0.9, transform=shifting([1.0] * 5)), new(place, transform=shifting([0.0]))
    saved.extend(items(range(7)))
    buffer.extend(items([40, 41]))
    before = contents(buffer)
    with pytest.raises(gm.MismatchError, match=r"(?s)transforms in .* do not fit.*loc"):
        carry(saved, buffer, tmp_path)
    assert contents(buffer) == before


@pytest.mark.parametrize("settings", [{"alpha": float("nan"), "beta": 1}, {"alpha": 0.1, "beta": -1}, {"alpha": 0.1}])
def test_a_state_dict_with_bad_settings_changes_nothing(place, settings):
    state, buffer = filled(place, 10).state_dict(), new(place)
    buffer.extend(items([40, 41]))
    before = contents(buffer)
    with pytest.raises(gm.InvalidError, match="in the state_dict must be a finite number"):
        buffer.load_state_dict(state | {"_sampler": settings})
    assert contents(buffer) == before


def test_a_save_leaves_no_settings_and_no_transforms_of_the_one_before(place, tmp_path):
    new(place, "earlier", alpha=0.9, transform=shifting(5.0)).dumps(tmp_path)
    new(place, "later", prioritized=False).dumps(tmp_path)
    buffer = new(place, alpha=0.5, transform=shifting(0.0))
    buffer.loads(tmp_path)
    assert (buffer.sampler.alpha, buffer.transform[0].loc) == (0.5, 0)


def test_a_save_that_cannot_write_its_transforms_leaves_a_folder_that_loads(place, tmp_path):
    def save_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(gm.FileError, match="File too large"):
            saved.dumps(tmp_path)

    saved, buffer = (
        new(place, "saved", transform=shifting([5.0] * 10_000)),
        new(place, transform=shifting([0.0] * 10_000)),
    )
    saved.dumps(tmp_path)
    with in_child(save_with_little_room):
        pass
    buffer.loads(tmp_path)
    assert buffer.transform[0].loc.tolist() == [5] * 10_000


def test_saves_of_other_things_are_told_apart(place, tmp_path):
    buffer, table = filled(place, 3), place.zeros("table", 3)
    buffer.dumps(tmp_path / "made" / "for it")
    table.save(tmp_path / "storage")
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(7))
    theirs.extend(items([1]))
    with pytest.raises(gm.MismatchError, match="not the state_dict of a buffer from gpumuster"):
        buffer.load_state_dict(theirs.state_dict())
    with pytest.raises(gm.FileError, match="holds a saved tensor"):
        buffer.dumps(tmp_path)
    with pytest.raises(gm.FileError, match="holds a replay buffer"):
        table.save(tmp_path / "made" / "for it" / "storage")
    with pytest.raises(gm.FileError, match="lists a replay buffer"):
        place.load("rows", tmp_path / "made" / "for it" / "storage")
    theirs.dumps(tmp_path / "theirs")
    with pytest.raises(gm.FileError, match="TorchRL's own"):
        buffer.loads(tmp_path / "theirs")
    with pytest.raises(gm.FileError, match="TorchRL's own"):
        buffer.dumps(tmp_path / "theirs")
