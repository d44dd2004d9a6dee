"""Pickles for users' values: functions and classes travel by value if they must, and tensors as raw buffers."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from gpumuster_core.errors import InvalidError
from gpumuster_core.wire.frames import Buffer, Frame, Kind


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    notice: Callable[[object], None] | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.notice:
            self.notice(value)
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name, which tracebacks need.
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            return _reduce_tensor(value)
        return super().reducer_override(value)


def dump(value: object, what: str, notice: Callable[[object], None] | None = None) -> Frame:
    """Pickle a value into a frame. `notice` is shown every object in it that is not of a built-in type."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, 5, buffers.append)
    pickler.notice = notice
    try:
        pickler.dump(value)
    except Exception as error:
        raise InvalidError(f"{what} cannot be pickled, so it cannot be sent: {error}") from error
    return Frame(Kind.PICKLE, file.getvalue(), [buffer.raw() for buffer in buffers])


def load(frame: Frame) -> Any:
    return pickle.loads(frame.body, buffers=frame.buffers)


def _reduce_tensor(tensor: Any) -> Any:
    """Only its own elements, where torch would send the whole storage of a view. It arrives on the CPU."""
    import torch

    if tensor.is_meta:
        return NotImplemented
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return tensor.detach().cpu().__reduce_ex__(5)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
    return _rebuild_tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _rebuild_tensor(data: Buffer, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    tensor = torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
    return tensor.requires_grad_() if requires_grad else tensor
