"""Shared memory as an array. Python's own `mmap` keeps a descriptor open for each mapping, and this keeps none."""

import ctypes
import mmap
import os
import weakref
from functools import cache

import numpy as np
from numpy.typing import NDArray

_FAILED = ctypes.c_void_p(-1).value
_PROT_NONE, _MAP_FIXED = 0, 0x10
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
_HUGE_PAGE_BYTES = mmap.PAGESIZE * (mmap.PAGESIZE // 8)  # What one page of the page table covers.


class _Mapping:
    """The `base` of every view of the memory, which is unmapped when the last of them goes.

    It begins where a huge page would, since otherwise the file's huge pages would be mapped as small ones.
    """

    def __init__(self, descriptor: int, size: int, protection: int, flags: int) -> None:
        spare = _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES else 0
        room = _map(None, size + spare, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc().munmap, room, size + spare).atexit = False
        address = _map(room + -room % (spare or 1), size, protection, flags | _MAP_FIXED, descriptor)
        data = address, not protection & mmap.PROT_WRITE
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


def map_file(descriptor: int, size: int, *, writable: bool, populate: bool) -> NDArray[np.uint8]:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    return np.asarray(_Mapping(descriptor, size, protection, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)))


def allocate(descriptor: int, memory: NDArray[np.uint8], start: int, stop: int) -> None:
    """Take the memory for these bytes of a file that is mapped whole, and map it.

    Random rows are read faster from huge pages. Linux gives shared memory none by default, but from 6.1 on it makes
    one on request, around a small page that is there. Small ones do where it has none to give.
    """
    first = start + -start % _HUGE_PAGE_BYTES
    for page in range(first, stop - _HUGE_PAGE_BYTES + 1, _HUGE_PAGE_BYTES):
        os.posix_fallocate(descriptor, page, 1)
        if _libc().madvise(memory.ctypes.data + page, _HUGE_PAGE_BYTES, _MADV_COLLAPSE):
            break
    os.posix_fallocate(descriptor, start, stop - start)
    _populate(memory[start:stop])


def _populate(memory: NDArray[np.uint8]) -> None:
    """Map these pages in one go. Linux before 5.14 refuses, and then they are mapped as they are touched."""
    before = memory.ctypes.data % mmap.PAGESIZE
    _libc().madvise(memory.ctypes.data - before, memory.nbytes + before, _MADV_POPULATE_READ)


def punch_hole(pages: NDArray[np.uint8]) -> None:
    """Free these pages of a mapping, in every process that maps them. They read as zeros afterwards."""
    if _libc().madvise(pages.ctypes.data, pages.nbytes, mmap.MADV_REMOVE):
        raise _last_error()


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc().mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _FAILED:
        raise _last_error()
    return mapped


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
