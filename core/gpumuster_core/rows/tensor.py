"""The handle to a sharded tensor that users hold."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from gpumuster_core import handles, text
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import BadIndexError, InvalidError, MismatchError, StateError
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device, Shard
from gpumuster_core.objects.futures import in_background
from gpumuster_core.rows.brackets import chosen_by, rows_argument
from gpumuster_core.rows.checkpoints import warn_if_saving
from gpumuster_core.rows.client.table import Table, check_row_count, steps
from gpumuster_core.rows.device import DeviceStore, own_stores
from gpumuster_core.rows.exchange import Select, exchange
from gpumuster_core.rows.io import saving
from gpumuster_core.rows.like_a_tensor import LikeATensor
from gpumuster_core.rows.operators import real
from gpumuster_core.rows.selection import Selection
from gpumuster_core.rows.writing import apart_from, converted, fitted, note_view, scaled
from gpumuster_core.serialization.arrays import Array, Spec, raw
from gpumuster_core.serialization.tensors import TORCH_DTYPES, as_tensor, to_array, to_tensor
from gpumuster_core.system import streams

Where = torch.device | str | int | None

_TENSOR_OBJECT_BYTES = 512  # About what a row costs as a tensor of its own, however few values it has.
_ABSENT: Any = object()


class ShardedTensor(LikeATensor):
    """A tensor whose rows are spread over the ranks of a group. Any process can index it, without the others' help.

    Reading and assigning take torch's indices, and a read gives a copy in host memory. It is also a dataset, from
    which a `DataLoader` takes each batch in one gather. The handle can be pickled, and holds no rows.

    It is not a `torch.Tensor`. Comparisons and a few of torch's methods work on it, and give torch's results. For
    anything else, read a real tensor with `table[rows]` or `table[:]`.

    Attributes:
        name: Its name in the group.
        shape: The shape of the whole tensor.
        ndim: The number of dimensions.
        dtype: The torch dtype.
        nbytes: The size of all shards together.
        device: "cpu" if the shards are in the nodes' memory, and "cuda" if they are on the ranks' GPUs.

    Raises:
        BadIndexError: An index is out of range, or is not made of integers.
        LimitError: One read or write has too many rows, or a result is too large.
        NotFoundError: The tensor has been dropped, or its group released.
        UnavailableError: A process that holds some of the rows is gone, or has been silent for too long.

    Example:
        >>> table = group.put("table", torch.rand(80, 5))
        >>> table[[0, 20, 30]].shape
        torch.Size([3, 5])
        >>> table[7] = 0
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.name = table.entry.name
        self.shape = torch.Size(table.entry.spec.shape)
        self.ndim = len(self.shape)
        self.dtype = TORCH_DTYPES[table.entry.spec.dtype]
        self.nbytes = table.entry.spec.nbytes
        self.device: Device = table.entry.device

    @property
    def shards(self) -> tuple[Shard, ...]:
        """Which rows each rank owns."""
        return self._table.info.shards

    @property
    def local(self) -> torch.Tensor:
        """This rank's shard, without a copy.

        Other processes may read half-written rows while you write to it. Keep them apart, with a barrier for example.

        Raises:
            StateError: This process is not a rank of the tensor's group.

        Example:
            >>> group.run(lambda: table.local.normal_())
        """
        table, store = self._table, self._store("have a shard of")
        if not table.on_gpus:
            shard = table.shard(store.rank)
            note_view(table, shard)
            return to_tensor(shard)
        spec = table.entry.spec.with_rows(table.entry.shard_rows[store.rank])
        if spec.nbytes:
            return store.rows_of(table.entry.generation).values
        return torch.empty(spec.shape, dtype=self.dtype, device=store.device)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> torch.Tensor:
        chosen = chosen_by(index, self._table)
        return chosen.read() if isinstance(chosen, Selection) else to_tensor(self._table.gather(chosen))

    def __getitems__(self, rows: Sequence[Any]) -> list[torch.Tensor]:
        numbers = self._numbers(rows if isinstance(rows, torch.Tensor | np.ndarray) else list(rows))
        return list(to_tensor(self._table.gather(numbers)))

    def __iter__(self) -> Iterator[torch.Tensor]:
        for start, stop in self._steps():
            yield from self[start:stop]

    def __reversed__(self) -> Iterator[torch.Tensor]:
        for start, stop in self._steps():
            yield from reversed(self[len(self) - stop : len(self) - start].unbind())

    def _steps(self) -> Iterator[tuple[int, int]]:
        return steps(0, len(self), max(self._table.entry.spec.row_bytes, _TENSOR_OBJECT_BYTES))

    def gather(self, rows: Any, out: torch.Tensor | None = None, device: Where = None) -> torch.Tensor:
        """Copy rows into memory of the caller's own.

        Args:
            rows: Row numbers in any shape, a slice, or a mask with one value for each row.
            out: A tensor to fill, of the result's shape and dtype and without a gradient.
            device: Where the result goes if there is no `out`. The default is the CPU.

        Returns:
            A tensor of shape `(*rows.shape, *self.shape[1:])`, which is `out` if that was given.

        Raises:
            BadIndexError: A row is out of range, or `rows` picks parts of rows.
            MismatchError: `out` does not fit.
            StateError: This process cannot use that GPU.

        Example:
            >>> batch = table.gather([0, 20, 30], device="cuda")
        """
        target = _device(device, out)
        own = self._from_own_gpu(rows, target) if out is None else None
        return self._gather(self._numbers(rows), out, target) if own is None else own

    def _gather(self, numbers: Array, out: torch.Tensor | None, target: torch.device) -> torch.Tensor:
        self._check_out(numbers, out)
        if target.type == "cuda":
            return _to_gpu(self._pinned(numbers), out, target)
        if out is None:
            return to_tensor(self._table.gather(numbers)).to(target)
        if out.is_cpu and out.is_contiguous() and not (out.is_conj() or out.is_neg()):
            array = to_array(out)
            torch.autograd.graph.increment_version(out)  # So that a backward pass that needs the old values says so.
            self._table.gather(numbers.copy() if np.may_share_memory(numbers, array) else numbers, array)
            return out
        return out.copy_(to_tensor(self._table.gather(numbers)))

    def gather_future(self, rows: Any, out: torch.Tensor | None = None, device: Where = None) -> Future[torch.Tensor]:
        """Start a `gather` and return at once, to fetch the next batch while this one is worked on.

        Args:
            rows: As for `gather`. They are copied, so the caller may change them afterwards.
            out: As for `gather`. Leave it alone until the future is done.
            device: As for `gather`.

        Returns:
            The future of the rows, which can also be awaited. Most of `gather`'s errors are raised by its `result`.

        Example:
            >>> upcoming = table.gather_future(next_rows)
            >>> train(batch)
            >>> batch = upcoming.result()
        """
        numbers, target = self._numbers(rows).copy(), _device(device, out)

        if target.type != "cuda":
            return in_background(lambda: self._gather(numbers, out, target), None)
        callers_stream = torch.cuda.current_stream(target)
        out_is_free = None if out is None else callers_stream.record_event()

        def work() -> torch.Tensor:
            torch.cuda.set_device(target)
            self._check_out(numbers, out)
            staged = self._pinned(numbers)
            if out_is_free:  # Kernels that the caller had queued may still be using `out`.
                out_is_free.synchronize()
            with streams.on_row_stream(target):
                result = _to_gpu(staged, out, target)
            result.record_stream(callers_stream)
            return result

        return in_background(work, None)

    def collective_gather(self, rows: Any) -> torch.Tensor:
        """Gather through the process group, from GPU to GPU. Every rank must call it, each with rows of its own.

        Args:
            rows: As for `gather`. Row numbers that are on a GPU stay there.

        Returns:
            The rows that this rank asked for, on the device of its shard.

        Raises:
            StateError: This is not a rank, or its process group does not have all of the tensor's ranks.
            MismatchError: The ranks are gathering from different tensors.
            RankError: The gather failed on another rank, which raises its own error.

        Example:
            >>> group.run(lambda: table.collective_gather(torch.randint(80, (16,))))
        """
        table, store = self._table, self._store("can gather collectively from")
        device = store.device if table.on_gpus and store.device else torch.device("cpu")

        def prepare() -> tuple[torch.Tensor, Select]:
            shard = table.layout.shards[store.rank]
            if table.on_gpus and shard.stop > shard.start and self.nbytes:
                held = store.rows_of(table.entry.generation)
                return self._checked(rows), lambda wanted: held.select(wanted.to(device))
            if not table.on_gpus:
                table.shard(store.rank)  # If the tensor has been dropped, all ranks can still be told.
            return self._checked(rows), lambda wanted: torch.from_numpy(
                raw(table.gather(to_array(wanted) + shard.start)).reshape(len(wanted), -1)
            )

        found, shape = exchange(table, store, device, prepare)
        return self._typed(found, shape)

    def __setitem__(self, index: Any, values: Any) -> None:
        chosen = chosen_by(index, self._table)
        if isinstance(chosen, Selection):
            chosen.write(self._values(values))
        else:
            check_row_count(chosen.size)
            self._write(chosen, values, add=False)

    def index_add_(self, rows: Any, values: Any, source: Any = _ABSENT, *, alpha: float = 1) -> Self:
        """Add `alpha * values` to rows. Every addition counts, from repeated rows and from other writers.

        With three positional arguments this is torch's `index_add_(0, index, source)`, and has torch's rules: the
        index is flat and not negative, and `source` is not broadcast.

        Args:
            rows: As for `gather`. In torch's form, the dimension, which must be 0.
            values: One row for each of `rows`, or anything that broadcasts to that. In torch's form, the row numbers.
            source: Only in torch's form: one row for each row number.
            alpha: A factor for the values.

        Returns:
            This tensor.

        Raises:
            BadIndexError: A row is out of range, or the dimension is not 0. Nothing has been added.
            MismatchError: The values have the wrong shape, or a dtype that cannot be cast to the tensor's.
            LimitError: There are too many rows for one write.

        Example:
            >>> table.index_add_([3, 3, 7], gradients, alpha=-0.1)
            >>> table.index_add_(0, torch.tensor([3, 3, 7]), gradients)
        """
        if source is _ABSENT:
            numbers = self._numbers(rows)
        else:
            source = real(source)
            numbers, values = self._rows_to_add_to(rows, values, as_tensor(source).shape), source
        check_row_count(numbers.size)
        self._write(numbers, scaled(values, alpha, self.dtype), add=True)
        return self

    def _rows_to_add_to(self, dim: Any, index: Any, given: torch.Size) -> Array:
        """Checks the arguments of torch's form of `index_add_`."""
        if not isinstance(dim, int | np.integer) or self._dimension(dim):
            raise BadIndexError(
                f"index_add_(dim, index, source) adds whole rows, so dim must be 0, not {dim!r:.80}. "
                "For another dimension, change a real tensor from table[:] and assign it back."
            )
        numbers = self._positions(0, index, "index_add_(0, index, source)")
        needed = (len(numbers), *self.shape[1:])
        if given != needed:
            raise MismatchError(
                f"source must have shape {needed}, but has {tuple(given)}. To broadcast, use index_add_(rows, values)."
            )
        return numbers

    def _write(self, numbers: Array, values: Any, *, add: bool) -> None:
        rows = fitted(self._values(values), (*numbers.shape, *self.shape[1:]))
        self._table.write(apart_from(self._table, numbers), rows, add=add)

    def _values(self, values: Any) -> Array:
        return apart_from(self._table, converted(values, self.dtype))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `group.load` reopens on any number of ranks.

        An earlier save in that folder stays whole until the new one is complete. A save is not a snapshot: for a
        consistent one, stop all writers first.

        Args:
            path: The folder. It is made on this machine, unless only the group's first node has the folder above it.

        Raises:
            FileError: The folder cannot be written, holds another manifest, or is locked by a stopped process.

        Example:
            >>> table.save("checkpoints/table")
        """
        saving.save(self._table, Path(path).expanduser().absolute())

    def _store(self, doing: str) -> DeviceStore:
        store = own_stores.get(self._table.link.access.group)
        if store is None:
            raise StateError(f"Only the ranks of its group {doing} {self.name!r}. From here, index it instead.")
        return store

    def _numbers(self, rows: Any) -> Array:
        return rows_argument(rows, self._table)

    def _check_out(self, numbers: Array, out: torch.Tensor | None) -> None:
        shape = (*numbers.shape, *self.shape[1:])
        if out is not None and (out.shape != shape or out.dtype != self.dtype or out.requires_grad):
            like_torchs = not numbers.ndim and out.dtype is torch.int64 and out.ndim == self.ndim
            raise MismatchError(
                f"out must be {shape} {self.dtype} without a gradient, but is {tuple(out.shape)} {out.dtype}."
                + (" For torch's gather(dim, index), get a real tensor with table[:]." if like_torchs else "")
            )

    def _pinned(self, numbers: Array) -> torch.Tensor:
        """From pinned memory the copy to a GPU is faster, and goes on while the caller does."""
        self._table.check_count(numbers.size)
        staged = torch.empty((*numbers.shape, *self.shape[1:]), dtype=self.dtype, device="cpu", pin_memory=True)
        self._table.gather(numbers, to_array(staged))
        return staged

    def _checked(self, rows: Any) -> torch.Tensor:
        """Row numbers from 0 on, as the tensor that a collective sends. Those on a GPU stay there."""
        if isinstance(rows, torch.Tensor) and rows.dtype is torch.int64 and rows.numel():
            self._table.check_count(rows.numel())
            numbers = rows.clone()  # Another thread may change the caller's after the check.
            least, most = torch.stack(numbers.aminmax()).tolist()
            self._table.layout.check_range(least, most)
            return numbers % len(self) if least < 0 else numbers
        return torch.from_numpy(self._table.layout.wrap(self._numbers(rows)))

    def _from_own_gpu(self, rows: Any, target: torch.device) -> torch.Tensor | None:
        """Rows that this rank holds itself need not pass through the host."""
        table = self._table
        store = own_stores.get(table.link.access.group) if table.on_gpus and self.nbytes else None
        if not (
            store
            and store.pid == os.getpid()
            and store.device == target
            and isinstance(rows, torch.Tensor)
            and rows.dtype is torch.int64
        ):
            return None
        shard = table.layout.shards[store.rank]
        rows = rows.clone()  # If the caller's changed after the check, a bad index could end the GPU's context.
        least, most = torch.stack(rows.aminmax()).tolist() if rows.numel() else (-1, -1)
        if not shard.start <= least <= most < shard.stop:
            return None
        within = rows.to(target).flatten() - shard.start if shard.start else rows.to(target).flatten()
        return self._typed(store.rows_of(table.entry.generation).select(within), rows.shape)

    def _typed(self, rows: torch.Tensor, index: torch.Size) -> torch.Tensor:
        shape = (*index, *self.shape[1:])
        return rows.view(self.dtype).view(shape) if rows.numel() else rows.new_empty(shape, dtype=self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        remedy = "Write the rows with table.save(folder), or put table[:] in the checkpoint."
        warn_if_saving(f"rows of the sharded tensor {self.name!r}", remedy, sys._getframe().f_back)
        entry = self._table.entry
        fields = {
            "group": self._table.link.access.to_fields(),
            "name": entry.name,
            "generation": entry.generation,
            "shape": entry.spec.shape,
            "dtype": entry.spec.dtype,
            "shard_rows": entry.shard_rows,
            "device": entry.device,
        }
        return handles.reduce("tensor", fields)

    def _repr_html_(self) -> str:
        rows = [(shard.rank, shard.node, shard.start, shard.stop, shard.rows) for shard in self.shards]
        return text.html_table([("Rank", "Node", "Start", "Stop", "Rows"), *rows], repr(self)[1:-1])

    def __repr__(self) -> str:
        access = self._table.link.access
        place = "GPUs" if self._table.on_gpus else text.count(len(access.nodes), "node")
        return (
            f"<ShardedTensor {self.name!r} {tuple(self.shape)} {self.dtype}, {text.size(self.nbytes)}"
            f" in {text.count(len(access.rank_nodes), 'shard')} on {place}>"
        )


def tensor_from_fields(fields: handles.Fields) -> ShardedTensor:
    spec = Spec(fields["shape"], fields["dtype"])
    entry = TensorEntry(fields["name"], fields["generation"], spec, fields["shard_rows"], fields["device"])
    return ShardedTensor(Table(Link.to(Access.from_fields(fields["group"])), entry))


def _to_gpu(staged: torch.Tensor, out: torch.Tensor | None, gpu: torch.device) -> torch.Tensor:
    return staged.to(gpu, non_blocking=True) if out is None else out.copy_(staged, non_blocking=True)


def _device(device: Where, out: torch.Tensor | None) -> torch.device:
    """With its number, since each thread has its own current GPU."""
    if out is not None and not isinstance(out, torch.Tensor):
        raise InvalidError(f"out must be a torch tensor, not a {type(out).__name__}.")
    if out is not None:
        return out.device
    try:
        named = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InvalidError(f"{device!r:.80} is not a device: {error}") from None
    if named.type == "cuda" and not torch.cuda.is_available():
        raise StateError(f"This process cannot use {named}. Inside a rank, pass gm.here().device.")
    return torch.device("cuda", torch.cuda.current_device()) if named.type == "cuda" and named.index is None else named
