"""What a process group's backends know, and `torch.distributed` does not tell."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

_NCCL_ERRORS = {
    ErrorType.TIMEOUT: "a collective timed out",
    ErrorType.COMM_ERROR: "a connection to another rank failed",
    ErrorType.REMOTE_ERROR: "another rank reported an error",
}


def gloo_backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """By the type of device."""
    return {device: backend for device, backend in _backends(group).items() if backend.name() == "gloo"}


def nccl_backend(group: dist.ProcessGroup) -> Any | None:
    backend = _backends(group).get("cuda")
    return backend if backend and backend.name() == "nccl" else None


def nccl_error(backend: Any) -> str | None:
    """What NCCL's watchdog has seen. It aborts the kernels without raising, so nothing else shows this."""
    return _NCCL_ERRORS.get(backend.get_error())


def collectives_begun(group: dist.ProcessGroup) -> int:
    """Each backend counts for itself."""
    return sum(map(collectives_begun_by, set(_backends(group).values())))


def collectives_begun_by(backend: Any) -> int:
    with suppress(RuntimeError):  # Not every backend counts.
        return int(backend._get_sequence_number_for_group())
    return 0


def _backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each."""
    devices: list[torch.device] = group._device_types
    found = {device.type: group._get_backend(device) for device in devices}
    return {device: getattr(backend, "wrapped_pg", backend) for device, backend in found.items()}
