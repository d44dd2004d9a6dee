"""Adagrad steps on 4,096 random rows of a 1,000,000 × 128 float32 table, on 2 ranks of one node or of two."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

import gpumuster as gm
from benchmarks.data import ROWS, whole_table
from benchmarks.peers import torch_rpc
from benchmarks.report import Row, faster, within
from benchmarks.timing import OURS, Timing, race
from benchmarks.trainers import Trainer, has_torchrec, ours, parameter_server, plain_torch, torchrec_by_rows

BATCH, STEPS, ROUNDS = 4096, 20, 15  # Rows in a step, steps in a round, and timed rounds.
WORK = f"Adagrad step on {BATCH:,} rows"
COLLECTIVE, RPC, LOCAL = "collective=True", "torch RPC", "nn.Embedding"
TORCHREC = {"TorchRec": False, "TorchRec with bags": True}


def batches() -> torch.Tensor:
    """One for each step of each round, and the same ones for every contender."""
    return torch.randint(ROWS, ((ROUNDS + 1) * STEPS, BATCH), generator=torch.Generator().manual_seed(0))


def stepping(trainer: Trainer, through: Iterable[torch.Tensor]) -> Callable[[object], None]:
    """`race` gives the same inputs in each round, and a step must have fresh rows."""
    remaining = iter(through)
    return lambda _: trainer.step(next(remaining))


def race_steps(contenders: Mapping[str, Callable[[object], None]]) -> dict[str, Timing]:
    """A step returns nothing to check, so the callers check the tables afterwards."""
    return race(contenders, range(STEPS), lambda *_: True, ROUNDS)


def check(name: str, weights: torch.Tensor, expected: torch.Tensor) -> None:
    worst = float((weights - expected).abs_().max())
    if not worst < 1e-5:  # Rounding stays far below this. A row's first step moves it by 0.1.
        raise AssertionError(f"{name} left a table that differs from that of torch's Adagrad by {worst:.3g}")


def own_half(whole: torch.Tensor) -> torch.Tensor:
    return whole.chunk(2)[gm.here().rank]


def race_on_two_nodes(folder: Path) -> dict[str, Timing]:
    me, whole = gm.here(), whole_table()
    half = own_half(whole)
    alone = {OURS: ours(me.stitch("alone", half.clone())), RPC: parameter_server(half)}
    together = {COLLECTIVE: ours(me.stitch("together", half.clone()), collective=True)}
    if has_torchrec():
        together |= {name: torchrec_by_rows(half, bags=bags) for name, bags in TORCHREC.items()}

    own_part = batches().chunk(2, dim=1)[me.rank]
    contenders = {name: stepping(trainer, batches()) for name, trainer in alone.items() if me.rank == 0}
    contenders |= {name: stepping(trainer, own_part) for name, trainer in together.items()}
    with torch_rpc(folder):
        timings = race_steps(contenders)
        dist.barrier()

    reference = plain_torch(whole)
    for numbers in batches():
        reference.step(numbers)
    for name, trainer in (alone | together).items():
        check(name, trainer.weights(), own_half(reference.weights()))
    return timings


def rows_for_two_nodes(timings: Mapping[str, Timing]) -> list[Row]:
    rows = [faster(f"{WORK} across two nodes", {name: timings[name] for name in (OURS, RPC)}, 3)]
    torchrec = {name: timings[name] for name in TORCHREC if name in timings}
    for work, name in {"The same step beside TorchRec": OURS, f"The same step with `{COLLECTIVE}`": COLLECTIVE}.items():
        compared = {OURS: timings[name], **torchrec}
        missing = Row(work, "not compared: TorchRec cannot be imported", "1.5×", timings=compared)
        rows.append(faster(work, compared, 1.5) if torchrec else missing)
    return rows


def race_on_one_node() -> dict[str, Timing]:
    whole = whole_table()
    table = gm.here().stitch("table", own_half(whole).clone())
    trainers = {OURS: ours(table), LOCAL: plain_torch(whole)}
    if gm.here().rank:
        return {}
    timings = race_steps({name: stepping(trainer, batches()) for name, trainer in trainers.items()})
    check(OURS, table[:], trainers[LOCAL].weights())
    return timings


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        with cluster.group(gpus=2, strategy="spread") as group:
            rows = rows_for_two_nodes(group.options(quiet=True).run(race_on_two_nodes, Path(folder))[0])
        timings = cluster.group(gpus=[0, 1]).options(quiet=True).run(race_on_one_node)[0]
        return [*rows, within(f"{WORK} on one node", timings, 1.5)]
