"""The Ray actor on each node. It probes the GPUs, and its process is the node server."""

import os
import secrets
import socket
import time
from dataclasses import dataclass, field, replace
from importlib.metadata import version

import ray

from gpumuster_core.diagnostics.checkup import NodeFacts
from gpumuster_core.link.membership import Access
from gpumuster_core.system import threads
from gpumuster_core.system.memory import memory
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.node import examination, memory_guard, probe
from gpumuster_workers.node.events import READING_SECONDS, Publisher
from gpumuster_workers.node.server import NodeServer


@dataclass(frozen=True)
class NodeReport:
    """`cores` are those that this process may really use, which on a simulated node is not what Ray was told.

    `secret` opens the node's stream of events. `gpu_faults` go by UUID.
    """

    host: str
    cores: int
    memory: int
    gpus: tuple[probe.FoundGpu, ...]
    endpoint: Endpoint
    secret: str = field(repr=False)
    release: str
    fault: str | None = None
    driver: str | None = None
    gpu_faults: dict[str, str] = field(default_factory=dict)


class NodeActor:
    def __init__(self, address: str, gpu_count: int, simulated: bool, simulated_host: str | None) -> None:
        """Only the simulated nodes that gpumuster starts have a `simulated_host`, and keep their UUIDs by it."""
        host = simulated_host or socket.gethostname()
        self._server = NodeServer(address, host)
        # Some versions of Ray blank the variable for an actor without GPUs, but all remember what it was.
        preset = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
        visible = None if preset is None else ",".join(preset)
        ray_ids = probe.preset_ids(visible, gpu_count)
        if simulated:
            seed = f"{simulated_host}/{address}" if simulated_host else ray.get_runtime_context().get_node_id()
            found = probe.Inventory(tuple(probe.simulated_gpus(ray_ids, seed)))
        elif ray_ids:
            found = probe.real_gpus(ray_ids)
        else:
            found = probe.uncounted_gpus(visible)
        driver = probe.driver()[0] if found.gpus and not simulated else None
        cores = len(os.sched_getaffinity(0))
        secret, release, endpoint = secrets.token_hex(32), version("gpumuster"), self._server.endpoint
        self._report = NodeReport(host, cores, memory()[0], found.gpus, endpoint, secret, release, found.fault, driver)
        publisher = self._publisher = self._server.publish_events(secret)
        memory_guard.start(self._server.members)
        real = [gpu.uuid for gpu in found.gpus if not gpu.simulated]
        if real:
            probe.keep_nvml_open()
            _read(publisher, real)
            threads.start("readings", _keep_reading, publisher, real)

    def report(self) -> NodeReport:
        return replace(self._report, gpu_faults=self._publisher.faults)

    def examine(self, peers: list[Endpoint]) -> NodeFacts:
        report = self._report
        return examination.examine(report.host, report.endpoint, probe.Inventory(report.gpus, report.fault), peers)

    def open_group(self, access: Access, node: int) -> None:
        self._server.open(access.group, access.secret, node, access.rank_nodes)

    def end_ranks(self, group: str, ranks: list[int] | None) -> None:
        tenant = self._server.tenants.get(group)
        if tenant:
            tenant.roster.end(ranks)
            tenant.store.directory.forget_objects(ranks or [])

    def close_group(self, group: str) -> None:
        self.end_ranks(group, None)
        self._server.close(group)

    def close_groups_but(self, kept: list[str]) -> None:
        for group in self._server.tenants.keys() - set(kept):
            self.close_group(group)

    def __repr__(self) -> str:
        return f"node server on {self._report.host}"


def _keep_reading(publisher: Publisher, uuids: list[str]) -> None:
    """In a thread of its own, because NVML can hang, and the node would then look silent."""
    while True:
        time.sleep(READING_SECONDS)
        _read(publisher, uuids)


def _read(publisher: Publisher, uuids: list[str]) -> None:
    publisher.readings, publisher.faults = probe.usage(uuids), probe.faults(uuids)
