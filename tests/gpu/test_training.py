"""Models on GPUs train tables in host memory and on GPUs."""

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.gpus import is_busy, keep_busy
from support.training import (
    KINDS,
    assert_ddp_trains_as_one_process,
    assert_ranks_train_as_torch,
    assert_trained_as_by_torch,
    everything,
    made_up_job,
    ours,
    train,
)

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(("device", "count"), [("cuda", 12), ("cpu", 3)])
def test_a_collective_step_is_torchs_on_the_mean_gradient(group, device, count):
    jobs = [made_up_job(seed, ranks=group.world_size, steps=3, dtype=DTYPES[seed % 4]) for seed in range(count)]
    assert_ranks_train_as_torch(group, jobs, device)


def test_ddp_with_accumulation_a_scaler_and_clipping_trains_as_one_process(group):
    assert_ddp_trains_as_one_process(group, "cuda")


def test_one_rank_trains_saves_and_resumes_while_the_other_waits_in_a_collective(group, tmp_path):
    jobs = [made_up_job(seed + 20, kind, dtype=DTYPES[seed]) for seed, kind in enumerate(KINDS)]

    def work(tables):
        me = gm.here()
        pairs = [[ours(job, table) for table in pair] for job, pair in zip(jobs, tables, strict=True)]
        for job, (first, second) in zip(jobs, pairs, strict=True) if me.rank == 0 else ():
            train(*first, job.batches[:2], device=me.device)
            first[1].save(tmp_path / job.kind)
            second[1].load(tmp_path / job.kind)
            train(*second, job.batches[2:], device=me.device)
        dist.all_reduce(torch.ones(1, device=me.device))

    tables = [
        [group.put(f"{job.kind}-{number}", job.weights * number, device="cuda") for number in (1, 0)] for job in jobs
    ]
    group.run(work, tables)
    for job, (_, resumed) in zip(jobs, tables, strict=True):
        assert_trained_as_by_torch(job, everything(*ours(job, resumed)))


def test_rows_are_prefetched_to_the_gpu_and_their_gradient_stays_there(group):
    weights, ids = torch.arange(12.0).view(6, 2), torch.tensor([5, 0, 5])
    table = group.put("table", weights)

    def work():
        embedding, device = gm.nn.Embedding(table), gm.here().device
        optimizer = gm.optim.SGD([embedding])
        embedding.prefetch(ids, device)
        found = embedding(ids.to(device))
        found.sum().backward()
        assert found.device == optimizer.param_groups[0]["params"][0].grad.device == device
        return found.detach().cpu(), embedding.grad.to_dense()[:, 0].tolist()

    for found, gradient in group.run(work):
        assert torch.equal(found, weights[ids])
        assert gradient == [1, 0, 0, 0, 0, 2]


def test_a_step_waits_for_a_backward_pass_on_another_stream(group):
    table = group.zeros("table", (2, 3))

    def work():
        embedding, side = gm.nn.Embedding(table), torch.cuda.Stream()
        optimizer = gm.optim.SGD([embedding], lr=1)
        with torch.cuda.stream(side):
            found = embedding(torch.tensor([1, 1], device=gm.here().device))
            found.grad_fn.register_hook(lambda *_: keep_busy(2))  # As if summing the gradient took long.
            loss = found.sum()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        assert is_busy()
        optimizer.step()

    group.run(work)
    assert table[:].tolist() == [[0] * 3, [-2 * group.world_size] * 3]
