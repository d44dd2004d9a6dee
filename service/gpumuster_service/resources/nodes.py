"""Follows Ray's nodes as they come and go, and keeps a node actor on each."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpumuster_core import text
from gpumuster_core.diagnostics.checkup import Checkup
from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.models import Gpu, Node, Topology, describe_faults
from gpumuster_service import launch
from gpumuster_service.ray_side.driver import Actor, Driver, RayNode
from gpumuster_service.scheduler import numbering
from gpumuster_service.tasks import in_background
from gpumuster_service.telemetry import journal
from gpumuster_workers.node.actor import NodeActor, NodeReport

log = logging.getLogger("gpumuster")

_RETRY_SECONDS = 10
_USAGE_SECONDS = 1
_EXAMINE_SECONDS = 60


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
        self._usage: dict[str, tuple[float | None, int | None]] = {}
        self._usage_due = 0.0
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
        self.trouble = {node: detail for node, detail in self.trouble.items() if node in alive}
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

    async def with_usage(self, topology: Topology) -> Topology:
        """Real GPUs are asked only while somebody is looking, and a slow node keeps its last answer."""

        async def ask(machine: Machine) -> None:
            with suppress(Error):
                self._usage.update(await machine.actor.call("usage"))

        real = [machine for machine in self.living.values() if not all(gpu.simulated for gpu in machine.report.gpus)]
        if not real:
            return topology
        if time.monotonic() > self._usage_due:
            self._usage_due = time.monotonic() + _USAGE_SECONDS
            await asyncio.wait([in_background(ask(machine)) for machine in real], timeout=_USAGE_SECONDS / 4)

        def used(gpu: Gpu) -> Gpu:
            utilization, memory_used = self._usage.get(gpu.uuid, (None, None))
            return replace(gpu, utilization=utilization, memory_used=memory_used)

        return Topology(tuple(replace(n, gpus=tuple(map(used, n.gpus))) if n.alive else n for n in topology.nodes))

    async def examine(self) -> Checkup:
        machines = list(self.living.values())
        peers = [machine.report.endpoint for machine in machines]
        calls = (asyncio.wait_for(machine.actor.call("examine", peers), _EXAMINE_SECONDS) for machine in machines)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        trouble = list(self.trouble.values())
        lost = tuple(node.host for node in self.all if not node.alive)
        pairs = zip(machines, answers, strict=True)
        trouble += [f"{m.report.host} did not answer: {got!r}" for m, got in pairs if isinstance(got, BaseException)]
        return Checkup(tuple(got for got in answers if not isinstance(got, BaseException)), tuple(trouble), lost)

    def lose(self, machine: Machine) -> None:
        """If only its node actor has died, the node comes back with a new one."""
        if self.living.get(machine.id) is machine:
            journal.note_failure(None, "node_lost", f"Node {machine.id} ({machine.report.host}) has been lost.")
            del self.living[machine.id]
            self.all = numbering.lose(self.all, machine.id)
            machine.actor.kill()

    async def _probe(self, node: RayNode) -> tuple[Actor, NodeReport]:
        host = None if node.simulated_number is None else launch.simulated_host(node.host, node.simulated_number)
        name = f"node {host or node.host} {node.id[:8]}"
        actor = Actor.find(name)
        try:
            return actor, await actor.call("report")
        except UnavailableError:
            actor.kill()
        try:
            actor = Actor.on_node(NodeActor, name, node, node.address, node.gpus, node.simulated, host)
        except ValueError as error:  # Ray has not yet freed the name.
            raise UnavailableError(str(error)) from None
        return actor, await actor.call("report")

    def _admit(self, node: RayNode, actor: Actor, report: NodeReport) -> None:
        found = Node(
            0, report.host, node.address, int(node.cpus), report.memory, simulated=node.simulated, fault=report.fault
        )
        self.all, number = numbering.admit(self.all, found, report.gpus)
        ids = {gpu.uuid: gpu.id for gpu in self.all[number].gpus}
        gpu_ids = {gpu.ray_id: ids[gpu.uuid] for gpu in report.gpus if gpu.uuid in ids}
        self.living[number] = Machine(number, node, actor, report, gpu_ids)
        self.trouble.pop(node.id, None)
        gpus = text.count(len(ids), "simulated GPU" if node.simulated else "GPU")
        log.info("Node %d (%s) is here with %s.", number, report.host, gpus)
        if report.fault:
            log.warning("%s", " ".join(describe_faults([self.all[number]])))
