"""The CUDA streams of a rank.

A run uses the default stream, where a collective may wait for any length of time. The rank that it waits for may be
asking this one for rows or calling one of its objects, so those are served on streams of their own.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

# torch has 32 streams of each priority, and hands them out in turn. NCCL and most programs take those of priority 0.
_OBJECT_PRIORITY, _ROW_PRIORITY = -1, -2

_object_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_unused: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_lock = threading.Lock()


class ObjectStreams:
    """One object's stream on each of these GPUs. With no GPUs, this does nothing."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._streams = [_take_object_stream(gpu) for gpu in gpus]
        for stream in self._streams:
            weakref.finalize(self, _unused[stream.device].append, stream)

    def enter(self) -> None:
        """Make them this thread's current streams, and the first GPU its current device."""
        if self._streams:
            for stream in reversed(self._streams):
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            # For a GPU, autograd would run backward on a thread of its own, where hooks see the rank's process group.
            torch.autograd.set_multithreading_enabled(False)

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def are_busy(self) -> bool:
        return not all(stream.query() for stream in self._streams)


@contextmanager
def on_row_stream(gpu: torch.device) -> Iterator[None]:
    """Work inside this waits for nothing else on the GPU, and has finished by the end of it."""
    # Leaving a stream sets the device that the thread had before. On a new thread that would make a context on GPU 0.
    with torch.cuda.device(gpu), torch.cuda.stream(_row_stream(gpu)):
        yield
        _row_stream(gpu).synchronize()


def await_run(gpus: Sequence[torch.device]) -> None:
    """Wait for what a run has queued. Its side streams count too, unless that would mean waiting for an object."""
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
        torch.cuda.default_stream(gpu).synchronize()
        if not _objects_are_busy(gpu):
            torch.cuda.synchronize(gpu)


def run_is_busy(gpus: Sequence[torch.device]) -> bool:
    return not all(torch.cuda.default_stream(gpu).query() for gpu in gpus)


def free_after_use(tensor: torch.Tensor) -> None:
    """Keep torch from handing out a shard's memory again while the run or an object still has kernels that use it."""
    for stream in (torch.cuda.default_stream(tensor.device), *_object_streams[tensor.device]):
        tensor.record_stream(stream)


def release_cached_memory(gpus: Sequence[torch.device]) -> None:
    """Give torch's spare memory back to the GPU, for other processes.

    That waits for every stream and holds up all allocations meanwhile, so it is left out while a stream is busy.
    """
    if gpus and not run_is_busy(gpus) and not any(map(_objects_are_busy, gpus)):
        with torch.cuda.device(gpus[0]):
            torch.cuda.empty_cache()


def sticky_error(gpus: Sequence[torch.device]) -> str | None:
    """After a kernel has failed, as in a device-side assert, every CUDA call of the process fails in the same way."""
    try:
        run_is_busy(gpus)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def describe_sticky_error(rank: int, error: str) -> str:
    return f"Rank {rank} can no longer use its GPU ({error}). That lasts until group.restart() replaces the rank."


def _objects_are_busy(gpu: torch.device) -> bool:
    return not all(stream.query() for stream in _object_streams[gpu])


def _take_object_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Those of dropped objects are used again, or a new object would soon get the stream of a living one."""
    with _lock:
        if _unused[gpu]:
            return _unused[gpu].pop()
        stream = torch.cuda.Stream(gpu, priority=_OBJECT_PRIORITY)
        _object_streams[gpu].append(stream)
        return stream


@cache
def _row_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu, priority=_ROW_PRIORITY)
