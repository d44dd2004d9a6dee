"""Loading a 4 GiB table on 2 simulated nodes of 2 ranks: the memory that it takes, and what its size costs a gather."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import gpumuster as gm
from benchmarks.memory import watching
from benchmarks.report import Row, within
from benchmarks.timing import OURS, race

ROWS, COLUMNS = 8 << 20, 128


def write_table(path: Path, rows: int) -> None:
    """Each row holds its own number."""
    np.lib.format.open_memmap(path, "w+", np.float32, (rows, COLUMNS))[:] = np.arange(rows, dtype=np.float32)[:, None]


def load_watched(group: gm.Group, path: Path) -> tuple[gm.ShardedTensor, Row]:
    with watching() as use:
        table = group.options(quiet=True).load("large", path)
        group.run(lambda: table[[0, -1]])  # Every rank maps its node's half.
    ratio = (use.peak - use.before) / table.nbytes
    result = f"{ratio:.3f}× the table, above the idle cluster's {use.before / 2**30:.1f} GiB"
    return table, Row("Peak memory while loading 4 GiB", result, "under 1.2×", ratio < 1.2)


def measure() -> list[Row]:
    with gm.local(nodes=2, gpus_per_node=2, keep_warm=0) as cluster, tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder, "large"), ROWS)
        write_table(Path(folder, "small"), ROWS // 10)
        group = cluster.group(gpus=4)
        (large, memory), small = load_watched(group, Path(folder, "large")), group.load("small", Path(folder, "small"))

        def gathering(table: gm.ShardedTensor) -> Callable:
            rows = iter(torch.randint(len(table), (16 * 200, 256)))  # New rows each time, so that none is in the cache.
            return lambda _: (wanted := next(rows), table[wanted])

        timings = race(
            {OURS: gathering(large), "a tenth of the table": gathering(small)},
            range(200),
            lambda _, __, got: torch.equal(got[1][:, -1].long(), got[0]),
        )
    return [memory, within("Gather 256 rows of a 4 GiB table", timings, 1.5)]
