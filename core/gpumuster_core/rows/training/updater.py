"""The holder's side of training: it applies steps to rows and their state, and counts them."""

import threading
from dataclasses import dataclass

import numpy as np

from gpumuster_core.compiled import core
from gpumuster_core.errors import InvalidError, NotFoundError
from gpumuster_core.rows import protocol
from gpumuster_core.rows.client.table import steps
from gpumuster_core.rows.holder import Held, NodeStore, Rows, Store
from gpumuster_core.rows.updates import Update
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Handler, Session

STEP_COUNT = Spec((1,), "int64")


@dataclass(frozen=True)
class FillWith(Request[None]):
    """Set all of the holder's values of a tensor that has not been published yet."""

    is_long = True
    generation: int
    value: float


@dataclass(frozen=True)
class CountStep(Request[int]):
    """Add 1 to a step count. The reply is its new value, which no other asker gets."""

    generation: int


@dataclass(frozen=True)
class WarmUp(Request[None]):
    """Have a GPU load the kernels of this update, so that no step does it while a collective is under way."""

    is_long = True
    generation: int
    update: Update


class Updater:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counting = threading.Lock()

    def handlers(self) -> dict[int, Handler]:
        return {Kind.UPDATE: self._update}

    def _update(self, session: Session, request: Frame) -> None:
        """The whole request has arrived by now, so a trainer that dies leaves no row half-way through a step."""
        store = self._store
        held = store.find(request.key)
        unpacked = protocol.unpack_update(request, held.rows.spec)
        if unpacked is None:
            raise _misfit(held)
        states = find_states(store, held, unpacked[0])
        if core and isinstance(store, NodeStore) and store.segments:  # Only the core has the locks that its loops use.
            is_applied = core.update(store.segments, request.key, request.body)
        else:
            is_applied = held.rows.update(*unpacked, states)
        if not is_applied:
            raise store.missing()
        session.socket.sendall(protocol.WRITTEN)

    @answers
    def fill_with(self, session: Session, request: FillWith) -> None:
        held = self._store.find(request.generation)
        for start, stop in steps(0, held.rows.spec.rows, held.cell.itemsize):
            held.rows.fill(start, stop, lambda values: values.fill(request.value))

    @answers
    def count_step(self, session: Session, request: CountStep) -> int:
        held = self._store.held.get(request.generation)
        if held is None:
            raise state_dropped()
        if held.rows.spec != STEP_COUNT:
            raise _misfit(held)
        first, count = np.zeros(1, np.int64), np.ones(1, np.int64)
        with self._counting:
            cells = count.view(held.cell)
            if not (held.rows.change(first, cells, add=True) and held.rows.take(first, cells)):
                raise state_dropped()
        return int(count[0])

    @answers
    def warm_up(self, session: Session, request: WarmUp) -> None:
        self._store.find(request.generation).rows.warm_up_update(request.update)


def find_states(store: Store, held: Held, update: Update) -> list[Rows]:
    """The holder's rows of `update.states`, which must fit those of the table."""
    try:
        states = [store.find(generation).rows for generation in update.states]
    except NotFoundError:
        raise state_dropped() from None
    are_distinct = len({held.entry.generation, *update.states}) == 1 + len(states)
    if not (are_distinct and update.fits(held.rows.spec, [state.spec for state in states])):
        raise _misfit(held)
    return states


def state_dropped() -> NotFoundError:
    return NotFoundError("The optimizer's state has been dropped, alone or with its table. Make a new optimizer.")


def _misfit(held: Held) -> InvalidError:
    return InvalidError(f"The update does not fit the tensor {held.entry.name!r}.")
