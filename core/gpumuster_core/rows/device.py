"""Shards in GPU memory, which their rank holds and serves. On a simulated GPU the same code uses CPU tensors."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from gpumuster_core import text
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import CapacityError, InvalidError, NotFoundError, RankError
from gpumuster_core.rows import updates
from gpumuster_core.rows.holder import Held, Store
from gpumuster_core.rows.segment import cell_dtype
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec
from gpumuster_core.serialization.tensors import TORCH_DTYPES
from gpumuster_core.system import streams
from gpumuster_core.system.memory import Budget

own_stores: dict[str, "DeviceStore"] = {}
"""This process's store in each group of which it is a rank, by the group's id."""

_WARM_UP_ROWS = (1, 17)  # index_select and index_add_ have one kernel for up to 16 rows, and another for more.
_WARM_UP_BYTES = 1 << 20  # Rows travel in smaller chunks than this, so wider ones never come 17 at a time.


class DeviceRows:
    """Requests use a stream of their own, since the rank's may be waiting in a collective for the rank that asks."""

    def __init__(self, spec: Spec, device: torch.device, rank: int) -> None:
        self.spec = spec
        self.device = device
        self._lock = threading.Lock()
        self._rank = rank
        self._on_gpu = device.type == "cuda"
        with self._working():
            self.bytes = torch.zeros((spec.rows, spec.row_bytes), dtype=torch.uint8, device=device)
        self.warm_up()

    @property
    def values(self) -> torch.Tensor:
        return self.bytes.view(TORCH_DTYPES[self.spec.dtype]).view(self.spec.shape)

    def select(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows as bytes, for the rank itself and on its own stream."""
        with self._lock:
            if not len(self.bytes):
                raise NotFoundError("The tensor has been dropped.")
            selected = _wide(self.bytes).index_select(0, rows).view(torch.uint8)
            if self._on_gpu:
                torch.cuda.current_stream(self.device).synchronize()  # A write must not begin before it is done.
        return selected

    def take(self, rows: Array, out: Array) -> bool:
        with self._working():
            alive = len(self.bytes) > 0
            if alive:
                # A bad index would end the GPU's context.
                numbers = torch.from_numpy(rows.clip(0, self.spec.rows - 1)).to(self.device)
                _as_bytes(out).copy_(_wide(self.bytes).index_select(0, numbers).view(torch.uint8))
        return alive

    def change(self, numbers: Array, cells: Array, *, add: bool) -> bool:
        if not add:  # On a GPU, any of repeated rows may win.
            numbers, from_the_end = np.unique(numbers[::-1], return_index=True)
            cells = cells[::-1][from_the_end]
        with self._working():
            alive = len(self.bytes) > 0
            if alive:
                index, given = torch.from_numpy(numbers).to(self.device), _as_bytes(cells).to(self.device)
                if add:
                    # torch cannot add wide unsigned integers, and signed ones give the same bits.
                    dtype = TORCH_DTYPES[self.spec.dtype.replace("uint", "int")]
                    self.bytes.view(dtype).index_add_(0, index, given.view(dtype))
                else:
                    _wide(self.bytes.view(-1, cells.itemsize)).index_copy_(0, index, _wide(given))
        return alive

    def update(
        self, update: updates.Update, numbers: Array, gradients: Array | torch.Tensor, states: Sequence[Any]
    ) -> bool:
        """Gradients that are on the GPU must be ready."""
        tables: list[DeviceRows] = [self, *states]
        with ExitStack() as stack:
            for table in sorted(tables, key=id):  # So that no two deadlock.
                stack.enter_context(table._working())
            alive = all(len(table.bytes) for table in tables)
            if alive:
                index = torch.from_numpy(numbers).to(self.device)
                given = gradients if isinstance(gradients, torch.Tensor) else torch.from_numpy(gradients)
                rows = [_wide(table.bytes).index_select(0, index) for table in tables]
                typed = [row.view(TORCH_DTYPES[table.spec.dtype]) for row, table in zip(rows, tables, strict=True)]
                _step(update, given.to(self.device).flatten(1), *typed)
                for table, row in zip(tables, rows, strict=True):
                    _wide(table.bytes).index_copy_(0, index, row)
        return alive

    def warm_up_update(self, update: updates.Update) -> None:
        """Like `warm_up`, for the arithmetic of a step. It works on rows of its own."""
        working = TORCH_DTYPES[updates.WORKING_DTYPES[self.spec.dtype]]
        with self._working():
            row = torch.zeros_like(self.values[:1]).flatten(1)
            gradient, *states = (torch.zeros_like(row, dtype=working) for _ in range(1 + len(update.states)))
            _step(update, gradient, row, *states)

    def fill(self, start: int, stop: int, read: Callable[[Array], None]) -> None:
        staged = np.empty((stop - start, *self.spec.shape[1:]), DTYPES[self.spec.dtype])
        read(staged)
        with self._working():
            if len(self.bytes):
                self.bytes[start:stop] = torch.from_numpy(staged.reshape(stop - start, -1).view(np.uint8))

    def drop(self) -> None:
        with self._lock:
            dropped = self.bytes
            self.bytes = torch.empty((0, self.spec.row_bytes), dtype=torch.uint8, device="cpu")
        # On a GPU that has failed, freeing memory that other streams have used would end the process.
        if self._on_gpu and not streams.sticky_error([self.device]):
            with suppress(RuntimeError):  # It has failed just now.
                streams.free_after_use(dropped)
                del dropped
                streams.release_cached_memory([self.device])

    def warm_up(self) -> None:
        """CUDA loads a kernel on first use, and that can wait for a collective that waits for the rank that asks."""
        for count in _WARM_UP_ROWS:
            if count == 1 or count * self.spec.row_bytes <= _WARM_UP_BYTES:
                first, zeros = np.zeros(count, np.int64), np.zeros(count, cell_dtype(self.spec.row_bytes))
                self.take(first, zeros)
                self.change(first, zeros, add=False)
                self.change(first, np.zeros(count, cell_dtype(DTYPES[self.spec.dtype].itemsize)), add=False)
                if not self.spec.dtype.startswith("float8"):
                    self.change(first, zeros, add=True)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self._lock, streams.on_row_stream(self.device) if self._on_gpu else nullcontext():
                yield
        except RuntimeError:
            error = streams.sticky_error([self.device]) if self._on_gpu else None
            if error:
                raise RankError(streams.describe_sticky_error(self._rank, error), self._rank) from None
            raise


class DeviceStore(Store):
    """`device` is None on a rank without a GPU."""

    def __init__(self, rank: int, world_size: int, host: str, device: torch.device | None) -> None:
        super().__init__(rank, range(world_size))
        self.rank = rank
        self.pid = os.getpid()  # A forked child has only a stale copy.
        self.device = device
        self._host = host

    def rows_of(self, generation: int) -> DeviceRows:
        rows = self.find(generation).rows
        assert isinstance(rows, DeviceRows)
        return rows

    def missing(self) -> NotFoundError:
        return NotFoundError(
            f"The tensor is no longer on the GPU of rank {self.rank}: it has been dropped, or its shard was lost when "
            "that rank was replaced. Drop it if it is still listed, and make it again."
        )

    def make_room(self, held: Held, start: int, stop: int) -> None:
        """A GPU's memory has all been taken at once."""

    def _make(self, entry: TensorEntry, spec: Spec, gradually: bool) -> DeviceRows:
        if self.device is None:
            raise InvalidError(f'Rank {self.rank} has no GPU to keep {entry.name!r} on. Leave out device="cuda".')
        if self.device.type == "cpu":
            with Budget(self._host).spending(spec.nbytes, f"The tensor {entry.name!r}"):
                return DeviceRows(spec, self.device, self.rank)
        try:
            return DeviceRows(spec, self.device, self.rank)
        except torch.OutOfMemoryError:
            free, total = map(text.size, torch.cuda.mem_get_info(self.device))
            raise CapacityError(
                f"The tensor {entry.name!r} needs {text.size(spec.nbytes)} on the GPU of rank {self.rank}, which has "
                f"{free} free of {total}. Drop a tensor, use more GPUs, or keep it in host memory."
            ) from None


def _step(update: updates.Update, gradients: torch.Tensor, rows: torch.Tensor, *states: torch.Tensor) -> None:
    """Change copies of the rows and their state in place, as `OwnedSegment.update` does."""
    weights = rows.to(gradients.dtype)
    if update.master_weights:
        master = states[-1]
        weights = master.copy_(torch.where(master.to(rows.dtype) == rows, master, weights))
    updates.apply(update, weights, gradients, states[: update.state_count])
    rows.copy_(weights)


def _as_bytes(cells: Array) -> torch.Tensor:
    return torch.from_numpy(cells.view(np.uint8).reshape(len(cells), cells.itemsize))


def _wide(rows: torch.Tensor) -> torch.Tensor:
    """A GPU's indexing kernels move one element in each thread, so rows of bytes are seen as the widest that fits."""
    kinds = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return rows.view(next(kind for kind in kinds if rows.shape[1] % kind.itemsize == 0))
