"""Made-up training jobs, which run on a table and on torch's own sparse embedding."""

import random
import warnings
from dataclasses import dataclass, field

import torch
from torch.nn.parallel import DistributedDataParallel

import gpumuster as gm

KINDS = ("SGD", "Adagrad", "SparseAdam")


@dataclass
class Job:
    """`batches[step][rank]` lists the arguments of each lookup, with the factors that make a loss of its result."""

    kind: str
    settings: dict
    weights: torch.Tensor
    module: str = "Embedding"
    options: dict = field(default_factory=dict)
    batches: list = field(default_factory=list)


def made_up_job(seed, kind=None, *, ranks=1, steps=4, dtype=torch.float64, rows=None):
    """Few rows, so that many repeat. Some steps have several lookups, some an empty one, and some none."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind, rows, width = kind or KINDS[seed % 3], rows or choose.choice([1, 2, 7, 40]), choose.choice([1, 3, 130])
    settings = {"lr": choose.choice([0.01, 0.3]), "maximize": choose.random() < 0.25}
    if kind == "Adagrad":
        settings |= {"lr_decay": choose.choice([0, 0.2]), "initial_accumulator_value": choose.choice([0, 0.5])}
        settings["eps"] = choose.choice([1e-10, 0.1])
    if kind == "SparseAdam":
        settings |= {"betas": choose.choice([(0.9, 0.999), (0.5, 0.7)]), "eps": choose.choice([1e-8, 0.1])}
    job = Job(kind, settings, torch.randn(rows, width, generator=generator).to(dtype))
    job.options["padding_idx"] = choose.choice([None, 0, -1])
    mode = choose.choice([None, None, "sum", "mean"])
    if mode:
        job.module = "EmbeddingBag"
        job.options |= {"mode": mode, "include_last_offset": choose.random() < 0.5}

    def lookup():
        shape = choose.choice([(0,), (1,), (9,), (4, 3)] if mode else [(1,), (0,), (9,), (4, 3), (2, 2, 2)])
        ids = torch.randint(rows, shape, generator=generator, dtype=choose.choice([torch.int64, torch.int32]))
        arguments, result = [ids], shape
        if mode:
            starts = sorted([0, *(choose.randint(0, len(ids)) for _ in range(2))])
            ends = [len(ids)] if job.options["include_last_offset"] else []
            arguments.append(torch.tensor(starts + ends, dtype=ids.dtype) if len(shape) == 1 else None)
            result = (len(starts) if len(shape) == 1 else len(ids),)
        if mode == "sum" and choose.random() < 0.5:
            arguments.append(torch.rand(shape, generator=generator).to(dtype))
        # Eighths are exact in every dtype.
        return arguments, torch.randint(1, 17, (*result, width), generator=generator) / 8

    job.batches = [[[lookup() for _ in range(choose.choice([0, 1, 1, 2]))] for _ in range(ranks)] for _ in range(steps)]
    return job


def loss_of(module, lookup, device="cpu"):
    """Its gradient depends on the rows, so stale ones show. That of a 16-bit result does not, since it is rounded."""
    arguments, factors = lookup
    found = module(*(None if argument is None else argument.to(device) for argument in arguments))
    return (factors.to(device) * (found if found.itemsize == 2 else found + found**2 / 50)).sum()


def ours(job, table, **options):
    module = getattr(gm.nn, job.module)(table, **job.options)
    return module, getattr(gm.optim, job.kind)([module], **job.settings, **options)


def train(module, optimizer, batches, rank=0, device="cpu"):
    for batch in batches:
        optimizer.zero_grad()
        for lookup in batch[rank]:
            loss_of(module, lookup, device).backward()
        optimizer.step()


def as_torch_trains(job):
    """The rows and the state after steps on the mean of all ranks' gradients. A 16-bit table is trained in float32."""
    is_half = job.weights.itemsize == 2
    weights = job.weights.to(torch.float32 if is_half else None, copy=True)
    module = getattr(torch.nn, job.module).from_pretrained(weights, freeze=False, sparse=True, **job.options)
    if is_half:
        module.register_forward_pre_hook(lambda _, given: (*given[:2], *(shares.float() for shares in given[2:])))
        module.register_forward_hook(lambda _, given, found: found.to(job.weights.dtype))
    optimizer = getattr(torch.optim, job.kind)(module.parameters(), **job.settings)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About its own sparse tensors.
        for batch in job.batches:
            optimizer.zero_grad()
            for lookup in (lookup for lookups in batch for lookup in lookups):
                (loss_of(module, lookup) / len(batch)).backward()
            optimizer.step()
    return module.weight.detach(), optimizer.state[module.weight]


def everything(module, optimizer):
    """The rows and all of their state."""
    return {"rows": module.table[:]} | {name: table[:] for name, table in optimizer.state_tables(module).items()}


def assert_trained_as_by_torch(job, found):
    rows, state = as_torch_trains(job)
    if job.weights.itemsize == 2:  # Each value is torch's, rounded once.
        torch.testing.assert_close(found["rows"].float(), rows, rtol=torch.finfo(job.weights.dtype).eps, atol=1e-5)
    else:
        torch.testing.assert_close(found["rows"], rows)
    for name, values in state.items():
        torch.testing.assert_close(found[name], torch.tensor([int(values)]) if name == "step" else values)


def train_on_rank(jobs, tables):
    me = gm.here()
    for job, table in zip(jobs, tables, strict=True):
        train(*ours(job, table, collective=True), job.batches, me.rank, me.device)


class Model(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding, self.head = embedding, torch.nn.Linear(3, 2)
        with torch.no_grad():
            self.head.weight.copy_(torch.linspace(-1, 1, 6).view(2, 3))
            self.head.bias.zero_()

    def forward(self, ids):
        return self.head(self.embedding(ids)).square().sum()


def ddp_ids(step, micro_batch, rank):
    """Rank 1 has no row in step 0."""
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
    return torch.randint(9, (0 if (step, rank) == (0, 1) else 4,), generator=generator)


def train_under_ddp(table):
    """With accumulation, a scaler and clipping. In step 1 only the table's gradient overflows, and on rank 0 alone."""
    me = gm.here()
    embedding = gm.nn.Embedding(table)
    model = DistributedDataParallel(Model(embedding).to(me.device))
    dense, sparse = torch.optim.SGD(model.parameters(), 0.1), gm.optim.Adagrad([embedding], 0.1, eps=1, collective=True)
    scaler, norms = torch.amp.GradScaler(me.device.type, init_scale=1024), []
    for step in range(3):
        model.zero_grad()
        with model.no_sync():
            scaler.scale(model(ddp_ids(step, 0, me.rank).to(me.device))).backward()
        scaler.scale(model(ddp_ids(step, 1, me.rank).to(me.device))).backward()
        if (step, me.rank) == (1, 0):
            (embedding(torch.tensor([8], device=me.device)).sum() * torch.inf).backward()
        scaler.unscale_(dense)
        scaler.unscale_(sparse)
        norms.append(float(gm.optim.clip_grad_norm_([*model.parameters(), sparse], 2)))
        scaler.step(dense)
        scaler.step(sparse)
        scaler.update()
    return model.module.head.weight.detach().cpu(), norms, scaler.get_scale()


def assert_ddp_trains_as_one_process(group, device):
    weights = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    table = group.put("table", weights, device=device)
    model, norms = Model(torch.nn.Embedding.from_pretrained(weights.clone(), freeze=False)), []
    optimizers = (
        torch.optim.SGD(model.head.parameters(), 0.1),
        torch.optim.Adagrad([model.embedding.weight], 0.1, eps=1),
    )
    for step in (0, 2):
        model.zero_grad()
        ids = torch.cat([ddp_ids(step, part, rank) for part in range(2) for rank in range(group.world_size)])
        (model(ids) / group.world_size).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 2)))
        for optimizer in optimizers:
            optimizer.step()
    assert min(norms) > 2
    for found in group.run(train_under_ddp, table):
        torch.testing.assert_close(
            found, (model.head.weight, [norms[0], torch.inf, norms[1]], 512.0), rtol=1e-4, atol=1e-5
        )
    torch.testing.assert_close(table[:], model.embedding.weight)


def assert_ranks_train_as_torch(group, jobs, device):
    tables = [group.put(f"table-{number}", job.weights, device=device) for number, job in enumerate(jobs)]
    group.run(train_on_rank, jobs, tables)
    for job, table in zip(jobs, tables, strict=True):
        assert_trained_as_by_torch(job, everything(*ours(job, table)))
