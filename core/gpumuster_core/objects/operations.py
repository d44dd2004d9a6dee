"""What a call does to its object, and what becomes of the result."""

import operator
import pickle
import sys
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import replace
from io import IOBase
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from gpumuster_core import text
from gpumuster_core.coordination import names
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import Error, InvalidError, NotFoundError
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import protocol, reloading
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.cursor import END
from gpumuster_core.objects.hosted import Hosted
from gpumuster_core.objects.interrupts import Interrupts
from gpumuster_core.objects.iteration import Iteration
from gpumuster_core.objects.lock import ReentrantLock
from gpumuster_core.objects.protocol import Message
from gpumuster_core.objects.proxy import Handle, SharedObject
from gpumuster_core.objects.recipes import Recipes
from gpumuster_core.objects.served import Served
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.json_values import from_json, to_json
from gpumuster_core.serialization.scopes import Scope
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.server import Session

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f".{f.__name__}": f for f in (getattr, setattr, delattr, len, bool, str, iter, next, reversed)},
    **{f".{name}": getattr(operator, name) for name in ("call", "contains", "getitem", "setitem", "delitem")},
    ".fetch": lambda target: target,
    ".apply": lambda target, function, /, *args, **kwargs: function(target, *args, **kwargs),
}
_PICKLE = Kind.PICKLE  # An enum is slow to give its members.
_NONE = Frame(_PICKLE, pickle.dumps(None, 5)).to_bytes()  # The commonest reply.

# A thread that wants the interpreter from a rank that runs pure Python gets it after this long. Python's default is
# 5 ms, and a call needs it at least twice.
_SWITCH_SECONDS = 0.001


class Operations:
    """New objects are put into `hosted`, by their generations. A rank that can hold spawns is given `recipes`."""

    def __init__(
        self, link: Link, rank: int, unpacker: Unpacker, hosted: dict[int, Hosted], interrupts: Interrupts
    ) -> None:
        self.recipes: Recipes | None = None
        self._unpacker = unpacker
        self._link = link
        self._rank = rank
        self._hosted = hosted
        self._interrupts = interrupts
        self._cursors: dict[Session, Iteration] = {}

    def answer(self, served: Served, message: Message) -> Frame | bytes:
        path, method, args, kwargs = message
        hosted, header = served.hosted, served.header
        if header.creates:
            create: Callable[..., object] = self._respawn if method == ".respawn" else self._create
            return pickling.dump(create(served, *args), "")
        if method == ".advance":
            item = self._cursors[served.session].advance()
            return Frame(Kind.CURSOR) if item is END else pickling.dump(item, "An item")
        target = hosted.instance
        for name in path:
            target = getattr(target, name)
        if header.as_json:
            return self._call_with_json(served, target, message)
        if method[0] != ".":
            result = getattr(target, method)(*args, **kwargs)
        elif method == ".try_reload":
            result = Context().run(self._try_reload, target, *args)
        elif method == ".reload":
            result = self._reload(hosted, target, *args)
        else:
            result = _OPERATIONS[method](target, *args, **kwargs)
        if type(result) is CoroutineType:
            result = self._awaited(result, served)
        if result is None:
            return _NONE
        if type(result) in protocol.ATOMS:
            return Frame(_PICKLE, pickle.dumps(result, 5))
        if method == ".fetch":
            return pickling.dump(result, "The object", itself=result)
        if (method == ".iter" or _is_lazy(result, target, method)) and not (header.is_to_all or header.present):
            return self._open_cursor(served.session, result, hosted)
        if result is target:
            return _reference(path, result)
        if method == ".getattr" and callable(result) and args[0] in protocol.method_names(target):
            return Frame.of_json([(*path, args[0]), None])._replace(kind=Kind.REFERENCE)
        if method == ".getattr" and not (protocol.is_data(result) or isinstance(result, Handle) or _is_ours(result)):
            return _reference((*path, args[0]), result)
        return pickling.dump(result, f"The result of {method.lstrip('.')}")

    def keep_recipe(self, generation: int, packed: Frame) -> None:
        if self.recipes:
            self.recipes.save(generation, "constructor", packed)

    def _awaited(self, result: Any, served: Served) -> Any:
        """What an `async def` returns in the end. Any other result is returned as it is."""
        if type(result) is not CoroutineType:
            return result
        complete = served.hosted.complete
        return self._interrupts.complete(served.call_id, result, complete) if served.call_id else complete(result)

    def _call_with_json(self, served: Served, target: Any, message: Message) -> Frame:
        """JSON has no other way to read an attribute, so one that cannot be called is returned."""
        _, method, args, kwargs = message
        if not hasattr(type(target), method) and not hasattr(target, method):
            known = [name for name in protocol.method_names(target) if name[0] != "_"]
            return Frame.of_error(
                NotFoundError(f"{type(target).__name__} has no method {method!r}. It has: {text.some(known, 50)}.")
            )
        member = getattr(target, method)
        result = member(*from_json(args), **from_json(kwargs)) if callable(member) or args or kwargs else member
        result = self._awaited(result, served)
        return Frame.of_json(None if result is target else to_json(result))

    def _create(
        self,
        served: Served,
        draft: ObjectEntry,
        factory: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> ObjectEntry:
        hosted = served.hosted
        if draft.rank is None:
            return self._keep(hosted, draft, self._awaited(factory(*args, **kwargs), served))
        with names.claiming(self._link, draft.name) as claim:
            if isinstance(claim.holder, ObjectEntry):
                return claim.holder
            if claim.holder:
                raise names.taken(self._link, draft.name, claim.holder.kind)
            entry = self._keep(hosted, draft, self._awaited(factory(*args, **kwargs), served))
            try:
                claim.publish(entry)
            except Error:
                self._hosted.pop(entry.generation, None)
                pickling.stand_ins.pop(id(hosted.instance), None)
                raise
            return entry

    def _respawn(self, served: Served, generation: int) -> None:
        """After a reload, the new class takes the place of the old as the factory."""
        hosted = served.hosted
        if hosted.entry:
            return
        assert self.recipes
        constructor, reloaded = (self.recipes.load(generation, part) for part in ("constructor", "class"))
        assert constructor
        _, _, (draft, factory, args, kwargs), _ = self._unpacker.unpack(constructor)
        new_class = self._unpacker.unpack(reloaded) if reloaded else None
        factory = new_class if new_class and isinstance(factory, type) else factory
        instance = self._awaited(factory(*args, **kwargs), served)
        if new_class and factory is not new_class:
            reloading.set_class(instance, new_class)
        self._keep(hosted, draft, instance)

    def _try_reload(self, target: Any, packed: bytes) -> None:
        Scope().enter()
        try:
            new_class = self._unpacker.unpack(Frame.from_bytes(packed))
        except Exception as error:
            raise InvalidError(
                f"The new class cannot be loaded on rank {self._rank}: {error!r}. Nothing has been changed."
            ) from error
        reloading.check_class(target, new_class)

    def _reload(self, hosted: Hosted, target: Any, packed: bytes, is_whole: bool) -> tuple[str, ...]:
        """The class is loaded into the object's own scope, so the classes of what it holds stay the ones it knows."""
        assert hosted.entry
        if is_whole and hosted.entry.rank is None and self.recipes:
            self.recipes.save(hosted.entry.generation, "class", Frame.view(packed))
        reloading.set_class(target, self._unpacker.unpack(Frame.from_bytes(packed)))
        self._describe(hosted, hosted.entry)
        return protocol.method_names(target)

    def _keep(self, hosted: Hosted, draft: ObjectEntry, instance: Any) -> ObjectEntry:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        hosted.instance, hosted.lock = instance, None if draft.concurrent else ReentrantLock()
        hosted.note_thread_state()
        entry = self._describe(hosted, draft)
        self._hosted[entry.generation] = hosted
        return entry

    def _describe(self, hosted: Hosted, draft: ObjectEntry) -> ObjectEntry:
        instance = hosted.instance
        entry = hosted.entry = replace(draft, type=type(instance).__name__, methods=protocol.method_names(instance))
        if not protocol.is_data(instance):
            pickling.stand_ins[id(instance)] = SharedObject(Target(self._link, entry, self._rank))
        return entry

    def _open_cursor(self, session: Session, items: Any, hosted: Hosted) -> Frame:
        self._cursors[session] = Iteration(hosted, items)
        session.cleanup.callback(lambda: self._cursors.pop(session).close())
        return Frame(Kind.CURSOR)


def _is_lazy(result: Any, target: Any, method: str) -> bool:
    """Generators and the like, which cannot be copied and may be endless."""
    return (
        isinstance(result, Iterator | AsyncGeneratorType)
        and not isinstance(result, IOBase | Handle)
        and result is not target
        and method != ".getattr"
    )


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("gpumuster_core")


def _reference(path: tuple[str, ...], value: object) -> Frame:
    return Frame.of_json([path, protocol.method_names(value)])._replace(kind=Kind.REFERENCE)
