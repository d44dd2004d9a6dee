"""The methods of a torch tensor that a sharded one has too, and what torch's and NumPy's functions do with it."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch

from gpumuster_core.errors import BadIndexError, InvalidError
from gpumuster_core.rows import comparison
from gpumuster_core.rows.comparison import MIRRORED, Relation
from gpumuster_core.rows.operators import READ_FIRST, Operators, real
from gpumuster_core.rows.selection import Selection
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import as_tensor, to_tensor

_NUMPY_RELATIONS: dict[np.ufunc, Relation] = {
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}
_TORCH_RELATIONS: dict[Callable[..., Any], Relation] = {
    getattr(owner, relation): relation for owner in (torch, torch.Tensor) for relation in MIRRORED
}
_DLPACK_CPU = (1, 0)  # DLPack's code for host memory, and the device's number.


class _TorchHook:
    """`__torch_function__`, which a handle with one dimension lacks.

    `torch.LongTensor(labels)` and its like read such a handle as a list of numbers, but refuse whatever has this hook.
    """

    def __get__(self, handle: Operators | None, owner: type) -> Callable[..., Any]:
        if handle is not None and len(handle.shape) == 1:
            raise AttributeError("__torch_function__")
        return _call_for_torch


def _call_for_torch(
    function: Callable[..., Any],
    types: Collection[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    if function in _TORCH_RELATIONS:
        return _compare(_TORCH_RELATIONS[function], *args, **kwargs or {})
    if function in _TORCH_FUNCTIONS:
        return _TORCH_FUNCTIONS[function](*args, **kwargs or {})
    name = getattr(function, "__name__", function)
    raise TypeError(f"torch's {name} does not take a sharded tensor. {READ_FIRST}")


class LikeATensor(Operators):
    """The part of `ShardedTensor` that code which was written for a torch tensor or a NumPy array can use.

    It has no `to`, `cpu` or `clone` on purpose: PyG's `Data` tries them on each attribute, and would fetch all rows.
    """

    dtype: torch.dtype

    @overload
    def size(self, dim: None = None) -> torch.Size: ...

    @overload
    def size(self, dim: int) -> int: ...

    def size(self, dim: int | None = None) -> torch.Size | int:
        """The shape of the whole tensor, or the length of one dimension.

        Args:
            dim: The dimension. A negative one counts from the last.

        Raises:
            BadIndexError: There is no such dimension.

        Example:
            >>> table.size(), table.size(0)
            (torch.Size([80, 5]), 80)
        """
        return self.shape if dim is None else self.shape[self._dimension(dim)]

    def dim(self) -> int:
        """The number of dimensions.

        Example:
            >>> table.dim()
            2
        """
        return len(self.shape)

    def numel(self) -> int:
        """The number of values in all shards together.

        Example:
            >>> table.numel()
            400
        """
        return self.shape.numel()

    def element_size(self) -> int:
        """The size of one value in bytes.

        Example:
            >>> table.element_size()
            4
        """
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the real floating-point ones.

        Example:
            >>> table.is_floating_point()
            True
        """
        return self.dtype.is_floating_point

    def index_select(self, dim: int, index: torch.Tensor) -> torch.Tensor:
        """Copy some rows, or some entries along another dimension, as `torch.index_select` does.

        Args:
            dim: The dimension to choose from.
            index: A flat tensor of integers. As in torch, none may be negative.

        Returns:
            A tensor on the device of `index`, with as many dimensions as this one.

        Raises:
            BadIndexError: There is no such dimension, or `index` is not flat, not integers or out of range.
            LimitError: The result is too large.

        Example:
            >>> table.index_select(0, torch.tensor([0, 20, 30])).shape
            torch.Size([3, 5])
        """
        dim, index = self._dimension(dim), real(index)
        positions = self._positions(dim, index, "index_select")
        if dim:
            found = Selection.of((*[slice(None)] * dim, positions), self._table).read()
        else:
            found = to_tensor(self._table.gather(positions))
        return found.to(index.device) if isinstance(index, torch.Tensor) else found

    def _dimension(self, dim: Any) -> int:
        """Counted from 0."""
        count = len(self.shape)
        if isinstance(dim, bool) or not isinstance(dim, int | np.integer) or not -count <= dim < count:
            raise BadIndexError(f"There is no dimension {dim!r:.80}. Use an integer from {-count} to {count - 1}.")
        return operator.index(dim) % count

    def _positions(self, dim: int, index: Any, method: str) -> Array:
        """The index of one of torch's methods, which take less than brackets do."""
        given = as_tensor(real(index))
        if given.ndim > 1 or (given.numel() and "int" not in str(given.dtype)):
            raise BadIndexError(
                f"{method} takes a flat index of integers, but got {tuple(given.shape)} {given.dtype}. "
                "For masks and other shapes, use table[index]."
            )
        positions: Array = given.cpu().to(torch.int64).numpy().reshape(-1)
        outside = positions[(positions < 0) | (positions >= self.shape[dim])]
        if len(outside):
            raise BadIndexError(
                f"Index {outside[0]} is out of range for dimension {dim}, which has length {self.shape[dim]}. "
                f"As in torch, {method} does not count from the end."
            )
        return positions

    __torch_function__ = _TorchHook()

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """`torch.tensor` and `torch.as_tensor` ask for this. Without it they go value by value, and only in 1-D."""
        if copy is False:
            raise BufferError(f"A sharded tensor cannot be had without a copy. {READ_FIRST}")
        return self._whole().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._whole(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array == table` arrives here, and is a comparison like any other. The rest is NumPy's, on all rows."""
        if ufunc in _NUMPY_RELATIONS and method == "__call__" and not options:
            first = inputs[0]
            if isinstance(first, np.ndarray) and comparison.is_comparable(first):
                # NumPy has made an array without dimensions from a scalar, which torch would promote differently.
                return _compare(_NUMPY_RELATIONS[ufunc], first if first.ndim else first[()], self)
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Operators) for target in written):
            raise TypeError(f"NumPy cannot write into a sharded tensor. Assign to table[rows]. {READ_FIRST}")
        options = {name: _as_array(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_as_array, inputs), **options)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Only `np.size` needs this, because it would return the method `size`. The rest is done as for an array."""
        if function is np.size:
            return _numpy_size(*args, **kwargs)
        others = tuple(kind for kind in types if not issubclass(kind, Operators))
        return np.empty(0).__array_function__(function, others, args, kwargs)


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Operators) else value


def _numpy_size(a: LikeATensor, axis: Any = None) -> int:
    return np.size(np.broadcast_to(False, a.shape), axis)


# These have the parameter names of torch's functions, since callers may use them.


def _compare(relation: Relation, input: Any, other: Any, *, out: Any = None) -> Any:
    if not isinstance(input, Operators):
        relation, input, other = MIRRORED[relation], other, input
    if out is not None or not comparison.is_comparable(other):
        raise TypeError(f"A sharded tensor is compared with a number, a tensor or an array, without out. {READ_FIRST}")
    return comparison.compare(input._table, relation, other)


def _index_select(input: Any, dim: int, index: Any, *, out: Any = None) -> Any:
    if out is not None:
        raise TypeError(f"index_select of a sharded tensor takes no out. Use table.gather(rows, out). {READ_FIRST}")
    return input.index_select(dim, real(index))


def _embedding(input: Any, weight: Any, **options: Any) -> Any:
    """`F.embedding` passes on all of its options by name. Only two matter where there is no gradient."""
    rows = real(input)
    if not isinstance(weight, LikeATensor):
        return torch.nn.functional.embedding(rows, weight, **options)
    if options.get("max_norm") is not None:
        raise TypeError(f"With max_norm, embedding changes its weight, which cannot be a sharded tensor. {READ_FIRST}")
    if weight.dim() != 2:
        raise InvalidError(f"The weight of an embedding has 2 dimensions, but this has shape {tuple(weight.shape)}.")
    if options.get("padding_idx"):
        weight._table.layout.check_range(options["padding_idx"])
    return weight.index_select(0, rows.reshape(-1)).view(*rows.shape, weight.size(1))


def _real_index(index: Any) -> Any:
    if isinstance(index, list):
        return [_real_index(item) for item in index]
    return tuple(map(_real_index, index)) if isinstance(index, tuple) else real(index)


_TORCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.index_select: _index_select,
    torch.Tensor.index_select: _index_select,
    torch.nn.functional.embedding: _embedding,
    torch.numel: lambda input: input.numel(),
    torch.is_floating_point: lambda input: input.is_floating_point(),
    torch.Tensor.__getitem__: lambda tensor, index: tensor[_real_index(index)],
    torch.Tensor.__setitem__: lambda tensor, index, values: tensor.__setitem__(_real_index(index), real(values)),
}
