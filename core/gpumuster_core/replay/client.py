"""A replay buffer as its users' processes see it, with items as rows of bytes."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from gpumuster_core import codec, handles
from gpumuster_core.coordination.names import Claim, Role, TensorEntry
from gpumuster_core.errors import MismatchError, NotFoundError, UnavailableError
from gpumuster_core.link.connection import Lost
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.replay import protocol
from gpumuster_core.replay.layout import Description, Prioritization, Slots
from gpumuster_core.replay.protocol import Weighting, given
from gpumuster_core.replay.ring import Counts, dropped
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.serialization import specs
from gpumuster_core.serialization.arrays import Array, raw
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import Reply, Request

_ROLE: Role = "replay buffer"
_FIRST = np.zeros(1, np.int64)

_PIECE_BYTES = 64 << 20
"""The most that one request writes. A node holds it in memory, and later writes are counted only after it."""

Read = Callable[[slice], Array]
"""Gives some of the rows that are being written."""


class Replay:
    def __init__(self, link: Link, entry: TensorEntry, description: Description) -> None:
        self.link = link
        self.name = entry.name
        self.description = description
        self.slots = Slots(link, entry)
        self._table = entry.generation

    @classmethod
    def get_or_create(cls, link: Link, name: str, wanted: Description) -> "Replay":
        def make(claim: Claim) -> Table:
            table = create.allocate(link, claim, wanted.spec, "cpu", role=_ROLE)
            claim.ask_all(link.nodes, protocol.OpenBuffer(link.access, table.entry, wanted))
            return table

        create.check_spec(wanted.spec)
        entry = create.get_or_create(link, name, _ROLE, make)
        found = link.apart.ask(link.nodes[0], protocol.DescribeBuffer(entry.generation))
        _require_same(wanted, found, name)
        return cls(link, entry, wanted)

    def counts(self) -> Counts:
        try:
            return Counts(*self.slots.counts.gather(_FIRST)[0].tolist())
        except NotFoundError:
            self._ask(protocol.DescribeBuffer(self._table))  # Its error speaks of a buffer, and not of a tensor.
            raise dropped() from None

    def append(self, count: int, read: Read, priorities: Array | None) -> tuple[Array, Array]:
        """The slots and the generations that the items have got."""
        slots, generations = np.empty(count, np.int64), np.empty(count, np.int64)
        for piece in self._pieces(count):
            rows, some = read(piece), None if priorities is None else priorities[piece]
            request = protocol.Append(self._table, raw(rows), given(some))
            first = self._write(self.link.home or self._some_node, request, piece, count)
            slots[piece] = self.slots.following(first.slot, len(rows))
            generations[piece] = np.arange(first.generation, first.generation + len(rows))
        return slots, generations

    def draw(self, uniforms: Array) -> tuple[Array, Array] | None:
        """As `Ring.draw`."""
        with Exchange(self.link.apart) as exchange:
            connection = exchange.take(self.link.nodes[0])
            connection.send(Frame(Kind.DRAW, uniforms.tobytes(), key=self._table))
            reply = connection.receive()
        if reply.kind == Kind.ERROR:
            reply.json()  # This raises it.
        body, count = reply.body, uniforms.shape[1]
        if not len(body):
            return None
        return np.frombuffer(body, np.int64, count), np.frombuffer(body, np.float64, count, 8 * count)

    def set_priorities(self, slots: Array, generations: Array | None, priorities: Array | None) -> None:
        self._change(protocol.SetPriorities(self._table, raw(slots), given(generations), given(priorities)))

    def read_priorities(self, start: int, stop: int) -> tuple[Array, Array]:
        priorities, generations = self._ask(protocol.ReadPriorities(self._table, start, stop)).buffers
        return np.frombuffer(priorities, np.float64), np.frombuffer(generations, np.int64)

    def weighting(self, new_alpha: float | None = None) -> Weighting:
        return self._change(protocol.Reweigh(self._table, new_alpha))

    def assign(self, slots: Array, read: Read, columns: Sequence[slice] = ()) -> None:
        """`read` gives the bytes of the `columns` side by side, or without those all bytes after the header."""
        ranges = tuple((column.start, column.stop) for column in columns)
        for piece in self._pieces(len(slots)):
            request = protocol.Assign(self._table, ranges, False, raw(slots[piece]), raw(read(piece)), b"")
            self._write(self.link.nodes[0], request, piece, len(slots))

    def load(self, start: int, values: Array, priorities: Array) -> None:
        """Put whole items into the slots from `start` on. Those beyond the length count after a `restart`."""
        for piece in self._pieces(len(values)):
            slots = self.slots.following(start + piece.start, piece.stop - piece.start)
            self._change(protocol.Assign(self._table, (), True, raw(slots), raw(values[piece]), raw(priorities[piece])))

    def restart(self, length: int, cursor: int, write_count: int | None, max_priority: float) -> None:
        self._change(protocol.Restart(self._table, length, cursor, write_count, max_priority))

    def to_fields(self) -> handles.Fields:
        """As part of a pickled handle."""
        return {
            "group": self.link.access.to_fields(),
            "name": self.name,
            "generation": self._table,
            "shard_rows": self.slots.table.entry.shard_rows,
            "description": codec.encode(self.description),
        }

    @classmethod
    def from_fields(cls, fields: handles.Fields) -> "Replay":
        description = codec.decode(Description, json.loads(fields["description"]))
        entry = TensorEntry(fields["name"], fields["generation"], description.spec, fields["shard_rows"])
        return cls(Link.to(Access.from_fields(fields["group"])), entry, description)

    def __reduce__(self) -> tuple[object, ...]:
        return Replay.from_fields, (self.to_fields(),)

    @cached_property
    def _some_node(self) -> Peer:
        """Writers that are on none of the nodes spread over them."""
        return secrets.choice(self.link.nodes)

    def _pieces(self, count: int) -> Iterator[slice]:
        step = min(_PIECE_BYTES // self.slots.row_bytes or 1, self.slots.capacity)
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def _write(self, node: Peer, request: Request[Reply], piece: slice, count: int) -> Reply:
        """Write one piece of `count` items. An error says what becomes of each, so that the caller can go on."""
        try:
            return protocol.ask(WriteExchange(self.link.apart), node, request)
        except UnavailableError as error:
            message = str(error)
            if isinstance(error.__cause__, Lost):  # Otherwise the node has answered, and has said that itself.
                message += " These items may have reached that node, which then writes them when it can."
            if piece != slice(0, count):
                message += (
                    f" They are items[{piece.start}:{piece.stop}] of the {count:,} in this call. "
                    "Any before them have been written, and none after them."
                )
            raise UnavailableError(message) from error.__cause__

    def _ask(self, request: Request[Reply]) -> Reply:
        return protocol.ask(Exchange(self.link.apart), self.link.nodes[0], request)

    def _change(self, request: Request[Reply]) -> Reply:
        return protocol.ask(WriteExchange(self.link.apart), self.link.nodes[0], request)


def _require_same(wanted: Description, found: Description, name: str) -> None:
    def differing(has: object, asked: object) -> MismatchError:
        return MismatchError(
            f"The replay buffer {name!r} was made with {has}, and this call has {asked}. "
            "Pass the same, choose another name, or drop that one first."
        )

    if wanted.capacity != found.capacity:
        raise differing(f"the capacity {found.capacity:,}", f"{wanted.capacity:,}")
    if wanted.prioritization != found.prioritization:
        raise differing(_arguments(found.prioritization), _arguments(wanted.prioritization))
    given, expected = specs.by_key(wanted.fields), specs.by_key(found.fields)
    specs.require_same(given, "The example", expected, f"the replay buffer {name!r}")


def _arguments(prioritization: Prioritization | None) -> str:
    if prioritization is None:
        return "prioritized=False"
    return f"prioritized=True, alpha={prioritization.alpha}, eps={prioritization.eps}"
