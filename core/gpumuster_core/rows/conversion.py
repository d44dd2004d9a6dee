"""Gives values another dtype, with the result of `Tensor.to`. torch is imported only for dtypes that NumPy lacks."""

import numpy as np

from gpumuster_core.errors import MismatchError
from gpumuster_core.serialization.arrays import Array, dtype_name


def check_convertible(source: str, target: str, what: str) -> None:
    if "complex" in source and "complex" not in target:
        raise MismatchError(f"{what} holds {source}, and {target} would lose the imaginary parts. Leave out dtype=.")


def convert_into(out: Array, values: Array) -> None:
    """`values` may have either byte order."""
    if out.dtype.names or values.dtype.names:
        _convert_with_torch(out, values.astype(values.dtype.newbyteorder("="), copy=False))
        return
    with np.errstate(all="ignore"):
        if out.dtype == np.float16 and values.dtype.itemsize > 2:
            values = values.astype(np.float32, copy=False)  # torch rounds twice here.
        out[...] = values


def _convert_with_torch(out: Array, values: Array) -> None:
    if out.dtype == values.dtype:
        out[...] = values
        return
    from gpumuster_core.serialization.tensors import TORCH_DTYPES, as_tensor, to_array

    out[...] = to_array(as_tensor(values).to(TORCH_DTYPES[dtype_name(out.dtype)]))
