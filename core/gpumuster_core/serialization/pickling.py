"""Pickles for users' values: functions and classes travel by value if they must, and tensors as raw buffers."""

import io
import marshal
import pickle
import sys
import time
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from gpumuster_core.errors import InvalidError
from gpumuster_core.wire.frames import Buffer, Frame, Kind

stand_ins: dict[int, Any] = {}
"""The proxy that travels in place of a shared object, by the object's id, so that a method can hand out `self`."""

_CODE = (type, FunctionType, CodeType, ModuleType)
_DEFINITION_SECONDS = 30

_main_is_shared = False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    notice: Callable[[Any], None] | None = None
    itself: object = None

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild_tensor:
            return NotImplemented
        if id(value) in stand_ins and value is not self.itself:
            return stand_ins[id(value)].__reduce__()
        kind, torch = type(value), sys.modules.get("torch")
        if torch and (kind is torch.Tensor or kind.__name__ == "MemoryMappedTensor"):
            return _reduce_tensor(torch, value)
        if isinstance(value, _CODE):
            return self._reduce_code(value)
        if kind is MethodType and id(value.__self__) in stand_ins and value.__self__ is not self.itself:
            return getattr, (value.__self__, value.__name__)
        if kind is np.memmap:
            return np.asarray(value).__reduce_ex__(5)
        return NotImplemented

    def _reduce_code(self, value: Any) -> Any:
        if self.notice:
            self.notice(value)
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name, which tracebacks need.
        if (
            _main_is_shared
            and getattr(value, "__module__", None) == "__main__"
            and _in_main(value.__qualname__) is value
        ):
            return _await_definition, (value.__qualname__,)
        return super().reducer_override(value)


def dump(value: object, what: str, notice: Callable[[Any], None] | None = None, itself: object = None) -> Frame:
    """Pickle a value into a frame. `notice` is shown the code in it, and `itself` is copied even if it is shared."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, 5, buffers.append)
    pickler.notice, pickler.itself = notice, itself
    try:
        pickler.dump(value)
    except Exception as error:
        raise InvalidError(f"{what} cannot be pickled, so it cannot be sent: {error}") from error
    return Frame(Kind.PICKLE, file.getvalue(), [buffer.raw() for buffer in buffers])


def load(frame: Frame) -> Any:
    return pickle.loads(frame.body, buffers=frame.buffers)


def share_main() -> None:
    """All ranks run the same script, so its classes go by name. A copy would fail `isinstance` and `except`."""
    global _main_is_shared
    _main_is_shared = True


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


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    """Only its own elements, where torch would send the whole storage of a view. It arrives on the CPU."""
    if tensor.is_meta:
        return NotImplemented
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return tensor.detach().cpu().__reduce_ex__(5)
    try:
        array, dtype = tensor.cpu().numpy(force=True), None  # `cpu()` lets go of the GIL while it waits.
    except TypeError:  # NumPy lacks the dtype.
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        array, dtype = flat.view(torch.uint8).numpy(), tensor.dtype
    data = pickle.PickleBuffer(array if array.flags.c_contiguous else array.copy()) if array.size else None
    return _rebuild_tensor, (data, array.dtype.char, dtype, tuple(tensor.shape), tensor.requires_grad)


def _rebuild_tensor(data: Buffer, code: str, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    if dtype is None:
        tensor = torch.from_numpy(np.ndarray(shape, code, data))
    elif data is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(data, dtype=dtype).view(shape)
    return tensor.requires_grad_() if requires_grad else tensor
