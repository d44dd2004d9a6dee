"""Test data with a different value in every cell, and comparison bit for bit."""

import math

import torch

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def counting(*shape, start=0):
    return torch.arange(start, start + math.prod(shape)).view(shape)


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, NaNs with payloads included."""
    generator = torch.Generator().manual_seed(seed)
    size = math.prod(shape) * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (size,), generator=generator, dtype=torch.uint8)
    return data.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)


def bits(tensor):
    flat = tensor.resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return tuple(tensor.shape), tensor.dtype, flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
