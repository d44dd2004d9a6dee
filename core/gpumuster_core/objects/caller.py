"""The caller's side of the call protocol.

What every call runs has plain loops. Before Python 3.12 a comprehension is a function, and costs a measurable part of
an empty call.
"""

import marshal
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Any, NoReturn

from gpumuster_core import handles
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import DeadlineError, InvalidError, RankError, StateError, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.connection import Lost, PeerConnection, deadline_in, has_passed
from gpumuster_core.link.membership import Access, Peer
from gpumuster_core.link.pool import NODE_VARIABLE, Exchange, Link
from gpumuster_core.objects import futures, protocol
from gpumuster_core.objects.cursor import END, Cursor
from gpumuster_core.objects.lease import SequencerLease
from gpumuster_core.objects.listening import Listener
from gpumuster_core.objects.lock import Call, Chain, current_call, new_call_id
from gpumuster_core.objects.protocol import (
    AS_JSON,
    CREATE,
    MARSHAL_VERSION,
    MARSHALLED,
    PACKED,
    WITH_OUTPUT,
    InterruptCall,
    Message,
    pack_header,
)
from gpumuster_core.objects.sending import Pickled, send, send_to_all, write
from gpumuster_core.serialization import pickling, shipping
from gpumuster_core.wire.frames import Frame, Kind

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# An enum is slow to give its members.
_CURSOR, _OUTPUT, _PICKLE = Kind.CURSOR, Kind.OUTPUT, Kind.PICKLE
_FAILURES = (Kind.RAISED, Kind.ERROR)
_INTERRUPT_SECONDS = 2
_WITH_NEW_CODE = (".share", ".spawn", ".apply")  # These bring their modules even if the rank has an earlier version.


@dataclass(frozen=True)
class Target:
    """An object on one rank, or with None on all, or what the attributes in `path` lead to from there.

    A slice of a spawn has None, and its ranks as `present`. A respawn goes to all, and has there those with work to do.
    """

    link: Link
    entry: ObjectEntry
    rank: int | None
    path: tuple[str, ...] = ()
    timeout: float | None = None
    flags: int = 0
    present: tuple[int, ...] = ()
    quiet: bool = False

    def __str__(self) -> str:
        return ".".join((self.entry.name, *self.path))

    def to_fields(self) -> handles.Fields:
        """As part of a pickled handle."""
        entry = self.entry
        return {
            "group": self.link.access.to_fields(),
            "name": entry.name,
            "generation": entry.generation,
            "type": entry.type,
            "owner": entry.rank,
            "methods": entry.methods,
            "concurrent": entry.concurrent,
            "rank": self.rank,
            "ranks": self.present,
            "path": self.path,
            "timeout": self.timeout,
        }

    @classmethod
    def from_fields(cls, fields: handles.Fields) -> "Target":
        link = Link.to(Access.from_fields(fields["group"]))
        entry = ObjectEntry(
            fields["name"],
            fields["generation"],
            fields["type"],
            fields["owner"],
            fields["methods"],
            fields["concurrent"],
        )
        return cls(link, entry, fields["rank"], fields["path"], fields["timeout"], present=fields.get("ranks", ()))

    @property
    def is_whole(self) -> bool:
        """False for an attribute, and for some of a spawn's instances."""
        return not (self.path or self.present) and self.rank == self.entry.rank

    @property
    def rank_numbers(self) -> Sequence[int]:
        """The ranks that a call goes to, in the order of its results."""
        if self._is_to_all:
            return range(len(self.link.ranks))
        return self.present if self.rank is None else [self.rank]

    @cached_property
    def _is_to_all(self) -> bool:
        return self.rank is None and (not self.present or bool(self.flags & CREATE))

    @cached_property
    def _has_a_screen(self) -> bool:
        """Neither the service has one, nor a rank or its child. What a run's calls print is in the run's output."""
        return not (self.flags & AS_JSON or NODE_VARIABLE in os.environ)

    @cached_property
    def _ranks(self) -> Sequence[Peer]:
        ranks = [self.link.ranks[rank] for rank in self.rank_numbers]
        for rank in ranks:
            self.link.prune(rank)
        return ranks

    @cached_property
    def _order(self) -> tuple[object, ...]:
        return self.entry.generation, self.rank, self.present

    def call(self, method: str, arguments: Sequence[Arguments]) -> Any:
        """With one set of arguments, or on all ranks perhaps with one for each."""
        call = current_call()
        requests = self._requests(call, method, arguments)
        if not (call.lock or call.executors):
            return self._exchange(method, requests)
        call.begin_waiting()
        try:
            if call.executors:
                try:
                    futures.catch_up(self._order, self.timeout)
                except TimeoutError:
                    raise self._late(self._ranks[0].number, method) from None
            return self._exchange(method, requests)
        finally:
            call.end_waiting()

    def future(self, method: str, arguments: Sequence[Arguments]) -> Future[Any]:
        requests = self._requests(current_call(), method, arguments)
        # The caller may change its tensors as soon as this returns.
        copies = [replace(request, buffers=list(map(bytearray, request.buffers))) for request in requests]
        order = None if self.entry.concurrent else self._order
        return futures.in_background(lambda: self._exchange(method, copies), order)

    def _requests(self, call: Call, method: str, arguments: Sequence[Arguments]) -> list[Pickled]:
        chain, flags = call.chain, self.flags | WITH_OUTPUT if self._has_a_screen or call.listener else self.flags
        if chain and self._is_to_all and self.entry.generation in chain:
            raise StateError(f"A call to all of {self} cannot be made from within another. Call them by index.")
        requests = []
        for args, kwargs in arguments:
            message = (self.path, method, args, kwargs)
            if type(method) is str and not kwargs and (not args or protocol.ATOMS.issuperset(map(type, args))):
                try:
                    body = marshal.dumps(message, MARSHAL_VERSION)
                except ValueError:  # marshal refuses a string of 2 GiB or more, which pickle takes.
                    pass
                else:
                    requests.append(Pickled(self.entry.generation, flags | MARSHALLED, chain, body))
                    continue
            requests.append(self._pickle_with_modules(flags, chain, method, message))
        return requests

    def _pickle_with_modules(self, flags: int, chain: Chain, method: str, message: Message) -> Pickled:
        what = f"An argument of {self}.{method.lstrip('.')}"
        modules: set[str] = set()
        if method not in _WITH_NEW_CODE:
            code: set[Any] = set()
            frame = pickling.dump(message, what, code.add)
            modules = shipping.modules_of(code)
            if modules <= self.link.shipped[self._order]:
                return Pickled(self.entry.generation, flags, chain, frame.body, frame.buffers)
        frame = shipping.pack(message, what, defines=bool(self.flags & CREATE))
        return Pickled(self.entry.generation, flags | PACKED, chain, frame.body, frame.buffers, frozenset(modules))

    def _exchange(self, method: str, requests: Sequence[Pickled]) -> Any:
        if self.rank is None:
            return (self._exchange_with_all if self._is_to_all else self._exchange_with_some)(method, requests)
        # Ctrl-C stops a spawn's method. A shared object finishes its call, since others rely on its state.
        call_id = new_call_id() if self.entry.rank is None else 0
        request, exchange = requests[0], Exchange(self.link, deadline_in(self.timeout))
        try:
            with exchange:
                connection = exchange.take(self._ranks[0])
                pickles = send((connection,), request, pack_header(request.flags, request.causes, (), call_id))
                if not pickles:
                    reply = self._receive(connection)
                    if request.modules and reply.kind != Kind.ERROR:
                        self.link.shipped[self._order] |= request.modules
                    if reply.kind == _CURSOR:
                        exchange.connections.clear()
                        return Cursor(str(self), connection, self._advance)
        except BaseException as error:
            if call_id and isinstance(error, KeyboardInterrupt):
                self._interrupt(call_id)
            self._fail(self.rank, method, error, exchange.deadline)
        return self._unpickle(pickles)[0] if pickles else self._result(self.rank, reply)

    def _receive(self, connection: PeerConnection) -> Frame:
        reply = connection.receive()
        return Listener(self.link, [connection], quiet=self.quiet).replies(reply)[0] if reply.kind == _OUTPUT else reply

    def _advance(self, connection: PeerConnection) -> Any:
        assert self.rank is not None
        call = current_call()
        request = self._requests(call, ".advance", [((), {})])[0]
        exchange = Exchange(self.link, deadline_in(self.timeout), pinned={connection.peer: connection})
        call.begin_waiting()
        try:
            with exchange:  # If it closes the connection, later steps fail too, and do not pass for the end.
                exchange.take(connection.peer, [connection.peer])
                write((connection,), request, pack_header(request.flags, request.causes, (), 0))
                reply = self._receive(connection)
        except BaseException as error:
            self._fail(self.rank, "next", error, exchange.deadline)
        finally:
            call.end_waiting()
        return END if reply.kind == _CURSOR else self._result(self.rank, reply)

    def _exchange_with_some(self, method: str, requests: Sequence[Pickled]) -> list[Any]:
        """The instances are called at once, but as if each by its index: without the lease."""
        call_id, exchange = new_call_id(), Exchange(self.link, deadline_in(self.timeout))
        try:
            with exchange:
                self._connect_to_all(exchange)
                for connection, request in zip(exchange.connections, cycle(requests)):
                    header = pack_header(request.flags, request.causes, self.present, call_id)
                    write((connection,), request, header)
                replies = Listener(self.link, exchange.connections, quiet=self.quiet).replies()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._interrupt(call_id)
            self._fail(self.present[0], method, error, exchange.deadline)
        return self._results(requests, replies)

    def _exchange_with_all(self, method: str, requests: Sequence[Pickled]) -> list[Any]:
        lease = SequencerLease.resume(self.entry.generation) or SequencerLease(self.link, self.entry.generation)
        call_id, exchange = new_call_id(), Exchange(self.link, deadline_in(self.timeout))
        exchange.connections += lease.connections
        try:
            with exchange:  # If it closes the connections, rank 0 sees that and frees the ranks.
                if not lease.grant or lease.deadline or exchange.deadline:
                    self._connect_to_all(exchange)
                    lease.connections, lease.deadline = exchange.connections.copy(), exchange.deadline
                pickles = send_to_all(lease, requests, self.present, call_id)
                if not pickles:
                    replies = Listener(self.link, lease.connections, quiet=self.quiet).replies()
                exchange.connections.clear()  # They stay with the lease.
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._interrupt(call_id)
            self._fail(0, method, error, exchange.deadline)
        if pickles:
            lease.keep()
            return self._unpickle(pickles)
        for reply in replies:
            if reply.kind in _FAILURES:
                lease.end()
                break
        else:
            lease.keep()
        return self._results(requests, replies)

    def _results(self, requests: Sequence[Pickled], replies: Sequence[Frame]) -> list[Any]:
        results = []
        for peer, reply in zip(self._ranks, replies, strict=True):
            if reply.kind in _FAILURES:
                cause = _at_fault(replies)
                self._result(self._ranks[cause].number, replies[cause])
            results.append(self._result(peer.number, reply))
        if requests[0].modules:
            self.link.shipped[self._order] |= frozenset.intersection(*(request.modules for request in requests))
        return results

    def _connect_to_all(self, exchange: Exchange) -> None:
        """Each connection watches all ranks, because any rank may be waiting in a collective for a stopped one."""
        ranks = self._ranks
        for connection in exchange.connections:
            if connection.deadline is not None:
                connection.reset()
            connection.deadline, connection.watched = exchange.deadline, ranks
        for peer in ranks[len(exchange.connections) :]:
            try:
                exchange.take(peer, ranks)
            except UnavailableError as error:
                if has_passed(exchange.deadline):
                    raise Lost(peer, "deadline") from None
                raise self._unreachable(peer.number, error) from None

    def _interrupt(self, call_id: int) -> None:
        fanout.ask_each(self.link, dict.fromkeys(self._ranks, InterruptCall(call_id)), _INTERRUPT_SECONDS)

    def _unpickle(self, pickles: list[bytes]) -> list[Any]:
        results = []
        try:
            for pickled in pickles:
                results.append(pickle.loads(pickled))
        except Exception as error:
            raise self._cannot_unpickle(error) from error
        return results

    def _cannot_unpickle(self, error: Exception) -> InvalidError:
        return InvalidError(f"The call to {self} worked, but its result cannot be unpickled: {error!r}")

    def _result(self, rank: int, reply: Frame) -> Any:
        if reply.kind == _PICKLE and not self.flags & AS_JSON:
            try:
                return pickle.loads(reply.body, buffers=reply.buffers)
            except Exception as error:
                raise self._cannot_unpickle(error) from error
        if reply.kind == Kind.RAISED:
            raise protocol.exception_of(reply._replace(buffers=()) if self.flags & AS_JSON else reply)
        if reply.kind == Kind.REFERENCE:
            path, methods = reply._replace(kind=Kind.JSON).json()
            fields = Target(self.link, self.entry, rank, tuple(path), self.timeout).to_fields()
            if methods is None:
                return handles.load(
                    handles.VERSION, "method", {**fields, "path": tuple(path[:-1]), "method": path[-1], "each": False}
                )
            return handles.load(handles.VERSION, "object", {**fields, "own_methods": methods})
        return reply.json()

    def _fail(self, rank: int, method: str, error: BaseException, deadline: float | None) -> NoReturn:
        """Raise what the user sees of an exchange that failed. `rank` is named unless the error blames another."""
        self.link.shipped.pop(self._order, None)
        if not isinstance(error, UnavailableError):
            raise error
        lost = error.__cause__
        if isinstance(lost, Lost) and self.rank is None:
            blamed = lost.peer
            on_its_node = (peer.number for peer in self._ranks if self.link.node_of(peer) == blamed)
            rank = next(on_its_node, rank) if blamed.kind == "nodes" else blamed.number
        raise self._late(rank, method) if has_passed(deadline) else self._unreachable(rank, error) from None

    def _late(self, rank: int, method: str) -> DeadlineError:
        return DeadlineError(
            f"{self}.{method.lstrip('.')} on rank {rank} did not answer within {self.timeout:g} s, which is its "
            "timeout. If it had begun, it goes on."
        )

    def _unreachable(self, rank: int, error: UnavailableError) -> RankError:
        host = self.link.access.nodes[self.link.access.rank_nodes[rank]].host
        return RankError(f"Rank {rank}, which holds {self}, has died or cannot be reached. {error}", rank, host)


def _at_fault(replies: Sequence[Frame]) -> int:
    """The position of the reply that has the root cause. A rank that lost its peer in a collective is a consequence."""
    failed = [position for position, reply in enumerate(replies) if reply.kind in _FAILURES]
    return min(failed, key=lambda position: protocol.is_lost_peer(bytes(replies[position].body).decode()))
