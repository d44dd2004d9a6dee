"""Decides whether a request is within what its owner may have."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial

from gpumuster_core import text
from gpumuster_core.errors import AuthError, ForbiddenError
from gpumuster_core.models import ADMIN, Node
from gpumuster_core.team import User
from gpumuster_service.scheduler.booking import Booking, Terms
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest


def require_allowed(terms: Terms, users: Mapping[str, User]) -> None:
    if terms.owner != ADMIN and terms.owner not in users:
        raise AuthError(f"The user {terms.owner!r} has been removed.")
    refusal = _too_urgent(terms, users)
    if refusal:
        raise ForbiddenError(refusal)


def _too_urgent(terms: Terms, users: Mapping[str, User]) -> str | None:
    highest = users[terms.owner].max_priority if terms.owner in users else None
    if highest is None or terms.priority <= highest:
        return None
    return (
        f"Asked for priority {terms.priority}, but the highest that {terms.owner!r} may have is {highest}. "
        "Ask for a lower one, or ask the administrator."
    )


def held_by_owner(served: Iterable[Booking]) -> Counter[str]:
    """In units."""
    held: Counter[str] = Counter()
    for booking in served:
        held[booking.terms.owner] += booking.units.total()
    return held


class Quotas:
    """The quotas during one pass through the queue.

    A request that waits claims its part of its owner's quota. Otherwise the owner's later, smaller ones could keep it
    waiting for ever.
    """

    def __init__(self, users: Mapping[str, User], nodes: Sequence[Node], served: Iterable[Booking]) -> None:
        self._limits = {user.name: user.max_gpus for user in users.values() if user.max_gpus is not None}
        self._users = users
        self._most_units = cache(partial(_most_units, nodes))
        self._held = held_by_owner(served if self._limits else ())
        self._claimed: Counter[str] = Counter()

    def applies_to(self, booking: Booking) -> bool:
        return booking.terms.owner in self._limits

    def refusal(self, booking: Booking) -> str | None:
        """If the request alone is over the quota, or above its owner's priority. Either may have been lowered."""
        owner, needed = booking.terms.owner, self._needs(booking)
        if not needed or needed <= round(self._limits[owner] * WHOLE):
            return _too_urgent(booking.terms, self._users)
        counted = f", which counts as {_gpus(needed)}" if booking.resources.share < WHOLE else ""
        return (
            f"Asked for {booking.resources}{counted}, but the quota of {owner!r} is "
            f"{text.count(self._limits[owner], 'GPU')}. Ask for less, or ask the administrator for more."
        )

    def excess(self, booking: Booking) -> str | None:
        """If it has to wait for its owner's other groups and requests: the numbers."""
        owner, needed = booking.terms.owner, self._needs(booking)
        held, claimed = self._held[owner], self._claimed[owner]
        if not needed or held + claimed + needed <= round(self._limits[owner] * WHOLE):
            return None
        earlier = f", and earlier requests wait for {_gpus(claimed)}" if claimed else ""
        quota = text.count(self._limits[owner], "GPU")
        return f"The quota of {owner!r} is {quota}. That user's groups hold {_gpus(held)}{earlier}."

    def note_started(self, booking: Booking) -> None:
        self._held[booking.terms.owner] += booking.units.total()

    def note_waiting(self, booking: Booking) -> None:
        self._claimed[booking.terms.owner] += self._needs(booking)

    def _needs(self, booking: Booking) -> int:
        return self._most_units(booking.resources) if self.applies_to(booking) else 0


def _most_units(nodes: Sequence[Node], resources: ResourceRequest) -> int:
    """Ranks that share by memory take the most of the smallest GPUs that they could get."""
    gpus = (gpu for node in nodes if node.alive for gpu in node.gpus if resources.accepts(gpu))
    share = max(map(resources.share_of, gpus), default=resources.share) if resources.memory else resources.share
    return resources.ranks * resources.width * share


def _gpus(units: int) -> str:
    return text.count(round(units / WHOLE, 3), "GPU")
