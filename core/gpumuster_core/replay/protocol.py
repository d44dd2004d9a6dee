"""The requests about a replay buffer. Samples need none of them unless they are prioritized: they are gathers.

`table` is the generation of the buffer's table. Slots and the generations of items are int64, and priorities float64.
An empty array stands for one that is not given.

A draw is a frame of its own kind, since JSON would take a third of its time. The key is the table's generation.

    DRAW   the float64 that `SumTree.draw` takes  ->  ROWS  slots, then their masses as multiples of the least one

The reply is empty if the buffer is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import Exchange
from gpumuster_core.replay.layout import Description
from gpumuster_core.replay.ring import Reserved
from gpumuster_core.serialization.arrays import Array, raw
from gpumuster_core.wire.frames import Buffer, Frame
from gpumuster_core.wire.messages import Reply, Request


@dataclass(frozen=True)
class OpenBuffer(Request[None]):
    """For all nodes, before the table is published."""

    is_long = True
    access: Access
    entry: TensorEntry
    description: Description


@dataclass(frozen=True)
class Append(Request[Reserved]):
    """For any node. It adds the rows once all have arrived, so a writer that dies leaves nothing unfinished."""

    is_long = True
    raw_fields = ("rows", "priorities")
    table: int
    rows: Buffer
    priorities: Buffer


# All others are for the first node.


@dataclass(frozen=True)
class DescribeBuffer(Request[Description]):
    table: int


@dataclass(frozen=True)
class Reserve(Request[Reserved]):
    table: int
    id: int
    count: int
    node: int


@dataclass(frozen=True)
class Commit(Request[None]):
    raw_fields = ("priorities",)
    table: int
    id: int
    priorities: Buffer


@dataclass(frozen=True)
class SetPriorities(Request[None]):
    """See `Ring.set_priorities`."""

    raw_fields = ("slots", "generations", "priorities")
    table: int
    slots: Buffer
    generations: Buffer
    priorities: Buffer


@dataclass(frozen=True)
class ReadPriorities(Request[Frame]):
    """The reply's buffers are the priorities of these slots, and the generations of their items."""

    table: int
    start: int
    stop: int


class Weighting(NamedTuple):
    alpha: float
    max_priority: float


@dataclass(frozen=True)
class Reweigh(Request[Weighting]):
    """Without `alpha` it only asks."""

    is_long = True
    table: int
    alpha: float | None


@dataclass(frozen=True)
class Assign(Request[None]):
    """Overwrite these ranges of bytes in some rows. Without `columns`, whole items take the place of the old ones.

    Only a load may write beyond the length.
    """

    is_long = True
    raw_fields = ("slots", "values", "priorities")
    table: int
    columns: tuple[tuple[int, int], ...]
    is_load: bool
    slots: Buffer
    values: Buffer
    priorities: Buffer


@dataclass(frozen=True)
class Restart(Request[None]):
    """Empty the buffer, or end a load. Without a `write_count` it stays as it is."""

    is_long = True
    table: int
    length: int
    cursor: int
    write_count: int | None
    max_priority: float


def ask(exchange: Exchange, node: Peer, request: Request[Reply]) -> Reply:
    """Like `Exchange.ask`, without the system calls that a deadline costs. A node that is silent fails it."""
    with exchange:
        connection = exchange.take(node, [node] if request.is_long else None)
        connection.send(request.to_frame())
        reply = connection.receive()
    return request.read_reply(reply)


def given(values: Array | None) -> Buffer:
    return b"" if values is None else raw(values)


def taken(buffer: Buffer, dtype: type) -> Array | None:
    return np.frombuffer(buffer, dtype) if len(buffer) else None
