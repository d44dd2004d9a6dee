"""Collects a node's facts for `gpumuster doctor`."""

import os
import resource
import runpy
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from gpumuster_core import compiled
from gpumuster_core.diagnostics.checkup import NodeFacts, unreachable
from gpumuster_core.system.memory import memory
from gpumuster_core.system.network import interface_of
from gpumuster_core.system.versions import versions
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers import environment
from gpumuster_workers.node import probe


def examine(host: str, endpoint: Endpoint, found: probe.Inventory, peers: Sequence[Endpoint]) -> NodeFacts:
    (driver, driver_cuda), (total, available) = probe.driver(), memory()
    return NodeFacts(
        host=host,
        endpoint=endpoint,
        versions=versions("gpumuster", "ray", "torch"),
        interface=interface_of(endpoint.address),
        presets={name: os.environ[name] for name in environment.interface_variables("") if os.environ.get(name)},
        unreachable=unreachable(peers),
        real_gpus=sum(not gpu.simulated for gpu in found.gpus),
        driver=driver,
        driver_cuda=driver_cuda,
        torch_cuda=_torch_cuda(),
        memory=total,
        available=available,
        shared_memory=shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else 0,
        locked_memory=_limit(resource.RLIMIT_MEMLOCK),
        open_files=_limit(resource.RLIMIT_NOFILE),
        fault=found.fault,
        data_path=compiled.describe(),
    )


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def _torch_cuda() -> int | None:
    """Read from torch's one file, since importing all of it would stall the node server."""
    spec = find_spec("torch")
    cuda = runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") if spec and spec.origin else None
    return int(cuda.partition(".")[0]) if cuda else None
