"""Shared memory as an array. Python's own `mmap` keeps a descriptor open for each mapping, and this keeps none."""

import ctypes
import mmap
import os
import weakref
from functools import cache

import numpy as np
from numpy.typing import NDArray

_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_READ = 22


class _Mapping:
    """The `base` of every view of the memory, which is unmapped when the last of them goes."""

    def __init__(self, address: int, size: int, *, writable: bool) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, not writable)}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(descriptor: int, size: int, *, writable: bool, populate: bool) -> NDArray[np.uint8]:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    address = _libc().mmap(None, size, protection, flags, descriptor, 0)
    if address == _FAILED:
        raise _last_error()
    return np.asarray(_Mapping(address, size, writable=writable))


def populate(memory: NDArray[np.uint8]) -> None:
    """Map these pages in one go. Linux before 5.14 refuses, and then they are mapped as they are touched."""
    before = memory.ctypes.data % mmap.PAGESIZE
    _libc().madvise(memory.ctypes.data - before, memory.nbytes + before, _MADV_POPULATE_READ)


def punch_hole(pages: NDArray[np.uint8]) -> None:
    """Free these pages of a mapping, in every process that maps them. They read as zeros afterwards."""
    if _libc().madvise(pages.ctypes.data, pages.nbytes, mmap.MADV_REMOVE):
        raise _last_error()


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (address, size, number, number, number, ctypes.c_long), address
    libc.munmap.argtypes = (address, size)
    libc.madvise.argtypes = (address, size, number)
    return libc
