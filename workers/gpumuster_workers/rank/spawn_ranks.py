"""What the ranks of a spawn and its sequencer on rank 0 ask each other."""

from dataclasses import dataclass

from gpumuster_core.errors import Error
from gpumuster_core.link import fanout
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.protocol import Epoch
from gpumuster_core.objects.sequencer import LeaseUse
from gpumuster_core.wire.messages import Reply, Request
from gpumuster_workers.torch_compat import stores

ANSWER_SECONDS = 5


@dataclass(frozen=True)
class NoteRaised(Request[None]):
    """Tells the sequencer that a method has raised on some rank."""

    generation: int
    epoch: Epoch


@dataclass(frozen=True)
class NoteMissing(Request[None]):
    """Tells the sequencer that a rank has no instance, so that no call to all ranks can work any more."""

    generation: int
    rank: int


@dataclass(frozen=True)
class EndEpoch(Request[None]):
    """Tells the sequencer that the process group has failed."""

    generation: int
    epoch: Epoch


@dataclass(frozen=True)
class AbortEpoch(Request[None]):
    """From the sequencer to each rank. It may come before the epoch's first call, or after a later epoch has begun."""

    generation: int
    epoch: Epoch


@dataclass(frozen=True)
class CountCollectives(Request[dict[str, int]]):
    """How many collectives a rank has begun in the last call to all ranks, by backend."""

    generation: int
    epoch: Epoch


@dataclass(frozen=True)
class ReportLeaseUse(Request[LeaseUse]):
    """From the sequencer to each rank. With `revoke`, the rank takes no further call under this lease."""

    generation: int
    lease: int
    revoke: bool


class SpawnRanks:
    """The sequencer's way to the ranks of one spawn."""

    def __init__(self, link: Link, generation: int, address: str) -> None:
        self._link = link
        self._generation = generation
        self._address = address

    def open_store(self) -> tuple[object, int]:
        store, store_address = stores.open_store(self._address)
        return store, store_address.port

    def abort(self, epoch: Epoch) -> None:
        self._ask(AbortEpoch(self._generation, epoch))

    def are_in_step(self, epoch: Epoch) -> bool:
        """A rank that only sends can finish a collective that its peer never began. The next would get that data."""
        counts = self._ask(CountCollectives(self._generation, epoch))
        agreed: dict[str, int] = {}
        return counts is not None and all(
            agreed.setdefault(backend, count) == count for begun in counts for backend, count in begun.items()
        )

    def use_of(self, lease: int, *, revoke: bool) -> list[LeaseUse] | None:
        return self._ask(ReportLeaseUse(self._generation, lease, revoke))

    def _ask(self, request: Request[Reply]) -> list[Reply] | None:
        """Every rank is asked. None unless all answer."""
        outcomes = fanout.ask_each(self._link, dict.fromkeys(self._link.ranks, request), ANSWER_SECONDS)
        replies = [outcome for outcome in outcomes.values() if not isinstance(outcome, Error)]
        return replies if len(replies) == len(outcomes) else None
