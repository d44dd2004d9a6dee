"""Lets all ranks swap small values through the first node server, with no process group."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpumuster_core import limits, text
from gpumuster_core.errors import Error, Problem, RankError
from gpumuster_core.link.connection import deadline_in
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session

checks: list[Callable[[], None]] = []
"""Called before this process joins a round. One raises if it knows that some ranks will never come."""


@dataclass(frozen=True)
class Attend(Request[None]):
    """The rank counts as present for as long as this connection is open."""

    rank: int


@dataclass(frozen=True)
class Leave(Request[None]):
    """Is answered when every rank has left or died."""

    is_long = True
    rank: int


@dataclass(frozen=True)
class Offer:
    """What one rank brings to a round: a value in JSON, or the problem details of its error."""

    value: Any = None
    problem: Problem | None = None


@dataclass(frozen=True)
class Swap(Request[list[Offer]]):
    """Is answered with every rank's offer, once all have made one under this key."""

    is_long = True
    key: str
    rank: int
    offer: Offer


@dataclass
class _Round:
    offers: dict[int, Offer] = field(default_factory=dict)
    over: threading.Event = field(default_factory=threading.Event)
    absentee: int | None = None


class Rendezvous:
    """The node server's side."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._open: dict[str, _Round] = {}
        self._departed: set[int] = set()
        self._all_departed = threading.Event()
        self._lock = threading.Lock()

    @answers
    def attend(self, session: Session, request: Attend) -> None:
        session.cleanup.callback(self._note_departure, request.rank)

    @answers
    def leave(self, session: Session, request: Leave) -> None:
        self._note_departure(request.rank)
        self._all_departed.wait()

    def _note_departure(self, rank: int) -> None:
        """This rank will come to no further round, so nobody should wait for it."""
        with self._lock:
            self._departed.add(rank)
            if len(self._departed) == self._world_size:
                self._all_departed.set()

    @answers
    def swap(self, session: Session, request: Swap) -> list[Offer]:
        key, rank = request.key, request.rank
        with self._lock:
            round = self._open.setdefault(key, _Round())
            round.offers[rank] = request.offer
            if len(round.offers) == self._world_size:
                self._open.pop(key).over.set()
        while not round.over.wait(0.2):
            with self._lock:
                absent = {rank} if session.client_has_gone() else self._departed - round.offers.keys()
                if absent and not round.over.is_set():
                    round.absentee = min(absent)
                    self._open.pop(key).over.set()
        if round.absentee is not None:
            raise RankError(f"Rank {round.absentee} left while the others were waiting for it.", round.absentee)
        return [round.offers[rank] for rank in range(self._world_size)]


class Participant:
    """A rank's side. All ranks must take part in the same rounds of a series in the same order."""

    def __init__(self, link: Link, rank: int, series: str) -> None:
        self.link = link
        self.rank = rank
        self._keys = (f"{series}/{number}" for number in itertools.count())

    def swap(self, value: object, timeout: float | None = limits.SLOW_SECONDS) -> list[Any]:
        """Every rank's value, by rank. If any rank passes an `Error`, all raise it."""
        for check in list(checks):
            check()
        link = self.link
        offer = Offer(problem=value.to_problem()) if isinstance(value, Error) else Offer(value)
        request = Swap(next(self._keys), self.rank, offer)
        # The other ranks may be busy with the user's code for as long as torch would wait for them, but not stopped.
        offers = Exchange(link, deadline_in(timeout)).ask(link.nodes[0], request, watched=link.ranks)
        problems = {rank: offer.problem for rank, offer in enumerate(offers) if offer.problem}
        if problems:
            first = problems[min(problems)]
            raise Error.from_problem(
                {**first, "detail": f"{first['detail']} ({text.numbered('rank', list(problems))})"}
            )
        return [offer.value for offer in offers]
