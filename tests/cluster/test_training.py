"""Ranks train tables, together and each on its own."""

import pytest
import torch

import gpumuster as gm
from support.training import (
    KINDS,
    Model,
    assert_ddp_trains_as_one_process,
    assert_ranks_train_as_torch,
    assert_trained_as_by_torch,
    ddp_ids,
    everything,
    made_up_job,
    ours,
    train,
)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_collective_step_is_torchs_on_the_mean_gradient(group, device):
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    jobs = [made_up_job(seed, ranks=4, steps=3, dtype=dtypes[seed % 4]) for seed in range(12)]
    jobs[1].batches.insert(1, [[]] * 4)
    assert any(not batch[0] and any(batch) for job in jobs for batch in job.batches)
    assert_ranks_train_as_torch(group, jobs, device)


def test_a_client_alone_trains_shards_that_the_ranks_hold(group):
    for seed, kind in enumerate(KINDS):
        job = made_up_job(seed, kind, dtype=torch.float32)
        module, optimizer = ours(job, group.put(kind, job.weights, device="cuda"))
        train(module, optimizer, job.batches)
        found = everything(module, optimizer)
        assert_trained_as_by_torch(job, found)
        assert all(table.device == "cuda" for name, table in optimizer.state_tables(module).items() if name != "step")


def test_ddp_with_accumulation_a_scaler_and_clipping_trains_as_one_process(group):
    assert_ddp_trains_as_one_process(group, "cpu")


def test_ranks_step_on_their_own_and_share_the_count(group):
    def work(table):
        embedding, rank = gm.nn.Embedding(table), gm.here().rank
        optimizer = gm.optim.SparseAdam([embedding])
        for _ in range(5 * rank):
            embedding(torch.tensor([rank])).sum().backward()
            optimizer.step()

    table = group.zeros("table", (4, 1))
    group.run(work, table)
    assert group.tensor("table.adam.step")[0] == 30
    torch.testing.assert_close(group.tensor("table.adam.exp_avg")[:, 0], 1 - 0.9 ** (5 * torch.arange(4)))


def test_what_goes_wrong_on_one_rank_is_raised_on_all_and_they_go_on(group):
    def work(table, other):
        rank, embedding, errors = gm.here().rank, gm.nn.Embedding(table), []
        right, two = (gm.optim.SGD(m, 1, collective=True) for m in ([embedding], [embedding, gm.nn.Embedding(other)]))
        slower, refused = (gm.optim.SGD([embedding], 0.5, collective=True) for _ in range(2))
        refused.param_groups[0]["momentum"] = 0.9
        embedding(torch.tensor([0])).sum().backward()
        for wrong in (slower.step, two.step, lambda: gm.optim.clip_grad_norm_(right, 1), refused.step):
            try:
                (wrong if rank == 2 else right.step)()
            except gm.Error as error:
                errors.append(type(error))
        right.step()
        return errors

    table = group.zeros("table", (4, 1))
    for rank, errors in enumerate(group.run(work, table, group.zeros("other", (4, 1)))):
        assert errors == [*[gm.MismatchError] * 3, gm.InvalidError if rank == 2 else gm.RankError]
    assert table[:, 0].tolist() == [-1, 0, 0, 0]


def test_ranks_do_not_step_together_until_all_have_loaded(group, tmp_path):
    def work(table):
        optimizer = gm.optim.SGD([gm.nn.Embedding(table)], collective=True)
        if gm.here().rank == 0:
            optimizer.save(tmp_path)
            optimizer.load(tmp_path)
        with pytest.raises(gm.MismatchError, match="called load"):
            optimizer.step()
        optimizer.load(tmp_path)
        optimizer.step()

    group.run(work, group.zeros("table", (4, 1)))


@pytest.mark.slow
def test_gradients_are_clipped_with_those_of_a_fully_sharded_model(group):
    def work(table):
        from torch.distributed.fsdp import fully_shard

        embedding = gm.nn.Embedding(table)
        model = fully_shard(Model(embedding), mesh=torch.distributed.init_device_mesh("cpu", (4,)))
        optimizer = gm.optim.SGD([embedding], 1, collective=True)
        model(ddp_ids(1, 0, gm.here().rank)).backward()
        norm = gm.optim.clip_grad_norm_([*model.parameters(), optimizer], 2)
        optimizer.step()
        return norm, model.head.weight.grad.full_tensor()

    weights = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    table, model = group.put("table", weights), Model(torch.nn.Embedding.from_pretrained(weights, freeze=False))
    (model(torch.cat([ddp_ids(1, 0, rank) for rank in range(4)])) / 4).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
    assert norm > 2
    torch.testing.assert_close(group.run(work, table), [(norm, model.head.weight.grad)] * 4)
    torch.testing.assert_close(table[:], weights - model.embedding.weight.grad)


@pytest.mark.slow
def test_training_resumed_on_another_number_of_ranks_equals_training_that_went_on(cluster, group, tmp_path):
    jobs = [made_up_job(seed, ranks=4, steps=6, rows=23) for seed in range(3)]

    def work(tables, steps, *, resume):
        """Each of two ranks does the work of two, and halves it to keep the mean."""
        me = gm.here()
        for job, table in zip(jobs, tables, strict=True):
            module, optimizer = ours(job, table, collective=True)
            if resume:
                optimizer.load(tmp_path / job.kind)
            for batch in job.batches[steps]:
                own = [
                    (given, factors * me.world_size / 4)
                    for its in batch[me.rank :: me.world_size]
                    for given, factors in its
                ]
                train(module, optimizer, [[own]])
            if not resume and me.rank == 0:
                optimizer.save(tmp_path / job.kind)

    group.run(work, [group.put(job.kind, job.weights) for job in jobs], slice(3), resume=False)
    pair = cluster.group(gpus=[1, 6])
    tables = [pair.zeros(job.kind, job.weights.shape, job.weights.dtype, device="cuda") for job in jobs]
    pair.run(work, tables, slice(3, None), resume=True)
    for job, table in zip(jobs, tables, strict=True):
        assert_trained_as_by_torch(job, everything(*ours(job, table)))
