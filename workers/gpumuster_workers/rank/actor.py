"""The Ray actor in a slot. It waits with torch imported and CUDA untouched, then serves one group as one rank."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING

import ray

from gpumuster_core.serialization import scopes
from gpumuster_core.wire.frames import Buffer
from gpumuster_workers.jobs import Assignment, StoreAddress, unpack_order

if TYPE_CHECKING:
    from gpumuster_workers.rank.process import RankProcess

_NICENESS = 15  # Ray's own choice for workers. Busy ranks must starve neither Ray nor the node server.


class GpuActor:
    _rank: "RankProcess"

    def gpu_ids(self) -> list[str]:
        """Which GPU Ray gave this slot."""
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def warm(self) -> None:
        os.nice(max(0, _NICENESS - os.nice(0)))
        # Collections during the import only walk what will live for ever, and take a fifth of its time.
        gc.disable()
        try:
            importlib.import_module("gpumuster_workers.rank.process")
        finally:
            gc.freeze()
            gc.enable()

    def join(self, assignment: Assignment) -> int:
        self.warm()
        from gpumuster_core.serialization import main_module
        from gpumuster_workers.rank.process import RankProcess

        main_module.install()
        sys.argv[:] = ["gpumuster"]  # Until a client sends its own. Ray's would make argparse exit.
        self._rank = RankProcess(assignment)
        return os.getpid()

    def open_store(self, for_command: bool) -> StoreAddress:
        return self._rank.open_store(for_command=for_command)

    def form(self, store_address: StoreAddress, timeout: float) -> None:
        self._rank.form(store_address, timeout)

    def execute(self, order: bytes, large_payload: Buffer | None = None) -> bytes:
        attempt, job, payload = unpack_order(order)
        scopes.default.enter()
        try:
            return self._rank.execute(attempt, job, payload if large_payload is None else large_payload)
        finally:
            scopes.default.publish()

    def outcome_of(self, attempt: str) -> bytes:
        return self._rank.outcome_of(attempt)

    def forget_value(self, attempt: str) -> None:
        self._rank.forget_value(attempt)
