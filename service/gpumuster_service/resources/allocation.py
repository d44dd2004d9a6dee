"""What a group holds in Ray: the slots of its ranks, and any CPUs that it has booked."""

import asyncio
from collections.abc import Sequence

from gpumuster_core.errors import NotFoundError
from gpumuster_core.models import Rank
from gpumuster_service.ray_side.driver import Driver, Reservation
from gpumuster_service.resources.nodes import Machine
from gpumuster_service.resources.slots import Slot, Slots
from gpumuster_service.scheduler.placement import by_node


class Allocation:
    def __init__(self, slots: Slots, group: str, places: Sequence[Rank], machines: dict[int, Machine]) -> None:
        self.places = places
        self.machines = machines
        self.slots: dict[int, list[Slot]] = {}
        self.cpus: list[Reservation] = []
        self._pool = slots
        self._group = group

    async def take(self, cpus_per_rank: int | None) -> bool:
        """False if another Ray job turns out to have some of it."""
        try:
            async with asyncio.TaskGroup() as tasks:
                on_nodes = by_node(self.places).values()
                taken = [tasks.create_task(self._take_on(ranks, cpus_per_rank)) for ranks in on_nodes]
        except BaseException:
            self.give_back()  # Its group may be gone by now, and would not do it again.
            raise
        return all(task.result() for task in taken)

    async def adopt(self, slots: Sequence[Sequence[str]], cpus: Sequence[str], driver: Driver) -> None:
        """By the names that the reservations have in Ray."""
        self.cpus = list(filter(None, [await driver.find_reservation(name) for name in cpus]))
        for place, names in zip(self.places, slots, strict=True):
            machine = self.machines[place.node]
            pairs = zip(names, place.gpus or [None], strict=True)
            found = [await self._pool.adopt(machine, name, gpu, self._group) for name, gpu in pairs]
            if None in found:
                raise NotFoundError(f"The slot of rank {place.rank} has been removed from Ray.")
            self.slots[place.rank] = list(filter(None, found))

    def give_back(self) -> None:
        for machine in self.machines.values():
            self._pool.give_back(machine, self._group)
        while self.cpus:
            self.cpus.pop().remove()

    async def _take_on(self, ranks: list[Rank], cpus_per_rank: int | None) -> bool:
        machine = self.machines[ranks[0].node]
        if cpus_per_rank:
            cpus = await self._pool.book_cpus(machine, cpus_per_rank * len(ranks), self._group)
            if cpus is None:
                return False
            self.cpus.append(cpus)
        if not ranks[0].gpus:
            plain = self._pool.take_plain(machine, len(ranks), self._group)
            self.slots |= {rank.rank: [slot] for rank, slot in zip(ranks, plain, strict=True)}
            return True
        held = await self._pool.take_gpus(machine, {gpu for rank in ranks for gpu in rank.gpus}, self._group)
        if held:
            self.slots |= {rank.rank: [held[gpu] for gpu in rank.gpus] for rank in ranks}
        return bool(held)
