"""How a node lends a block to a process that publishes or pulls. The loan lasts as long as one request.

    client:  the request                                          DONE
    node:                 a `Loan`, then the block's descriptor         the request's reply

A client that cannot map the block gets its bytes in place of the descriptor, or sends them if it publishes.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic

from gpumuster_core import codec
from gpumuster_core.errors import InvalidError, LimitError
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.system import mappings
from gpumuster_core.weights.blocks import Block
from gpumuster_core.weights.versions import Latest, Specs
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.messages import Reply, Request
from gpumuster_core.wire.server import Session

_DONE = b"\0"
_PIECE_BYTES = 1 << 20  # The relay sends each write as one message.


@dataclass(frozen=True)
class Address:
    """Which weights. They may belong to another group than the connection does."""

    access: Access
    name: str
    generation: int


@dataclass(frozen=True)
class PublishVersion(Request[int]):
    """Lend an empty block, and announce it once it is whole. `node` is the position of the node that is asked."""

    address: Address
    node: int
    nbytes: int
    specs: Specs | None
    maps: bool


@dataclass(frozen=True)
class PullVersion(Request[None]):
    """Lend the node's newest version. If that is below `at_least`, the node fetches the latest first."""

    address: Address
    at_least: int
    maps: bool


@dataclass(frozen=True)
class FetchVersion(Request[None]):
    """From one node to the one that a version was published on: send that version, or a later one."""

    address: Address
    latest: Latest


@dataclass(frozen=True)
class Loan:
    """`blocks` are all that the node still has. A client unmaps any others."""

    block: int
    size: int
    nbytes: int
    version: int
    blocks: list[int]


def lend(session: Session, block: Block, blocks: list[int], *, maps: bool, to_write: bool) -> None:
    """Returns when the client has done with the block."""
    if maps and session.socket.family != socket.AF_UNIX:
        raise InvalidError("Memory is handed over only on the node's own socket.")
    try:
        session.send(Frame.of_json(Loan(block.id, block.size, block.nbytes, block.version, blocks)))
        if maps:
            session.send_descriptors([block.descriptor])
        elif to_write:
            session.fill(block.memory[: block.nbytes], block.nbytes)
        else:
            sent = 0
            while sent < block.nbytes:  # The socket refers to the block's pages until the client has read them.
                sent += os.sendfile(session.socket.fileno(), block.descriptor, sent, block.nbytes - sent)
        session.read(len(_DONE))
    except OSError as error:
        block.is_abandoned = True
        raise ConnectionAbortedError from error


class Borrowed(Generic[Reply]):
    """The client's side. It uses one of `map`, `send` and `receive`, and then calls `give_back`."""

    def __init__(self, exchange: Exchange, node: Peer, request: Request[Reply]) -> None:
        self._request = request
        self._connection = exchange.take(node, watched=[node])
        self._connection.send(request.to_frame())
        self.loan = codec.decode(Loan, self._connection.receive().json())

    def map(self, mapped: dict[int, Array]) -> Array:
        """Mapping takes long, so `mapped` keeps the blocks for the next time."""
        loan = self.loan
        (descriptor,) = self._connection.receive_descriptors(1)
        try:
            memory = mapped.get(loan.block)
            if memory is None:
                memory = mapped[loan.block] = mappings.map_file(descriptor, loan.size, writable=True, populate=True)
        except OSError as error:
            raise LimitError(f"This process cannot map a version of the weights: {error.strerror}.") from None
        finally:
            os.close(descriptor)
        for block in set(mapped).difference(loan.blocks):
            mapped.pop(block, None)
        return memory[: loan.nbytes]

    def send(self, values: Array) -> None:
        for start in range(0, len(values), _PIECE_BYTES):
            self._connection.write(values[start : start + _PIECE_BYTES])

    def receive(self, memory: Array) -> Array:
        nbytes = self.loan.nbytes
        self._connection.fill(memory[:nbytes], nbytes)
        return memory[:nbytes]

    def give_back(self) -> Reply:
        self._connection.write(_DONE)
        return self._request.read_reply(self._connection.receive())


@contextmanager
def borrowing(link: Link, node: Peer, request: Request[Reply]) -> Iterator[Borrowed[Reply]]:
    link.prune(node)
    with Exchange(link) as exchange:
        yield Borrowed(exchange, node, request)
