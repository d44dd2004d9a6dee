"""Slots: the GPUs that we hold in Ray, each with an actor that waits for the next group."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from gpumuster_core.errors import UnavailableError
from gpumuster_service.ray_side.driver import Actor, Driver, Reservation
from gpumuster_service.resources.nodes import Machine, Nodes
from gpumuster_service.scheduler.occupancy import Foreign
from gpumuster_workers.rank.actor import GpuActor

_RESERVE_SECONDS = 5  # It takes about 10 ms if the node has room.
_KNOWN_SECONDS = 30  # Other jobs can swap GPUs without changing their count, so what was found out is tried again.


@dataclass(eq=False)
class Slot:
    """One GPU, or room for a CPU-only rank. It goes back to Ray at `expires`, unless a group uses it."""

    machine: Machine
    reservation: Reservation
    gpu: int | None = None
    spare: Actor | None = None
    users: set[str] = field(default_factory=set)
    expires: float = 0

    def take_actor(self) -> Actor:
        actor, self.spare = self.spare or self.new_actor(), None
        return actor

    def new_actor(self) -> Actor:
        return self.reservation.start_actor(GpuActor, f"{self.reservation.name} actor {secrets.token_hex(3)}")


class Slots:
    def __init__(self, driver: Driver, nodes: Nodes, keep_warm: float) -> None:
        self.keep_warm = keep_warm
        self._driver = driver
        self._nodes = nodes
        self._slots: defaultdict[Machine, list[Slot]] = defaultdict(list)
        self._foreign: dict[int, Foreign] = {}
        self._known_until: dict[int, float] = {}
        self._locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def gpus(self) -> set[int]:
        return {slot.gpu for slots in self._slots.values() for slot in slots if slot.gpu is not None}

    @property
    def foreign(self) -> dict[int, Foreign]:
        return {node: use for node, use in self._foreign.items() if use.gpus or use.cpus or use.known}

    def holds_any(self, machine: Machine) -> bool:
        return bool(self._slots.get(machine))

    async def survey(self) -> None:
        """Find out how much other Ray jobs hold."""
        machines = list(self._nodes.living.values())
        use = await self._driver.foreign_use([machine.ray for machine in machines])
        surveyed = {}
        for machine in machines:
            gpus, cpus = use.get(machine.ray.id, (0, 0))
            before = self._foreign.get(machine.id, Foreign())
            holds = math.ceil(gpus) >= before.gpus and time.monotonic() < self._known_until.get(machine.id, 0)
            surveyed[machine.id] = Foreign(math.ceil(gpus), cpus, before.known if holds else frozenset())
        self._foreign = surveyed

    async def take_gpus(self, machine: Machine, gpus: Set[int], user: str) -> dict[int, Slot] | None:
        """Slots for exactly these GPUs, or None if another job has one of them."""
        async with self._locks[machine.id]:
            # Ray hands out the lowest free GPU and lets nobody choose. So take as many as should reach the wanted
            # ones, and if that was too few, all the rest. Those that get no user go back at the next `sweep`.
            for takes_all in (False, True):
                missing = gpus - self._on(machine).keys()
                if missing:
                    await self.survey()
                    await self._reserve_gpus(machine, None if takes_all else max(missing), len(missing))
            held = self._on(machine)
            missing = gpus - held.keys()
            if missing:
                before = self._foreign.get(machine.id, Foreign())
                self._foreign[machine.id] = Foreign(before.gpus, before.cpus, before.known | missing)
                self._known_until[machine.id] = time.monotonic() + _KNOWN_SECONDS
                return None
            for gpu in gpus:
                held[gpu].users.add(user)
            return {gpu: held[gpu] for gpu in gpus}

    def take_plain(self, machine: Machine, count: int, user: str) -> list[Slot]:
        """Slots without a GPU."""
        idle = [slot for slot in self._slots[machine] if not slot.reservation.gpus and not slot.users]
        taken = idle[:count] + [self._add(machine, gpus=0) for _ in range(count - len(idle))]
        for slot in taken:
            slot.users.add(user)
        return taken

    async def book_cpus(self, machine: Machine, cpus: float, name: str) -> Reservation | None:
        """Keep CPUs from other Ray jobs. None if those have them already."""
        reservation = self._driver.reserve(
            f"{name} CPUs on {machine.report.host} {secrets.token_hex(4)}", machine.ray, 0, cpus
        )
        granted = False
        try:
            granted = await reservation.granted(_RESERVE_SECONDS)
        finally:
            if not granted:
                reservation.remove()
        return reservation if granted else None

    async def adopt(self, machine: Machine, name: str, gpu: int | None, user: str) -> Slot | None:
        """Take over a slot that a group had before the service was started again."""
        slot = next((slot for slot in self._slots[machine] if slot.reservation.name == name), None)
        if slot is None:
            reservation = await self._driver.find_reservation(name)
            if reservation is None:
                return None
            slot = Slot(machine, reservation, gpu)
            self._slots[machine].append(slot)
        slot.users.add(user)
        return slot

    def give_back(self, machine: Machine, user: str) -> None:
        """The group's actors have ended. Fresh ones take their places."""
        for slot in self._slots.get(machine, ()):
            if user in slot.users:
                slot.users.remove(user)
                slot.expires = time.monotonic() + self.keep_warm
                if self.keep_warm and self._nodes.living.get(slot.machine.id) is slot.machine:
                    slot.spare = slot.spare or slot.new_actor()
                    slot.spare.send("warm")

    def sweep(self, booked: Set[int]) -> None:
        """Return the slots that have been idle for long enough, apart from GPUs that a starting group will take."""
        now = time.monotonic()
        for machine, slots in list(self._slots.items()):
            if self._nodes.living.get(machine.id) is not machine:
                self._remove(slots)
                del self._slots[machine]
            elif not self._locks[machine.id].locked():
                self._remove(slot for slot in slots if not (slot.users or slot.gpu in booked or now < slot.expires))

    def _on(self, machine: Machine) -> dict[int, Slot]:
        return {slot.gpu: slot for slot in self._slots[machine] if slot.gpu is not None}

    async def _reserve_gpus(self, machine: Machine, highest: int | None, least: int) -> None:
        """As many as should reach the GPU `highest`, and no fewer than `least`. With None, all that are free."""
        foreign = self._foreign.get(machine.id, Foreign())
        ours = sum(slot.reservation.gpus for slot in self._slots[machine])
        count = int(machine.ray.gpus - ours - foreign.gpus)
        if highest is not None:
            lower = {gpu for gpu in machine.gpu_ids.values() if gpu <= highest} - self._on(machine).keys()
            count = min(count, max(least, len(lower) - foreign.gpus))
        fresh = [self._add(machine, gpus=1) for _ in range(count)]
        try:
            await asyncio.gather(*map(self._identify, fresh))
        except BaseException:
            self._remove(fresh)
            raise

    async def _identify(self, slot: Slot) -> None:
        if not await slot.reservation.granted(_RESERVE_SECONDS):
            self._remove([slot])
            return
        slot.spare = slot.new_actor()
        ray_ids: Sequence[str] = await slot.spare.call("gpu_ids")
        if len(ray_ids) != 1:
            raise UnavailableError(f"Ray gave a slot on {slot.machine.report.host} the GPUs {ray_ids}.")
        slot.gpu = slot.machine.gpu_ids.get(ray_ids[0])

    def _add(self, machine: Machine, gpus: int) -> Slot:
        name = f"{'GPU' if gpus else 'CPU'} slot on {machine.report.host} {secrets.token_hex(4)}"
        slot = Slot(machine, self._driver.reserve(name, machine.ray, gpus))
        self._slots[machine].append(slot)
        return slot

    def _remove(self, slots: Iterable[Slot]) -> None:
        for slot in list(slots):
            if slot in self._slots[slot.machine]:
                self._slots[slot.machine].remove(slot)
                slot.reservation.remove()  # Its actors end with it.
