"""The directory of a group's tensors and objects. The first node decides who gets a name, and each holds a copy."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from gpumuster_core import codec, limits, text
from gpumuster_core.errors import NameTakenError, NotFoundError, UnavailableError
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire.frames import Connection
from gpumuster_core.wire.messages import operation, request
from gpumuster_core.wire.server import Session


@dataclass(frozen=True)
class TensorEntry:
    """A sharded tensor. The generation tells it from earlier and later holders of its name."""

    name: str
    generation: int
    spec: Spec
    shard_rows: tuple[int, ...]
    device: Device = "cpu"
    kind: Literal["tensor"] = "tensor"


@dataclass(frozen=True)
class ObjectEntry:
    """A shared object on `rank`, or with None a spawn, which has an instance on every rank."""

    name: str
    generation: int
    type: str
    rank: int | None
    methods: tuple[str, ...] = ()
    concurrent: bool = False
    kind: Literal["object"] = "object"


Entry = TensorEntry | ObjectEntry
E = TypeVar("E", TensorEntry, ObjectEntry)


def new_generation() -> int:
    return secrets.randbits(52) + 1  # Small enough to pass through any JSON parser, and never 0.


class Directory:
    """One node's copy. A rank has one too, which lists the tensors that have a shard on its GPU."""

    def __init__(self, on_remove: Callable[[int], object]) -> None:
        self._entries: dict[str, Entry] = {}
        self._claims: dict[str, Session] = {}
        self._changed = threading.Condition()
        self._on_remove = on_remove

    def lists(self, entry: Entry) -> bool:
        return self._entries.get(entry.name) == entry

    @operation
    def claim(self, session: Session, name: str) -> Entry | None:
        """Return what has the name, or else reserve it until this client publishes it or goes."""
        with self._changed:
            while name in self._claims:
                if not self._changed.wait(0.5) and session.client_has_gone():
                    raise ConnectionResetError
            if name not in self._entries:
                self._claims[name] = session
                session.cleanup.callback(self._end_claim, session, name)
            return self._entries.get(name)

    @operation
    def publish(self, session: Session, entry: Entry) -> None:
        with self._changed:
            # A creator that died half-way through publishing leaves an entry on nodes other than the first.
            if stale := self._entries.get(entry.name):
                self._on_remove(stale.generation)
            self._entries[entry.name] = entry
            self._end_claim(session, entry.name)

    @operation
    def remove(self, session: Session, entry: Entry) -> bool:
        with self._changed:
            if listed := self.lists(entry):
                del self._entries[entry.name]
                self._on_remove(entry.generation)
            return listed

    @operation
    def entries(self, session: Session, name: str | None = None) -> list[Entry]:
        with self._changed:
            return [entry for entry in self._entries.values() if name in (None, entry.name)]

    def forget_objects(self, ranks: Collection[int]) -> None:
        """Free the names of the shared objects that have died with these ranks."""
        with self._changed:
            for entry in list(self._entries.values()):
                if isinstance(entry, ObjectEntry) and entry.rank in ranks:
                    del self._entries[entry.name]

    def _end_claim(self, session: Session, name: str) -> None:
        with self._changed:
            if self._claims.get(name) is session:
                del self._claims[name]
                self._changed.notify_all()


class Claim:
    """A name that is reserved, unless it has a `holder`. It belongs to these connections, so it outlives nobody."""

    def __init__(self, link: Link, connections: dict[Peer, Connection], name: str) -> None:
        self._link = link
        self._connections = connections
        found = self.ask(link.nodes[:1], "claim", name=name)[0]
        self.holder = codec.decode(list[Entry], [found])[0] if found else None

    def ask(self, peers: Sequence[Peer], op: str, **args: object) -> list[Any]:
        connections = {peer: self._connections[peer] for peer in peers}
        return self._link.exchange_on(connections, [request(op, **args)] * len(peers))

    def publish(self, entry: Entry) -> None:
        """The first node comes last, so that whoever finds the name there finds it everywhere."""
        self.ask(list(self._connections)[1:], "publish", entry=entry)
        self.ask(self._link.nodes[:1], "publish", entry=entry)


@contextmanager
def claiming(link: Link, name: str, holders: Sequence[Peer] = ()) -> Iterator[Claim]:
    with ExitStack() as stack:
        peers = dict.fromkeys([*link.nodes, *holders])
        connections = {peer: stack.enter_context(closing(link.connect(peer))) for peer in peers}
        for connection in connections.values():
            connection.stream.settimeout(limits.SLOW_SECONDS)
        yield Claim(link, connections, name)


def everything(link: Link, name: str | None = None) -> list[Entry]:
    """The group's entries, from the first node that answers."""
    for node in link.nodes[:-1]:
        with suppress(UnavailableError):
            return codec.decode(list[Entry], link.ask(node, "entries", name=name))
    return codec.decode(list[Entry], link.ask(link.nodes[-1], "entries", name=name))


def listing(link: Link, kind: type[E], name: str | None = None) -> list[E]:
    return [entry for entry in everything(link, name) if isinstance(entry, kind)]


def look_up(link: Link, kind: type[E], name: str) -> E:
    if found := listing(link, kind, text.check_name(name, kind.kind)):
        return found[0]
    others = text.some(repr(entry.name) for entry in listing(link, kind))
    raise NotFoundError(f"Group {link.access.name!r} has no {kind.kind} named {name!r}. Its {kind.kind}s: {others}.")


def remove(link: Link, entry: Entry) -> None:
    """Free a name, and a tensor's memory with it."""
    on_gpus = isinstance(entry, TensorEntry) and entry.device == "cuda"
    found, failure = [], None
    for peer in link.nodes + link.shards * on_gpus:
        try:
            found.append(link.ask(peer, "remove", entry=entry))
        except UnavailableError as error:  # What is lost holds nothing, and must not keep the rest from being freed.
            failure = error
    if failure and not found:
        raise failure
    if not any(found):
        raise NotFoundError(f"The {entry.kind} {entry.name!r} has already been dropped.")


def taken(link: Link, name: str, kind: str) -> NameTakenError:
    return NameTakenError(
        f"Group {link.access.name!r} already has {'a' if kind == 'tensor' else 'an'} {kind} named {name!r}. "
        "Choose another name, or drop that one first."
    )
