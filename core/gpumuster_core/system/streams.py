"""The CUDA streams of a rank.

A run uses the default stream, where a collective may wait for any length of time. The rank that it waits for may be
asking this one for rows or calling one of its objects, so those are served on streams of their own.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

# torch has 32 streams of each priority, and hands them out in turn. Programs and NCCL take those of priority 0, FSDP
# those of -1, and NCCL on request those of -3. That leaves these: the first for rows, and the others for objects.
_PRIORITY, _POOL_SIZE = -2, 32

_users: defaultdict[torch.device, dict[torch.cuda.Stream, int]] = defaultdict(dict)
"""The streams that objects have had on each GPU, with how many have them now."""
_lock = threading.RLock()  # An object may be collected, and give its stream back, while this is held.


class ObjectStreams:
    """One object's stream on each of these GPUs. With no GPUs, this does nothing."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._streams = [_take_object_stream(gpu) for gpu in gpus]
        for stream in self._streams:
            weakref.finalize(self, _give_back, stream)

    def current_device(self) -> int | None:
        """This thread's, which must have entered them."""
        return torch.cuda.current_device() if self._streams else None

    def enter(self, device: int | None = None) -> None:
        """Make them this thread's current streams, and `device` its current device, or else the first GPU."""
        if self._streams:
            for stream in reversed(self._streams):
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            if device is not None:
                torch.cuda.set_device(device)
            # For a GPU, autograd would run backward on a thread of its own, where hooks see the rank's process group.
            torch.autograd.set_multithreading_enabled(False)

    def synchronize(self, unless: Callable[[], bool] | None = None) -> None:
        """Wait for what has been queued so far. Whatever is queued after `unless` has answered is not waited for."""
        if unless is None or not self._streams:
            for stream in self._streams:
                stream.synchronize()
            return
        events = [stream.record_event() for stream in self._streams]
        if not unless():
            for event in events:
                event.synchronize()

    def are_busy(self) -> bool:
        return not all(stream.query() for stream in self._streams)


@contextmanager
def on_row_stream(gpu: torch.device) -> Iterator[None]:
    """Work inside this waits for nothing else on the GPU, and has finished by the end of it."""
    stream = _pool(gpu)[0]
    # Leaving a stream sets the device that the thread had before. On a new thread that would make a context on GPU 0.
    with torch.cuda.device(gpu), torch.cuda.stream(stream):
        yield
        stream.synchronize()


def await_run(gpus: Sequence[torch.device], *, side_streams: bool) -> None:
    """Wait for what a run has queued."""
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
        torch.cuda.default_stream(gpu).synchronize()
        if side_streams:
            torch.cuda.synchronize(gpu)


def run_is_busy(gpus: Sequence[torch.device]) -> bool:
    return not all(torch.cuda.default_stream(gpu).query() for gpu in gpus)


def free_after_use(tensor: torch.Tensor) -> None:
    """Keep torch from handing out a shard's memory again while the run or an object still has kernels that use it."""
    for stream in (torch.cuda.default_stream(tensor.device), *_users[tensor.device]):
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
    return not all(stream.query() for stream in list(_users[gpu]))


def _take_object_stream(gpu: torch.device) -> torch.cuda.Stream:
    with _lock:
        users = _users[gpu]
        stream = min(_pool(gpu)[1:], key=lambda stream: users.get(stream, 0))
        users[stream] = users.get(stream, 0) + 1
        return stream


def _give_back(stream: torch.cuda.Stream) -> None:
    with _lock:
        _users[stream.device][stream] -= 1


@cache
def _pool(gpu: torch.device) -> list[torch.cuda.Stream]:
    with _lock:  # Two threads that took turns would each get every other stream twice.
        return [torch.cuda.Stream(gpu, priority=_PRIORITY) for _ in range(_POOL_SIZE)]
