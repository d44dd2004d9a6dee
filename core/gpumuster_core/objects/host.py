"""The rank's side of the call protocol: it holds objects, and serves each call on its connection's thread."""

import operator
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from io import IOBase
from typing import Any

from gpumuster_core import names, pickling, text
from gpumuster_core.errors import Error, InvalidError, NotFoundError
from gpumuster_core.json_values import from_json, to_json
from gpumuster_core.link import Link
from gpumuster_core.names import ObjectEntry
from gpumuster_core.objects import protocol
from gpumuster_core.objects.calls import Target
from gpumuster_core.objects.gate import Call, Gate, context
from gpumuster_core.objects.protocol import AS_JSON, CREATE, PACKED, PREFIX, TO_ALL, Message
from gpumuster_core.objects.proxy import Handle, SharedObject
from gpumuster_core.shipping import Unpacker
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.operations import operation
from gpumuster_core.wire.server import Session

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f".{f.__name__}": f for f in (getattr, setattr, delattr, len, bool, str, iter, next, reversed)},
    **{f".{name}": getattr(operator, name) for name in ("call", "contains", "getitem", "setitem", "delitem")},
    ".fetch": lambda target: target,
}
_END = object()

# A thread that wants the interpreter from a rank that runs pure Python gets it after this long. Python's default is
# 5 ms, and a call needs it at least twice.
_SWITCH_SECONDS = 0.001


class _Hosted:
    def __init__(self, instance: Any, *, concurrent: bool) -> None:
        self.instance = instance
        self.gate = None if concurrent else Gate()


class Host:
    def __init__(self, link: Link, rank: int, unpacker: Unpacker, prepare_thread: Callable[[], object]) -> None:
        self.link = link
        self.rank = rank
        self._name = link.access.nodes[link.access.rank_nodes[rank]].host
        self.unpacker = unpacker
        self._prepare_thread = prepare_thread
        self._hosted: dict[int, _Hosted] = {}
        self._cursors: dict[Session, Iterator[Any]] = {}

    def serve(self, session: Session, request: Frame) -> None:
        reply, call = self.perform(session, request)
        self.finish(session, reply, call)

    def perform(self, session: Session, request: Frame) -> tuple[Frame, Call]:
        """The reply, and the call, which is still inside its object until `finish`."""
        flags, _ = PREFIX.unpack_from(request.body)
        hosted = _Hosted(None, concurrent=True) if flags & CREATE else self._hosted.get(request.key)
        if hosted is None:
            raise self.missing()
        self._prepare_thread()
        chain, path, method, args, kwargs = self._read(request, flags)
        call = context.call = Call(hosted.gate, chain)
        if hosted.gate:
            # A call to all ranks must happen on all of them, whether or not anybody is left to hear the result.
            hosted.gate.enter(call, bool if flags & TO_ALL else session.client_has_gone)
        try:
            if flags & CREATE:
                return pickling.dump(self._create(*args), ""), call
            if method == ".advance":
                item = next(self._cursors[session], _END)
                return Frame(Kind.CURSOR) if item is _END else pickling.dump(item, "An item"), call
            target = reduce(getattr, path, hosted.instance)
            if flags & AS_JSON:
                return _call_with_json(target, method, args, kwargs), call
            result = (
                _OPERATIONS[method](target, *args, **kwargs)
                if method[0] == "."
                else getattr(target, method)(*args, **kwargs)
            )
            if type(result) in protocol.ATOMS:
                return Frame(Kind.PICKLE, pickle.dumps(result, 5)), call
            if method == ".fetch":
                return pickling.dump(result, "The object", itself=result), call
            if (method == ".iter" or _is_lazy(result, target, method)) and not flags & TO_ALL:
                return self._open_cursor(session, result, hosted), call
            if result is target:
                return _reference(path, result), call
            if method == ".getattr" and not (
                protocol.is_data(result) or isinstance(result, Handle) or _is_ours(result)
            ):
                return _reference((*path, args[0]), result), call
            return pickling.dump(result, f"The result of {method.lstrip('.')}"), call
        except BaseException as error:
            return protocol.raised(error, self.rank, self._name, as_json=bool(flags & AS_JSON)), call

    def finish(self, session: Session, reply: Frame, call: Call) -> None:
        """A reply may be views of the object's own tensors, so the next call must wait until it is sent or copied."""
        try:
            rest = session.send_promptly(reply)
        finally:
            if call.gate:
                call.gate.leave(call)
        if rest:
            session.socket.sendall(rest)

    @operation
    def discard(self, session: Session | None, generation: int) -> None:
        if hosted := self._hosted.pop(generation, None):
            pickling.stand_ins.pop(id(hosted.instance), None)

    def missing(self) -> NotFoundError:
        return NotFoundError(
            f"The object is no longer on rank {self.rank}: it has been dropped, or was lost when that rank was "
            "replaced. Make it again."
        )

    def _read(self, request: Frame, flags: int) -> Message:
        body = memoryview(request.body)[PREFIX.size :]
        try:
            if flags & PACKED:
                return self.unpacker.unpack(request._replace(body=body))  # type: ignore[no-any-return]
            return pickle.loads(body, buffers=request.buffers)  # type: ignore[no-any-return]
        except Exception as error:
            raise InvalidError(f"The arguments cannot be unpickled on rank {self.rank}: {error!r}") from None

    def _create(self, draft: ObjectEntry, factory: Callable[..., Any], args: Any, kwargs: Any) -> ObjectEntry:
        if draft.rank is None:
            return self._keep(draft, factory(*args, **kwargs))
        with names.claiming(self.link, draft.name) as claim:
            if isinstance(claim.holder, ObjectEntry):
                return claim.holder
            if claim.holder:
                raise names.taken(self.link, draft.name, claim.holder.kind)
            entry = self._keep(draft, factory(*args, **kwargs))
            try:
                claim.publish(entry)
            except Error:
                self.discard(None, entry.generation)
                raise
            return entry

    def _keep(self, draft: ObjectEntry, instance: Any) -> ObjectEntry:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        entry = replace(draft, type=type(instance).__name__, methods=protocol.method_names(instance))
        self._hosted[entry.generation] = _Hosted(instance, concurrent=entry.concurrent)
        if not protocol.is_data(instance):
            pickling.stand_ins[id(instance)] = SharedObject(Target(self.link, entry, self.rank))
        return entry

    def _open_cursor(self, session: Session, iterator: Iterator[Any], hosted: _Hosted) -> Frame:
        def close() -> None:
            """A generator's `finally` is the object's code, so it takes its turn."""
            call = context.call = Call(hosted.gate, ())
            if hosted.gate:
                hosted.gate.enter(call, bool)
            with suppress(Exception):
                del self._cursors[session]
            if hosted.gate:
                hosted.gate.leave(call)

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
