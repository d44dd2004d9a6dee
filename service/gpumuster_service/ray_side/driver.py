"""The service's connection to Ray: detached actors and placement groups, behind an interface without Ray's types."""

import asyncio
import logging
import socket
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.models import SIMULATED_LABEL
from gpumuster_service.launch import NUMBER_LABEL

_SLIVER = 0.01  # Of a slot's GPU. An actor that asked for all of it would leave no room for others.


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
    def __init__(self, name: str, handle: Any) -> None:
        self.name = name
        self._handle = handle

    @property
    def id(self) -> str:
        return str(self._handle._actor_id.hex())

    @classmethod
    def on_node(cls, kind: type, name: str, node: RayNode, *args: object) -> "Actor":
        return cls._start(kind, name, args, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False))

    @classmethod
    def in_reservation(cls, kind: type, name: str, reservation: "Reservation") -> "Actor":
        strategy = PlacementGroupSchedulingStrategy(reservation.placement_group, 0)
        return cls._start(kind, name, (), num_gpus=_SLIVER if reservation.gpus else 0, scheduling_strategy=strategy)

    @classmethod
    def _start(cls, kind: type, name: str, args: tuple[object, ...], **options: Any) -> "Actor":
        return cls(name, _remote(kind).options(name=name, lifetime="detached", num_cpus=0, **options).remote(*args))

    @classmethod
    def find(cls, name: str) -> "Actor":
        """An actor from before the service was started again. Calls fail if there is none."""
        with suppress(ValueError):
            return cls(name, ray.get_actor(name))
        return cls(name, None)

    def send(self, method: str, *args: object, title: str | None = None) -> Any:
        """Start a call without waiting for it. `title` names it in Ray's dashboard."""
        if self._handle is None:
            raise ActorLostError(f"The actor {self.name!r} has ended.")
        remote = getattr(self._handle, method)
        return (remote.options(name=title) if title else remote).remote(*args)

    async def call(self, method: str, *args: object, title: str | None = None) -> Any:
        try:
            return await self.send(method, *args, title=title)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            raise cause if isinstance(cause, Error) else Error(f"{type(cause).__name__}: {cause}") from None
        except ray.exceptions.RayError as error:
            raise ActorLostError(str(error).strip()) from None

    def kill(self) -> None:
        if self._handle is not None:
            ray.kill(self._handle)


@dataclass(frozen=True)
class Reservation:
    """A placement group of one bundle, on a chosen node."""

    name: str
    placement_group: PlacementGroup
    gpus: float = 0
    cpus: float = 0

    async def granted(self, seconds: int) -> bool:
        with suppress(ray.exceptions.RayError):
            return bool(await asyncio.to_thread(self.placement_group.wait, seconds))
        return False

    def remove(self) -> None:
        ray.util.remove_placement_group(self.placement_group)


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
        self._prefix = f"{namespace} "
        self._reservations: dict[str, Reservation] = {}
        self._seen: set[str] = set()

    def nodes(self) -> list[RayNode]:
        """The living ones, head first."""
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

    def reserve(self, name: str, node: RayNode, gpus: int = 0, cpus: float = 0) -> Reservation:
        bundle = {kind: float(amount) for kind, amount in (("GPU", gpus), ("CPU", cpus)) if amount}
        placement_group = ray.util.placement_group(
            [bundle or {"memory": 1 << 20}],  # A bundle must hold something.
            name=self._prefix + name,
            lifetime="detached",
            bundle_label_selector=[{"ray.io/node-id": node.id}],
        )
        return self._note(Reservation(name, placement_group, gpus, cpus))

    def find(self, name: str) -> Reservation | None:
        with suppress(ValueError):
            placement_group = ray.util.get_placement_group(self._prefix + name)
            bundle = placement_group.bundle_specs[0]
            return self._note(Reservation(name, placement_group, bundle.get("GPU", 0), bundle.get("CPU", 0)))
        return None

    def remove_all_but(self, kept: Set[str]) -> None:
        """Remove our actors and reservations, apart from those with these names."""
        for name in ray.util.list_named_actors():
            if name not in kept:
                Actor.find(name).kill()
        for about in ray.util.placement_group_table().values():
            name = about["name"].removeprefix(self._prefix)
            ours = name != about["name"] and about["state"] != "REMOVED"
            if ours and name not in kept and (reservation := self.find(name)):
                reservation.remove()

    def foreign_use(self, nodes: list[RayNode]) -> dict[str, tuple[float, float]]:
        """The GPUs and CPUs that other jobs hold, by node.

        Ray's view lags, so our own share is worked out from the reservations that show in that same view.
        """
        views: Mapping[str, Mapping[str, float]] = ray._private.state.available_resources_per_node()
        use, seen = {}, set()
        for node in nodes:
            if (view := views.get(node.id)) is not None:
                shown = {key.removeprefix("bundle_group_") for key in view} & self._reservations.keys()
                ours = [self._reservations[key] for key in shown]
                seen |= shown
                gpus = node.gpus - view.get("GPU", 0) - sum(reservation.gpus for reservation in ours)
                cpus = node.cpus - view.get("CPU", 0) - sum(reservation.cpus for reservation in ours)
                use[node.id] = max(0, round(gpus, 3)), max(0, round(cpus, 3))
        for key in self._seen - seen:
            self._reservations.pop(key, None)
        self._seen = seen
        return use

    def _note(self, reservation: Reservation) -> Reservation:
        self._reservations[reservation.placement_group.id.hex()] = reservation
        return reservation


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
