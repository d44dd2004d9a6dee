"""How much memory a node has, and how much of it tensors may take."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter

from gpumuster_core import text
from gpumuster_core.errors import CapacityError

# Ray starts killing workers when 95% of a node's memory is in use.
_FILL_UP_TO = 0.9


def memory(proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """The total and the available bytes, under the tightest limit: the machine's, a cgroup's or SLURM's."""
    machine = psutil.virtual_memory()
    found = [(machine.total, machine.available), *_cgroup_limits(proc, root)]
    granted = _slurm_grant()
    if granted:
        found.append((granted, granted))
    return min(total for total, _ in found), min(available for _, available in found)


def room() -> int:
    """How many more bytes may be taken."""
    total, available = memory()
    return max(0, available - int(total * (1 - _FILL_UP_TO)))


def tensor_memory() -> int | None:
    """What the user allows, or else a share of what SLURM has granted, which it does not enforce everywhere."""
    chosen = os.environ.get("GPUMUSTER_TENSOR_MEMORY")
    if chosen:
        return int(TypeAdapter(ByteSize).validate_python(chosen))
    return int(_slurm_grant() * _FILL_UP_TO) or None


def _slurm_grant() -> int:
    whole, each, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (whole or each * cpus) << 20


def _cgroup_limits(proc: Path, root: Path) -> Iterator[tuple[int, int]]:
    for line in proc.read_text().splitlines() if proc.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, limit, usage, cache = root, "memory.max", "memory.current", "{}_file"
        elif "memory" in controllers.split(","):
            top, limit, usage = root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cache = "total_{}_file"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such level in this container, or the limit is "max".
                total = int((folder / limit).read_text())
                stat = _statistics(folder / "memory.stat")
                reclaimable = sum(int(stat.get(cache.format(age), 0)) for age in ("active", "inactive"))
                yield total, max(0, total - int((folder / usage).read_text()) + reclaimable)


def _statistics(file: Path) -> dict[str, str]:
    """Empty in a sandbox that has limits but keeps no statistics."""
    return dict(entry.split() for entry in file.read_text().splitlines()) if file.exists() else {}


class Budget:
    """Refuses a tensor that would bring the node close to running out of memory."""

    def __init__(self, host: str, limit: int | None = None) -> None:
        self._host = host
        self._limit = limit
        self._spent = 0
        self._lock = threading.RLock()

    @contextmanager
    def spending(self, nbytes: int, what: str) -> Iterator[None]:
        """Allocate inside this block. One allocation goes on at a time, so that the next sees what it took."""
        with self._lock:
            free = room() if self._limit is None else max(0, min(room(), self._limit - self._spent))
            if nbytes > free:
                raise CapacityError(
                    f"{what} needs {text.size(nbytes)} on {self._host}, which has room for {text.size(free)} "
                    f"(its memory is {text.size(memory()[0])}, and tensors hold {text.size(self._spent)}). "
                    "Drop a tensor, or spread the group over more nodes."
                )
            yield
            self._spent += nbytes

    def refund(self, nbytes: int) -> None:
        with self._lock:
            self._spent -= nbytes
