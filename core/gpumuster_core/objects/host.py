"""The rank's side of the call protocol: it holds objects, and serves each call on its connection's thread."""

import operator
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import IOBase
from typing import Any

import torch

from gpumuster_core import text
from gpumuster_core.coordination import names
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import Error, InvalidError, NotFoundError, RankError
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import protocol
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.interrupts import Interrupts
from gpumuster_core.objects.lock import Call, ReentrantLock, context
from gpumuster_core.objects.protocol import (
    AS_JSON,
    CREATE,
    HEADER_BYTES,
    PACKED,
    TO_ALL,
    CallHeader,
    Discard,
    InterruptCall,
    Message,
)
from gpumuster_core.objects.proxy import Handle, SharedObject
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.json_values import from_json, to_json
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.system import streams
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Session

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f".{f.__name__}": f for f in (getattr, setattr, delattr, len, bool, str, iter, next, reversed)},
    **{f".{name}": getattr(operator, name) for name in ("call", "contains", "getitem", "setitem", "delitem")},
    ".fetch": lambda target: target,
}
_END = object()
_NONE = Frame(Kind.PICKLE, pickle.dumps(None, 5))  # The commonest reply.

# A thread that wants the interpreter from a rank that runs pure Python gets it after this long. Python's default is
# 5 ms, and a call needs it at least twice.
_SWITCH_SECONDS = 0.001


@dataclass
class Hosted:
    """An object on its rank. A concurrent one has no lock, and neither has one that is still being made."""

    streams: streams.ObjectStreams
    name: str = ""
    instance: Any = None
    lock: ReentrantLock | None = None


@dataclass(slots=True)
class Served:
    """A call whose method has returned. It is still inside its object until `Host.finish`."""

    reply: Frame
    call: Call
    hosted: Hosted
    has_raised: bool = False


def instance_missing(rank: int) -> NotFoundError:
    return NotFoundError(
        f"The object is no longer on rank {rank}: it has been dropped, or was lost when that rank was replaced. "
        "Make it again."
    )


class Host:
    """Each object gets a stream of its own on each of `gpus`."""

    def __init__(self, link: Link, rank: int, unpacker: Unpacker, gpus: Sequence[torch.device]) -> None:
        self.link = link
        self.rank = rank
        self.name = link.access.nodes[link.access.rank_nodes[rank]].host
        self.unpacker = unpacker
        self.hosted: dict[int, Hosted] = {}
        self._gpus = gpus
        self._cursors: dict[Session, Iterator[Any]] = {}
        self._interrupts = Interrupts()

    def serve(self, session: Session, request: Frame, header: CallHeader | None = None) -> None:
        served = self.perform(session, request, header or CallHeader.of(request))
        self.await_gpus(served)
        self.finish(session, served)

    def perform(
        self, session: Session, request: Frame, header: CallHeader, on_entry: Callable[[], None] | None = None
    ) -> Served:
        """`on_entry` is called when the call has taken the object's lock."""
        flags, call_id = header.flags, header.call_id
        hosted = Hosted(streams.ObjectStreams(self._gpus)) if flags & CREATE else self.hosted.get(request.key)
        if hosted is None:
            raise instance_missing(self.rank)
        hosted.streams.enter()
        message = self._read(request, flags)
        call = context.call = Call(hosted.lock, message[0])
        if hosted.lock:
            # A call to all ranks must happen on all of them, whether or not anybody is left to hear the result.
            hosted.lock.enter(call, bool if flags & TO_ALL else session.client_has_gone)
        try:
            if on_entry:
                on_entry()
            if call_id:
                reply = self._interrupts.run(call_id, self._answer, session, hosted, flags, message)
            else:
                reply = self._answer(session, hosted, flags, message)
        except BaseException as error:
            reply = protocol.raised(error, self.rank, self.name, as_json=bool(flags & AS_JSON))
            return Served(reply, call, hosted, has_raised=True)
        return Served(reply, call, hosted)

    def await_gpus(self, served: Served, unless: Callable[[], bool] | None = None) -> bool:
        """A method is over only when its kernels are. Returns False if one has failed, which becomes the reply."""
        try:
            served.hosted.streams.synchronize(unless)
        except RuntimeError as error:
            served.reply = Frame.of_error(self.gpu_failure() or RankError(str(error), self.rank, self.name))
            return False
        return True

    def gpu_failure(self) -> RankError | None:
        error = streams.sticky_error(self._gpus)
        return RankError(streams.describe_sticky_error(self.rank, error), self.rank, self.name) if error else None

    def finish(self, session: Session, served: Served) -> None:
        """A reply may be views of the object's own tensors, so the next call must wait until it is sent or copied."""
        call = served.call
        try:
            rest = session.send_promptly(served.reply)
        finally:
            if call.lock:
                call.lock.leave(call)
        if rest:
            session.socket.sendall(rest)

    def free(self, generation: int) -> None:
        hosted = self.hosted.pop(generation, None)
        if hosted:
            pickling.stand_ins.pop(id(hosted.instance), None)

    @answers
    def discard(self, session: Session, request: Discard) -> None:
        self.free(request.generation)

    @answers
    def interrupt_call(self, session: Session, request: InterruptCall) -> None:
        self._interrupts.interrupt(request.call_id)

    def _answer(self, session: Session, hosted: Hosted, flags: int, message: Message) -> Frame:
        _, path, method, args, kwargs = message
        if flags & CREATE:
            return pickling.dump(self._create(hosted, *args), "")
        if method == ".advance":
            item = next(self._cursors[session], _END)
            return Frame(Kind.CURSOR) if item is _END else pickling.dump(item, "An item")
        target = hosted.instance
        for name in path:
            target = getattr(target, name)
        if flags & AS_JSON:
            return _call_with_json(target, method, args, kwargs)
        result = (
            _OPERATIONS[method](target, *args, **kwargs)
            if method[0] == "."
            else getattr(target, method)(*args, **kwargs)
        )
        if result is None:
            return _NONE
        if type(result) in protocol.ATOMS:
            return Frame(Kind.PICKLE, pickle.dumps(result, 5))
        if method == ".fetch":
            return pickling.dump(result, "The object", itself=result)
        if (method == ".iter" or _is_lazy(result, target, method)) and not flags & TO_ALL:
            return self._open_cursor(session, result, hosted)
        if result is target:
            return _reference(path, result)
        if method == ".getattr" and not (protocol.is_data(result) or isinstance(result, Handle) or _is_ours(result)):
            return _reference((*path, args[0]), result)
        return pickling.dump(result, f"The result of {method.lstrip('.')}")

    def _read(self, request: Frame, flags: int) -> Message:
        body = memoryview(request.body)[HEADER_BYTES:]
        try:
            if flags & PACKED:
                return self.unpacker.unpack(request._replace(body=body))  # type: ignore[no-any-return]
            return pickle.loads(body, buffers=request.buffers)  # type: ignore[no-any-return]
        except Exception as error:
            raise InvalidError(f"The arguments cannot be unpickled on rank {self.rank}: {error!r}") from None

    def _create(
        self, hosted: Hosted, draft: ObjectEntry, factory: Callable[..., Any], args: Any, kwargs: Any
    ) -> ObjectEntry:
        if draft.rank is None:
            return self._keep(hosted, draft, factory(*args, **kwargs))
        with names.claiming(self.link, draft.name) as claim:
            if isinstance(claim.holder, ObjectEntry):
                return claim.holder
            if claim.holder:
                raise names.taken(self.link, draft.name, claim.holder.kind)
            entry = self._keep(hosted, draft, factory(*args, **kwargs))
            try:
                claim.publish(entry)
            except Error:
                self.free(entry.generation)
                raise
            return entry

    def _keep(self, hosted: Hosted, draft: ObjectEntry, instance: Any) -> ObjectEntry:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        entry = replace(draft, type=type(instance).__name__, methods=protocol.method_names(instance))
        lock = None if entry.concurrent else ReentrantLock()
        self.hosted[entry.generation] = Hosted(hosted.streams, entry.name, instance, lock)
        if not protocol.is_data(instance):
            pickling.stand_ins[id(instance)] = SharedObject(Target(self.link, entry, self.rank))
        return entry

    def _open_cursor(self, session: Session, iterator: Iterator[Any], hosted: Hosted) -> Frame:
        def close() -> None:
            """A generator's `finally` is the object's code, so it takes the object's lock."""
            call = context.call = Call(hosted.lock, ())
            if hosted.lock:
                hosted.lock.enter(call, bool)
            with suppress(Exception):
                del self._cursors[session]
            if hosted.lock:
                hosted.lock.leave(call)

        self._cursors[session] = iterator
        session.cleanup.callback(close)
        return Frame(Kind.CURSOR)


def _is_lazy(result: Any, target: Any, method: str) -> bool:
    """Generators and the like, which cannot be copied and may be endless."""
    return (
        isinstance(result, Iterator)
        and not isinstance(result, IOBase | Handle)
        and result is not target
        and method != ".getattr"
    )


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("gpumuster_core")


def _reference(path: tuple[str, ...], value: object) -> Frame:
    return Frame.of_json([path, protocol.method_names(value)])._replace(kind=Kind.REFERENCE)


def _call_with_json(target: Any, method: str, args: Any, kwargs: Any) -> Frame:
    """JSON has no other way to read an attribute, so one that cannot be called is returned."""
    if not hasattr(type(target), method) and not hasattr(target, method):
        known = [name for name in protocol.method_names(target) if name[0] != "_"]
        return Frame.of_error(
            NotFoundError(f"{type(target).__name__} has no method {method!r}. It has: {text.some(known, 50)}.")
        )
    member = getattr(target, method)
    result = member(*from_json(args), **from_json(kwargs)) if callable(member) or args or kwargs else member
    return Frame.of_json(None if result is target else to_json(result))
