"""One process's connections to the node servers and ranks of one group."""

import math
import os
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import ClassVar, Self

from gpumuster_core import limits
from gpumuster_core.errors import Error, NotFoundError, UnavailableError
from gpumuster_core.link import dialing
from gpumuster_core.link.connection import (
    LOOKS,
    Lost,
    PeerConnection,
    deadline_in,
    has_passed,
    is_silence,
    seconds_until,
    sooner,
)
from gpumuster_core.link.membership import Access, FindRank, ListStoppedRanks, Peer
from gpumuster_core.system import threads
from gpumuster_core.wire import handshake
from gpumuster_core.wire.frames import Kind, Stream
from gpumuster_core.wire.messages import Reply, Request
from gpumuster_core.wire.server import Endpoint

NODE_VARIABLE = "GPUMUSTER_NODE_SOCKET"
"""Tells a rank and its children which node they are on, since simulated nodes share a machine."""

Progress = Callable[[int], object]
"""Is told how many more bytes are done."""

_links: weakref.WeakValueDictionary[tuple[str, str], "Link"] = weakref.WeakValueDictionary()
_all_links: weakref.WeakSet["Link"] = weakref.WeakSet()


class Link:
    """Connects directly where it can and through the service's relay otherwise. Safe across threads and forks."""

    of_this_rank: ClassVar["Link | None"] = None
    """In a rank and its forked children, the link to the rank's own group."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.nodes = [Peer("nodes", position) for position in range(len(access.nodes))]
        self.ranks = [Peer("ranks", rank) for rank in range(len(access.rank_nodes))]
        self.shards = [Peer("shards", rank) for rank in range(len(access.rank_nodes))]
        self.own_rank: int | None = None
        """The rank of the group that this process is, if it is one."""
        self.replace_dead_ranks: Callable[[], None] | None = None
        """Only a client of the service can do that."""
        self.ask_why_released: Callable[[], str] | None = None
        """Only a client of the service can do that too."""
        self.shipped: defaultdict[object, set[str]] = defaultdict(set)
        """The modules that each shared object's rank is known to have."""
        self.relayed = self._relay_only = bool(access.relay) and os.environ.get("GPUMUSTER_RELAY") == "1"
        self._unreachable: Peer | None = None  # The peer whose failed dial has put this link on the relay.
        self._retry_at = math.inf
        self._reached_directly: set[Peer] = set()  # Nodes.
        self._idle: defaultdict[Peer, list[PeerConnection]] = defaultdict(list)
        weakref.finalize(self, _close_all, self._idle)
        _all_links.add(self)

    @staticmethod
    def to(access: Access) -> "Link":
        """The link that all handles to this group share. A handle from a rank so gets the client's way to the relay."""
        key = access.group, access.secret
        return _links.get(key) or _links.setdefault(key, Link(access))

    @staticmethod
    def of_node(access: Access, position: int | None) -> "Link":
        """A node server's own link, with its position among the group's nodes. It reaches the others by TCP."""
        link = Link(access)
        link.home = None if position is None else link.nodes[position]
        return link

    @cached_property
    def home(self) -> Peer | None:
        """The node whose memory this process may map, if any."""
        if not self.access.secret or self._relay_only or sys.platform != "linux":
            return None
        told = os.environ.get(NODE_VARIABLE)
        for peer, node in zip(self.nodes, self.access.nodes, strict=True):
            if told in (None, node.endpoint.local):
                try:
                    dialing.dial_local(node.endpoint, limits.CONNECT_SECONDS).close()
                except BlockingIOError:  # It is here, and its queue is full.
                    return peer
                except OSError as error:
                    dialing.check_own_fault(error)
                else:
                    return peer
        return None

    @cached_property
    def apart(self) -> "Link":
        """Connections of their own, for frequent requests that nodes answer in Python. See `Session.keeps_thread`."""
        link = Link(self.access)
        link.home = self.home
        return link

    def ask(self, peer: Peer, request: Request[Reply], timeout: float | None = None) -> Reply:
        """One peer's reply. `fanout` states the rule for deadlines, which holds here too."""
        return Exchange(self, self.deadline_for(request, timeout)).ask(peer, request)

    def deadline_for(self, request: Request[Reply], timeout: float | None) -> float | None:
        return deadline_in(self.access.silence_timeout if timeout is None and not request.is_long else timeout)

    def take(self, peer: Peer, deadline: float | None = None, watched: Sequence[Peer] | None = None) -> PeerConnection:
        """A connection for one `Exchange`, which waits as `PeerConnection` says."""
        try:
            connection = self._idle[peer].pop()
        except IndexError:
            connection = self.connect(peer, deadline, watched)
        connection.deadline = deadline
        if watched is not None:
            connection.watched = watched
        return connection

    def give_back(self, connection: PeerConnection) -> None:
        idle = self._idle[connection.peer]
        # A rank keeps a thread for each connection, so a burst of callers must not leave all of theirs behind.
        if len(idle) >= limits.IDLE_CONNECTIONS or (connection.is_relayed and not self._stays_on_relay()):
            connection.close()
        else:
            connection.reset()
            idle.append(connection)

    def prune(self, peer: Peer) -> None:
        """Close idle connections whose peer has hung up, as a rank does when it is replaced."""
        idle = self._idle[peer]
        with suppress(IndexError):  # Another thread has taken the rest.
            for _ in range(len(idle)):
                connection = idle.pop(0)
                if connection.is_stale():
                    connection.close()
                else:
                    idle.append(connection)

    def connect(
        self, peer: Peer, deadline: float | None = None, watched: Sequence[Peer] | None = None
    ) -> PeerConnection:
        """A new, authenticated connection."""
        try:
            return self._connect(peer, deadline, watched)
        except NotFoundError as released:
            if self.ask_why_released is None:
                raise
            raise NotFoundError(f"{released} {self.ask_why_released()}".rstrip()) from None

    def _connect(self, peer: Peer, deadline: float | None, watched: Sequence[Peer] | None) -> PeerConnection:
        if not self.access.secret:
            raise NotFoundError(
                f"This handle was pickled by gpumuster 0.1, and its group {self.access.name!r} is gone. "
                "A handle holds no data: keep a tensor's rows with save(), and an object with gm.fetch()."
            )
        if peer.kind == "nodes":  # However long its work may take, a node server that runs shakes hands at once.
            deadline, watched = sooner(deadline, self.access.silence_timeout), ()
        failure: Lost | None = None
        if not self.relayed or self.node_of(peer) == self.home:
            # Silence from a node that has never answered may be a firewall's, so half the time is kept for the relay.
            untried = bool(self.access.relay) and peer.kind == "nodes" and peer not in self._reached_directly
            limit = (
                sooner(None, seconds_until(deadline) / 2) if deadline and untried and peer != self.home else deadline
            )
            try:
                return self._connect_directly(peer, limit, watched)
            except Lost as lost:
                failure = lost
            if not self.access.relay or (failure.why in ("stopped", "deadline") and limit == deadline):
                raise self._cannot_reach(failure) from failure
        try:
            connection = self._connect_by_relay(peer, deadline, watched)
        except Lost as lost:
            failure = lost if failure is None or lost.why in ("stopped", "deadline") else failure
            raise self._cannot_reach(failure) from failure
        except UnavailableError as refusal:  # A proxy's. The peer may be dead all the same.
            if failure is None:
                raise
            raise UnavailableError(f"{self._cannot_reach(failure)} The relay has failed too. {refusal}") from failure
        if not self.relayed:
            self._unreachable, self._retry_at, self.relayed = peer, time.monotonic() + limits.REDIAL_SECONDS, True
        return connection

    def find_stopped(self, peers: Sequence[Peer], deadline: float | None = None) -> list[Peer]:
        """Those of the ranks that their nodes see stopped. Raises `Lost` if one of those nodes is stopped itself."""
        stopped: set[int] = set()
        patience = self.access.silence_timeout * (LOOKS - 1) / LOOKS  # One look's time has passed before this is asked.
        for node in dict.fromkeys(map(self.node_of, peers)):
            try:
                stopped.update(Exchange(self, sooner(deadline, patience)).ask(node, ListStoppedRanks()))
            except Error as error:  # A peer that is gone is not looked for here. Its own connection breaks.
                if is_silence(error) and not has_passed(deadline):
                    raise Lost(node, "stopped") from None
        return [peer for peer in peers if peer.kind != "nodes" and peer.number in stopped]

    def explain(self, lost: Lost, deadline: float | None = None) -> Error:
        """The error that names the peer, or says that the group is gone. Raise it from `lost`."""
        peer = lost.peer
        if lost.why in ("stopped", "deadline"):
            return self._cannot_reach(lost)
        _close_all({peer: self._idle.pop(peer, [])})
        if lost.why == "closed":
            try:
                self.give_back(self.connect(peer, sooner(deadline, self.access.silence_timeout)))
            except NotFoundError as released:
                return released
            except UnavailableError:
                pass
        return UnavailableError(f"Lost the connection to {self.describe(peer)}: {lost}.")

    def node_of(self, peer: Peer) -> Peer:
        return peer if peer.kind == "nodes" else self.nodes[self.access.rank_nodes[peer.number]]

    def describe(self, peer: Peer) -> str:
        node = self.access.nodes[self.node_of(peer).number]
        place = f"node {node.id} ({node.host})"
        return f"{place if peer.kind == 'nodes' else f'rank {peer.number} on {place}'} of group {self.access.name!r}"

    def endpoint(self, peer: Peer, timeout: float | None = None) -> Endpoint:
        if peer.kind == "nodes":
            return self.access.nodes[peer.number].endpoint
        # A rank that has been replaced listens elsewhere, so its node is asked each time.
        return self.ask(self.node_of(peer), FindRank(peer.number), timeout)

    def _cannot_reach(self, lost: Lost) -> UnavailableError:
        reason = str(lost)
        if lost.why in ("stopped", "deadline"):
            reason += (
                ". Its process seems to be stopped or stuck. A process may be silent for "
                f"{self.access.silence_timeout:g} s, and GPUMUSTER_SILENCE_TIMEOUT sets that time"
            )
        return UnavailableError(f"Cannot reach {self.describe(lost.peer)}: {reason}.")

    def _connect_directly(self, peer: Peer, deadline: float | None, watched: Sequence[Peer] | None) -> PeerConnection:
        node, silence_timeout = self.node_of(peer), self.access.silence_timeout
        endpoint = self.endpoint(peer, seconds_until(sooner(deadline, silence_timeout)))
        seconds = seconds_until(sooner(deadline, limits.CONNECT_SECONDS))
        cut_off = limits.CUT_OFF_SECONDS if peer == node else max(silence_timeout, limits.SILENCE_SECONDS)
        try:
            if node == self.home:
                sock = dialing.dial_local(endpoint, seconds)
            else:
                sock = dialing.dial_remote(endpoint, seconds, cut_off)
        except OSError as error:
            dialing.check_own_fault(error)
            raise Lost(peer, "unreachable", error) from None
        connection = self._introduce(peer, sock, deadline, watched)
        self._reached_directly.add(node)
        return connection

    def _connect_by_relay(self, peer: Peer, deadline: float | None, watched: Sequence[Peer] | None) -> PeerConnection:
        from gpumuster_core.wire.relay import RelayStream

        url = f"{self.access.relay}/{peer if peer.kind == 'nodes' else self.ranks[peer.number]}"
        seconds = seconds_until(sooner(deadline, self.access.silence_timeout))
        try:
            stream = RelayStream(url, handshake.relay_pass(self.access.secret), seconds)
        except UnavailableError:  # It names the proxy. As a `Lost`, it would give way to the direct dial's failure.
            raise
        except OSError as error:
            dialing.check_own_fault(error)
            raise Lost(peer, "unreachable", f"the relay does not answer ({error})") from None
        return self._introduce(peer, stream, deadline, watched)

    def _introduce(
        self, peer: Peer, stream: Stream, deadline: float | None, watched: Sequence[Peer] | None
    ) -> PeerConnection:
        try:
            # An idle connection must not keep its link alive.
            find_stopped = partial(Link.find_stopped, weakref.proxy(self))
            connection = PeerConnection(stream, peer, self.access.silence_timeout, find_stopped)
            connection.deadline = deadline
            if watched is not None:
                connection.watched = watched
            connection.session_id = handshake.introduce(connection, self.access.group, self.access.secret)
        except BaseException as error:
            stream.close()
            if isinstance(error, OSError):
                raise Lost(peer, "unreachable", error) from None
            raise
        connection.reset()
        return connection

    def _stays_on_relay(self) -> bool:
        """Now and then the dial that failed is tried again, in the background, since it may take seconds to fail."""
        if time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + limits.REDIAL_SECONDS
            with suppress(Error):
                threads.start("redial", self._redial)
        return self.relayed

    def _redial(self) -> None:
        assert self._unreachable
        with suppress(Lost, Error):
            self._connect_directly(self._unreachable, deadline_in(limits.CONNECT_SECONDS), ()).close()
            self.relayed, self._retry_at = False, math.inf


class Exchange:
    """The connections of one exchange with some peers. Every request, gather, write and call goes through one.

    If its block ends well, they go back to the link. If it raises, for Ctrl-C too, they are closed, because a reply
    that is unread must not answer a later request. A `Lost` then becomes an error that names the peer.

    With `pinned`, connections are kept in that dictionary and not in the link, so a peer sees one session throughout.
    """

    __slots__ = ("_aborted", "_link", "_pinned", "connections", "deadline")

    def __init__(
        self, link: Link, deadline: float | None = None, pinned: dict[Peer, PeerConnection] | None = None
    ) -> None:
        self.deadline = deadline
        self.connections: list[PeerConnection] = []
        self._link = link
        self._pinned = pinned
        self._aborted = False

    def take(self, peer: Peer, watched: Sequence[Peer] | None = None) -> PeerConnection:
        if self._pinned and peer in self._pinned:
            connection = self._pinned[peer]
            connection.deadline, connection.watched = self.deadline, watched or ()
        else:
            connection = self._link.take(peer, self.deadline, watched)
        self.connections.append(connection)
        if self._aborted:
            raise Lost(peer, "closed", "the request was cancelled")
        return connection

    def ask(
        self, peer: Peer, request: Request[Reply], progress: Progress | None = None, watched: Sequence[Peer] = ()
    ) -> Reply:
        """A whole exchange of one request. A long one watches its peer, and also the `watched` ones."""
        with self:
            self._link.prune(peer)
            connection = self.take(peer, (peer, *watched) if request.is_long else ())
            connection.send(request.to_frame())
            reply = connection.receive()
            while reply.kind == Kind.PROGRESS:
                if progress:
                    progress(reply.key)
                reply = connection.receive()
            if reply.kind == Kind.ERROR and self._pinned is None:
                reply.json()  # Raising here closes the connection. A server that is out of threads is about to.
        return request.read_reply(reply)

    def abort(self) -> None:
        """From another thread: make the exchange fail, unless it is over."""
        self._aborted = True
        with suppress(IndexError):
            while True:
                connection = self.connections.pop()
                # Its thread may be about to read. If another one closed it now, a new socket could get its number.
                if self._pinned:
                    self._pinned.pop(connection.peer, None)
                connection.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Whoever pops a connection owns it, so `abort` never hits one that has gone back to the link.
        while self.connections:
            try:
                connection = self.connections.pop()
            except IndexError:
                break
            if error is not None or self._aborted:
                connection.close()
            elif self._pinned is None:
                self._link.give_back(connection)
            else:
                connection.reset()
                self._pinned[connection.peer] = connection
        if isinstance(error, Lost):
            raise UnavailableError(str(error)) if self._aborted else self._link.explain(error, self.deadline) from error
        if error is not None:
            dialing.check_own_fault(error)


def _close_all(idle: dict[Peer, list[PeerConnection]]) -> None:
    for connections in list(idle.values()):
        while connections:
            connections.pop().close()


def _forget_after_fork() -> None:
    """Parent and child must not read each other's replies. `forks` closes the child's copies of the sockets."""
    for link in list(_all_links):
        link._idle.clear()
        link.own_rank = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
