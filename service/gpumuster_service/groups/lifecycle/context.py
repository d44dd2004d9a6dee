"""What the parts of the lifecycle share: the time, the instructions so far, and what each group is waiting for."""

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from gpumuster_core import text
from gpumuster_core.errors import RankError, UnavailableError
from gpumuster_core.models import Rank
from gpumuster_service.groups.lifecycle.instructions import Begin, Instruction, Step
from gpumuster_service.groups.lifecycle.root_cause import root_cause
from gpumuster_service.scheduler.ledger import Ledger
from gpumuster_workers.jobs import Failure, Outcome

HOW_TO_WAIT_LONGER = "GPUMUSTER_SILENCE_TIMEOUT sets that time."


@dataclass(frozen=True)
class Timeouts:
    """The settings `start_timeout`, `grace`, `silence_timeout` and `preempt_grace`."""

    start: float
    grace: float
    silence: float
    preempt_grace: float = 30


@dataclass
class Context:
    timeouts: Timeouts
    ledger: Ledger = field(default_factory=Ledger)
    silent_nodes: Set[int] = frozenset()
    is_stopping: bool = False
    now: float = 0
    instructions: list[Instruction] = field(default_factory=list)

    def emit(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)


@dataclass
class Wait:
    """The one thing that a group is waiting for. Only `clear` leaves it without a deadline."""

    context: Context
    group: str
    number: int = 0
    deadline: float = math.inf
    _step: Step | None = None

    def begin(self, step: Step | None, seconds: float) -> None:
        """Wait for a step, or with None for the ranks."""
        self.number += 1
        self.deadline = self.context.now + seconds
        if step or self._step:
            self.context.emit(Begin(self.group, self.number, step))
        self._step = step

    def clear(self) -> None:
        self.begin(None, math.inf)


@dataclass
class Health:
    """Which of a group's ranks and nodes have failed. `stopped` says since when."""

    context: Context
    places: tuple[Rank, ...] = ()
    dead: dict[int, Outcome] = field(default_factory=dict)
    stopped: dict[int, float] = field(default_factory=dict)
    lost_nodes: set[int] = field(default_factory=set)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(range(len(self.places)))

    @property
    def nodes(self) -> set[int]:
        return {place.node for place in self.places}

    @property
    def silent_nodes(self) -> set[int]:
        return self.nodes & self.context.silent_nodes - self.lost_nodes if self.context.silent_nodes else set()

    def note_death(self, rank: int, what: str, exit_code: int | None = None) -> None:
        """The first cause that is known stays."""
        self.dead.setdefault(rank, Outcome(failure=Failure(what.rstrip(".") + ".", died=True), exit_code=exit_code))
        self.stopped.pop(rank, None)

    def death_error(self) -> RankError | None:
        return root_cause(self.places, self.dead, {})

    def stop_deadline(self, awaited: Iterable[int]) -> float:
        """When one of these ranks will have been stopped for too long."""
        since = (self.stopped[rank] for rank in awaited if rank in self.stopped) if self.stopped else ()
        return min(since, default=math.inf) + self.context.timeouts.silence

    def stop_error(self, awaited: Iterable[int]) -> RankError:
        ranks = sorted(self.stopped.keys() & set(awaited), key=self.stopped.__getitem__)
        first = self.places[ranks[0]]
        return RankError(
            f"Rank {first.rank} on {first.host} has been stopped by a signal for {self.context.timeouts.silence:g} s. "
            f"{HOW_TO_WAIT_LONGER} Continue its process, or replace it with group.restart({sorted(ranks)}).",
            first.rank,
            first.host,
            sorted(ranks),
        )

    def name_nodes(self, nodes: Set[int]) -> str:
        hosts = {place.node: place.host for place in self.places}
        return text.some(f"node {node} ({hosts[node]})" for node in sorted(nodes))

    def silence_error(self, nodes: Set[int]) -> UnavailableError:
        return UnavailableError(
            f"The server of {self.name_nodes(nodes)} has not answered for {self.context.timeouts.silence:g} s, and may "
            f"be stopped. {HOW_TO_WAIT_LONGER}"
        )
