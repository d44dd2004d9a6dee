"""Follows Ray's nodes as they come and go, and keeps a node actor on each."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpumuster_core import text
from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.models import Node
from gpumuster_service import launch
from gpumuster_service.ray_side.driver import Actor, Driver, RayNode
from gpumuster_service.scheduler import numbering
from gpumuster_workers.node_actor import NodeActor, NodeReport

log = logging.getLogger("gpumuster")

_RETRY_SECONDS = 10


@dataclass(frozen=True)
class Machine:
    """A living node. `gpu_ids` gives the cluster's id of each GPU by the id that Ray has for it."""

    id: int
    ray: RayNode
    actor: Actor
    report: NodeReport
    gpu_ids: Mapping[str, int]


class Nodes:
    def __init__(self, driver: Driver, known: Sequence[Node]) -> None:
        self.all: tuple[Node, ...] = tuple(known)
        for node in known:
            self.all = numbering.lose(self.all, node.id)
        self.living: dict[int, Machine] = {}
        self.trouble: dict[str, str] = {}
        self._driver = driver
        self._probes: dict[RayNode, asyncio.Task[tuple[Actor, NodeReport]]] = {}
        self._shunned_until: dict[str, float] = {}

    def __getitem__(self, node: int) -> Machine:
        if machine := self.living.get(node):
            return machine
        raise UnavailableError(f"Node {node} ({self.all[node].host}) has been lost.")

    async def refresh(self, patience: float = 0) -> None:
        """Take in what has changed. New nodes are waited for up to `patience` seconds, and otherwise taken in later."""
        found = await asyncio.to_thread(self._driver.nodes)
        alive = {node.id for node in found}
        for machine in [machine for machine in self.living.values() if machine.ray.id not in alive]:
            self.lose(machine)
        settled = {machine.ray.id for machine in self.living.values()}
        for node in found:
            shunned = time.monotonic() < self._shunned_until.get(node.id, 0)
            if node.id not in settled and node not in self._probes and not shunned:
                self._probes[node] = asyncio.create_task(self._probe(node))
        if patience and self._probes:
            await asyncio.wait(self._probes.values(), timeout=patience)
        for node, probe in list(self._probes.items()):
            if probe.done():
                del self._probes[node]
                try:
                    self._admit(node, *probe.result())
                except Error as error:
                    self.trouble[node.id] = f"Cannot use the Ray node on {node.host}. Is gpumuster installed? {error}"
                    self._shunned_until[node.id] = time.monotonic() + _RETRY_SECONDS
                    log.warning("%s", self.trouble[node.id])

    def lose(self, machine: Machine) -> None:
        """If only its node actor has died, the node comes back with a new one."""
        if self.living.get(machine.id) is machine:
            log.warning("Node %d (%s) has been lost.", machine.id, machine.report.host)
            del self.living[machine.id]
            self.all = numbering.lose(self.all, machine.id)
            machine.actor.kill()

    async def _probe(self, node: RayNode) -> tuple[Actor, NodeReport]:
        host = None if node.simulated is None else launch.simulated_host(node.host, node.simulated)
        name = f"node {host or node.host} {node.id[:8]}"
        actor = Actor.find(name)
        try:
            return actor, await actor.call("report")
        except UnavailableError:
            actor.kill()
        try:
            actor = Actor.on_node(NodeActor, name, node, node.address, node.gpus, host)
        except ValueError as error:  # Ray has not yet freed the name.
            raise UnavailableError(str(error)) from None
        return actor, await actor.call("report")

    def _admit(self, node: RayNode, actor: Actor, report: NodeReport) -> None:
        simulated = node.simulated is not None or any(gpu.simulated for gpu in report.gpus)
        found = Node(0, report.host, node.address, int(node.cpus), report.memory, simulated=simulated)
        self.all, number = numbering.admit(self.all, found, report.gpus)
        ids = {gpu.uuid: gpu.id for gpu in self.all[number].gpus}
        gpu_ids = {gpu.ray_id: ids[gpu.uuid] for gpu in report.gpus if gpu.uuid in ids}
        self.living[number] = Machine(number, node, actor, report, gpu_ids)
        self.trouble.pop(node.id, None)
        log.info(
            "Node %d (%s) is here with %s.", number, report.host, text.count(len(ids), "simulated " * simulated + "GPU")
        )
