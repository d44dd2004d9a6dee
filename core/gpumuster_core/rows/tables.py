"""Making and finding a group's sharded tensors from the client."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumuster._run import Options
from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.io import loading
from gpumuster_core.rows.progress import showing
from gpumuster_core.rows.reader import Table
from gpumuster_core.serialization.arrays import Spec, dtype_name

if TYPE_CHECKING:
    import torch

    from gpumuster_core.rows.tensor import ShardedTensor


class Tensors(ABC):
    """The sharded tensors of a `Group`. New ones are split evenly by rows, as `torch.tensor_split` would."""

    _options: Options

    @property
    @abstractmethod
    def _link(self) -> Link:
        """The connections to the group's nodes and ranks."""

    def put(self, name: str, tensor: Any, *, device: torch.device | str = "cpu") -> ShardedTensor:
        """Copy a tensor or an array to the ranks, split evenly by rows.

        Args:
            name: The tensor's name in the group.
            tensor: A torch tensor, a NumPy array, which may be a mapped file, or another sharded tensor.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.

        Raises:
            InvalidError: The name, the dtype or the device is not allowed, or the tensor is a scalar.
            NameTakenError: A tensor or an object has this name.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> table = group.put("table", torch.arange(6).view(3, 2))
            >>> table[2]
            tensor([4, 5])
        """
        from gpumuster_core.rows.tensor import ShardedTensor
        from gpumuster_core.serialization.tensors import as_tensor, to_array

        # An array may be a mapped file, so it is converted piece by piece.
        values: Any = tensor if isinstance(tensor, np.ndarray | ShardedTensor) else as_tensor(tensor)
        spec = Spec(tuple(values.shape), dtype_name(values.dtype))
        with showing(f"Sending {name!r}", spec.nbytes, quiet=self._options.quiet) as progress:
            place = create.device_named(device)
            return _handle(
                create.put(self._link, name, spec, place, lambda a, b: to_array(as_tensor(values[a:b])), progress)
            )

    def zeros(
        self,
        name: str,
        shape: Sequence[int] | int,
        dtype: torch.dtype | str = "float32",
        *,
        device: torch.device | str = "cpu",
    ) -> ShardedTensor:
        """Make a tensor of zeros. Each node allocates its own rows, so the whole may be larger than any one machine.

        Args:
            name: The tensor's name in the group.
            shape: Its shape. Dimension 0 is split over the ranks.
            dtype: A torch dtype, or its name.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.

        Raises:
            InvalidError: The name, the shape, the dtype or the device is not allowed.
            NameTakenError: A tensor or an object has this name.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> group.zeros("counts", (1000, 2), torch.int64)[999]
            tensor([0, 0])
        """
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            raise InvalidError(f"The shape must be integers, but is {shape!r:.80}.") from None
        return _handle(create.zeros(self._link, name, Spec(lengths, dtype_name(dtype)), create.device_named(device)))

    def load(
        self, name: str, path: str | os.PathLike[str], key: str | None = None, *, device: torch.device | str = "cpu"
    ) -> ShardedTensor:
        """Make a tensor from a file. Each node reads its own rows, and one that cannot see the file is sent them.

        Args:
            name: The tensor's name in the group.
            path: safetensors, a Hugging Face index or model folder, .npy, .pt, or a folder from `save`. If this
                machine has no such path, the nodes look for it on theirs.
            key: Which tensor to load, if the file has several.
            device: "cpu" keeps the shards in the nodes' memory, and "cuda" on the ranks' GPUs.

        Raises:
            NotFoundError: There is no such file, or it has no tensor with this key.
            FileError: The file cannot be read, is cut short, or is in an unknown format.
            InvalidError: The name or the device is not allowed, or `key` is missing or not needed.
            NameTakenError: A tensor or an object has this name.
            CapacityError: A node has no room for its shards.
            LimitError: One row is 2 GiB or more.

        Example:
            >>> words = group.load("words", "model.safetensors", key="wte.weight")  # doctest: +SKIP
        """
        whole, place = str(Path(path).expanduser().absolute()), create.device_named(device)
        return _handle(loading.load(self._link, name, whole, key, place, quiet=self._options.quiet))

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


def _handle(table: Table) -> ShardedTensor:
    from gpumuster_core.rows.tensor import ShardedTensor

    return ShardedTensor(table)
