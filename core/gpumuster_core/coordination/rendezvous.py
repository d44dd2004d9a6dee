"""Lets all ranks swap small values through the first node server, with no process group."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Any

from gpumuster_core import limits, text
from gpumuster_core.errors import Error, RankError
from gpumuster_core.link.pool import Link
from gpumuster_core.wire.messages import operation
from gpumuster_core.wire.server import Session


@dataclass
class _Round:
    values: dict[int, Any] = field(default_factory=dict)
    over: threading.Event = field(default_factory=threading.Event)
    deserter: int | None = None


class Rendezvous:
    """The node server's side."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._open: dict[str, _Round] = {}
        self._departed: set[int] = set()
        self._all_departed = threading.Event()
        self._lock = threading.Lock()

    @operation
    def attend(self, session: Session, rank: int) -> None:
        """The rank is there for as long as this connection is."""
        session.cleanup.callback(self._note_departure, rank)

    @operation
    def leave(self, session: Session, rank: int) -> None:
        """Returns when every rank has left or died."""
        self._note_departure(rank)
        self._all_departed.wait()

    def _note_departure(self, rank: int) -> None:
        """This rank will come to no further meeting, so nobody should wait for it."""
        with self._lock:
            self._departed.add(rank)
            if len(self._departed) == self._world_size:
                self._all_departed.set()

    @operation
    def meet(self, session: Session, key: str, rank: int, value: Any) -> list[Any]:
        with self._lock:
            round = self._open.setdefault(key, _Round())
            round.values[rank] = value
            if len(round.values) == self._world_size:
                self._open.pop(key).over.set()
        while not round.over.wait(0.2):
            with self._lock:
                absent = {rank} if session.client_has_gone() else self._departed - round.values.keys()
                if absent and not round.over.is_set():
                    round.deserter = min(absent)
                    self._open.pop(key).over.set()
        if round.deserter is not None:
            raise RankError(f"Rank {round.deserter} left while the others were waiting for it.", round.deserter)
        return [round.values[rank] for rank in range(self._world_size)]


class Participant:
    """A rank's side. All ranks must hold the same meetings of a series in the same order."""

    def __init__(self, link: Link, rank: int, series: str) -> None:
        self.link = link
        self.rank = rank
        self._keys = (f"{series}/{number}" for number in itertools.count())

    def swap(self, value: object) -> list[Any]:
        """Every rank's value, by rank. If any rank passes an `Error`, all raise it."""
        sent = {"error": value.to_problem()} if isinstance(value, Error) else {"value": value}
        first = self.link.nodes[0]
        got = self.link.ask(first, "meet", limits.SLOW_SECONDS, key=next(self._keys), rank=self.rank, value=sent)
        if failed := [rank for rank, item in enumerate(got) if "error" in item]:
            problem = got[failed[0]]["error"]
            raise Error.from_problem({**problem, "detail": f"{problem['detail']} ({text.numbered('rank', failed)})"})
        return [item["value"] for item in got]
