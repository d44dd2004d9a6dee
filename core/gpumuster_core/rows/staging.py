"""Makes a tensor from batches, whose number of rows is known only after the last.

Until then nobody can say which rank a row belongs to, and the client may have no room for them all. So the rows are
staged: the nodes take turns to keep a block of them. Then each holder fetches its own rows from the blocks, and a block
is freed once it has been fetched. The holders do that in step, so no node ever has much more than its share.

    STAGE    rows                          ->  ROWS  with no body
    UNSTAGE  a first and a last byte       ->  ROWS  those bytes of the block

The key of both frames is the block's number.
"""

import itertools
import struct
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError, NotFoundError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import Exchange, Link, Progress
from gpumuster_core.models import Device
from gpumuster_core.rows import create, protocol
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.holder import Store
from gpumuster_core.serialization.arrays import Array, Spec, raw
from gpumuster_core.system.memory import Budget
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Handler, Session

BLOCK_BYTES = 32 << 20
"""From this size on, glibc gives freed memory back to the system at once."""

_RANGE = struct.Struct("<QQ")


@dataclass(frozen=True)
class Block:
    """The tensor's rows `start` to `stop`, which the node at position `node` keeps."""

    number: int
    node: int
    start: int
    stop: int


@dataclass(frozen=True)
class FetchStaged(Request[None]):
    """Move the tensor's rows `start` to `stop` from a block into the holder's own memory."""

    is_long = True
    access: Access
    generation: int
    block: Block
    start: int
    stop: int


class StagedBlocks:
    """The blocks that a node keeps. One that has not been fetched is freed when the client that sent it goes."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._blocks: dict[int, memoryview] = {}
        self._unfetched: dict[int, int] = {}  # Bytes.
        self._lock = threading.Lock()

    def handlers(self) -> dict[int, Handler]:
        return {Kind.STAGE: self._stage, Kind.UNSTAGE: self._unstage}

    def _stage(self, session: Session, request: Frame) -> Frame:
        block = memoryview(request.body)
        with self._budget.spending(len(block), "The next batch"), self._lock:
            self._blocks[request.key], self._unfetched[request.key] = block, len(block)
        session.cleanup.callback(self._note_fetched, request.key, len(block))
        return Frame(Kind.ROWS)

    def _unstage(self, session: Session, request: Frame) -> Frame:
        fetched = self.fetch(request.key, *_RANGE.unpack(request.body))
        if fetched is None:
            raise NotFoundError("The staged rows are gone, because the process that sent them has given up.")
        return Frame(Kind.ROWS, fetched)

    def fetch(self, number: int, start: int, stop: int) -> memoryview | None:
        """These bytes of a block, if it is here."""
        block = self._blocks.get(number)
        self._note_fetched(number, stop - start)
        return None if block is None else block[start:stop]

    def _note_fetched(self, number: int, nbytes: int) -> None:
        with self._lock:
            if number not in self._blocks:
                return
            self._unfetched[number] -= nbytes
            if self._unfetched[number] > 0:
                return
            del self._unfetched[number]
            freed = len(self._blocks.pop(number))
        self._budget.refund(freed)


class Fetcher:
    """The holder's side. A node server takes the blocks that it has `staged` itself without a socket."""

    def __init__(self, store: Store, staged: StagedBlocks | None) -> None:
        self._store = store
        self._staged = staged

    @answers
    def fetch_staged(self, session: Session, request: FetchStaged) -> None:
        held, block, link = self._store.find(request.generation), request.block, Link.to(request.access)
        first, last = ((row - block.start) * held.cell.itemsize for row in (request.start, request.stop))

        def receive(out: Array) -> None:
            own = self._staged.fetch(block.number, first, last) if self._staged else None
            if own is not None:
                raw(out)[:] = own
                return
            with Exchange(link) as exchange:
                connection = exchange.take(link.nodes[block.node])
                connection.send(Frame(Kind.UNSTAGE, _RANGE.pack(first, last), key=block.number))
                protocol.receive_rows_head(connection, out.nbytes)
                connection.fill(raw(out), out.nbytes)

        self._store.make_room(held, request.start, request.stop)
        held.fill(request.start, request.stop, receive)


class _Sender:
    """Sends one block in the background, while the user's iterator makes the next."""

    def __init__(self, link: Link, claim: names.Claim) -> None:
        self._nodes = link.nodes
        self._exchange = claim.exchange()
        self._thread = ThreadPoolExecutor(1, "gpumuster-stage")
        self._sending: Future[None] | None = None

    def begin(self, block: Block, values: Array) -> None:
        self.finish()
        self._sending = self._thread.submit(self._send, block, values)

    def finish(self) -> None:
        if self._sending:
            self._sending.result()

    def close(self) -> None:
        self._exchange.abort()
        self._thread.shutdown()

    def _send(self, block: Block, values: Array) -> None:
        node = self._nodes[block.node]
        with self._exchange:
            connection = self._exchange.take(node, watched=[node])
            connection.send(Frame(Kind.STAGE, raw(values), key=block.number))
            protocol.receive_rows_head(connection)


def put_batches(
    link: Link, name: str, batches: Iterable[Array], device: Device, progress: Progress, *, replace: bool
) -> Table:
    """The batches must agree in dtype and in the shape of their rows."""
    with create.claiming(link, name, device, replace=replace) as claim:
        spec, blocks = _stage(link, claim, iter(batches), progress)
        table = create.allocate(link, claim, spec, device, gradually=True)
        for requests in _rounds(table, blocks):
            fanout.ask_all(link, requests)
        claim.publish(table.entry)
    return table


def _stage(link: Link, claim: names.Claim, batches: Iterator[Array], progress: Progress) -> tuple[Spec, list[Block]]:
    first = next(batches, None)
    if first is None:
        raise InvalidError("The iterator gave no batch, so the tensor has no shape. Has it been used up already?")
    spec = Spec.of(first)
    create.check_spec(spec)
    batches = itertools.chain([first], batches)
    del first
    if not spec.row_bytes:
        return spec.with_rows(sum(map(len, batches))), []
    blocks: list[Block] = []
    rows = 0
    with closing(_Sender(link, claim)) as sender:
        for node, values in zip(itertools.cycle(link.access.rank_nodes), _in_blocks(batches, spec), strict=False):
            blocks.append(Block(names.new_generation(), node, rows, rows + len(values)))
            sender.begin(blocks[-1], values)
            rows += len(values)
            progress(values.nbytes)
        sender.finish()
    return spec.with_rows(rows), blocks


def _in_blocks(batches: Iterator[Array], spec: Spec) -> Iterator[Array]:
    """The same rows, a block at a time. Each is overwritten when the one after the next is asked for."""
    length = -(-BLOCK_BYTES // spec.row_bytes)
    block, spare = (spec.with_rows(length).empty() for _ in range(2))
    filled = 0
    for batch in batches:
        while len(batch):
            rows, batch = batch[: length - filled], batch[length - filled :]
            block[filled : filled + len(rows)] = rows
            filled = (filled + len(rows)) % length
            if not filled:
                yield block
                block, spare = spare, block
    if filled:
        yield block[:filled]


def _rounds(table: Table, blocks: list[Block]) -> Iterator[dict[Peer, FetchStaged]]:
    """In each round, every holder fetches from one block."""
    request = partial(FetchStaged, table.link.access, table.entry.generation)
    queues: dict[Peer, list[FetchStaged]] = {}
    length = blocks[0].stop if blocks else 0  # That of all but the last.
    for span in table.layout.spans if blocks else []:
        for block in blocks[span.start // length : (span.stop - 1) // length + 1]:
            fetch = request(block, max(span.start, block.start), min(span.stop, block.stop))
            queues.setdefault(table.holders[span.node], []).append(fetch)
    for turn in itertools.zip_longest(*queues.values()):
        yield {holder: fetch for holder, fetch in zip(queues, turn, strict=True) if fetch}
