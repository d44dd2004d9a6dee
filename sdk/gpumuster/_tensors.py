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
    """New tensors are split evenly by rows, as `torch.tensor_split` would.

    Their shards lie in the nodes' memory, or with `device="cuda"` on the ranks' GPUs.
    """

    _options: Options

    @property
    @abstractmethod
    def _link(self) -> Link:
        """The connections to the group's nodes and ranks."""

    def put(self, name: str, tensor: Any, *, device: torch.device | str = "cpu") -> ShardedTensor:
        """Copy a tensor or an array to the ranks."""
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
        """A tensor of zeros, which never exists in one place."""
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            raise InvalidError(f"The shape must be integers, but is {shape!r:.80}.") from None
        return _handle(create.zeros(self._link, name, Spec(lengths, dtype_name(dtype)), create.device_named(device)))

    def load(
        self, name: str, path: str | os.PathLike[str], key: str | None = None, *, device: torch.device | str = "cpu"
    ) -> ShardedTensor:
        """Load safetensors, a Hugging Face index, .npy, .pt or a saved tensor. `key` chooses among a file's tensors.

        Each node reads its own rows. One that cannot see the file is sent them from here.
        """
        whole, place = str(Path(path).expanduser().absolute()), create.device_named(device)
        return _handle(loading.load(self._link, name, whole, key, place, quiet=self._options.quiet))

    def tensor(self, name: str) -> ShardedTensor:
        """The tensor with this name."""
        return _handle(Table(self._link, names.look_up(self._link, names.TensorEntry, name)))

    def tensors(self) -> dict[str, ShardedTensor]:
        """All of the group's tensors, by name."""
        return {entry.name: _handle(Table(self._link, entry)) for entry in names.listing(self._link, names.TensorEntry)}


def _handle(table: Table) -> ShardedTensor:
    from gpumuster_core.rows.tensor import ShardedTensor

    return ShardedTensor(table)
