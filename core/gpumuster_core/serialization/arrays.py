"""Tensors as NumPy arrays, the form in which they travel, so that the service and node servers need no torch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpumuster_core import limits, text
from gpumuster_core.errors import InvalidError, MismatchError

Array = NDArray[Any]

# torch and NumPy agree on all of these names.
_NATIVE = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
# NumPy lacks these, so they are integers of the same size in a field with the real name. ml_dtypes has them, but
# importing it takes over a second in every process.
DISGUISES = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NATIVE.split()},
    **{name: np.dtype([(name, integer)]) for name, integer in DISGUISES.items()},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: object) -> str:
    """The name of a torch dtype, a NumPy dtype or a name, if it is one that gpumuster can hold."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = _NAMES.get(np.dtype(dtype)) or np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidError(f"The dtype {name:.80} is not supported. Use one of {text.some(DTYPES, len(DTYPES))}.")
    return name


def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        dtype_name(self.dtype)
        if len(self.shape) > limits.DIMENSIONS:
            raise InvalidError(f"A tensor has {limits.DIMENSIONS} dimensions at most, not {len(self.shape)}.")
        if any(length < 0 for length in self.shape) or math.prod(length or 1 for length in self.shape) >> 58:
            raise InvalidError(f"No tensor can have the shape {self.shape}.")

    @classmethod
    def of(cls, array: Array) -> "Spec":
        return cls(array.shape, dtype_name(array.dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def rows(self) -> int:
        """The length of dimension 0. A scalar counts as one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize

    def with_rows(self, rows: int) -> "Spec":
        return Spec((rows, *self.shape[1:]), self.dtype)

    def empty(self) -> Array:
        return np.empty(self.shape, DTYPES[self.dtype])

    def view(self, buffer: Any) -> Array:
        """A buffer seen as this tensor, without a copy."""
        given = memoryview(buffer).nbytes
        if given != self.nbytes:
            raise MismatchError(f"A tensor of {self} takes {self.nbytes:,} bytes, but {given:,} were given.")
        return np.ndarray(self.shape, DTYPES[self.dtype], buffer)

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}"


def raw(array: Array) -> Array:
    """The bytes of an array in row-major order, without a copy if it is laid out that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def broadcast(values: Array, shape: tuple[int, ...]) -> Array:
    """As in an assignment, where leading dimensions of length 1 may be left over."""
    if values.shape == shape:
        return values
    spare = max(0, values.ndim - len(shape))
    try:
        return np.broadcast_to(values.reshape(values.shape[spare:]), shape)
    except ValueError:
        raise MismatchError(f"Values of shape {values.shape} do not fit a selection of shape {shape}.") from None
