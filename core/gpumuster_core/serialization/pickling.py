"""Pickles for users' values: functions and classes travel by value if they must, and tensors as raw buffers."""

import dataclasses
import functools
import importlib
import io
import marshal
import pickle
import sys
import time
import typing
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from gpumuster_core.errors import InvalidError
from gpumuster_core.serialization import classes, culprits, functions, scopes
from gpumuster_core.serialization.shipment import Call, Shipment, is_importable, is_registered_by_value
from gpumuster_core.system import warning
from gpumuster_core.wire.frames import Buffer, Frame, Kind

stand_ins: dict[int, Any] = {}
"""The proxy that travels in place of a shared object, by the object's id, so that a method can hand out `self`."""

DEFINITIONS = (type, FunctionType, functions.CachedFunction)
SMALL_BYTES = 1 << 17
"""The most that is sent of a value which the receiver may never use."""

_CODE = (*DEFINITIONS, CodeType, ModuleType)
_DEFINITION_SECONDS = 30

# Parts of a script's definitions that pickle refuses, or copies although they are compared by identity.
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    functools.cached_property: lambda value: (type(value), (value.func,), {"attrname": value.attrname}),
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    typing.NewType: lambda value: (
        NotImplemented if is_importable(value) else (type(value), (value.__name__, value.__supertype__), vars(value))
    ),
    typing.ParamSpec: lambda value: (type(value), (value.__name__,)),
    typing.TypeVarTuple: lambda value: (type(value), (value.__name__,)),
    weakref.WeakKeyDictionary: lambda value: (type(value), (), None, None, iter(list(value.items()))),
}

_main_is_shared = False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    notice: Callable[[Any], None] | None = None
    itself: object = None
    shipment: Shipment | None = None  # Most pickles hold no code by value, and need none.
    latest: object = None  # After a failure, the value that caused it.

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild_tensor:
            return NotImplemented
        self.latest = value
        if id(value) in stand_ins and value is not self.itself:
            return stand_ins[id(value)].__reduce__()
        kind, torch = type(value), sys.modules.get("torch")
        if torch and (kind is torch.Tensor or kind.__name__ == "MemoryMappedTensor"):
            return _reduce_tensor(torch, value)
        if issubclass(kind, _CODE):
            return self._reduce_code(value)
        if kind is MethodType and id(value.__self__) in stand_ins and value.__self__ is not self.itself:
            return getattr, (value.__self__, value.__name__)
        if kind is Call:  # It spares cloudpickle's slow table.
            return value.__reduce__()
        if kind is np.memmap:
            return np.asarray(value).__reduce_ex__(5)
        return _REDUCERS[kind](value) if kind in _REDUCERS else NotImplemented

    def _reduce_code(self, value: Any) -> Any:
        if self.notice:
            self.notice(value)
        kind = type(value)
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name, which tracebacks need.
        if issubclass(kind, ModuleType):
            return _reduce_module(value)
        if is_importable(value):
            return NotImplemented
        if issubclass(kind, type) and not classes.is_written_in_python(value):
            return super().reducer_override(value)
        if _main_is_shared and value.__module__ == scopes.MAIN and _in_main(value.__qualname__) is value:
            return _await_definition, (value.__qualname__,)
        shipment = self.shipment = self.shipment or new_shipment(defines=False)
        if shipment.only and shipment.top_level_name(value) not in (None, shipment.only):
            return _find_definition, (value.__qualname__,)
        if kind is FunctionType:
            return functions.reduce_function(value, shipment)
        if kind is functions.CachedFunction:
            return functions.reduce_cached(value, shipment)
        return classes.reduce_class(value, shipment)


class _Probe(_Pickler):
    """Passes over plain tensors, which can always be sent, and may lead back to the one that is being looked at."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        return (int, ()) if torch and type(value) is torch.Tensor else super().reducer_override(value)


class _TooLarge(Exception):
    pass


class _LimitedFile(io.BytesIO):
    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise _TooLarge
        return super().write(data)


class _LimitedPickler(_Pickler):
    """Gives up before it copies a large tensor, or a value with a destructor, such as a file or a temporary folder."""

    limit = 0

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if torch and issubclass(kind, torch.Tensor):
            is_view = kind is torch.Tensor or kind is torch.nn.Parameter
            size = value.numel() * value.element_size() if is_view else value.untyped_storage().nbytes()
        else:
            size = value.nbytes if issubclass(kind, np.ndarray) else 0
        if size > self.limit or hasattr(kind, "__del__"):
            raise _TooLarge
        return super().reducer_override(value)


def new_shipment(*, defines: bool) -> Shipment:
    return Shipment(defines=defines, is_small=is_small)


def dump(
    value: object,
    what: str,
    notice: Callable[[Any], None] | None = None,
    itself: object = None,
    shipment: Shipment | None = None,
) -> Frame:
    """Pickle a value into a frame, which `load` or plain pickle reads into the current scope.

    Args:
        value: Any value.
        what: The start of the error's sentence.
        notice: Is shown the code in the value.
        itself: Is copied even if it is a shared object.
        shipment: By default, the code in the value changes no class and no global of the receiver.
    """
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, 5, buffers.append)
    pickler.notice, pickler.itself, pickler.shipment = notice, itself, shipment
    try:
        pickler.dump(value)
    except Exception as error:
        reason = f"{str(error).rstrip('.')}.{culprits.locate(pickler.latest, value)}"
        tried = pickler.shipment
        if tried and tried.has_copies and not (tried.defines or tried.copies_by_id):
            # The fault may be in what code has since put into a class or its globals. Its owner needs only its id.
            shipment = new_shipment(defines=False)
            shipment.copies_by_id = reason
            return dump(value, what, notice, itself, shipment)
        raise InvalidError(f"{what} cannot be pickled, so it cannot be sent: {reason}") from error
    if pickler.shipment and not (_main_is_shared or scopes.group):
        for function, name in pickler.shipment.overwritten:
            _warn_of_overwriting(function, name)
    return Frame(Kind.PICKLE, file.getvalue(), [buffer.raw() for buffer in buffers])


def dump_definition(
    name: str,
    value: object,
    script: Mapping[str, Any],
    notice: Callable[[Any], None] | None = None,
    limit: int | None = None,
) -> bytes:
    """Pickle one of a script's globals. The script's other definitions, and the globals of its code, go as names."""
    shipment = new_shipment(defines=True)
    shipment.only, shipment.script = name, script
    try:
        return _dump_within(value, shipment, notice, sys.maxsize if limit is None else limit)
    except Exception as error:
        raise InvalidError(f"it cannot be pickled: {error!r}") from error


def can_pickle(value: object) -> bool:
    try:
        _Probe(io.BytesIO(), 5, lambda _: None).dump(value)
    except Exception:
        return False
    return True


def is_small(value: object) -> bool:
    """Whether a value can be pickled in `SMALL_BYTES`. That is found out without copying much more."""
    try:
        _dump_within(value, Shipment(defines=False, is_small=lambda _: True), None, SMALL_BYTES)
    except Exception:
        return False
    return True


def _dump_within(value: object, shipment: Shipment, notice: Callable[[Any], None] | None, limit: int) -> bytes:
    file = _LimitedFile()
    pickler = (_Pickler if limit == sys.maxsize else _LimitedPickler)(file, 5)
    file.limit = pickler.limit = limit
    pickler.notice, pickler.shipment = notice, shipment
    pickler.dump(value)
    return file.getvalue()


def load(frame: Frame) -> Any:
    return pickle.loads(frame.body, buffers=frame.buffers)


def share_main() -> None:
    """All ranks run the same script, so its classes go by name. A copy would fail `isinstance` and `except`."""
    global _main_is_shared
    _main_is_shared = True


def is_main_shared() -> bool:
    return _main_is_shared


def _in_main(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _await_definition(name: str) -> Any:
    """The sender may be further on in the script than this rank."""
    deadline = time.monotonic() + _DEFINITION_SECONDS
    while (found := _in_main(name)) is None:
        if time.monotonic() > deadline:
            raise AttributeError(f"this rank's script has not defined {name}")
        time.sleep(0.01)
    return found


def _find_definition(name: str) -> Any:
    main = scopes.current().namespace()
    if not main.find(name):
        raise AttributeError(f"the script's {name} could not be sent")
    return main.values[name]


def _warn_of_overwriting(function: FunctionType, name: str) -> None:
    if "-packages/" in function.__code__.co_filename:  # The user cannot change a library.
        return
    warning.warn(
        f"{function.__qualname__} assigns to the global {name!r}, which is also defined here. This process's value is "
        "sent along each time, so what is assigned on a rank will not last. Keep it in gm.here().state, or leave "
        f"{name!r} undefined here."
    )


def _reduce_module(module: ModuleType) -> Any:
    """Libraries put instances of their own module classes in `sys.modules`, or below a module that is there."""
    name = module.__name__
    if is_registered_by_value(name) or (type(module) is ModuleType and name not in sys.modules):
        return NotImplemented
    if name in sys.modules:
        return importlib.import_module, (name,)
    parent, _, last = name.rpartition(".")
    if getattr(sys.modules.get(parent), last, None) is module:
        return getattr, (sys.modules[parent], last)
    return NotImplemented


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    """Only its own elements, where torch would send the whole storage of a view. It arrives on the CPU."""
    if tensor.is_meta:
        return NotImplemented
    attributes = tensor.__dict__ if type(tensor) is torch.Tensor else None
    if attributes:  # Libraries hang their own handles on tensors. Those must not keep the tensor from being sent.
        attributes = {name: value for name, value in attributes.items() if can_pickle(value)}
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        copy = tensor.detach().cpu()
        vars(copy).update(attributes or {})
        return copy.__reduce_ex__(5)
    try:
        array, dtype = tensor.cpu().numpy(force=True), None  # `cpu()` lets go of the GIL while it waits.
    except TypeError:  # NumPy lacks the dtype.
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        array, dtype = flat.view(torch.uint8).numpy(), tensor.dtype
    data = pickle.PickleBuffer(array if array.flags.c_contiguous else array.copy()) if array.size else None
    shape = tuple(tensor.shape)
    reduced = _rebuild_tensor, (data, array.dtype.char, dtype, shape, tensor.requires_grad)
    memory_format = _channels_last(torch, tensor) if len(shape) > 3 else None
    if attributes or memory_format:
        return *reduced, (attributes or {}, memory_format), None, None, _restore_tensor
    return reduced


def _channels_last(torch: Any, tensor: Any) -> str | None:
    name = {4: "channels_last", 5: "channels_last_3d"}.get(tensor.dim())
    is_so = name and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=getattr(torch, name))
    return name if is_so else None


def _restore_tensor(tensor: Any, state: tuple[dict[str, Any], str | None]) -> None:
    attributes, memory_format = state
    vars(tensor).update(attributes)
    if memory_format:
        tensor.data = tensor.data.contiguous(memory_format=getattr(sys.modules["torch"], memory_format))


def _rebuild_tensor(data: Buffer, code: str, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    if dtype is None:
        tensor = torch.from_numpy(np.ndarray(shape, code, data))
    elif data is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(data, dtype=dtype).view(shape)
    return tensor.requires_grad_() if requires_grad else tensor
