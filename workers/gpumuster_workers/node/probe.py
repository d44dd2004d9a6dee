"""Finds this machine's GPUs through NVML, without making a CUDA context."""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from gpumuster_core import text

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = Path("/dev")
_LOSSES = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "NVML reports it as lost.",
    pynvml.NVML_ERROR_NOT_FOUND: "NVML no longer finds it.",
    pynvml.NVML_ERROR_RESET_REQUIRED: "NVML reports that it has to be reset.",
}


@dataclass(frozen=True)
class FoundGpu:
    """`ray_id` is what `ray.get_gpu_ids()` calls it, and `nvlink_peers` holds UUIDs."""

    ray_id: str
    uuid: str
    model: str
    memory: int
    simulated: bool = False
    numa_node: int | None = None
    nvlink_peers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inventory:
    """The GPUs that can be used, and why others cannot."""

    gpus: tuple[FoundGpu, ...] = ()
    fault: str | None = None


def preset_ids(visible: str | None, count: int) -> list[str]:
    """Ray's ids for `count` GPUs: the entries of a preset CUDA_VISIBLE_DEVICES, or else bare indices."""
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def simulated_gpus(ray_ids: Sequence[str], seed: str) -> list[FoundGpu]:
    """GPUs that exist only in Ray's books. CUDA knows none of these UUIDs, so it shows such ranks no device."""
    uuids = [
        name if name.startswith(("GPU-", "MIG-")) else f"SIM-{uuid.uuid5(uuid.NAMESPACE_OID, f'{seed}/{name}')}"
        for name in ray_ids
    ]
    return [FoundGpu(*names, "Simulated GPU", 16 << 30, True) for names in zip(ray_ids, uuids, strict=True)]


def count_gpus() -> int:
    """How many GPUs this process may use. Ray alone would count a MIG node's physical GPUs."""
    if not _start_nvml():
        return 0
    try:
        physical: int = _try(pynvml.nvmlDeviceGetCount) or 0
    finally:
        pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return physical
    # Like CUDA, stop at the first entry that names no device.
    valid = [
        e.startswith(("GPU-", "MIG-")) or (e.isdecimal() and int(e) < physical)
        for e in map(str.strip, visible.split(","))
    ]
    return [*valid, False].index(False)


def real_gpus(ray_ids: Sequence[str]) -> Inventory:
    """Describe the GPUs with these Ray ids. Those that cannot be read are left out, and named in the fault."""
    counted = f"Ray counts {text.count(len(ray_ids), 'GPU')}"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Inventory(fault=f"{counted}, but NVML does not start: {error}.")
    try:
        gpus, refusals = _read(ray_ids)
    finally:
        pynvml.nvmlShutdown()
    causes = text.some(f"device {name.strip()} ({refusals[name]})" for name in ray_ids if name in refusals)
    return Inventory(gpus, f"{counted}, but {len(refusals)} cannot be read: {causes}." if refusals else None)


def uncounted_gpus(visible: str | None) -> Inventory:
    """For a node on which Ray counts no GPUs. That is a fault if it has some, and NVML is why they were missed."""
    files = sorted(_DEVICE_FILES.glob("nvidia[0-9]*"))
    first = "0" if visible is None else visible.split(",")[0].strip()
    hidden = not (first.isdecimal() or first.startswith(("GPU-", "MIG-")))
    if hidden or not files:
        return Inventory()
    try:
        pynvml.nvmlInit()
        try:
            pynvml.nvmlDeviceGetCount()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Inventory(fault=f"The machine has {text.some(files)}, but NVML cannot count its GPUs: {error}.")
    return Inventory()


def usage(uuids: Sequence[str]) -> dict[str, tuple[float | None, int | None]]:
    """How busy each GPU is, from 0 to 1, and the bytes in use on it."""
    if not _start_nvml():
        return {}
    try:
        handles = {name: _try(pynvml.nvmlDeviceGetHandleByUUID, name) for name in uuids}
        return {name: _usage_of(handle) for name, handle in handles.items() if handle is not None}
    finally:
        pynvml.nvmlShutdown()


def faults(uuids: Sequence[str]) -> dict[str, str]:
    """Why GPUs must be given to nobody, by UUID. Each of these faults lasts until the GPU is reset."""
    if not _start_nvml():
        return {}
    try:
        found = {name: _fault_of(name) for name in uuids}
    finally:
        pynvml.nvmlShutdown()
    return {name: fault for name, fault in found.items() if fault}


def keep_nvml_open() -> None:
    """NVML counts its starts, and only the first is slow. Until the process ends, its GPUs cannot be reset."""
    _start_nvml()


def driver() -> tuple[str | None, int | None]:
    """The driver's version, and the newest major version of CUDA that it runs."""
    if not _start_nvml():
        return None, None
    try:
        return _try(pynvml.nvmlSystemGetDriverVersion), (
            _try(pynvml.nvmlSystemGetCudaDriverVersion) or 0
        ) // 1000 or None
    finally:
        pynvml.nvmlShutdown()


def _usage_of(handle: Any) -> tuple[float | None, int | None]:
    rates, memory = _try(pynvml.nvmlDeviceGetUtilizationRates, handle), _try(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return None if rates is None else rates.gpu / 100, None if memory is None else memory.used


def _fault_of(name: str) -> str | None:
    """A GPU without ECC refuses to count errors, and that is no fault. A MIG instance shares those of its GPU."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        if name.startswith("MIG-"):
            handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        else:
            pynvml.nvmlDeviceGetMemoryInfo(handle)  # Every GPU answers this, unless it is lost.
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        errors: int = pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, pynvml.NVML_VOLATILE_ECC)
    except pynvml.NVMLError as error:
        return _LOSSES.get(error.value)
    return f"NVML counts {text.count(errors, 'uncorrectable memory error')} since its last reset." if errors else None


def _start_nvml() -> bool:
    return bool(_try(lambda: pynvml.nvmlInit() or True))


def _try(query: Callable[..., Any], *args: object) -> Any:
    with suppress(pynvml.NVMLError):
        return query(*args)
    return None


def _read(ray_ids: Sequence[str]) -> tuple[tuple[FoundGpu, ...], dict[str, str]]:
    """The GPUs that NVML describes, and by Ray id the cause for each of the others."""
    order = _cuda_order() if any(name.strip().isdecimal() for name in ray_ids) else []
    handles, gpus, refusals = {}, [], {}
    for name in ray_ids:
        try:
            handle = _handle(name.strip(), order)
        except pynvml.NVMLError as error:
            refusals[name] = f"NVML: {error}"
            continue
        if handle is None:
            refusals[name] = f"CUDA sees only {len(order)}"
        else:
            handles[name] = handle
    for name, handle in handles.items():
        try:
            gpus.append(_describe(name, handle, list(handles.values())))
        except pynvml.NVMLError as error:
            refusals[name] = f"NVML: {error}"
    return tuple(gpus), refusals


def _handle(name: str, cuda_order: Sequence[str]) -> Any:
    if name.isdecimal():
        if not cuda_order:
            return pynvml.nvmlDeviceGetHandleByIndex(int(name))
        if int(name) >= len(cuda_order):
            return None  # CUDA sees fewer GPUs than NVML, whose GPU of that index may be one that is listed already.
        name = cuda_order[int(name)]
    if name.startswith("GPU-"):  # CUDA accepts the start of a UUID, and NVML does not.
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = _try(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is not None and (_try(pynvml.nvmlDeviceGetUUID, handle) or "").startswith(name):
                return handle
    return pynvml.nvmlDeviceGetHandleByUUID(name)


def _describe(ray_id: str, handle: Any, everyone: Sequence[Any]) -> FoundGpu:
    def linked(other: Any) -> bool:
        # Unlike the list of links, this also sees peers behind an NVSwitch.
        status = _try(pynvml.nvmlDeviceGetP2PStatus, handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    peers = (_try(pynvml.nvmlDeviceGetUUID, other) for other in everyone if other is not handle and linked(other))
    return FoundGpu(
        ray_id=ray_id,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=pynvml.nvmlDeviceGetName(handle),
        memory=getattr(_try(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", 0),
        numa_node=_numa_node(handle),
        nvlink_peers=tuple(filter(None, peers)),
    )


def _numa_node(handle: Any) -> int | None:
    """The NUMA node that the GPU's PCI slot is attached to."""
    with suppress(pynvml.NVMLError, OSError, ValueError):
        bus = pynvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:]  # NVML pads the domain to eight digits.
        node = int((_PCI_DEVICES / bus / "numa_node").read_text())
        return node if node >= 0 else None
    mask = (_try(pynvml.nvmlDeviceGetMemoryAffinity, handle, 1, pynvml.NVML_AFFINITY_SCOPE_NODE) or [0])[0]
    return int(mask.bit_length()) - 1 if mask.bit_count() == 1 else None


def _cuda_order() -> list[str]:
    """UUIDs by CUDA's index, which may differ from NVML's. Asking freezes a process's devices, so another asks."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    with suppress(subprocess.SubprocessError, OSError, ValueError):
        command = [sys.executable, "-P", "-m", __name__]
        return list(json.loads(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL, timeout=120)))
    return []


def _print_cuda_order() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, found = ctypes.c_int(), ctypes.c_int(), []
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for index in range(count.value):
        raw = ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw, device):
            sys.exit(1)
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    print(json.dumps(found))


if __name__ == "__main__":
    _print_cuda_order()
