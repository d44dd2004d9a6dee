"""Checkpoints with handles beside the weights, as users have stored them."""

import io
import pickle
import pickletools
import sys

import pytest
import torch

import gpumuster as gm
from gpumuster_core import handles
from support.programs import ROOT, output_of

FROM_RELEASE_0_1, OF_FORMAT_1 = (ROOT / "tests" / "samples" / f"handles-{name}.pt" for name in ("0.1", "v1"))
HANDLES = ("table", "notes", "agents", "append")


def load(file):
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("sample", [FROM_RELEASE_0_1, OF_FORMAT_1], ids=lambda path: path.name)
def test_a_checkpoint_with_handles_loads_with_its_weights(sample):
    checkpoint = load(sample)
    assert checkpoint["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert [repr(checkpoint[name]) for name in HANDLES] == [
        "<ShardedTensor 'table' (6, 2) torch.int64, 96 bytes in 2 shards on 2 nodes>",
        "<shared list 'notes' on rank 0>",
        "<shared dict 'agents' on each rank>",
        "<method notes.append>",
    ]


def test_release_0_1s_checkpoint_loads_in_a_program_that_has_not_imported_gpumuster():
    code = "import sys, torch; c = torch.load(sys.argv[1], weights_only=False); print(c['diagnosis'], c['finding'])"
    printed = output_of(sys.executable, "-c", code, FROM_RELEASE_0_1)
    assert printed.startswith("Ranks 0, 1:\n  idle Finding(check='nodes'")


@pytest.mark.parametrize("saved_again", [False, True])
def test_using_a_handle_of_release_0_1_says_that_its_group_is_gone(saved_again):
    checkpoint = load(FROM_RELEASE_0_1)
    if saved_again:
        with pytest.warns(UserWarning, match="holds no rows"):
            torch.save(checkpoint, file := io.BytesIO())
        checkpoint = load(io.BytesIO(file.getvalue()))
    table, notes, agents, append = (checkpoint[name] for name in HANDLES)
    uses = [lambda: table[[0]], lambda: table.index_add_([5], 1), lambda: gm.drop(table)]
    for use in [*uses, lambda: len(notes), lambda: agents.keys(), lambda: append(1)]:
        with pytest.raises(gm.NotFoundError, match="group 'g' is gone"):
            use()


@pytest.mark.parametrize("name", HANDLES)
def test_a_pickled_handle_names_one_function_and_no_class(name):
    pickled = pickle.dumps(load(OF_FORMAT_1)[name], 2)
    named = [argument for step, argument, _ in pickletools.genops(pickled) if step.name == "GLOBAL"]
    assert named == ["gpumuster_core.handles load"]


def test_a_handle_of_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(gm.VersionError, match="Upgrade"):
        handles.load(handles.VERSION + 1, "tensor", {})


def test_handles_to_weights_and_replay_buffers_load_and_name_no_class():
    checkpoint = load(ROOT / "tests" / "samples" / "handles-rl-v1.pt")
    weights, buffer = checkpoint["weights"], checkpoint["buffer"]
    assert repr(weights) == "<Weights 'policy' of group 'test'>"
    assert (buffer.storage.max_size, buffer.batch_size, buffer.sampler.beta) == (7, 3, 0.25)
    for handle in (weights, buffer):
        steps = pickletools.genops(pickle.dumps(handle, 3))
        assert [argument for step, argument, _ in steps if step.name == "GLOBAL"] == ["gpumuster_core.handles load"]
