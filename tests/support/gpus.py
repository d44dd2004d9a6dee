"""For tests that run alike on real and emulated GPUs."""

import pytest
import torch

_CYCLES_PER_SECOND = 1.5e9  # Roughly. No test depends on how long a GPU really takes.


def keep_busy(seconds=3):
    """Queue a kernel that holds up the current stream, as a collective does whose peer has not come."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def is_busy():
    return not torch.cuda.current_stream().query()


def contexts():
    """The GPUs on which this process has a CUDA context."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def fail_a_kernel():
    """Queue a kernel that ends in a device-side assert."""
    torch.zeros(4, device="cuda")[torch.tensor([7], device="cuda")]


def need_local_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs on this machine")
