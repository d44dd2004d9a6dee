"""Adds items to a replay buffer on behalf of a writer. Each node server does that for those on its own node.

Writers may be killed at any moment, and node servers are not. So only node servers hold reservations.
"""

import numpy as np

from gpumuster_core.coordination.names import new_generation
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.replay import protocol
from gpumuster_core.replay.layout import Slots, header
from gpumuster_core.replay.ring import Reserved, Ring
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.wire.messages import Reply, Request


class Appending:
    """One batch on its way. `ring` is given on the first node, where reserving needs no request."""

    def __init__(self, slots: Slots, node: int, ring: Ring | None, rows: Array, priorities: Array | None) -> None:
        self._slots = slots
        self._link = slots.table.link
        self._table = slots.table.entry.generation
        self._node = node
        self._ring = ring
        self._rows = rows
        self._priorities = priorities
        self._id = new_generation()
        self._first: Reserved | None = None
        self._is_written = False

    def go_on(self) -> Reserved:
        """Reserve, write and commit. After a failure it goes on from the step that has failed."""
        count = len(self._rows)
        first = self._first = self._first or self._reserve(count)
        if not self._is_written:
            header(self._rows)[:] = np.arange(first.generation, first.generation + count)
            self._slots.write(self._slots.following(first.slot, count), self._rows)
            self._is_written = True
        if self._ring:
            self._ring.commit(self._id, self._priorities)
        else:
            self._ask(protocol.Commit(self._table, self._id, protocol.given(self._priorities)))
        return first

    def _reserve(self, count: int) -> Reserved:
        if self._ring:
            return self._ring.reserve(self._id, count, self._link.describe(self._link.nodes[self._node]))
        return self._ask(protocol.Reserve(self._table, self._id, count, self._node))

    def _ask(self, request: Request[Reply]) -> Reply:
        """As a write, because a reservation that was given up must not arrive after its repetition is committed."""
        return protocol.ask(WriteExchange(self._link.apart), self._link.nodes[0], request)
