"""How a client reaches the holders of one tensor: by connections, and on its own node through shared memory."""

import os
import weakref
from collections.abc import Sequence
from functools import cached_property

from gpumuster_core import limits
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import LimitError
from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.rows.protocol import ConfirmHeld, ShareMemory
from gpumuster_core.rows.segment import Segment
from gpumuster_core.system import mappings

_mapped: weakref.WeakKeyDictionary[Link, dict[tuple[int, bool], Segment]] = weakref.WeakKeyDictionary()
"""Segments by generation and by whether they are writable. Mapping takes long, so all handles share these, and a
handle holds none itself, so that one to a dropped tensor keeps nothing mapped."""

_read_marks: weakref.WeakKeyDictionary[Link, memoryview] = weakref.WeakKeyDictionary()
"""One byte of the node server's, which readers set and it clears. So it knows that the group is in use."""


class Holders:
    """They are numbered as the nodes of the tensor's `Layout` are."""

    def __init__(self, link: Link, entry: TensorEntry) -> None:
        self.link = link
        self.entry = entry
        self._on_gpus = entry.device == "cuda"
        self.peers = link.shards if self._on_gpus else link.nodes
        self._mapped = _mapped.setdefault(link, {})
        self._read_mark: memoryview | None = None

    @cached_property
    def home(self) -> int | None:
        """The holder whose segment this process may map."""
        return None if self._on_gpus or self.link.home is None else self.link.nodes.index(self.link.home)

    def connect_for_write(self, exchange: WriteExchange, holders: Sequence[int]) -> list[PeerConnection]:
        """One connection to each. Nothing is to be written unless every holder is there."""
        for holder in holders:
            if len(holders) > 1 and holder != self.home:
                self.link.prune(self.peers[holder])
            exchange.take(self.peers[holder])
        if self._on_gpus and len(holders) > 1:  # A rank that has been replaced is there, but its shard is not.
            confirm = ConfirmHeld(self.entry.generation)
            for connection in exchange.connections:
                connection.send(confirm.to_frame())
            for connection in exchange.connections:
                confirm.read_reply(connection.receive())
        return exchange.connections

    def segment(self, *, writable: bool) -> Segment:
        key = self.entry.generation, writable
        segment = self._mapped.get(key)
        if segment is None:
            for age, (other, known) in enumerate(reversed(list(self._mapped.items())), 1):
                if known.dropped or age >= limits.MAPPED_TENSORS:
                    self._mapped.pop(other, None)
            segment = self._mapped[key] = self._map(writable=writable)
        mark = self._read_mark = self._read_mark or _read_marks[self.link]
        if not mark[0]:  # Storing each time would pass the cache line from reader to reader.
            mark[0] = 1
        return segment

    def _map(self, *, writable: bool) -> Segment:
        assert self.link.home
        self.link.prune(self.link.home)
        with Exchange(self.link) as exchange:
            connection = exchange.take(self.link.home)
            connection.send(ShareMemory(self.entry.generation).to_frame())
            descriptors = connection.receive_descriptors(2)
        try:
            if self.link not in _read_marks:
                _read_marks[self.link] = mappings.map_file(descriptors[1], 1, writable=True, populate=False).data
            return Segment(descriptors[0], self.entry.generation, self.entry.spec, writable=writable)
        except OSError as error:
            raise LimitError(f"This process cannot map the tensor {self.entry.name!r}: {error.strerror}.") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
