"""The service's connection to Ray: detached actors and placement groups, behind an async interface.

Most of Ray's calls wait for its head. They are made in one thread, in the order in which they were asked for, so that
the event loop never waits, and a survey never meets a reservation that is half made.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import numpy as np
import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.models import SIMULATED_LABEL
from gpumuster_core.wire.frames import Buffer
from gpumuster_service.launch import NUMBER_LABEL
from gpumuster_service.ray_side.foreign import OwnReservations
from gpumuster_service.tasks import Threads

T = TypeVar("T")

_SLIVER = 0.01  # Of a slot's GPU. An actor that asked for all of it would leave no room for others.
_LINGER_SECONDS = 0.02

_ray_thread = ThreadPoolExecutor(1, "gpumuster-ray")
_calling_threads = ThreadPoolExecutor(4, "gpumuster-ray-calls")
_waiting_threads = Threads(64)


class ActorLostError(UnavailableError):
    """A process of the cluster has ended."""


@dataclass(frozen=True)
class RayNode:
    id: str
    host: str
    address: str
    is_head: bool
    cpus: float
    gpus: int
    simulated: bool
    simulated_number: int | None


class Actor:
    """It can be used at once, while Ray's thread is still making or finding it."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.name = name
        self._handle = _ray_thread.submit(make)

    async def id(self) -> str:
        """Raises `ActorLostError` if Ray knows no such actor."""
        return str((await self._found())._actor_id.hex())

    async def call(self, method: str, *args: object) -> Any:
        return await _reply_to(getattr(await self._found(), method).remote(*args))

    def send(self, method: str, *args: object) -> None:
        """A call whose end nobody waits for."""
        _ray_thread.submit(lambda: getattr(self._handle.result(), method).remote(*args))

    def kill(self) -> None:
        _ray_thread.submit(lambda: ray.kill(self._handle.result()))

    async def _found(self) -> Any:
        try:
            return await _result_of(self._handle)
        except ValueError as error:  # There is none of this name, or Ray has not yet freed the name for a new one.
            raise ActorLostError(f"Ray has no actor {self.name!r}: {error}") from None


class Call(NamedTuple):
    """`title` names it in Ray's dashboard."""

    actor: Actor
    method: str
    args: tuple[object, ...]
    title: str


async def call_together(calls: Sequence[Call]) -> list[Any]:
    """Each call's result if all are quick, and otherwise for each a `Pending`.

    Awaiting a reply costs more than the call itself, because Ray hands each one over from a thread of its own.
    """

    def call_and_linger() -> list[Any]:
        replies: list[Any] = []
        for actor, method, args, title in calls:
            try:
                replies.append(getattr(actor._handle.result(), method)._remote(args, {}, name=title))
            except ValueError as error:
                replies.append(ActorLostError(f"Ray has no actor {actor.name!r}: {error}"))
        if not any(isinstance(reply, Error) for reply in replies):
            with suppress(ray.exceptions.RayError):
                return list(ray.get(replies, timeout=_LINGER_SECONDS))
        return list(map(Pending, replies))

    return await asyncio.get_running_loop().run_in_executor(_calling_threads, call_and_linger)


@dataclass(frozen=True)
class Pending:
    _reply: Any

    async def result(self) -> Any:
        if isinstance(self._reply, Error):
            raise self._reply
        return await _reply_to(self._reply)


async def _reply_to(reference: Any) -> Any:
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        raise cause if isinstance(cause, Error) else Error(f"{type(cause).__name__}: {cause}") from None
    except ray.exceptions.RayError as error:
        raise ActorLostError(str(error).strip()) from None


@dataclass(frozen=True)
class Reservation:
    """A placement group of one bundle, on a chosen node."""

    name: str
    placement_group: Future[PlacementGroup]
    gpus: float = 0

    async def granted(self, seconds: int) -> bool:
        placement_group = await _result_of(self.placement_group)
        with suppress(ray.exceptions.RayError):
            return bool(await _waiting_threads.run(placement_group.wait, seconds))
        return False

    def remove(self) -> None:
        _ray_thread.submit(lambda: ray.util.remove_placement_group(self.placement_group.result()))

    def start_actor(self, kind: type, name: str) -> Actor:
        def make() -> Any:
            strategy = PlacementGroupSchedulingStrategy(self.placement_group.result(), 0)
            return _start(kind, name, (), num_gpus=_SLIVER if self.gpus else 0, scheduling_strategy=strategy)

        return Actor(name, make)


class Driver:
    """Everything that it makes lies in one Ray namespace, where a later service finds it."""

    def __init__(self, address: str, namespace: str, node_address: str | None) -> None:
        _require_listener(address)
        hidden: dict[str, Any] = {"_node_ip_address": node_address} if node_address else {}
        try:
            context: Any = ray.init(
                address,
                namespace=namespace,
                log_to_driver=False,
                logging_level=logging.ERROR,
                **hidden,
            )
        except Exception as error:
            raise UnavailableError(
                f"Cannot use the Ray cluster at {address}: {str(error).strip()}\n"
                "Run gpumuster on one of its nodes, with the same versions and the same RAY_AUTH_TOKEN."
            ) from None
        self.session: str = context.address_info["session_dir"].rpartition("/")[2]
        self.dashboard: str | None = context.dashboard_url or None
        self.own_node: str = ray.get_runtime_context().get_node_id()
        self.autoscaler_reads_labels: bool = is_autoscaler_v2(fetch_from_server=True)
        self._prefix = f"{namespace} "
        self._own = OwnReservations()

    async def nodes(self) -> list[RayNode]:
        """The living ones, head first."""
        return await _in_ray_thread(_living_nodes)

    async def foreign_use(self, nodes: list[RayNode]) -> dict[str, tuple[float, float]]:
        """The GPUs and CPUs that other jobs hold, by Ray's id of the node."""

        def survey() -> dict[str, tuple[float, float]]:
            views: Mapping[str, Mapping[str, float]] = ray._private.state.available_resources_per_node()
            return self._own.foreign_use({node.id: (node.gpus, node.cpus) for node in nodes}, views, time.monotonic())

        return await _in_ray_thread(survey)

    def start_on_node(self, kind: type, name: str, node: RayNode, *args: object) -> Actor:
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        return Actor(name, partial(_start, kind, name, args, scheduling_strategy=strategy))

    def find_actor(self, name: str) -> Actor:
        """An actor from before the service was started again. Calls fail if there is none."""
        return Actor(name, partial(ray.get_actor, name))

    async def actor_names(self) -> list[str]:
        return list(await _in_ray_thread(ray.util.list_named_actors))

    def reserve(self, name: str, node: RayNode, gpus: int = 0, cpus: float = 0) -> Reservation:
        bundle = {kind: float(amount) for kind, amount in (("GPU", gpus), ("CPU", cpus)) if amount}

        def make() -> PlacementGroup:
            placement_group: PlacementGroup = ray.util.placement_group(
                [bundle or {"memory": 1 << 20}],  # A bundle must hold something.
                name=self._prefix + name,
                lifetime="detached",
                bundle_label_selector=[{"ray.io/node-id": node.id}],
            )
            self._own.add(placement_group.id.hex(), gpus, cpus, time.monotonic())
            return placement_group

        return Reservation(name, _ray_thread.submit(make), gpus)

    def demand(self, name: str, bundles: Sequence[Mapping[str, float]], but: Set[str], *, apart: bool) -> Reservation:
        """A placement group that may go to any node but these. Unlike the others, it ends with this process."""
        make = partial(
            ray.util.placement_group,
            [{kind: float(amount) for kind, amount in bundle.items() if amount} for bundle in bundles],
            "STRICT_SPREAD" if apart else "PACK",
            name=self._prefix + name,
            bundle_label_selector=[{"ray.io/node-id": f"!in({','.join(sorted(but))})"}] * len(bundles),
        )
        return Reservation(name, _ray_thread.submit(make))

    async def find_reservation(self, name: str) -> Reservation | None:
        found = _ray_thread.submit(self._find, name)
        try:
            return Reservation(name, found, (await _result_of(found)).bundle_specs[0].get("GPU", 0))
        except ValueError:
            return None

    async def remove_all_but(self, kept: Set[str]) -> None:
        """Remove our actors and reservations, apart from those with these names."""

        def remove() -> None:
            for name in set(ray.util.list_named_actors()) - kept:
                with suppress(ValueError):
                    ray.kill(ray.get_actor(name))
            for about in ray.util.placement_group_table().values():
                name = about["name"].removeprefix(self._prefix)
                if name != about["name"] and about["state"] != "REMOVED" and name not in kept:
                    with suppress(ValueError):
                        ray.util.remove_placement_group(self._find(name))

        await _in_ray_thread(remove)

    async def store(self, data: Buffer) -> object:
        """An argument that actors get as an array of these bytes. It is stored once, however many actors get it."""
        return await _waiting_threads.run(ray.put, np.frombuffer(data, np.uint8))

    def _find(self, name: str) -> PlacementGroup:
        placement_group: PlacementGroup = ray.util.get_placement_group(self._prefix + name)
        bundle = placement_group.bundle_specs[0]
        self._own.add(placement_group.id.hex(), bundle.get("GPU", 0), bundle.get("CPU", 0), time.monotonic())
        return placement_group


async def _in_ray_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_ray_thread.submit(work))


async def _result_of(future: Future[T]) -> T:
    """Others need the future too, so a waiter that gives up does not cancel it."""
    return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))


def _living_nodes() -> list[RayNode]:
    found = (
        RayNode(
            id=node["NodeID"],
            host=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            is_head="node:__internal_head__" in node["Resources"],
            cpus=node["Resources"].get("CPU", 0),
            gpus=int(node["Resources"].get("GPU", 0)),
            simulated=SIMULATED_LABEL in node["Labels"],
            simulated_number=int(node["Labels"][NUMBER_LABEL]) if NUMBER_LABEL in node["Labels"] else None,
        )
        for node in ray.nodes()
        if node["Alive"]
    )
    return sorted(found, key=lambda node: (not node.is_head, node.host, node.simulated_number or 0, node.address))


def _start(kind: type, name: str, args: tuple[object, ...], **options: Any) -> Any:
    return _remote(kind).options(name=name, lifetime="detached", num_cpus=0, **options).remote(*args)


@cache
def _remote(kind: type) -> Any:
    return ray.remote(kind)


def _require_listener(address: str) -> None:
    """Ray would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), 10).close()
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f'No Ray cluster answers at {address}: {error}. Give the HOST:PORT that "ray start --head" printed.'
        ) from None
