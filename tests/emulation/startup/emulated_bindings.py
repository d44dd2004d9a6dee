"""Gives `torch._C` the functions that a CUDA build has, so that `torch.cuda` and `torch.distributed` run unchanged.

They follow torch/csrc/cuda/Module.cpp, Stream.cpp and Event.cpp. One that is missing here raises AttributeError.
"""

import os
import re
import sys
import uuid
from datetime import timedelta
from types import SimpleNamespace

import emulated_cuda as native
import torch

CUDA = 1  # c10::DeviceType::CUDA
CYCLES_PER_SECOND = 1.5e9


class Stream(torch._C.Stream):
    def __new__(cls, priority=0, stream_id=None, device_index=None, device_type=CUDA):
        if stream_id is None:
            torch.cuda.init()
            stream_id, device_index = native.stream_from_pool(priority), native.current_device()
        return super().__new__(cls, stream_id=stream_id, device_index=device_index, device_type=device_type)

    @property
    def cuda_stream(self):
        return self.stream_id and self.device_index << 16 | self.stream_id

    def query(self):
        return native.has_happened(native.record(self.device_index, self.stream_id))

    def synchronize(self):
        native.await_event(native.record(self.device_index, self.stream_id))


class Event:
    def __new__(cls, enable_timing, blocking, interprocess, external):
        if enable_timing or interprocess or external:
            not_emulated()
        self = super().__new__(cls)
        self._recorded = native.Event()
        return self

    def record(self, stream):
        self._recorded = native.record(stream.device_index, stream.stream_id)

    def wait(self, stream):
        native.make_wait(stream.device_index, stream.stream_id, self._recorded)

    def query(self):
        return native.has_happened(self._recorded)

    def synchronize(self):
        native.await_event(self._recorded)


def not_emulated(*args, **kwargs):
    raise NotImplementedError("This part of CUDA is not emulated.")


def initialize():
    if not native.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(native.generator_of, range(native.device_count())))
    torch.cuda._get_device_properties = properties
    # As c10/cuda/CUDAAllocatorConfig.h chooses between the two.
    options = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    for fraction in re.findall(r"per_process_memory_fraction:([\d.]+)", options):
        for device in range(native.device_count()):
            native.set_memory_fraction(float(fraction), device)


def properties(device):
    identity = uuid.UUID(bytes=native.uuid_of(device))
    return SimpleNamespace(name=native.MODEL, uuid=identity, total_memory=native.MEMORY, major=9, minor=0)


def set_device(device):
    torch.cuda.init()
    native.set_device(device)


def exchange_device(device, change=set_device):
    if device < 0:
        return -1
    torch.cuda.init()
    before = native.current_device()
    if device != before:
        change(device)
    return before


def set_stream(stream_id, device_index, device_type):
    exchange_device(device_index)
    native.set_stream(device_index, stream_id)


def memory_stats(device):
    counts = {"allocated_bytes": native.allocated_bytes(device), "reserved_bytes": native.reserved_bytes(device)}
    return {name: {"all": {"current": count}} for name, count in counts.items()}


def memory_info(device):
    return native.MEMORY - native.reserved_bytes(device), native.MEMORY


def add_cuda():
    vars(torch._C).update(
        _has_cuda=True,
        _CudaStreamBase=Stream,
        _CudaEventBase=Event,
        _cudart=SimpleNamespace(cudaMemGetInfo=memory_info),
        _cuda_init=initialize,
        _cuda_isInBadFork=native.is_in_bad_fork,
        _cuda_getDeviceCount=native.device_count,
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getDevice=native.current_device,
        _cuda_setDevice=set_device,
        _cuda_exchangeDevice=exchange_device,
        _cuda_maybeExchangeDevice=lambda device: exchange_device(device, native.go_back_to_device),
        _cuda_hasPrimaryContext=native.has_context,
        _cuda_getCurrentStream=lambda device: (native.current_stream(device), device, CUDA),
        _cuda_getDefaultStream=lambda device: (0, device, CUDA),
        _cuda_setStream=set_stream,
        _cuda_synchronize=native.synchronize,
        _cuda_sleep=lambda cycles: native.sleep(cycles / CYCLES_PER_SECOND),
        _cuda_emptyCache=native.empty_cache,
        _cuda_setMemoryFraction=native.set_memory_fraction,
        _cuda_memoryStats=memory_stats,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _show_config=lambda: "PyTorch with emulated CUDA",  # PyG reads it when it is imported.
        _nccl_version=lambda: 2 << 32 | 30 << 16,
        _nccl_version_suffix=lambda: b"emulated",
        # torch imports these by name.
        _cuda_getCurrentRawStream=not_emulated,
        _graph_pool_handle=not_emulated,
        _CUDAGraph=type("CUDAGraph", (), {"__new__": not_emulated}),
    )


def add_nccl():
    backend = native.nccl_class()
    backend.Options = type("Options", (), {})
    vars(sys.modules["torch._C._distributed_c10d"]).update(
        ProcessGroupNCCL=backend, _DEFAULT_PG_NCCL_TIMEOUT=timedelta(minutes=10)
    )
