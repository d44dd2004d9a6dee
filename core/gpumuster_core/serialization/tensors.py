"""Torch tensors to NumPy arrays and back, bit for bit."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import InvalidError
from gpumuster_core.serialization.arrays import DISGUISES, DTYPES, Array, Spec, dtype_name

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}

_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_DISGUISED = {DTYPES[name]: (DTYPES[integer], TORCH_DTYPES[name]) for name, integer in DISGUISES.items()}


def as_tensor(value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A dense tensor from a tensor, an array or nested lists."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            native = DTYPES[dtype_name(value.dtype)]
            value = np.asarray(value).view(native) if native.names else value
            value = to_tensor(np.require(value, native, ["C", "W", "A", "E"]))
        tensor = torch.as_tensor(value, dtype=dtype, device=value.device if isinstance(value, torch.Tensor) else "cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidError(f"Cannot make a tensor from this {type(value).__name__}: {error}") from None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise InvalidError("Only dense tensors that hold data can be used. For a sparse one, call .to_dense() first.")
    dtype_name(tensor.dtype)
    return tensor.detach()


def to_array(tensor: torch.Tensor) -> Array:
    """The values of a tensor in host memory, without a copy if they are there already."""
    name = _NAMES.get(tensor.dtype) or dtype_name(tensor.dtype)  # The second only raises.
    tensor = tensor.cpu()  # `numpy` would hold the GIL while it waits for the GPU, and so stop the rank's server.
    if name in DISGUISES:
        disguised = tensor.detach().resolve_neg().view(TORCH_DTYPES[DISGUISES[name]])
        return disguised.numpy(force=True).view(DTYPES[name])
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares the memory of a writable array."""
    disguise = _DISGUISED.get(array.dtype)
    if disguise:
        return torch.from_numpy(array.view(disguise[0])).view(disguise[1])
    return torch.from_numpy(array)


def spec_of(tensor: torch.Tensor, key: object, skipped: int = 0) -> Spec:
    """That of one of several tensors, without its first `skipped` dimensions. An error names its key."""
    if hasattr(tensor, "full_tensor"):
        raise InvalidError(f"{key!r} is a DTensor, of which this process has only a part. Use its full_tensor().")
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        raise InvalidError(f"{key!r} is a {type(tensor).__name__}, which wraps other tensors. Use plain ones.")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{key!r} is sparse, nested, or has no values yet. Only dense tensors can be used.")
    try:
        return _spec(tensor.shape[skipped:], tensor.dtype)
    except InvalidError as error:
        raise InvalidError(f"{key!r} cannot be used. {error}") from None


@lru_cache(4096)
def _spec(shape: torch.Size, dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), dtype_name(dtype))
