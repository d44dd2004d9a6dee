"""The optimizers of gm.optim against torch's, on real node servers."""

import copy
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpumuster as gm
from support.training import KINDS, assert_trained_as_by_torch, everything, made_up_job, ours, train
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

WEIGHTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([11, 0, 5, 5])


@pytest.fixture
def embedding(place):
    return gm.nn.Embedding(place.put("words", WEIGHTS))


@pytest.fixture
def reference():
    return torch.nn.Embedding.from_pretrained(WEIGHTS.clone(), freeze=False, sparse=True)


def step(embedding, optimizer, ids=IDS):
    optimizer.zero_grad()
    embedding(ids).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_rows_and_state_are_torchs(place, kind, dtype):
    for seed in range(8):
        job = made_up_job(seed + 100 * dtype.itemsize, kind, dtype=dtype)
        module, optimizer = ours(job, place.put(f"table-{seed}", job.weights))
        train(module, optimizer, job.batches)
        assert_trained_as_by_torch(job, everything(module, optimizer))


def test_a_step_of_many_chunks_is_torchs(place):
    job = made_up_job(0, "SparseAdam", rows=5000)
    job.weights, job.module, job.options = torch.randn(5000, 300), "Embedding", {}
    job.batches = [[[([torch.randint(5000, (6000,))], torch.rand(6000, 300))]]] * 2
    module, optimizer = ours(job, place.put("table", job.weights))
    train(module, optimizer, job.batches)
    assert_trained_as_by_torch(job, everything(module, optimizer))


@pytest.mark.parametrize(("master_weights", "expected"), [(True, 0.9), (False, 1)])
def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(place, master_weights, expected):
    embedding = gm.nn.Embedding(place.put("table", torch.ones(1, 1, dtype=torch.bfloat16)))
    optimizer = gm.optim.SGD([embedding], lr=0.001, master_weights=master_weights)
    for _ in range(100):
        embedding(torch.tensor(0)).backward()
        optimizer.step()
    assert embedding.table[0] == torch.tensor(expected, dtype=torch.bfloat16)
    embedding.table[0] = 4  # The master weights must not bring the old value back.
    embedding(torch.tensor(0)).backward(torch.tensor([1000], dtype=torch.bfloat16))
    optimizer.step()
    assert embedding.table[0] == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.5, 10, cycle_momentum="betas" in optimizer.defaults
        ),
    ],
)
def test_torchs_schedulers_work(embedding, reference, kind, schedule):
    for module, optimizer in (
        (embedding, getattr(gm.optim, kind)([embedding], lr=torch.tensor(0.1))),
        (reference, getattr(torch.optim, kind)(reference.parameters(), lr=torch.tensor(0.1))),
    ):
        scheduler = schedule(optimizer)
        for _ in range(5):
            step(module, optimizer)
            scheduler.step()
    torch.testing.assert_close(embedding.table[:], reference.weight)


def test_two_modules_on_one_table_are_tied_and_groups_have_their_own_settings(place, embedding, reference):
    bag, other = gm.nn.EmbeddingBag(place.tensor("words"), "sum"), gm.nn.Embedding(place.put("other", WEIGHTS))
    optimizer = gm.optim.Adagrad([{"params": iter([embedding, bag]), "eps": 1}], lr=0.1)
    optimizer.add_param_group({"params": other, "lr": 2})
    (embedding(IDS).sum() - 3 * bag(IDS[None, 1:]).sum() + other(IDS).sum()).backward()
    optimizer.step()
    (reference(IDS).sum() - 3 * reference(IDS[1:]).sum()).backward()
    torch.optim.Adagrad(reference.parameters(), lr=0.1, eps=1).step()
    torch.testing.assert_close(embedding.table[:], reference.weight)
    torch.testing.assert_close(other.table[IDS], WEIGHTS[IDS] - 2)
    with pytest.raises(gm.InvalidError, match="two parameter groups"):
        gm.optim.SGD([{"params": embedding}, {"params": bag}])


def test_a_step_uses_the_gradient_up_and_zero_grad_forgets_it(embedding):
    optimizer = gm.optim.Adagrad(embedding, lr=1)
    count = optimizer.state_tables(embedding)["step"]
    assert optimizer.step(lambda: embedding(IDS).sum().backward() or "loss") == "loss"
    optimizer.step()
    embedding(IDS).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert count[0] == 1
    embedding(IDS).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert count[0] == 2
    torch.testing.assert_close(embedding.table[IDS], WEIGHTS[IDS] - 1)


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_gradients_are_clipped_with_the_models(embedding, norm_type, max_norm):
    dense, tied = torch.nn.Embedding.from_pretrained(WEIGHTS.clone(), freeze=False), copy.deepcopy(embedding)
    head = torch.nn.Linear(3, 1)
    same_head, optimizer = copy.deepcopy(head), gm.optim.SGD([embedding, tied], lr=1)
    head(embedding(IDS) + tied(IDS.flip(0))).square().sum().backward()
    same_head(dense(IDS) + dense(IDS.flip(0))).square().sum().backward()
    torch.testing.assert_close(
        gm.optim.clip_grad_norm_([*head.parameters(), optimizer], max_norm, norm_type),
        torch.nn.utils.clip_grad_norm_([*same_head.parameters(), dense.weight], max_norm, norm_type),
    )
    optimizer.step()
    torch.testing.assert_close(head.weight.grad, same_head.weight.grad)
    torch.testing.assert_close(embedding.table[:], WEIGHTS - dense.weight.grad)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_unscales_and_skips_a_step_that_has_overflowed(embedding, reference, unscale_first):
    head, scales = torch.nn.Linear(3, 2), []
    for module, optimizer in (
        (embedding, gm.optim.Adagrad([embedding], lr=0.1, eps=1)),
        (reference, torch.optim.Adagrad(reference.parameters(), lr=0.1, eps=1)),
    ):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)  # The first steps overflow float16.
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = head(module(IDS)).float().sum()
            scaler.scale(loss).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1] < 2**17
    assert not torch.equal(reference.weight, WEIGHTS)
    torch.testing.assert_close(embedding.table[:], reference.weight)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_takes_a_step_without_a_gradient(embedding, unscale_first):
    optimizer, scaler = gm.optim.SGD([embedding]), torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
    scaler.scale(torch.ones((), requires_grad=True)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 8


def test_a_scaled_step_that_was_refused_can_be_taken_again(embedding):
    optimizer, scaler = gm.optim.SGD([embedding], lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(embedding(torch.tensor([1])).sum()).backward()
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(gm.InvalidError, match="momentum"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["momentum"] = 0
    scaler.step(optimizer)
    torch.testing.assert_close(embedding.table[1], WEIGHTS[1] - 1)


def test_clipping_after_an_overflow_in_the_table_keeps_the_model_finite(embedding):
    bias, optimizer = torch.ones(1, requires_grad=True), gm.optim.SGD([embedding])
    (embedding(IDS).sum() * torch.nan + bias).backward()
    assert gm.optim.clip_grad_norm_([bias, optimizer], 1).isnan()
    assert bias.grad == 0
    with pytest.raises(RuntimeError, match="non-finite"):
        gm.optim.clip_grad_norm_(optimizer, 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *(("SGD", name, 0.5) for name in ("momentum", "dampening", "weight_decay")),
        *(("SGD", name, True) for name in ("nesterov", "foreach", "fused", "differentiable")),
        *(("Adagrad", name, -1) for name in ("lr", "lr_decay", "eps", "initial_accumulator_value", "weight_decay")),
        *(("SparseAdam", "lr", value) for value in (float("nan"), "0.1", torch.ones(2), torch.ones(2).numpy())),
        *(("SparseAdam", "betas", value) for value in ((0.9, 1), 0.9)),
        ("SparseAdam", "eps", 0),
    ],
)
def test_a_bad_setting_is_refused_by_name_and_makes_no_state(place, embedding, kind, name, value):
    with pytest.raises(gm.InvalidError, match=f"^{name}"):
        getattr(gm.optim, kind)([embedding], **{name: value})
    assert list(place.tensors()) == ["words"]


def test_momentum_is_refused_in_a_group_and_from_a_scheduler_and_the_gradient_is_kept(embedding):
    with pytest.raises(gm.InvalidError, match="momentum"):
        gm.optim.Adagrad([{"params": [embedding], "momentum": 0.9}])
    optimizer = gm.optim.SGD([embedding], lr=0.1)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    with pytest.raises(gm.InvalidError, match="cycle_momentum=False"):
        step(embedding, optimizer)
    assert embedding.grad is not None
    assert torch.equal(embedding.table[:], WEIGHTS)


@pytest.mark.parametrize(("name", "value"), [("collective", True), ("master_weights", False), ("eps", 0)])
def test_a_group_cannot_set_what_would_be_ignored_or_make_nans(embedding, name, value):
    with pytest.raises(gm.InvalidError, match=f"^{name}"):
        gm.optim.SparseAdam([{"params": [embedding], name: value}])


def test_a_copy_does_not_apply_the_gradient_again(embedding):
    optimizer = gm.optim.SGD([embedding], lr=1)
    embedding(torch.tensor([1])).sum().backward()
    for each in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), optimizer):
        each.step()
    torch.testing.assert_close(embedding.table[1], WEIGHTS[1] - 1)


def test_only_a_gradient_that_no_optimizer_takes_is_warned_of(embedding, recwarn):
    optimizer = gm.optim.SGD([embedding])
    copied, forgotten = copy.deepcopy((embedding, optimizer))[0], copy.deepcopy(embedding)
    for module, expected in ((embedding, []), (copied, []), (forgotten, [True])):
        for _ in range(150):
            module(IDS).sum().backward()
        assert ["freeze=True" in str(warning.message) for warning in recwarn] == expected


def test_only_our_modules_are_taken(embedding, reference):
    for wrong in (embedding.parameters(), reference.parameters(), [reference], embedding.table, {embedding}, None):
        with pytest.raises(gm.InvalidError, match=r"gm\.nn\.Embedding"):
            gm.optim.SGD(wrong)
    with pytest.raises(gm.InvalidError, match="got a Embedding"):
        gm.optim.clip_grad_norm_([embedding], 1)


def test_a_collective_step_needs_a_process_group(embedding):
    with pytest.raises(gm.StateError, match="process group"):
        step(embedding, gm.optim.SGD([embedding], collective=True))


def test_state_is_shared_with_copies_and_later_optimizers(embedding, reference):
    optimizer, torchs = gm.optim.SparseAdam([embedding], 0.1), torch.optim.SparseAdam(reference.parameters(), 0.1)
    for pair in (
        (embedding, optimizer),
        pickle.loads(pickle.dumps((embedding, optimizer))),
        copy.deepcopy((embedding, optimizer)),
        (embedding, gm.optim.SparseAdam([embedding], 0.1)),
    ):
        step(*pair)
        step(reference, torchs)
    torch.testing.assert_close(embedding.table[:], reference.weight)


def test_state_goes_with_its_table(place, embedding):
    optimizer = gm.optim.Adagrad([embedding])
    step(embedding, optimizer)
    assert list(place.tensors()) == ["words", "words.adagrad.sum", "words.adagrad.step"]
    fresh = gm.nn.Embedding(place.put("words", WEIGHTS, replace=True))
    assert list(place.tensors()) == ["words"]
    assert not gm.optim.Adagrad([fresh]).state_tables(fresh)["sum"][:].any()
    with pytest.raises(gm.NotFoundError):
        gm.optim.Adagrad([embedding])
    assert len(place.tensors()) == 3
    gm.drop(fresh.table)
    assert place.tensors() == {}
    assert place.segments() == [0, 0, 0]


@pytest.mark.parametrize(("kind", "state"), [("Adagrad", "sum"), ("Adagrad", "step"), ("SparseAdam", "step")])
def test_a_step_without_its_state_changes_nothing(embedding, kind, state):
    optimizer = getattr(gm.optim, kind)([embedding])
    gm.drop(optimizer.state_tables(embedding)[state])
    with pytest.raises(gm.NotFoundError, match="state has been dropped"):
        step(embedding, optimizer)
    assert torch.equal(embedding.table[:], WEIGHTS)


def test_state_never_takes_over_a_users_tensor_and_fits_the_longest_names(place, embedding):
    place.put("words.adagrad.sum", WEIGHTS)
    with pytest.raises(gm.NameTakenError, match=r"words\.adagrad\.sum"):
        gm.optim.Adagrad([embedding])
    gm.optim.SparseAdam([gm.nn.Embedding(place.put("w" * 127 + last, WEIGHTS.half())) for last in "ab"])
    assert len(place.tensors()) == 2 + 2 * 5


def test_trainers_share_one_step_count_and_each_step_gets_its_own_number(place):
    table = place.zeros("table", (1, 1), torch.float64)

    def work(_):
        embedding = gm.nn.Embedding(table)
        optimizer = gm.optim.Adagrad([embedding], lr=1, lr_decay=1, eps=0, initial_accumulator_value=2.0**60)
        for _ in range(25):
            embedding(torch.tensor(0)).backward()
            optimizer.step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert place.tensor("table.adagrad.step")[0] == 100
    assert table[0].item() * -(2**30) == pytest.approx(sum(1 / number for number in range(1, 101)), rel=1e-12)


def test_killed_trainers_leave_each_row_with_its_state_and_block_nobody(place):
    """Every gradient is 1, so a row's sum of squares says how often it has been stepped, and so what it must be."""
    embedding, rows = gm.nn.Embedding(place.zeros("table", (900, 256), torch.float64)), torch.arange(900)
    optimizer = gm.optim.Adagrad([embedding], lr=1, eps=0)
    state = optimizer.state_tables(embedding)

    def one_step():
        embedding(rows).sum().backward()
        optimizer.step()

    def keep_stepping():
        torch.set_num_threads(1)
        while True:
            one_step()

    for _ in range(5):
        trainers = [multiprocessing.get_context("fork").Process(target=keep_stepping) for _ in range(2)]
        goal = state["step"][0] + 4
        try:
            for trainer in trainers:
                trainer.start()
            eventually(lambda: state["step"][0] >= goal)  # noqa: B023
        finally:
            for trainer in trainers:
                os.kill(trainer.pid, signal.SIGKILL)
                trainer.join()
    one_step()

    def are_in_step():  # What a dead trainer had sent may still be landing.
        counts = state["sum"][:]
        after = -(torch.arange(1, counts.max() + 1, dtype=torch.float64) ** -0.5).cumsum(0)
        return (counts == counts[:, :1]).all() and torch.allclose(embedding.table[:], after[counts.long() - 1])

    eventually(are_in_step)
