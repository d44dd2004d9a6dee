"""The two processes of the one-sided MPI peer, one for each node. `peers.one_sided_mpi` starts them."""

import sys
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection

import numpy as np
import torch
from mpi4py import MPI

from benchmarks.data import COLUMNS, RANKS, ROWS, joined_shards, whole_table
from benchmarks.timing import take_turn
from gpumuster_core.rows import recycling

ORIGIN, OWNER = 0, 1
HALF = ROWS // 2
ROW_BYTES = COLUMNS * 4
CHUNK_ROWS = 512  # So that the origin's own rows are still in the cache when they are put in place.


class Origin:
    """Holds the first half of the table, and reads the second from the owner's window."""

    def __init__(self, window: MPI.Win, half: np.ndarray) -> None:
        self._window = window
        self._row = MPI.BYTE.Create_contiguous(ROW_BYTES).Commit()
        self._cell = np.dtype((np.void, ROW_BYTES))
        self._own = np.ndarray(HALF, self._cell, half)
        self._chunk = np.empty(CHUNK_ROWS, self._cell)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """One `Get` brings all far rows to their places, and the near ones are copied meanwhile."""
        numbers = rows.numpy()
        size = len(numbers) * ROW_BYTES
        memory = recycling.block(size) if size in recycling.SIZES else None  # As in gpumuster's own gather.
        out = np.ndarray((len(numbers), COLUMNS), np.float32, memory)
        is_far = numbers >= HALF
        far = is_far.nonzero()[0]
        if len(far):
            # mpi4py reads a list faster than an array.
            places = self._row.Create_indexed_block(1, far.tolist()).Commit()
            wanted = self._row.Create_indexed_block(1, (numbers[far] - HALF).tolist()).Commit()
            self._window.Get((out, 1, places), OWNER, (0, 1, wanted))
            places.Free()
            wanted.Free()
        near, cells = (~is_far).nonzero()[0], np.ndarray(len(numbers), self._cell, out)
        for start in range(0, len(near), CHUNK_ROWS):
            some = near[start : start + CHUNK_ROWS]
            cells.put(some, self._own.take(numbers[some], None, self._chunk[: len(some)], "clip"))
        if len(far):
            self._window.Flush(OWNER)
        return torch.from_numpy(out)


def turns(pipe: Connection) -> Iterator[list[np.ndarray]]:
    """The batches of each turn. Between turns the process sleeps on the pipe, outside MPI, and takes no core."""
    pipe.send(None)
    yield from iter(pipe.recv, None)


def run_origin(pipe: Connection, origin: Origin) -> None:
    whole = whole_table()
    for batches in turns(pipe):
        inputs = [torch.from_numpy(rows) for rows in batches]
        MPI.COMM_WORLD.Barrier()
        times = take_turn("MPI", origin.gather, inputs, lambda _, rows, got: torch.equal(got, whole[rows]))
        MPI.COMM_WORLD.Barrier()
        pipe.send(times)


def run_owner(pipe: Connection) -> None:
    for _ in turns(pipe):
        MPI.COMM_WORLD.Barrier()
        MPI.COMM_WORLD.Barrier()  # It spins here, and answers, until the origin is done.
        pipe.send([])


def main() -> None:
    torch.set_num_threads(1)
    rank, shards = MPI.COMM_WORLD.rank, RANKS // 2
    with Client(sys.argv[1]) as pipe:
        half = joined_shards(range(rank * shards, (rank + 1) * shards))  # NumPy's memory has huge pages.
        window = MPI.Win.Create(half, ROW_BYTES, comm=MPI.COMM_WORLD)
        window.Lock_all(MPI.MODE_NOCHECK)
        if rank == ORIGIN:
            run_origin(pipe, Origin(window, half))
        else:
            run_owner(pipe)
        window.Unlock_all()
        window.Free()


if __name__ == "__main__":
    main()
