"""Making a 2 GiB table on 2 simulated nodes from files and from batches, beside each format's own library.

The files are in the page cache. A library's time is that of reading into one process, in the library's own form.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import gpumuster as gm
from benchmarks.memory import watching
from benchmarks.report import Row, within
from benchmarks.timing import OURS, Timing

ROWS, COLUMNS = 4 << 20, 128
PARTS, BATCHES, ROUNDS = 16, 256, 5


def batches(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Each is fresh memory, as a model's output or a DataLoader's batch is."""
    return (rows.clone() for rows in values.chunk(BATCHES))


def write_parts(folder: Path, values: torch.Tensor, as_table: Callable[[np.ndarray], pa.Table]) -> None:
    """With pyarrow's defaults."""
    folder.mkdir()
    for number, rows in enumerate(values.chunk(PARTS)):
        pq.write_table(as_table(rows.numpy()), folder / f"part-{number}.parquet")


def one_list_column(rows: np.ndarray) -> pa.Table:
    """As pandas writes a column of arrays."""
    return pa.table({"embedding": pa.ListArray.from_arrays(np.arange(0, rows.size + 1, COLUMNS), rows.ravel())})


def many_columns(rows: np.ndarray) -> pa.Table:
    return pa.table({f"x{number}": column for number, column in enumerate(rows.T)})


def compare(
    what: str, values: torch.Tensor, make: Callable[[], gm.ShardedTensor], library: str, read: Callable[[], Any]
) -> list[Row]:
    """The first round measures the memory, which takes CPU time, and checks every row. The others are timed."""
    with watching() as use:
        table = make()
    for start in range(0, ROWS, 1 << 16):
        if not torch.equal(table[start : start + (1 << 16)], values[start : start + (1 << 16)]):
            raise AssertionError(f"{what} gave wrong rows")
    gm.drop(table)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs.append(seconds(read, lambda _: None))
        pa.default_memory_pool().release_unused()
        ours.append(seconds(make, gm.drop))
    ratio = (use.peak - use.before) / values.nbytes
    return [
        within(f"2 GiB from {what}", {OURS: Timing.of(ours), library: Timing.of(theirs)}, 1.5),
        Row("Peak memory meanwhile", f"{ratio:.3f}× the table", "under 1.3×", ratio < 1.3),
    ]


def seconds(work: Callable[[], Any], free: Callable[[Any], None]) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    free(result)
    return elapsed


def measure() -> list[Row]:
    values = torch.rand(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as name:
        npz, lists, columns = (Path(name, file) for file in ("table.npz", "lists", "columns"))
        np.savez(npz, x=values.numpy())
        write_parts(lists, values, one_list_column)
        write_parts(columns, values, many_columns)
        os.sync()  # Or writing to the disk would slow down whoever comes first.
        group = cluster.group(gpus=4).options(quiet=True)
        contests = {
            ".npz": (lambda: group.load("table", npz), "np.load", lambda: np.load(npz)["x"]),
            f"{PARTS} Parquet parts with a list column": (
                lambda: group.load("table", lists / "part-*.parquet"),
                "pq.read_table",
                lambda: pq.read_table(lists),
            ),
            f"{PARTS} Parquet parts with {COLUMNS} columns": (
                lambda: group.load("table", columns / "part-*.parquet"),
                "pq.read_table",
                lambda: pq.read_table(columns),
            ),
            f"an iterator of {BATCHES} batches": (
                lambda: group.put("table", batches(values)),
                "torch.cat",
                lambda: torch.cat(list(batches(values))),
            ),
        }
        return [row for what, contest in contests.items() for row in compare(what, values, *contest)]
