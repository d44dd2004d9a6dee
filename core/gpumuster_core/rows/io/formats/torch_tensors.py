"""Finds the tensors in the pickle of a `torch.save`, and gives each a key."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.formats.pickles import Record, Reference
from gpumuster_core.rows.io.source import Key, choose_key

_STORAGE_DTYPES = {
    **{"Bool": "bool", "Byte": "uint8", "Untyped": "uint8", "Char": "int8", "Short": "int16", "Int": "int32"},
    **{"Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt8": "int8", "QUInt8": "uint8"},
    **{"QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}
_DENSE = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
# A parameter, or a tensor from a device that saves a copy on the CPU. That is their first argument.
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor")
_WITHOUT_PLAIN_VALUES = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor. Save its .to_dense()",
    "torch._utils._rebuild_nested_tensor": "a nested tensor. Save it padded",
    "torch._utils._rebuild_qtensor": "a quantized tensor. Save its .dequantize()",
    "torch._utils._rebuild_meta_tensor_no_storage": "a tensor on the meta device, which has no values",
    "torch._utils._rebuild_device_tensor_from_numpy": "a tensor from an XLA device. Save its .cpu()",
    "torch._utils._rebuild_wrapper_subclass": "a DTensor or another wrapper, not plain values. Save the full tensor",
    "gpumuster_core.handles.load": "the handle of a sharded tensor or an object, which holds no rows. Use its save()",
    **{
        f"numpy.{core}.{function}": "a NumPy array. Save it as a tensor, or with np.save"
        for core in ("core", "_core")
        for function in ("multiarray._reconstruct", "numeric._frombuffer")
    },
}
# The attributes in which a module and PyG's Data keep their tensors. Without them, the keys are those of `state_dict`.
_TRANSPARENT = ("_parameters", "_buffers", "_modules", "_store", "_mapping")
_MOST_KEYS = 1 << 20

_Found = list[tuple[tuple[str, ...], Record]]


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    length: int

    @classmethod
    def of(cls, reference: Reference) -> "Storage":
        _, kind, key, _, length, *_ = reference.id
        return cls(key, _STORAGE_DTYPES[kind.name.rpartition(".")[2].removesuffix("Storage")], length)


@dataclass(frozen=True)
class View:
    """A tensor's place in its storage. `offset` and `strides` count values."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool
    negate: bool


def choose(path: str, content: Any, key: Key) -> View:
    """The keys of nested dictionaries, lists and objects are joined with dots."""
    found = [(".".join(keys), tensor) for keys, tensor in _tensors_in(content, {})]
    likely = {name for name, tensor in found if not _is_an_aside(tensor)}
    key = choose_key(path, likely if key is None and len(likely) == 1 else dict(found), key)
    tensor, *others = [tensor for name, tensor in found if name == key]
    if any(other is not tensor for other in others):
        raise FileError(f"In {path}, two tensors get the key {key!r} when keys are joined with dots. Rename one.")
    if tensor.name not in _DENSE:
        raise FileError(f"{f'The key {key!r} of ' * bool(key)}{path} holds {_WITHOUT_PLAIN_VALUES[tensor.name]}.")
    return _view(tensor)


def _is_an_aside(record: Record) -> bool:
    """Beside one tensor, a handle or a flat array, such as NumPy's random state, does not make a key necessary."""
    if not record.name.startswith("numpy."):
        return record.name.startswith("gpumuster")
    shape = record.state[1] if record.name.endswith("_reconstruct") else record.arguments[2]
    return len(shape) < 2


def _view(tensor: Record) -> View:
    reference, offset, shape, strides, *rest = tensor.arguments
    storage, rest = Storage.of(reference), rest[2:]  # Those two are for autograd.
    dtype = rest.pop(0).name.removeprefix("torch.") if tensor.name.endswith("v3") else storage.dtype
    flags = (rest[0] if rest else None) or {}
    if len(reference.id) > 5 and reference.id[5]:  # Before 0.4, a storage could be a view of another.
        offset += reference.id[5][1]
    return View(storage, dtype, offset, tuple(shape), tuple(strides), bool(flags.get("conj")), bool(flags.get("neg")))


def _tensors_in(value: Any, seen: dict[int, _Found]) -> _Found:
    """`seen` has the result for each container, and nothing for those that this one lies inside."""
    if not isinstance(value, Record | dict | list | tuple):
        return []
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = []
    found: _Found
    tensor = _unwrapped(value) if isinstance(value, Record) else None
    if tensor:
        found = [((), tensor)]
    else:
        found = [((*keys, *rest), tensor) for keys, item in _items(value) for rest, tensor in _tensors_in(item, seen)]
    if len(found) > _MOST_KEYS:
        raise ValueError(f"it has more than {_MOST_KEYS:,} keys")
    seen[id(value)] = found
    return found


def _unwrapped(record: Record) -> Record | None:
    """The call that makes a tensor's values, if this is a tensor."""
    if record.name.removeprefix("torch._utils.") in _WRAPPERS:
        return _unwrapped(record.arguments[0])
    if record.name.startswith("torch._tensor._rebuild_from_type"):  # It has a class or attributes of its own.
        function, _, arguments, _ = record.arguments
        return _unwrapped(function(*arguments))
    return record if record.name in _DENSE or record.name in _WITHOUT_PLAIN_VALUES else None


def _items(value: Any) -> Iterable[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, Record):
        return [((_text(key),), item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))]
    if value.name == "collections.OrderedDict" and value.arguments:  # Python 2 passed its items as pairs.
        return [((_text(key),), item) for key, item in value.arguments[0]]
    return [*(((_text(key),), item) for key, item in (*value.entries, *enumerate(value.arguments))), *_state(value)]


def _state(record: Record) -> Iterable[tuple[tuple[str, ...], Any]]:
    """Mostly a dictionary of attributes, or with `__slots__` two. But `__getstate__` may return anything."""
    states = record.state if isinstance(record.state, tuple) else (record.state,)
    for place, state in enumerate(states):
        if isinstance(state, dict):
            yield from ((() if key in _TRANSPARENT else (_text(key),), item) for key, item in state.items())
        else:
            yield (str(place),) if len(states) > 1 else (), state


def _text(key: Any) -> str:
    """A key that is an object, such as a member of an enum, is known only by its class and its arguments."""
    if isinstance(key, Record):
        return f"{key.name.rpartition('.')[2]}({', '.join(map(_text, key.arguments))})"
    return key.name if isinstance(key, type) and issubclass(key, Record) else str(key)
