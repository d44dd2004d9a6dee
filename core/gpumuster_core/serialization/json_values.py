"""Tensors and other values as JSON, and back. JSON has no NaN or infinity, so those are strings."""

import dataclasses
import math
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpumuster_core import limits
from gpumuster_core.errors import InvalidError, LimitError, MismatchError
from gpumuster_core.serialization.arrays import DISGUISES, Array, Spec, dtype_name, is_floating

_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def check_json_size(shape: tuple[int, ...]) -> None:
    """Refuse a tensor that is too large for JSON. An empty one counts too, since its lists take room."""
    if math.prod(length or 1 for length in shape) > limits.JSON_VALUES:
        raise LimitError(
            f"A tensor of shape {shape} is over the limit of {limits.JSON_VALUES:,} values in JSON. "
            "Ask for less, or for a binary format."
        )


def array_to_json(array: Array) -> dict[str, Any]:
    """`{"shape", "dtype", "data"}`. A complex number is a pair."""
    check_json_size(array.shape)
    name, values = dtype_name(array.dtype), array
    if "complex" in name:
        values = np.stack([array.real, array.imag], -1)
    if is_floating(name):
        numbers = values = _cast(values, "float64")
        if not np.isfinite(numbers).all():
            values = numbers.astype(object)
            for word, special in _SPECIAL.items():
                values[np.isnan(numbers) if word == "NaN" else numbers == special] = word
    return {"shape": list(array.shape), "dtype": name, "data": values.tolist()}


def array_from_json(value: Any, dtype: str | None = None, what: str = "The data") -> Array:
    """From nested lists, or from what `array_to_json` gives. As in torch, the default dtypes are int64 and float32."""
    shape = None
    if isinstance(value, dict):
        if "data" not in value or value.keys() - {"shape", "dtype", "data"}:
            raise InvalidError(
                f'{what} must be nested lists, or an object with "data" and perhaps "shape" and "dtype".'
            )
        shape, dtype, value = value.get("shape"), value.get("dtype") or dtype, value["data"]
    found, items = _flatten(value, what)
    kinds = set(map(type, items))
    if kinds - {bool, int, float}:
        items = [_number(item, what) for item in items]
        kinds.add(float)
    dtype = dtype_name(dtype or ("bool" if kinds == {bool} else "float32" if float in kinds or not kinds else "int64"))
    array = _convert(items, dtype, what)
    if "complex" in dtype and items:
        if found[-1:] != (2,):
            raise InvalidError(f"{what} is {dtype}, so each number must be a pair of its real and imaginary parts.")
        found = found[:-1]
    if shape is not None:
        if not (isinstance(shape, list) and all(type(length) is int for length in shape)):
            raise InvalidError(f"The shape must be a list of integers, but is {shape!r:.80}.")
        if math.prod(shape) != math.prod(found):
            raise MismatchError(f"{what} has shape {found}, which does not fit the shape {tuple(shape)}.")
        found = tuple(shape)
    return Spec(found, dtype).view(array.view(np.uint8))


def to_json(value: Any) -> Any:
    """What a user's code returned, in the types that JSON has."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from gpumuster_core.serialization.tensors import to_array

        value = to_array(value)
    if isinstance(value, np.ndarray):
        return array_to_json(value)
    if isinstance(value, float | np.number | np.bool_):
        return array_to_json(np.asarray(value))["data"]
    if value is None or isinstance(value, int | str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) or hasattr(value, "to_tensordict"):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range | deque):
        return [to_json(item) for item in value]
    raise InvalidError(f"A {type(value).__name__} has no JSON form. Return plain values or tensors, or use the SDK.")


def from_json(value: Any) -> Any:
    """Arguments for a user's code, in which an object with just "shape", "dtype" and "data" becomes a tensor."""
    if isinstance(value, dict) and value.keys() == {"shape", "dtype", "data"}:
        from gpumuster_core.serialization.tensors import to_tensor

        return to_tensor(array_from_json(value))
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value.items()}
    return [from_json(item) for item in value] if isinstance(value, list | tuple) else value


def _cast(array: Array, dtype: str) -> Array:
    if dtype in DISGUISES or array.dtype.names:
        from gpumuster_core.serialization.tensors import TORCH_DTYPES, as_tensor, to_array

        return to_array(as_tensor(array).to(TORCH_DTYPES[dtype]))
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _flatten(value: Any, what: str) -> tuple[tuple[int, ...], list[Any]]:
    shape: list[int] = []
    items = [value]
    while any(isinstance(item, list) for item in items):
        lengths = dict.fromkeys(len(item) if isinstance(item, list) else None for item in items)
        if len(lengths) > 1:
            seen = ["a single value" if length is None else f"a list of {length}" for length in lengths]
            raise InvalidError(
                f"{what} is ragged: dimension {len(shape)} has both {seen[0]} and {seen[1]}. Make them equally long."
            )
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return tuple(shape), items


def _number(item: Any, what: str) -> float:
    if isinstance(item, int | float):
        return item
    if isinstance(item, str) and item in _SPECIAL:
        return _SPECIAL[item]
    raise InvalidError(f'{what} holds {item!r:.80}. Use numbers, true, false, "NaN", "Infinity" and "-Infinity".')


def _convert(items: list[Any], dtype: str, what: str) -> Array:
    """Refuses a number that the dtype cannot hold, apart from rounding."""
    if is_floating(dtype):
        try:
            exact = np.array(items, np.float64)
        except OverflowError:
            raise InvalidError(f"{what} holds a number that is too large for {dtype}.") from None
        array = _cast(exact, {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype))
        misfits = exact[np.isfinite(exact) & ~np.isfinite(_cast(array, "float64"))].tolist()
    else:
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        misfits = [item for item in items if not least <= item <= most or item % 1]
        array = np.array([] if misfits else items, dtype)
    if misfits:
        raise InvalidError(f"{what} holds {misfits[0]!r:.80}, which does not fit {dtype}. Choose another dtype.")
    return array
