"""The compiled path on real node servers: writes beside the Python path, further nodes, the spin, a busy writer."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks.load import counting
from benchmarks.nodes import COLUMNS, ROWS, is_right, numbered, table_on
from benchmarks.peers import bare_socket
from benchmarks.report import Row, faster
from benchmarks.timing import OURS, duration, race
from gpumuster_core import compiled
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.rows.tensor import ShardedTensor

PYTHON_PATH = "the Python path"
NO_SPIN = "no spin"
BATCHES = {5: 100, 256: 40, 4096: 10}  # Rows in a batch: batches in a round.


@contextmanager
def without_spin() -> Iterator[None]:
    """In this process only."""
    assert compiled.core
    compiled.core.set_spin(0)
    try:
        yield
    finally:
        compiled.core.set_spin(compiled.SPIN_MICROSECONDS)


@dataclass(frozen=True)
class Change:
    """One batch of a write or an addition. `held` is what each contender's table had in these rows when last read."""

    rows: torch.Tensor
    values: torch.Tensor
    held: dict[str, torch.Tensor]


def race_changes(tables: dict[str, ShardedTensor], size: int, *, add: bool) -> Row:
    """No row is in two batches, so each batch can be checked by itself."""
    distinct = np.random.default_rng(size).choice(ROWS, (BATCHES[size], size), replace=False)
    batches = [
        Change(rows, torch.rand(size, COLUMNS), {name: table[rows] for name, table in tables.items()})
        for rows in torch.from_numpy(distinct)
    ]

    def changing(table: ShardedTensor) -> Callable[[Change], object]:
        if add:
            return lambda change: table.index_add_(change.rows, change.values)
        return lambda change: table.__setitem__(change.rows, change.values)

    def has_landed(name: str, change: Change, _: object) -> bool:
        expected = change.held[name].add_(change.values) if add else change.held[name].copy_(change.values)
        change.values.add_(1)  # So that a write that is lost cannot pass for the one before it.
        return torch.equal(tables[name][change.rows], expected)

    contenders = {name: changing(table) for name, table in tables.items()}
    timings = race(contenders, batches, has_landed, during={PYTHON_PATH: without_spin})
    if add:
        return faster(f"`index_add_` of {size:,} rows, compiled", timings, 2.5)
    return faster(f"Write {size:,} rows, compiled", timings, 2)


def changes() -> list[Row]:
    with table_on(2) as fast, table_on(2, {"GPUMUSTER_COMPILED": "0"}) as slow:
        in_python = Table(slow.link, slow.entry, use_compiled=False)
        tables = {OURS: ShardedTensor(fast), PYTHON_PATH: ShardedTensor(in_python)}
        return [race_changes(tables, size, add=add) for add in (False, True) for size in BATCHES]


def further_nodes() -> Row:
    """Each batch has two rows from each of the 32 nodes."""
    few, many, random = 2, 32, np.random.default_rng(0)
    starts = np.arange(many).repeat(2) * (ROWS // many)
    batches = [random.permutation(starts + random.integers(ROWS // many, size=len(starts))) for _ in range(100)]

    def is_answer(name: str, rows: np.ndarray, got: np.ndarray) -> bool:
        return got == 1 if name == "bare socket" else is_right(name, rows, got)

    with table_on(few) as narrow, table_on(many) as wide, bare_socket() as exchange:
        contenders = {OURS: wide.gather, f"{few} node servers": narrow.gather, "bare socket": lambda _: exchange(0, 1)}
        timings = race(contenders, batches, is_answer)
    each = (timings[OURS].median - timings[f"{few} node servers"].median) / (many - few)
    ratio = each / timings["bare socket"].median
    work = f"Each further node that a gather of {len(starts)} rows touches, from {few} to {many}"
    return Row(work, f"{duration(each)}, or {ratio:.3g}× a bare round trip", "at most 1.5×", ratio <= 1.5, timings)


@dataclass
class Tally:
    """Adds up how long one contender's turns took, and how far the busy processes counted meanwhile."""

    read_count: Callable[[], int]
    seconds: float = 0
    counted: int = 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        start, before = time.perf_counter(), self.read_count()
        yield
        self.counted += self.read_count() - before
        self.seconds += time.perf_counter() - start


def spin_on_busy_cores() -> Row:
    """A spin that loses its core makes a few gathers very slow, which the mean shows and the median does not."""
    batches = list(np.random.default_rng(0).integers(ROWS, size=(1000, 5)))
    cores = len(os.sched_getaffinity(0))
    with (
        table_on(2) as spinning,
        table_on(2, {"GPUMUSTER_SPIN_MICROSECONDS": "0"}) as blocking,
        counting(cores) as read_count,
    ):
        for table in (spinning, blocking):
            table.gather(np.array([0, -1]))  # The tallies count every round, so connect and map before the first.
        with_spin, without = Tally(read_count), Tally(read_count)

        @contextmanager
        def turn_without() -> Iterator[None]:
            with without_spin(), without.turn():
                yield

        contenders = {OURS: spinning.gather, NO_SPIN: blocking.gather}
        timings = race(contenders, batches, is_right, 50, {OURS: with_spin.turn, NO_SPIN: turn_without})
    time_ratio = with_spin.seconds / without.seconds
    work_per_gather = with_spin.counted / without.counted
    work_per_second = work_per_gather / time_ratio
    result = (
        f"{time_ratio:.3g}× the mean time of {NO_SPIN}. "
        f"The busy processes do {work_per_gather:.3g}× the work for each gather, and {work_per_second:.3g}× each second"
    )
    target, met = "at most 1.1× the time, at least 0.9× each second", time_ratio <= 1.1 and work_per_second >= 0.9
    return Row("Gather 5 rows with the spin, while all cores are busy", result, target, met, timings)


def write_when_told(table: Table, pipe: Connection) -> None:
    """It writes what the rows hold already, so the reader can still check them."""
    random = np.random.default_rng(1)
    batches = itertools.cycle([(rows, numbered(rows)) for rows in random.integers(ROWS, size=(200, 256))])
    while pipe.recv() == "start":
        table.write(*next(batches))
        pipe.send("started")
        while not pipe.poll():
            for rows, values in itertools.islice(batches, 10):
                table.write(rows, values)
        pipe.recv()
        pipe.send("stopped")


@contextmanager
def busy_writer(table: Table) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a context manager inside which another process writes random rows without a pause."""
    ours, theirs = multiprocessing.Pipe()
    writer = multiprocessing.get_context("fork").Process(target=write_when_told, args=(table, theirs))
    writer.start()
    theirs.close()

    @contextmanager
    def writing() -> Iterator[None]:
        ours.send("start")
        ours.recv()
        yield
        ours.send("stop")
        ours.recv()

    try:
        yield writing
    finally:
        writer.kill()
        writer.join()


def beside_a_writer() -> Row:
    """All rows are on the reader's node, so the node server sends only those that a write has come between."""
    batches, rounds = np.random.default_rng(0).integers(ROWS, size=(1000, 256)), 10
    with table_on(1) as table, busy_writer(table) as writing:
        contenders = dict.fromkeys((OURS, "no writer"), table.gather)
        timings = race(contenders, list(batches), is_right, rounds, {OURS: writing})
        served = table.link.ask(table.link.nodes[0], CountServed()).rows
    gathered = batches.size * (rounds + 1)  # The round that warms up is counted too.
    share = served / gathered
    result = f"{share:.2%} of the rows go through the socket: {served:,} of {gathered:,}"
    return Row("Gather 256 rows on one node, beside a busy writer", result, "under 10%", share < 0.1, timings)


def measure() -> list[Row]:
    if not compiled.core:
        return [Row("The compiled path", f"not measured: this process uses {compiled.describe()}")]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a rank.
    try:
        return [*changes(), further_nodes(), spin_on_busy_cores(), beside_a_writer()]
    finally:
        torch.set_num_threads(threads)
