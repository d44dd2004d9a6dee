"""The service's end of a node's event stream. `gpumuster_workers.node.events` has the messages and the other end."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from contextlib import closing

from gpumuster_core import limits
from gpumuster_core.wire import handshake
from gpumuster_core.wire.frames import HEAD, Connection, Frame, tune
from gpumuster_core.wire.server import Endpoint
from gpumuster_service.tasks import Threads
from gpumuster_workers.node import events

_handshakes = Threads(64)


class NodeStream:
    """`unheard` counts the seconds since the last message. Whoever keeps time adds to it."""

    def __init__(self, endpoint: Endpoint, secret: str, deliver: Callable[[events.NodeEvent], None]) -> None:
        self.unheard = 0.0
        self.has_spoken = asyncio.Event()
        self._endpoint = endpoint
        self._secret = secret
        self._deliver = deliver
        self._writer: asyncio.StreamWriter | None = None
        self._numbers = itertools.count()
        self._flushes: dict[int, asyncio.Future[None]] = {}

    async def follow(self) -> None:
        """Connect, and deliver events until the connection breaks, which raises `OSError` or `EOFError`."""
        reader, writer = await asyncio.open_connection(sock=await _handshakes.run(self._connect))
        with closing(writer):
            writer.write(Frame.of_json(None).to_bytes())  # Any frame starts the stream.
            self._writer = writer
            try:
                while True:
                    *_, size = HEAD.unpack(await reader.readexactly(HEAD.size))
                    self._take_in(events.decode(await reader.readexactly(size)))
            finally:
                self._writer = None
                for number in list(self._flushes):
                    self._end_flush(number)

    def flush(self, group: str, *, unfinished_lines: bool) -> asyncio.Future[None]:
        """Done when all that the group has printed so far, and every death, has been delivered, or cannot be."""
        number, done = next(self._numbers), asyncio.get_running_loop().create_future()
        if self._writer is None or self._writer.is_closing() or len(self._flushes) >= limits.QUEUE_LENGTH:
            done.set_result(None)
        else:
            self._flushes[number] = done
            self._writer.write(Frame.of_json(events.Flush(number, group, unfinished_lines)).to_bytes())
        return done

    def _connect(self) -> socket.socket:
        sock = socket.create_connection((self._endpoint.address, self._endpoint.port), limits.CONNECT_SECONDS)
        try:
            tune(sock, limits.CUT_OFF_SECONDS)
            handshake.introduce(Connection(sock), events.SERVICE, self._secret)
        except BaseException:
            sock.close()
            raise
        return sock

    def _take_in(self, batch: list[events.NodeEvent]) -> None:
        self.unheard = 0
        self.has_spoken.set()
        for event in batch:
            if isinstance(event, events.Flushed):
                self._end_flush(event.number)
            else:
                self._deliver(event)

    def _end_flush(self, number: int) -> None:
        done = self._flushes.pop(number, None)
        if done and not done.done():
            done.set_result(None)
