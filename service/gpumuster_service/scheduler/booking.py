"""One request in the scheduler's books: who has made it, on which terms, and what it holds."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpumuster_core.models import ADMIN, Node, Rank
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest


@dataclass(frozen=True)
class Terms:
    """A group with a `job` ends when the run of that id does."""

    owner: str = ADMIN
    priority: int = 0
    preemptible: bool = False
    idle_timeout: float | None = None
    job: str | None = None


PLAIN_TERMS = Terms()


@dataclass(eq=False)
class Booking:
    """A request, which has `ranks` once it is served. `units` is what those take of each GPU, by its id.

    Its lease ends `ttl` seconds after it was last renewed, but not while any client is `waiting` for an answer.
    """

    id: str
    name: str
    resources: ResourceRequest
    wait: float
    ttl: float | None
    terms: Terms
    asked: float
    renewed: float
    ranks: tuple[Rank, ...] | None = None
    units: Counter[int] = field(default_factory=Counter)
    seated: float = 0  # When it got its ranks.
    waiting: int = 0
    is_preempted: bool = False
    is_leaving: bool = False  # It has been preempted, or is being released.
    promise: "Booking | None" = None  # In the queue: a copy with the ranks that it gets when leaving groups have gone.
    is_parked: bool = False  # In the queue, it needs nodes that are drained or have yet to come, and holds nobody up.
    over_quota: str | None = None  # In the queue, it waits for its owner's quota. This has the numbers.

    @property
    def gpus(self) -> float:
        return self.units.total() / WHOLE

    @property
    def lease_end(self) -> float:
        return math.inf if self.ttl is None or self.waiting else self.renewed + self.ttl

    @property
    def wait_end(self) -> float:
        """A request that has preempted others waits for their GPUs in any case."""
        return math.inf if self.ranks or self.promise else self.asked + self.wait

    @property
    def deadline(self) -> float:
        return min(self.lease_end, self.wait_end)

    @property
    def holds_back(self) -> bool:
        """Whether, in the queue, it keeps what it could use from the requests behind it."""
        return not (self.is_parked or self.over_quota or self.promise)

    def copy_on(self, ranks: tuple[Rank, ...], nodes: Sequence[Node]) -> "Booking":
        copy = replace(self, promise=None)
        copy.seat(ranks, nodes)
        return copy

    def seat(self, ranks: tuple[Rank, ...] | None, nodes: Sequence[Node]) -> None:
        """With None, it goes back to the queue."""
        self.ranks, self.units = ranks, Counter()
        used = {rank.node for rank in ranks or ()}
        shares = {gpu.id: self.resources.share_of(gpu) for node in nodes if node.id in used for gpu in node.gpus}
        for rank in ranks or ():
            self.units.update({gpu: shares.get(gpu, self.resources.share) for gpu in rank.gpus})
