"""The one cursor and the one length of a replay buffer, which its first node keeps.

Slots are reserved, then written, then committed. Commits count in the order of the reservations, so every slot below
the length has an item. No slot is in two reservations at once, so an older item never lands on a newer one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpumuster_core.coordination.names import new_generation
from gpumuster_core.errors import BadIndexError, NotFoundError, StateError, UnavailableError
from gpumuster_core.replay.layout import Description
from gpumuster_core.replay.priorities import Priorities
from gpumuster_core.serialization.arrays import Array


class Counts(NamedTuple):
    length: int = 0
    cursor: int = 0
    write_count: int = 0


class Reserved(NamedTuple):
    """Those of the first item. The others follow it, and slots begin again at 0 after the last."""

    slot: int
    generation: int


@dataclass
class _Reservation:
    first: Reserved
    count: int
    writer: str
    is_written: bool = False
    priorities: Array | None = None


class Ring:
    """`show` makes new counts known to readers. No method waits for longer than `patience` seconds."""

    def __init__(self, description: Description, show: Callable[[Counts], None], patience: float) -> None:
        self._capacity = capacity = description.capacity
        self._priorities = Priorities(capacity, description.prioritization) if description.prioritization else None
        self._counts = Counts()
        self._show = show
        self._patience = patience
        self._pending: dict[int, _Reservation] = {}  # By their ids, oldest first.
        self._reserved = 0  # Slots.
        self._next_generation = new_generation()  # So that marks from another buffer match no item of this one.
        self._is_closed = False
        self._turn = threading.Lock()  # Whoever waits for room holds it, so small writes cannot starve a large one.
        self._changed = threading.Condition()

    def reserve(self, id: int, count: int, writer: str) -> Reserved:
        """Asking again with the same id gives the same slots."""
        with self._changed:
            if id in self._pending:
                return self._pending[id].first
        with self._having_room_for(count), self._changed:
            first = Reserved((self._counts.cursor + self._reserved) % self._capacity, self._new_generations(count))
            self._pending[id] = _Reservation(first, count, writer)
            self._reserved += count
            return first

    def commit(self, id: int, priorities: Array | None) -> None:
        """Returns once the items are counted, which waits for earlier reservations. It may be repeated."""
        with self._changed:
            if id in self._pending:
                self._pending[id].is_written, self._pending[id].priorities = True, priorities
                self._count_written()
            self._wait(lambda: id not in self._pending, self._patience)

    def draw(self, uniforms: Array) -> tuple[Array, Array] | None:
        """As `SumTree.draw`. None if the buffer is empty."""
        with self._changed:
            return self._prioritized().draw(uniforms) if self._counts.length else None

    def set_priorities(self, slots: Array, generations: Array | None, values: Array | None) -> None:
        """With `generations`, slots that no longer have those items are left out."""
        with self._changed:
            priorities, length = self._prioritized(), self._counts.length
            require_below(slots, length if generations is None else self._capacity)
            if generations is not None:
                is_current = (slots < length) & (priorities.generations.take(slots) == generations)
                slots, values = slots[is_current], None if values is None else values[is_current]
            priorities.set(slots, values, length)

    def read_priorities(self, start: int, stop: int) -> tuple[Array, Array]:
        """With the generations that they belong to."""
        with self._changed:
            priorities = self._prioritized()
            return priorities.values[start:stop].copy(), priorities.generations[start:stop].copy()

    def weighting(self, new_alpha: float | None) -> tuple[float, float]:
        """Alpha, and the highest priority so far."""
        with self._changed:
            priorities = self._prioritized()
            if new_alpha is not None and new_alpha != priorities.alpha:
                priorities.alpha = new_alpha
                priorities.reweigh(self._counts.length, self._counts.length)
            return priorities.alpha, priorities.most

    @contextmanager
    def alone(self) -> Iterator[Counts]:
        """No slot is reserved while this lasts: room for the whole capacity is there only when none is."""
        with self._having_room_for(self._capacity):
            yield self._counts

    def replace(self, slots: Array, priorities: Array | None) -> Array:
        """Inside `alone`: the generations for new items in these slots. Without `priorities` they keep the old ones."""
        with self._changed:
            generations = self._new_generations(len(slots)) + np.arange(len(slots))
            if self._priorities:
                self._priorities.generations[slots] = generations
                if priorities is not None:
                    self._priorities.set(slots, priorities, self._counts.length)
            return generations

    def restart(self, counts: Counts, max_priority: float) -> None:
        """Inside `alone`. All slots below the new length must have items."""
        with self._changed:
            if self._priorities:
                self._priorities.most = max_priority
                self._priorities.reweigh(max(counts.length, self._counts.length), counts.length)
            self._counts = counts
            self._show(counts)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _count_written(self) -> None:
        while self._pending:
            id, oldest = next(iter(self._pending.items()))
            if not oldest.is_written:
                break
            length, cursor, write_count = self._counts
            length = min(length + oldest.count, self._capacity)
            if self._priorities:
                slots = (cursor + np.arange(oldest.count)) % self._capacity
                self._priorities.generations[slots] = oldest.first.generation + np.arange(oldest.count)
                self._priorities.set(slots, oldest.priorities, length)
            self._counts = Counts(length, (cursor + oldest.count) % self._capacity, write_count + oldest.count)
            self._reserved -= oldest.count
            del self._pending[id]
            self._show(self._counts)
            self._changed.notify_all()

    @contextmanager
    def _having_room_for(self, count: int) -> Iterator[None]:
        deadline = time.monotonic() + self._patience
        if not self._turn.acquire(timeout=self._patience):
            raise self._held_up()
        try:
            with self._changed:
                self._wait(lambda: self._reserved + count <= self._capacity, deadline - time.monotonic())
            yield
        finally:
            self._turn.release()

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> None:
        if not self._changed.wait_for(lambda: self._is_closed or is_over(), seconds):
            raise self._held_up()
        if self._is_closed:
            raise dropped()

    def _held_up(self) -> UnavailableError:
        with self._changed:
            writer = next((reservation.writer for reservation in self._pending.values()), "the first node")
        return UnavailableError(
            f"An earlier write to the replay buffer, by {writer}, has not ended within {self._patience:g} s. "
            "A node seems to be stopped or cut off. That time is half of GPUMUSTER_SILENCE_TIMEOUT."
        )

    def _new_generations(self, count: int) -> int:
        self._next_generation += count
        return self._next_generation - count

    def _prioritized(self) -> Priorities:
        if self._priorities is None:
            raise StateError("This replay buffer was made without prioritized=True, so it has no priorities.")
        return self._priorities


def require_below(slots: Array, length: int) -> None:
    bad = slots[(slots < 0) | (slots >= length)]
    if len(bad):
        raise BadIndexError(f"Index {bad[0]} is out of range for a replay buffer with {length:,} items.")


def dropped() -> NotFoundError:
    return NotFoundError("The replay buffer has been dropped. If its name is in use again, ask for a new handle.")
