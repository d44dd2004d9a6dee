"""Making and finding a group's sharded tensors, from a client or from its ranks."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device
from gpumuster_core.rows import create, staging
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.io import loading, paths
from gpumuster_core.rows.progress import showing
from gpumuster_core.serialization.arrays import Spec, dtype_name

if TYPE_CHECKING:
    import torch

    from gpumuster_core.rows.tensor import ShardedTensor


@dataclass(frozen=True)
class Plan:
    """A call whose arguments have been checked. Ranks that make a tensor together must agree on its `terms`."""

    terms: dict[str, object]
    make: Callable[[], Table]


class Tables(ABC):
    """The sharded tensors of a group. New ones are split evenly by rows, as `torch.tensor_split` would."""

    @property
    @abstractmethod
    def _link(self) -> Link:
        """The connections to the group's nodes and ranks."""

    @property
    def _is_quiet(self) -> bool:
        return False

    def _make_table(self, plan: Callable[[], Plan]) -> Table:
        return plan().make()

    def _device_named(self, device: object) -> Device:
        return create.device_named(device)

    def put(
        self,
        name: str,
        tensor: Any,
        *,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str = "cpu",
        replace: bool = False,
    ) -> ShardedTensor:
        """Copy a tensor, an array, a DataFrame or batches to the ranks, split evenly by rows.

        On a `Here` every rank calls it, and rank 0's values are used. The other ranks may pass None.

        Args:
            name: The tensor's name in the group.
            tensor: A torch tensor, an array, which may be a mapped file or an HDF5 dataset, a DataFrame, an Arrow
                table, or another sharded tensor. Or an iterator of any of these, whose rows are joined.
            dtype: Convert the values to this, as `Tensor.to` does.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.
            replace: Take the place of a tensor with this name. That one stays whole until the new one is.

        Raises:
            InvalidError: The name, the dtype or the device is not allowed, the tensor is a scalar, or it has nulls.
            MismatchError: The batches differ in dtype or in the shape of their rows, or the ranks in their arguments.
            NameTakenError: An object has this name, or a tensor and `replace` is false.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> table = group.put("table", torch.arange(6).view(3, 2))
            >>> table[2]
            tensor([4, 5])
        """
        from gpumuster_core.rows.values import are_batches, batches_of, values_of

        def plan() -> Plan:
            place, wanted = self._device_named(device), _dtype_or_none(dtype)
            terms: dict[str, object] = {"call": "put", "name": name, "device": place, "replace": bool(replace)}
            values = None if tensor is None or are_batches(tensor) else values_of(tensor, wanted)

            def make() -> Table:
                if tensor is None:
                    raise InvalidError("put needs values, and got None. Only ranks other than 0 may pass that.")
                nbytes = values.spec.nbytes if values else None
                with showing(f"Sending {name!r}", nbytes, quiet=self._is_quiet) as progress:
                    if values:
                        return create.put(self._link, name, values.spec, place, values.read, progress, replace=replace)
                    batches = batches_of(tensor, wanted)
                    return staging.put_batches(self._link, name, batches, place, progress, replace=replace)

            return Plan(terms | ({"tensor": str(values.spec)} if values else {}), make)

        return _handle(self._make_table(plan))

    def zeros(
        self,
        name: str,
        shape: Sequence[int] | int,
        dtype: torch.dtype | str = "float32",
        *,
        device: torch.device | str = "cpu",
        replace: bool = False,
    ) -> ShardedTensor:
        """Make a tensor of zeros. Each node allocates its own rows, so the whole may be larger than any one machine.

        On a `Here` every rank calls it, with the same arguments.

        Args:
            name: The tensor's name in the group.
            shape: Its shape. Dimension 0 is split over the ranks.
            dtype: A torch dtype, or its name.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.
            replace: Take the place of a tensor with this name. That one stays whole until the new one is.

        Raises:
            InvalidError: The name, the shape, the dtype or the device is not allowed.
            MismatchError: The ranks differ in their arguments.
            NameTakenError: An object has this name, or a tensor and `replace` is false.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> group.zeros("counts", (1000, 2), torch.int64)[999]
            tensor([0, 0])
        """

        def plan() -> Plan:
            spec, place = Spec(_lengths(shape), dtype_name(dtype)), self._device_named(device)
            terms = {"call": "zeros", "name": name, "device": place, "replace": bool(replace), "shape": str(spec)}
            return Plan(terms, lambda: create.zeros(self._link, name, spec, place, replace=replace))

        return _handle(self._make_table(plan))

    def load(
        self,
        name: str,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        key: str | Sequence[str] | None = None,
        *,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str = "cpu",
        replace: bool = False,
    ) -> ShardedTensor:
        """Make a tensor from files. Each node reads its own rows, and one that cannot see the files is sent them.

        On a `Here` every rank calls it, with the same arguments. No code in a file is run.

        Args:
            name: The tensor's name in the group.
            path: A file, a folder, a URL such as "s3://bucket/x.npy", a pattern such as "part-*.parquet", or a list of
                these, whose rows are joined. docs/files.md lists the formats. If this machine has no such path, the
                group's first node looks for it.
            key: Which tensor to load, if the file has several. For Parquet and Arrow, a column or a list of columns.
            dtype: Convert the values to this, as `Tensor.to` does.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.
            replace: Take the place of a tensor with this name. That one stays whole until the new one is.

        Raises:
            NotFoundError: There is no such file, or it has no tensor or column with this key.
            FileError: The file cannot be read, is damaged, has nulls, changed meanwhile, or is in an unknown format.
            InvalidError: The name, the dtype or the device is not allowed, or `key` is missing or not needed.
            MismatchError: The files differ in dtype or in the shape of their rows, or the ranks in their arguments.
            NameTakenError: An object has this name, or a tensor and `replace` is false.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> words = group.load("words", "model.safetensors", key="wte.weight")  # doctest: +SKIP
        """

        def plan() -> Plan:
            given = paths.as_texts(path)
            spec = loading.LoadSpec(
                name,
                tuple(map(paths.absolute, given)),
                _key(key),
                _dtype_or_none(dtype),
                self._device_named(device),
                bool(replace),
            )
            terms = {"call": "load", **vars(spec), "paths": given}
            return Plan(terms, lambda: loading.load(self._link, spec, quiet=self._is_quiet))

        return _handle(self._make_table(plan))

    def tensor(self, name: str) -> ShardedTensor:
        """Look up one of the group's tensors.

        Args:
            name: The tensor's name in the group.

        Raises:
            NotFoundError: The group has no tensor with this name.

        Example:
            >>> group.tensor("table").shape
            torch.Size([3, 2])
        """
        return _handle(Table(self._link, names.look_up(self._link, names.TensorEntry, name)))

    def tensors(self) -> dict[str, ShardedTensor]:
        """All of the group's tensors, by name.

        Example:
            >>> "table" in group.tensors()
            True
        """
        return {entry.name: _handle(Table(self._link, entry)) for entry in names.listing(self._link, names.TensorEntry)}


def _lengths(shape: Sequence[int] | int) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise InvalidError(f"The shape must be integers, but is {shape!r:.80}.") from None


def _dtype_or_none(dtype: object) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _key(key: Any) -> str | tuple[str, ...] | None:
    if key is None or isinstance(key, str):
        return key
    columns = tuple(key) if hasattr(key, "__iter__") else ()
    if not columns or not all(isinstance(column, str) for column in columns):
        raise InvalidError(f"The key must be a string, or a list of columns' names, but is {key!r:.80}.")
    return columns


def _handle(table: Table) -> ShardedTensor:
    from gpumuster_core.rows.tensor import ShardedTensor

    return ShardedTensor(table)
