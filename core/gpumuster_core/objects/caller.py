"""The caller's side of the call protocol."""

import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from gpumuster_core import handles
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import DeadlineError, Error, InvalidError, RankError, StateError, UnavailableError
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import futures, protocol
from gpumuster_core.objects.lease import SequencerLease
from gpumuster_core.objects.lock import Chain, context, new_call_id
from gpumuster_core.objects.protocol import AS_JSON, PACKED, PREFIX, TO_ALL, Epoch
from gpumuster_core.serialization import pickling, shipping
from gpumuster_core.wire.frames import Buffer, Connection, Frame, Kind

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Request = tuple[int, Frame]
"""Flags, and the pickled message."""

_FAILURES = (Kind.RAISED, Kind.ERROR)
_NO_EPOCH = Epoch(0, 0)
_INTERRUPT_SECONDS = 2


@dataclass(frozen=True)
class Target:
    """An object on one rank, or with None on all, or what the attributes in `path` lead to from there."""

    link: Link
    entry: ObjectEntry
    rank: int | None
    path: tuple[str, ...] = ()
    timeout: float | None = None
    flags: int = 0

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
        return cls(link, entry, fields["rank"], fields["path"], fields["timeout"])

    @cached_property
    def _ranks(self) -> Sequence[int]:
        ranks = range(len(self.link.access.rank_nodes)) if self.rank is None else [self.rank]
        for rank in ranks:
            self.link.prune(f"ranks/{rank}")
        return ranks

    @cached_property
    def _order(self) -> tuple[int, int | None]:
        return self.entry.generation, self.rank

    def call(self, method: str, arguments: Sequence[Arguments]) -> Any:
        """With one set of arguments, or on all ranks perhaps with one for each."""
        call = context.call
        requests = [self._request(call.chain, method, *given) for given in arguments]
        call.begin_waiting()
        try:
            if call.executors:
                try:
                    futures.catch_up(self._order, self.timeout)
                except TimeoutError as error:
                    self._fail(self._ranks[0], method, error)
            return self._exchange(method, requests)
        finally:
            call.end_waiting()

    def future(self, method: str, arguments: Sequence[Arguments]) -> Future[Any]:
        requests = [self._request(context.call.chain, method, *given) for given in arguments]
        # The caller may change its tensors as soon as this returns.
        copies = [(flags, frame._replace(buffers=list(map(bytearray, frame.buffers)))) for flags, frame in requests]
        order = None if self.entry.concurrent else self._order
        return futures.in_background(lambda: self._exchange(method, copies), order)

    def _request(self, chain: Chain, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        if self.rank is None:
            if self.entry.generation in chain:
                raise StateError(f"A call to all of {self} cannot be made from within another. Call them by index.")
            chain = (*chain, self.entry.generation)
        message = (chain, self.path, method, args, kwargs)
        if not kwargs and protocol.ATOMS.issuperset(map(type, args)):
            return self.flags, Frame(Kind.CALL, pickle.dumps(message, 5))
        what = f"An argument of {self}.{method.lstrip('.')}"
        code: set[Any] = set()
        frame = pickling.dump(message, what, code.add)
        known = self.link.shipped[self._order]
        if (modules := shipping.modules_of(code)) <= known:
            return self.flags, frame
        known |= modules
        return self.flags | PACKED, shipping.pack(message, what)

    def _frame(self, request: Request, call_id: int = 0, flags: int = 0, epoch: Epoch = _NO_EPOCH) -> Frame:
        own, frame = request
        prefix = PREFIX.pack(own | flags, epoch.number, epoch.port, call_id)
        return Frame(Kind.CALL, prefix + frame.body, frame.buffers, self.entry.generation)

    def _exchange(self, method: str, requests: Sequence[Request]) -> Any:
        if self.rank is None:
            return self._exchange_with_all(method, requests)
        rank, connection = self._ranks[0], None
        # Ctrl-C stops a spawn's method. A shared object finishes its call, since others rely on its state.
        call_id = new_call_id() if self.entry.rank is None else 0
        try:
            connection = self.link.take(f"ranks/{rank}")
            if self.timeout is not None:
                connection.stream.settimeout(self.timeout)
            connection.send(self._frame(requests[0], call_id))
            reply = connection.receive()
        except BaseException as error:
            if connection:
                connection.close()  # Its reply may still come, and must not answer a later call.
            if call_id and isinstance(error, KeyboardInterrupt):
                self._interrupt(call_id)
            self._fail(rank, method, error)
        if reply.kind == Kind.CURSOR:
            return Cursor(self, connection)
        if self.timeout is not None:
            connection.stream.settimeout(None)
        self._give_back(rank, connection)
        return self._result(rank, reply)

    def _exchange_with_all(self, method: str, requests: Sequence[Request]) -> list[Any]:
        lease = SequencerLease.resume(self.entry.generation) or SequencerLease(self.entry.generation, self._give_back)
        connections, replies, rank, call_id = lease.connections, [], 0, new_call_id()
        try:
            for rank in self._ranks[len(connections) :]:
                connections.append(self.link.take(f"ranks/{rank}"))
            for connection in connections if self.timeout is not None else ():
                connection.stream.settimeout(self.timeout)
            pieces: list[Buffer] = []
            for rank, connection in enumerate(connections):
                if not pieces or len(requests) > 1:
                    request = requests[rank % len(requests)]
                    pieces = self._frame(request, call_id, TO_ALL, lease.epoch or _NO_EPOCH).pieces()
                for piece in pieces:
                    connection.stream.sendall(piece)
                if lease.epoch is None:
                    lease.await_grant()
                    pieces = []
            for rank in self._ranks:
                replies.append(connections[rank].receive())
        except BaseException as error:
            lease.abandon()
            if isinstance(error, KeyboardInterrupt):
                self._interrupt(call_id)
            self._fail(rank, method, error)
        failed = [rank for rank, reply in enumerate(replies) if reply.kind in _FAILURES]
        for connection in connections if self.timeout is not None else ():
            connection.stream.settimeout(None)
        lease.end() if failed else lease.keep()
        if failed:
            # A rank that lost its peer in a collective is a consequence.
            cause = min(failed, key=lambda rank: protocol.is_lost_peer(bytes(replies[rank].body).decode()))
            self._result(cause, replies[cause])
        return [self._result(rank, reply) for rank, reply in enumerate(replies)]

    def _interrupt(self, call_id: int) -> None:
        for rank in self._ranks:
            with suppress(Error):
                self.link.ask(f"ranks/{rank}", "interrupt_call", _INTERRUPT_SECONDS, call_id=call_id)

    def _give_back(self, rank: int, connection: Connection) -> None:
        self.link.give_back(f"ranks/{rank}", connection)

    def _result(self, rank: int, reply: Frame) -> Any:
        if reply.kind == Kind.PICKLE and not self.flags & AS_JSON:
            try:
                return pickle.loads(reply.body, buffers=reply.buffers)
            except Exception as error:
                raise InvalidError(
                    f"The call to {self} worked, but its result cannot be unpickled: {error!r}"
                ) from error
        if reply.kind == Kind.RAISED:
            raise protocol.exception_of(reply._replace(buffers=()) if self.flags & AS_JSON else reply)
        if reply.kind == Kind.REFERENCE:
            path, methods = reply._replace(kind=Kind.JSON).json()
            fields = Target(self.link, self.entry, rank, tuple(path), self.timeout).to_fields()
            return handles.load(handles.VERSION, "object", {**fields, "own_methods": methods})
        return reply.json()

    def _fail(self, rank: int, method: str, error: BaseException) -> NoReturn:
        self.link.shipped.pop(self._order, None)
        if isinstance(error, TimeoutError) and self.timeout is not None:
            raise DeadlineError(
                f"{self}.{method.lstrip('.')} on rank {rank} did not answer within {self.timeout:g} s, which is its "
                "timeout. If it had begun, it goes on."
            ) from None
        if isinstance(error, OSError):
            error = self.link.explain(f"ranks/{rank}", error)
        if isinstance(error, UnavailableError):
            host = self.link.access.nodes[self.link.access.rank_nodes[rank]].host
            raise RankError(
                f"Rank {rank}, which holds {self}, has died or cannot be reached. {error}", rank, host
            ) from None
        raise error


class Cursor(Iterator[Any]):
    """An iterator that stays on its rank. It lives as long as its connection, so nothing has to count references."""

    def __init__(self, target: Target, connection: Connection) -> None:
        self._target = target
        self._connection: Connection | None = connection
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def __next__(self) -> Any:
        target, call = self._target, context.call
        assert target.rank is not None
        if os.getpid() != self._pid:
            raise StateError(f"An iterator over {target} belongs to the process that began it. Begin another here.")
        with self._lock:
            if self._connection is None:
                raise StopIteration
            call.begin_waiting()
            try:
                self._connection.send(target._frame(target._request(call.chain, ".advance", (), {})))
                reply = self._connection.receive()
            except BaseException as error:
                self._connection.close()  # Later steps fail too, and do not pass for the end.
                target._fail(target.rank, "next", error)
            finally:
                call.end_waiting()
        if reply.kind == Kind.CURSOR:
            self.close()
            raise StopIteration
        return target._result(target.rank, reply)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and os.getpid() == self._pid:
            connection.close()

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator over a shared object stays in its process")
