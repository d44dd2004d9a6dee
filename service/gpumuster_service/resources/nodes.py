"""Follows Ray's nodes as they come and go. It keeps a node actor on each, and listens to its stream of events."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from gpumuster_core import text
from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.models import Gpu, Node, Topology, describe_faults
from gpumuster_service import launch
from gpumuster_service.ray_side.driver import Actor, ActorLostError, Driver, RayNode
from gpumuster_service.resources import releases
from gpumuster_service.resources.stream import NodeStream
from gpumuster_service.scheduler import maintenance, numbering
from gpumuster_service.tasks import in_background
from gpumuster_service.telemetry import journal
from gpumuster_workers.node import events
from gpumuster_workers.node.actor import NodeActor, NodeReport

log = logging.getLogger("gpumuster")

_RETRY_SECONDS = 10
_RECONNECT_SECONDS = 0.2
_TICK_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class Machine:
    """A living node. `gpu_ids` gives the cluster's id of each GPU by the id that Ray has for it."""

    id: int
    ray: RayNode
    actor: Actor
    report: NodeReport
    gpu_ids: Mapping[str, int]
    stream: NodeStream


class Listener(Protocol):
    def hear(self, event: events.GroupEvent) -> None: ...
    def note_arrival(self, machine: Machine) -> None: ...
    def note_loss(self, machine: Machine) -> None: ...
    def note_health(self) -> None: ...


class Nodes:
    """`readings` has each GPU's utilization and used memory, by its UUID. `trouble` goes by Ray's id of a node.

    A node that is `resting` is among the `living`, but has no node actor until it is woken.
    """

    def __init__(
        self, driver: Driver, known: Sequence[Node], listener: Listener, start_timeout: float, silence_timeout: float
    ) -> None:
        self.all: tuple[Node, ...] = tuple(map(numbering.as_lost, known))
        self.living: dict[int, Machine] = {}
        self.silent: frozenset[int] = frozenset()
        self.resting: set[int] = set()
        self.left_idle: set[int] = set()  # Lost while resting, which is what an autoscaler is for.
        self.trouble: dict[str, str] = {}
        self.readings: dict[str, events.GpuReading] = {}
        self._drains: Mapping[str, str | None] = {}
        self._driver = driver
        self._listener = listener
        self._start_timeout = start_timeout
        self._silence_timeout = silence_timeout
        self._probes: dict[RayNode, asyncio.Task[tuple[Actor, NodeReport] | str]] = {}
        self._actor_names: dict[str, str] = {}
        self._followers: dict[int, asyncio.Task[None]] = {}
        self._wakings: dict[int, asyncio.Task[None]] = {}
        self._shunned_until: dict[str, float] = {}

    def __getitem__(self, node: int) -> Machine:
        if node not in self.living:
            raise UnavailableError(f"Node {node} ({self.all[node].host}) has been lost.")
        return self.living[node]

    async def open(self) -> None:
        """Wait for the nodes that are there now, and for the first reading of each.

        Not for other nodes that take no work. On Kubernetes the last service's pod was one, and Ray may still list it.
        """
        await self.refresh()
        awaited = [probe for node, probe in self._probes.items() if node.cpus or node.gpus or self.is_vital(node)]
        if awaited:
            await asyncio.wait(awaited)
        self._admit_probed()
        if not self.living:
            raise UnavailableError(next(iter(self.trouble.values()), "No Ray node has answered."))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._silence_timeout):
                for machine in list(self.living.values()):
                    await machine.stream.has_spoken.wait()

    async def refresh(self) -> None:
        """Take in what has changed. New nodes are probed in the background, and taken in by a later call."""
        found = await self._driver.nodes()
        alive, now = {node.id for node in found}, time.monotonic()
        for machine in [machine for machine in self.living.values() if machine.ray.id not in alive]:
            self.lose(machine)
        self.trouble = {node: detail for node, detail in self.trouble.items() if node in alive}
        self._actor_names = {node: name for node, name in self._actor_names.items() if node in alive}
        self._shunned_until = {node: until for node, until in self._shunned_until.items() if until > now}
        settled = {machine.ray.id for machine in self.living.values()} | self._shunned_until.keys()
        for node in found:
            if node.id not in settled and node not in self._probes:
                self._probes[node] = asyncio.create_task(self._probe(node))
        self._admit_probed()

    async def watch_for_silence(self) -> None:
        """Time is counted in ticks, so that a pause of the service itself makes no node look silent."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for machine in self.living.values():
                machine.stream.unheard += 0 if machine.id in self.resting else _TICK_SECONDS
            silent = frozenset(id for id, m in self.living.items() if m.stream.unheard > self._silence_timeout)
            if silent != self.silent:
                for node in silent - self.silent:
                    detail = f"Node {node} ({self.all[node].host}) has said nothing for {self._silence_timeout:g} s."
                    journal.note_failure(None, "node_silent", detail)
                self.silent = silent
                self._listener.note_health()

    def set_drains(self, reasons: Mapping[str, str | None]) -> None:
        """By host. They also hold for nodes that come later."""
        self._drains = reasons
        self.all = maintenance.with_drains(self.all, reasons)

    @property
    def are_arriving(self) -> bool:
        return bool(self._probes)

    def is_vital(self, node: RayNode) -> bool:
        """Whether it has Ray's head or this service."""
        return node.is_head or node.id == self._driver.own_node

    def rest(self, machine: Machine) -> None:
        """End the node actor of a node that has no group."""
        self.resting.add(machine.id)
        self._followers[machine.id].cancel()
        self._followers[machine.id] = in_background(_end(machine.actor))
        for gpu in machine.report.gpus:
            self.readings.pop(gpu.uuid, None)

    def wake(self, nodes: Set[int]) -> list[asyncio.Task[None]]:
        """When these tasks are done, each of the nodes has a node actor, or has been lost."""
        for node in nodes & self.resting - self._wakings.keys():
            self._wakings[node] = in_background(self._wake(self.living[node]))
        return [self._wakings[node] for node in nodes & self._wakings.keys()]

    def actor_names(self) -> set[str]:
        """Also of the node servers that have not answered, which may only be stopped."""
        return set(self._actor_names.values())

    def with_readings(self, topology: Topology) -> Topology:
        def read(gpu: Gpu) -> Gpu:
            utilization, memory_used = self.readings.get(gpu.uuid, (None, None))
            return replace(gpu, utilization=utilization, memory_used=memory_used)

        if not self.readings:
            return topology
        return Topology(tuple(replace(n, gpus=tuple(map(read, n.gpus))) if n.alive else n for n in topology.nodes))

    def lose(self, machine: Machine) -> None:
        """If only its node actor has died, the node comes back with a new one."""
        if self.living.get(machine.id) is machine:
            if machine.id in self.resting:
                self.left_idle.add(machine.id)
                log.info("Node %d (%s) has left while it was idle.", machine.id, machine.report.host)
            else:
                journal.note_failure(None, "node_lost", f"Node {machine.id} ({machine.report.host}) has been lost.")
            self.resting.discard(machine.id)
            del self.living[machine.id]
            self._followers.pop(machine.id).cancel()
            self.all, self.silent = numbering.lose(self.all, machine.id), self.silent - {machine.id}
            machine.actor.kill()
            self._listener.note_loss(machine)

    async def _probe(self, node: RayNode) -> tuple[Actor, NodeReport] | str:
        """The node's actor, which may be that of an earlier service, or else what is wrong."""
        host = None if node.simulated_number is None else launch.simulated_host(node.host, node.simulated_number)
        name = self._actor_names[node.id] = releases.node_actor_name(host or node.host, node.id)
        try:
            actor = self._driver.find_actor(name)
            with suppress(ActorLostError):
                return actor, await asyncio.wait_for(actor.call("report"), max(self._silence_timeout, _RETRY_SECONDS))
            actor.kill()
            actor = self._driver.start_on_node(NodeActor, name, node, node.address, node.gpus, node.simulated, host)
            report: NodeReport = await asyncio.wait_for(actor.call("report"), self._start_timeout)
        except TimeoutError:
            return f"The node server on {node.host} does not answer. It may be stopped."
        except Error as error:
            return f"Cannot use the Ray node on {node.host}. {releases.HOW_TO_INSTALL} {error}"
        if report.release != releases.OURS:
            actor.kill()
            return f"The Ray node on {node.host} has gpumuster {report.release}. {releases.HOW_TO_INSTALL}"
        return actor, report

    async def _wake(self, machine: Machine) -> None:
        """A node whose GPUs have changed meanwhile is lost, and comes back like a new one."""
        try:
            if self.living.get(machine.id) is not machine:
                return
            # The last actor has to be gone, or it would be found again by its name.
            await asyncio.wait([self._followers[machine.id]], timeout=self._silence_timeout)
            found = await self._probe(machine.ray)
            if self.living.get(machine.id) is not machine:
                return
            self.resting.remove(machine.id)
            if isinstance(found, str):
                self._note_trouble(machine.ray, found)
                self.lose(machine)
            elif (found[1].gpus, found[1].fault) != (machine.report.gpus, machine.report.fault):
                self.lose(machine)
            else:
                self._follow_as(machine.id, machine.ray, *found, machine.gpu_ids)
        finally:
            del self._wakings[machine.id]

    def _admit_probed(self) -> None:
        for node in [node for node, probe in self._probes.items() if probe.done()]:
            found = self._probes.pop(node).result()
            if isinstance(found, str):
                self._note_trouble(node, found)
            else:
                self._admit(node, *found)

    def _note_trouble(self, node: RayNode, detail: str) -> None:
        self.trouble[node.id] = detail
        self._shunned_until[node.id] = time.monotonic() + _RETRY_SECONDS
        log.warning("%s", detail)

    def _admit(self, node: RayNode, actor: Actor, report: NodeReport) -> None:
        found = Node(
            0, report.host, node.address, int(node.cpus), report.memory, simulated=node.simulated, fault=report.fault
        )
        (found,) = maintenance.with_drains([found], self._drains)
        self.all, number = numbering.admit(self.all, found, report.gpus)
        ids = {gpu.uuid: gpu.id for gpu in self.all[number].gpus}
        gpu_ids = {gpu.ray_id: ids[gpu.uuid] for gpu in report.gpus if gpu.uuid in ids}
        machine = self._follow_as(number, node, actor, report, gpu_ids)
        self.trouble.pop(node.id, None)
        self.left_idle.discard(number)
        gpus = text.count(len(ids), "simulated GPU" if node.simulated else "GPU")
        log.info("Node %d (%s) is here with %s.", number, report.host, gpus)
        if report.fault:
            log.warning("%s", " ".join(describe_faults([self.all[number]])))
        self._listener.note_arrival(machine)

    def _follow_as(
        self, number: int, node: RayNode, actor: Actor, report: NodeReport, gpu_ids: Mapping[str, int]
    ) -> Machine:
        stream = NodeStream(report.endpoint, report.secret, partial(self._hear, number))
        self._note_gpu_faults(number, report.gpu_faults)
        machine = self.living[number] = Machine(number, node, actor, report, gpu_ids, stream)
        self._followers[number] = in_background(self._follow(machine))
        return machine

    async def _follow(self, machine: Machine) -> None:
        """A broken stream is not yet a lost node, which would cost its tensors. Ray knows whether the process lives."""
        while True:
            try:
                with suppress(OSError, EOFError, Error):
                    await machine.stream.follow()
            except Exception:
                log.exception("The stream of node %d has failed, and is opened again.", machine.id)
            try:
                await machine.actor.call("report")
            except ActorLostError:
                self.lose(machine)
                return
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _hear(self, node: int, event: events.NodeEvent) -> None:
        if isinstance(event, events.Reading):
            self.readings.update(event.gpus)
            if self._note_gpu_faults(node, event.faults):
                self._listener.note_health()
        elif isinstance(event, events.GroupEvent):
            self._listener.hear(event)

    def _note_gpu_faults(self, node: int, faults: Mapping[str, str]) -> bool:
        """Whether any has changed. `faults` goes by UUID."""
        changed = [gpu for gpu in self.all[node].gpus if gpu.fault != faults.get(gpu.uuid)]
        for gpu in changed:
            if gpu.uuid in faults and not gpu.fault:
                journal.note_failure(None, "gpu_faulty", f"GPU {gpu.id} is faulty. {faults[gpu.uuid]}")
        if changed:
            self.all = maintenance.with_gpu_faults(self.all, node, faults)
        return bool(changed)


async def _end(actor: Actor) -> None:
    actor.kill()
    with suppress(ActorLostError):
        while True:
            await actor.call("report")
            await asyncio.sleep(_RECONNECT_SECONDS)
