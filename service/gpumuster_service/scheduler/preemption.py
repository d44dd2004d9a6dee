"""Chooses the groups that have to go so that a request fits: the fewest, then the least important and the smallest."""

from collections.abc import Collection, Sequence
from itertools import combinations
from math import comb

from gpumuster_service.scheduler.booking import Booking
from gpumuster_service.scheduler.occupancy import Occupancy
from gpumuster_service.scheduler.placement import cpus_booked, room_on
from gpumuster_service.scheduler.request import ResourceRequest

# The search for the very fewest takes exponential time. Beyond this many ranks tried, it is enough that none of the
# chosen groups could be spared.
_SEARCH_RANKS = 20_000


def choose_victims(
    resources: ResourceRequest, occupancy: Occupancy, candidates: Collection[Booking]
) -> list[Booking] | None:
    """None if even all `candidates` would not make room. `occupancy` has them all, and is left as it was."""
    trial = _Trial(resources, occupancy)
    useful = [booking for booking in candidates if trial.could_use(booking)]
    if trial.fits_without([]):
        return []
    if not trial.fits_without(useful):
        return None
    best = _indispensable(trial, useful)
    ranks_each = sum(booking.resources.ranks for booking in useful) / len(useful)
    budget: float = _SEARCH_RANKS
    for size in range(1, len(best) + 1):
        choices = min(comb(len(useful), size), _SEARCH_RANKS + 1)
        budget -= choices * size * ranks_each  # The ranks that trying every choice of this size takes out.
        if budget < 0:
            break
        found = next(filter(trial.fits_without, sorted(combinations(useful, size), key=_harm)), None)
        if found:
            return list(found)
    return best


def _harm(victims: Sequence[Booking]) -> tuple[float, ...]:
    """Of equals, those that started last go, since they have the least work to lose."""
    priorities = [victim.terms.priority for victim in victims]
    return max(priorities), sum(priorities), sum(v.gpus for v in victims), -sum(v.seated for v in victims)


def _indispensable(trial: "_Trial", victims: list[Booking]) -> list[Booking]:
    """Begin with all gone, and let each stay that can: first the important, and of those the small and the old."""
    trial.remove(victims)
    needed = []
    for victim in sorted(victims, key=lambda booking: (-booking.terms.priority, booking.gpus, booking.seated)):
        trial.restore([victim])
        if not trial.fits:
            trial.remove([victim])
            needed.append(victim)
    trial.restore(needed)
    return needed


class _Trial:
    """Whether a request fits while groups are taken out and put back. Only their nodes are looked at again."""

    def __init__(self, resources: ResourceRequest, occupancy: Occupancy) -> None:
        self._resources = resources
        self._occupancy = occupancy
        self._nodes = {node.id: node for node in occupancy.nodes if node.alive}
        self._usable = {gpu.id for node in self._nodes.values() for gpu in node.gpus if resources.accepts(gpu)}
        self._room = {id: room_on(resources, node, occupancy.usage) for id, node in self._nodes.items()}
        self._total = sum(self._room.values())

    @property
    def fits(self) -> bool:
        return self._total >= self._resources.ranks

    def could_use(self, booking: Booking) -> bool:
        has_cpus = cpus_booked(self._resources) and cpus_booked(booking.resources)
        return bool(has_cpus or not self._usable.isdisjoint(booking.units))

    def remove(self, bookings: Sequence[Booking]) -> None:
        self._occupancy.remove(bookings)
        self._recount(bookings)

    def restore(self, bookings: Sequence[Booking]) -> None:
        self._occupancy.add(bookings)
        self._recount(bookings)

    def _recount(self, bookings: Sequence[Booking]) -> None:
        for id in {rank.node for booking in bookings for rank in booking.ranks or () if rank.node in self._nodes}:
            room = room_on(self._resources, self._nodes[id], self._occupancy.usage)
            self._total += room - self._room[id]
            self._room[id] = room

    def fits_without(self, bookings: Sequence[Booking]) -> bool:
        self.remove(bookings)
        fits = self.fits
        self.restore(bookings)
        return fits
