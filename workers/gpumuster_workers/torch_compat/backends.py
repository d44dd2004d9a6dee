"""What a process group's backends know, and `torch.distributed` does not tell."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed.distributed_c10d import PG_WRAPPER_STORE_PREFIX

_NCCL_ERRORS = {
    ErrorType.TIMEOUT: "a collective timed out",
    ErrorType.COMM_ERROR: "a connection to another rank failed",
    ErrorType.REMOTE_ERROR: "another rank reported an error",
}


def gloo_prefixes(group: dist.ProcessGroup) -> Iterator[str]:
    """Where in the group's store gloo may have met. The wrapper of a backend has a gloo group for its own checks."""
    yield ""  # For a group that was split off another.
    for device in group._device_types:
        backend = group._get_backend(device)
        if _unwrapped(backend).name() == "gloo":
            yield f"{device.type}//"
        if _unwrapped(backend) is not backend:
            yield f"{device.type}//{PG_WRAPPER_STORE_PREFIX}:{group.group_name}/"


def nccl_backend(group: dist.ProcessGroup) -> Any | None:
    backend = _backends(group).get("cuda")
    return backend if backend and backend.name() == "nccl" else None


def nccl_error(backend: Any) -> str | None:
    """What NCCL's watchdog has seen. It aborts the kernels without raising, so nothing else shows this."""
    return _NCCL_ERRORS.get(backend.get_error())


def by_name(group: dist.ProcessGroup) -> dict[str, Any]:
    """Such as "gloo" and "nccl"."""
    return {backend.name(): backend for backend in _backends(group).values()}


def collectives_begun_by(backend: Any) -> int:
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:  # Not every backend counts.
        return 0


def _backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """By the type of device."""
    return {device.type: _unwrapped(group._get_backend(device)) for device in group._device_types}


def _unwrapped(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend."""
    return getattr(backend, "wrapped_pg", backend)
