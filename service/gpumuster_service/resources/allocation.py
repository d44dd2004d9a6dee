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
        async with asyncio.TaskGroup() as tasks:
            taken = [tasks.create_task(self._take_on(ranks, cpus_per_rank)) for ranks in by_node(self.places).values()]
        return all(task.result() for task in taken)

    def adopt(self, slots: Sequence[Sequence[str]], cpus: Sequence[str], driver: Driver) -> None:
        self.cpus = [reservation for name in cpus if (reservation := driver.find(name))]
        for place, names in zip(self.places, slots, strict=True):
            machine = self.machines[place.node]
            pairs = zip(names, place.gpus or [None], strict=True)
            found = [self._pool.adopt(machine, name, gpu, self._group) for name, gpu in pairs]
            if None in found:
                raise NotFoundError(f"The slot of rank {place.rank} has been removed from Ray.")
            self.slots[place.rank] = list(filter(None, found))

    def give_back(self) -> None:
        self._pool.give_back(self._group)
        while self.cpus:
            self.cpus.pop().remove()

    async def _take_on(self, ranks: list[Rank], cpus_per_rank: int | None) -> bool:
        machine = self.machines[ranks[0].node]
        if cpus_per_rank:
            if not (cpus := await self._pool.book_cpus(machine, cpus_per_rank * len(ranks), self._group)):
                return False
            self.cpus.append(cpus)
        if not ranks[0].gpus:
            plain = self._pool.take_plain(machine, len(ranks), self._group)
            self.slots |= {rank.rank: [slot] for rank, slot in zip(ranks, plain, strict=True)}
        elif held := await self._pool.take_gpus(machine, {gpu for rank in ranks for gpu in rank.gpus}, self._group):
            self.slots |= {rank.rank: [held[gpu] for gpu in rank.gpus] for rank in ranks}
        return ranks[0].rank in self.slots
