"""One process's connections to the node servers and ranks of one group."""

import os
import select
import socket
import struct
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

from gpumuster_core import codec, limits
from gpumuster_core.errors import Error, NotFoundError, UnavailableError
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.wire import handshake
from gpumuster_core.wire.frames import Connection, Frame, Kind, Stream, tune
from gpumuster_core.wire.messages import request
from gpumuster_core.wire.server import Endpoint

NODE_VARIABLE = "GPUMUSTER_NODE_SOCKET"
"""Tells a rank and its children which node they are on, since simulated nodes share a machine."""


Progress = Callable[[int], object]
"""Is told how many more bytes are done."""

_links: weakref.WeakValueDictionary[tuple[str, str], "Link"] = weakref.WeakValueDictionary()


class Link:
    """Connects directly where it can and through the service's relay otherwise. Safe across threads and forks."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.nodes = [f"nodes/{position}" for position in range(len(access.nodes))]
        self.shards = [f"shards/{rank}" for rank in range(len(access.rank_nodes))]
        self.relayed = self._relay_only = bool(access.relay) and os.environ.get("GPUMUSTER_RELAY") == "1"
        self.shipped: defaultdict[object, set[str]] = defaultdict(set)
        """The modules that each shared object's rank is known to have."""
        self.mapped: dict[tuple[int, bool], Any] = {}
        self._idle: defaultdict[Peer, list[Connection]] = defaultdict(list)
        weakref.finalize(self, _close_all, self._idle)

    @staticmethod
    def to(access: Access) -> "Link":
        """The link that all handles to this group share. A handle from a rank so gets the client's way to the relay."""
        key = access.group, access.secret
        return _links.get(key) or _links.setdefault(key, Link(access))

    @cached_property
    def home(self) -> Peer | None:
        """The node whose memory this process may map, if any."""
        if not self.access.secret:
            return None
        told = os.environ.get(NODE_VARIABLE)
        for peer, node in zip(self.nodes, self.access.nodes, strict=True):
            if sys.platform == "linux" and not self._relay_only and told in (None, node.endpoint.local):
                with suppress(OSError), _dial_local(node.endpoint):
                    return peer
        return None

    def take(self, peer: Peer) -> Connection:
        """A connection for one exchange. Give it back if all went well, and close it otherwise."""
        try:
            return self._idle[peer].pop()
        except IndexError:
            return self.connect(peer)

    def give_back(self, peer: Peer, connection: Connection) -> None:
        self._idle[peer].append(connection)

    def prune(self, peer: Peer) -> None:
        """Close idle connections whose peer has hung up, as a rank does when it is replaced."""
        idle = self._idle[peer]
        with suppress(IndexError):  # Another thread has taken the rest.
            for _ in range(len(idle)):
                connection = idle.pop(0)
                connection.close() if _is_stale(connection) else idle.append(connection)

    def connect(self, peer: Peer) -> Connection:
        """A new, authenticated connection."""
        if not self.access.secret:
            raise NotFoundError(
                f"This handle was pickled by gpumuster 0.1, and its group {self.access.name!r} is gone. "
                "A handle holds no data: keep a tensor's rows with save(), and an object with gm.fetch()."
            )
        failure: Exception | str | None = None
        if not self.relayed or peer == self.home:
            try:
                return self._introduce(peer, self._dial(peer))
            except OSError as error:
                failure = error
        if self.access.relay:
            from gpumuster_core.wire.relay import RelayStream

            url = f"{self.access.relay}/{peer.replace('shards', 'ranks')}"
            try:
                connection = self._introduce(peer, RelayStream(url, handshake.relay_pass(self.access.secret)))
            except OSError as error:
                failure = failure or f"the relay does not answer ({error})"
            else:
                self.relayed = True
                return connection
        raise UnavailableError(f"Cannot reach {self.describe(peer)}: {failure}.")

    @contextmanager
    def talking_to(self, peer: Peer, timeout: float | None = limits.SILENCE_SECONDS) -> Iterator[Connection]:
        self.prune(peer)
        connection = self.take(peer)
        try:
            connection.stream.settimeout(timeout)
            with self.blaming(peer):
                yield connection
            _rest(peer, connection.stream)
        except BaseException:
            connection.close()
            raise
        self.give_back(peer, connection)

    def ask(self, peer: Peer, op: str, /, timeout: float = limits.SILENCE_SECONDS, **args: object) -> Any:
        """Have one peer carry out an operation."""
        return self.exchange({peer: request(op, **args)}, timeout)[0]

    def exchange(self, requests: dict[Peer, Frame], timeout: float = limits.SILENCE_SECONDS) -> list[Any]:
        """Send to all, then read from all, so that the peers work side by side."""
        with ExitStack() as stack:
            connections = {peer: stack.enter_context(self.talking_to(peer, timeout)) for peer in requests}
            return self.exchange_on(connections, list(requests.values()))

    def exchange_on(self, connections: dict[Peer, Connection], requests: Sequence[Frame]) -> list[Any]:
        for (peer, connection), frame in zip(connections.items(), requests, strict=True):
            with self.blaming(peer):
                connection.send(frame)
        replies = []
        for peer, connection in connections.items():
            with self.blaming(peer):
                replies.append(connection.receive())
        return [reply.json() for reply in replies]

    def follow(self, requests: dict[Peer, Frame], progress: Progress) -> dict[Peer, Any]:
        """Like `exchange`, for long work that reports its progress. The peers stop when this side goes."""
        results: dict[Peer, Any] = {}
        with ExitStack() as stack:
            working = {peer: stack.enter_context(self.talking_to(peer, limits.SLOW_SECONDS)) for peer in requests}
            for peer, connection in working.items():
                with self.blaming(peer):
                    connection.send(requests[peer])
            while len(results) < len(working):
                for peer in working.keys() - results.keys():
                    with self.blaming(peer):
                        reply = working[peer].receive()
                    if reply.kind == Kind.PROGRESS:
                        progress(reply.key)
                    else:
                        results[peer] = reply.json()
        return results

    @contextmanager
    def blaming(self, peer: Peer) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.explain(peer, error) from None

    def explain(self, peer: Peer, error: OSError) -> Error:
        """Turn a broken connection into an error that names the peer, or says that the group is gone."""
        if isinstance(error, Error):
            return error
        _close_all({peer: self._idle.pop(peer, [])})
        if isinstance(error, BlockingIOError):  # The kernel's time-out.
            error = TimeoutError("timed out")
        if not isinstance(error, TimeoutError):
            try:
                self.give_back(peer, self.connect(peer))
            except NotFoundError as released:
                return released
            except UnavailableError:
                pass
        return UnavailableError(f"Lost the connection to {self.describe(peer)}: {error}.")

    def describe(self, peer: Peer) -> str:
        kind, _, number = peer.partition("/")
        node = self.access.nodes[int(number) if kind == "nodes" else self.access.rank_nodes[int(number)]]
        place = f"node {node.id} ({node.host})"
        return f"{place if kind == 'nodes' else f'rank {number} on {place}'} of group {self.access.name!r}"

    def endpoint(self, peer: Peer) -> Endpoint:
        kind, _, number = peer.partition("/")
        if kind == "nodes":
            return self.access.nodes[int(number)].endpoint
        # A rank that has been replaced listens elsewhere, so its node is asked each time.
        node = self.nodes[self.access.rank_nodes[int(number)]]
        return codec.decode(Endpoint, self.ask(node, "find_rank", rank=int(number)))

    def _dial(self, peer: Peer) -> socket.socket:
        endpoint = self.endpoint(peer)
        kind, _, number = peer.partition("/")
        if self.home == (peer if kind == "nodes" else self.nodes[self.access.rank_nodes[int(number)]]):
            return _dial_local(endpoint)
        sock = socket.create_connection((endpoint.address, endpoint.port), limits.CONNECT_SECONDS)
        tune(sock, limits.CUT_OFF_SECONDS if kind == "nodes" else limits.SILENCE_SECONDS)
        return sock

    def _introduce(self, peer: Peer, stream: Stream) -> Connection:
        connection = Connection(stream)
        try:
            stream.settimeout(limits.SILENCE_SECONDS)
            handshake.introduce(connection, self.access.group, self.access.secret)
            _rest(peer, stream)
        except BaseException:
            stream.close()
            raise
        return connection


def _rest(peer: Peer, stream: Stream) -> None:
    """Set the time-out of the fast paths. A rank gets none, since a user's method may take any time."""
    seconds = limits.SILENCE_SECONDS if not peer.startswith("ranks") else None
    if seconds and isinstance(stream, socket.socket) and sys.platform == "linux":
        # Python's own time-out costs one more system call for each read and write.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            stream.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), 0))
        seconds = None
    stream.settimeout(seconds)


def _dial_local(endpoint: Endpoint) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect("\0" + endpoint.local)
    except BaseException:
        sock.close()
        raise
    return sock


def _is_stale(connection: Connection) -> bool:
    """An idle connection has nothing to read, unless its peer has hung up."""
    if not isinstance(connection.stream, socket.socket):
        return bool(getattr(connection.stream, "closed", False))
    if not hasattr(select, "poll"):
        return False
    poll = select.poll()
    poll.register(connection.stream, select.POLLIN)
    return bool(poll.poll(0))


def _close_all(idle: dict[Peer, list[Connection]]) -> None:
    for connections in idle.values():
        while connections:
            connections.pop().close()


def _forget_after_fork() -> None:
    """Parent and child must not read each other's replies. Closing a relay would end it for the parent too."""
    for link in list(_links.values()):
        for connections in link._idle.values():
            connections[:] = [connection for connection in connections if isinstance(connection.stream, socket.socket)]
        _close_all(link._idle)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
