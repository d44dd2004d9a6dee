"""Forms a rank's torch process group, and breaks it so that a rank blocked in a collective comes free."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gpumuster_core import limits, network
from gpumuster_core.errors import StateError
from gpumuster_workers.jobs import NCCL, Meeting


def open_store(address: str) -> tuple[dist.TCPStore, Meeting]:
    """A store on a free port. Handed a bound socket, it listens on one address, and nobody can take the port first."""
    listener = network.listen(address)
    meeting = Meeting(address, listener.getsockname()[1])
    store = dist.TCPStore(
        address, meeting.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, meeting


spared: set[int] = set()
"""The gloo sockets of spawns, by inode. They have nothing to do with a run that has to be interrupted."""


def join(meeting: Meeting, rank: int, world_size: int, backend: str, device: torch.device | None, limit: float) -> None:
    """Make the default process group. The ranks must all come within `limit` seconds."""
    store = dist.TCPStore(meeting.address, meeting.port, timeout=timedelta(seconds=limit))
    timeout = timedelta(seconds=limits.SLOW_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=device)
    store.set_timeout(timeout)


def form(meeting: Meeting, rank: int, world_size: int, backend: str, devices: list[torch.device], limit: float) -> None:
    """Join, and prove the group with a collective on each kind of device."""
    # A group that is bound to a device connects at once, but then refuses a rank's second GPU.
    join(meeting, rank, world_size, backend, devices[0] if backend == NCCL and len(devices) == 1 else None, limit)
    for device in ["cpu", devices[0]] if backend == NCCL else ["cpu"]:
        total = torch.tensor([rank + 1], device=str(device))
        dist.all_reduce(total)
        if total.item() != world_size * (world_size + 1) // 2:
            raise StateError(f"The first all_reduce on {device} gave {total.item()}, which is wrong.")


def dissolve() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # An init_process_group that failed half-way has counted a group, and the ranks' group names must agree.
    dist.distributed_c10d._world.group_count = 0


def sever(meeting: Meeting | None, backend: str) -> None:
    """Make every collective that is waiting fail now. Called from a thread other than the one that waits."""
    shut(gloo_sockets() - spared, meeting)
    if backend == NCCL and dist.is_initialized():
        # Aborting can hang too. The service then replaces the rank.
        threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True).start()


def collectives_begun(world: Any) -> int:
    """Each backend counts for itself."""
    with suppress(RuntimeError, AttributeError):
        backends = {world._get_backend(device) for device in world._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    return 0


def gloo_sockets() -> set[int]:
    return {os.fstat(sock.fileno()).st_ino for sock in _sockets() if _is_gloo(sock)}


def shut(inodes: set[int], meeting: Meeting | None) -> None:
    """Shut these sockets down, and those that lead to a store."""
    for sock in _sockets():
        with suppress(OSError):
            if os.fstat(sock.fileno()).st_ino in inodes or (meeting and _talks_to(sock, meeting)):
                sock.shutdown(socket.SHUT_RDWR)


def _sockets() -> Iterator[socket.socket]:
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(path.readlink()).startswith("socket:"):
                # Said to be non-blocking, Python leaves the flags that the copy shares with its original alone.
                kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
                with socket.socket(socket.AF_INET, kind, 0, os.dup(int(path.name))) as sock:
                    yield sock


def _is_gloo(sock: socket.socket) -> bool:
    """gloo's `abort()` frees nobody, so its sockets are sought: only they have equal time-outs and do not block."""
    reading, writing = (
        sock.getsockopt(socket.SOL_SOCKET, option, 16) for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
    )
    return not os.get_blocking(sock.fileno()) and any(reading) and reading == writing


def _talks_to(sock: socket.socket, meeting: Meeting) -> bool:
    peer = sock.getpeername()
    return isinstance(peer, tuple) and (peer[0].removeprefix("::ffff:"), peer[1]) == (meeting.address, meeting.port)
