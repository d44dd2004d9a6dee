"""The directory of a group's tensors and objects. The first node decides who gets a name, and each holds a copy."""

import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from gpumuster_core import text
from gpumuster_core.errors import Error, NameTakenError, NotFoundError, StateError, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.connection import LOOKS, Suspicion, is_silence
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.models import Device
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.system import threads
from gpumuster_core.wire.messages import Reply, Request, answers
from gpumuster_core.wire.server import Session

Role = Literal["replay buffer", "set of weights"]


@dataclass(frozen=True)
class TensorEntry:
    """A sharded tensor. The generation tells it from earlier and later holders of its name.

    An optimizer's state has the generation of its table as `owner`, and is dropped with that. A tensor with a `role`
    stands for more than its rows: nodes keep something beside it, which goes with it.
    """

    name: str
    generation: int
    spec: Spec
    shard_rows: tuple[int, ...]
    device: Device = "cpu"
    kind: Literal["tensor"] = "tensor"
    owner: int | None = field(default=None, compare=False)  # A pickled handle does not have it.
    role: Role | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ObjectEntry:
    """A shared object on `rank`, or with None a spawn, which has an instance on every rank.

    `factory` is the name of the class or function that has made it.
    """

    name: str
    generation: int
    type: str
    rank: int | None
    methods: tuple[str, ...] = ()
    concurrent: bool = False
    factory: str = ""
    kind: Literal["object"] = "object"


Entry = TensorEntry | ObjectEntry
E = TypeVar("E", TensorEntry, ObjectEntry)


@dataclass(frozen=True)
class ClaimOutcome:
    """The name is the asker's under `number`, or it has a `holder`. With neither, somebody else's claim still stands,
    and `rank` says whose if that is a rank's. The asker's entry will take the place of the tensor `replaces`."""

    number: int | None = None
    holder: Entry | None = None
    rank: int | None = None
    replaces: TensorEntry | None = None


@dataclass(frozen=True)
class ClaimName(Request[ClaimOutcome]):
    """Reserve a name until this client publishes it or goes.

    A client loses its claim if another wants the name and it has not renewed it for `silence_timeout`. A `rank` does
    not, since a user's constructor may keep it from renewing. Those who wait for it ask its node if it is stopped.
    With `replace`, a name that a tensor has can be reserved too.
    """

    name: str
    rank: int | None
    silence_timeout: float
    replace: bool = False


@dataclass(frozen=True)
class RenewClaim(Request[None]):
    name: str
    number: int


@dataclass(frozen=True)
class Publish(Request[None]):
    """List an entry. The first node, which `decides`, checks that the claim still stands.

    The others keep the rows of the tensor that it `replaces`, because the first node may yet refuse.
    """

    is_long = True
    entry: Entry
    claim: int
    decides: bool
    replaces: TensorEntry | None = None


@dataclass(frozen=True)
class Withdraw(Request[None]):
    """Undo a `Publish` that the first node has not confirmed."""

    is_long = True
    entry: Entry


@dataclass(frozen=True)
class RemoveEntry(Request[bool]):
    """The reply says whether it was listed."""

    is_long = True
    entry: Entry


@dataclass(frozen=True)
class AmendEntry(Request[None]):
    """An object has got another class."""

    entry: ObjectEntry


@dataclass(frozen=True)
class ListEntries(Request[list[Entry]]):
    name: str | None = None


def new_generation() -> int:
    return secrets.randbits(52) + 1  # Small enough to pass through any JSON parser, and never 0.


@dataclass
class _Reservation:
    number: int
    request: ClaimName
    renewed: float = field(default_factory=time.monotonic)

    @property
    def has_lapsed(self) -> bool:
        return self.request.rank is None and time.monotonic() > self.renewed + self.request.silence_timeout


class Directory:
    """One node's copy. A rank has one too, which lists the tensors that have a shard on its GPU.

    A replacement reaches the other nodes before the first. Until that has listed it too, they keep the old tensor as
    displaced. `remove` then frees the old one, or `withdraw` puts it back.
    """

    def __init__(self, on_remove: Callable[[int], object]) -> None:
        self._entries: dict[str, Entry] = {}
        self._displaced: dict[str, Entry] = {}  # Replaced here, while the first node may still list them.
        self._published_under: dict[str, int] = {}  # The number of each entry's claim.
        self._reservations: dict[str, _Reservation] = {}
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._on_remove = on_remove

    def lists(self, entry: Entry) -> bool:
        listed = (self._entries.get(entry.name), self._displaced.get(entry.name))
        return any(other and other.generation == entry.generation for other in listed)

    @answers
    def claim(self, session: Session, request: ClaimName) -> ClaimOutcome:
        name = request.name
        with self._changed:
            self._changed.wait_for(lambda: name not in self._reservations, request.silence_timeout / LOOKS)
            holder = self._entries.get(name)
            replaces = holder if request.replace and isinstance(holder, TensorEntry) else None
            if holder and not replaces:
                return ClaimOutcome(holder=holder)
            standing = self._reservations.get(name)
            if standing and not standing.has_lapsed:
                return ClaimOutcome(rank=standing.request.rank)
            number = next(self._numbers)
            self._reservations[name] = _Reservation(number, request)
            session.cleanup.callback(self._end_claim, name, number)
            return ClaimOutcome(number, replaces=replaces)

    @answers
    def renew(self, session: Session, request: RenewClaim) -> None:
        self._reservation(request.name, request.number).renewed = time.monotonic()

    @answers
    def publish(self, session: Session, request: Publish) -> None:
        name = request.entry.name
        with self._changed:
            if request.decides:
                self._reservation(name, request.claim)
            if request.claim < self._published_under.get(name, 0):
                raise _claim_lost(name)
            # A creator that died half-way through publishing leaves an entry on nodes other than the first.
            for earlier in filter(None, [self._displaced.pop(name, None), self._entries.get(name)]):
                if earlier == request.replaces and not request.decides:
                    self._displaced[name] = earlier
                else:
                    self._free(earlier.generation)
            self._entries[name], self._published_under[name] = request.entry, request.claim
            self._end_claim(name, request.claim)

    @answers
    def remove(self, session: Session, request: RemoveEntry) -> bool:
        with self._changed:
            if not self.lists(request.entry):
                return False
            name = request.entry.name
            if name in self._displaced:
                self._free(self._displaced.pop(name).generation)
            if self._entries[name].generation == request.entry.generation:
                self._unlist(name)
                self._free(request.entry.generation)
            return True

    @answers
    def withdraw(self, session: Session, request: Withdraw) -> None:
        name = request.entry.name
        with self._changed:
            if self._entries.get(name) != request.entry:
                return
            if name in self._displaced:
                self._entries[name] = self._displaced.pop(name)
            else:
                self._unlist(name)
            self._free(request.entry.generation)

    @answers
    def amend(self, session: Session, request: AmendEntry) -> None:
        new = request.entry
        with self._changed:
            old = self._entries.get(new.name)
            if isinstance(old, ObjectEntry) and old.generation == new.generation:
                self._entries[new.name] = dataclasses.replace(old, type=new.type, methods=new.methods)

    @answers
    def entries(self, session: Session, request: ListEntries) -> list[Entry]:
        with self._changed:
            return [entry for entry in self._entries.values() if request.name in (None, entry.name)]

    def generations(self) -> list[int]:
        """This takes no lock, so it never waits for memory to be freed."""
        return [entry.generation for entry in list(self._entries.values())]

    def forget_objects(self, ranks: Collection[int]) -> None:
        """Free the names of the shared objects that have died with these ranks."""
        with self._changed:
            for entry in list(self._entries.values()):
                if isinstance(entry, ObjectEntry) and entry.rank in ranks:
                    self._unlist(entry.name)

    def _free(self, generation: int) -> None:
        self._on_remove(generation)
        for entry in list(self._entries.values()):
            if isinstance(entry, TensorEntry) and entry.owner == generation:
                self._unlist(entry.name)
                self._on_remove(entry.generation)

    def _unlist(self, name: str) -> None:
        del self._entries[name], self._published_under[name]

    def _reservation(self, name: str, number: int) -> _Reservation:
        reservation = self._reservations.get(name)
        if reservation is None or reservation.number != number:
            raise _claim_lost(name)
        return reservation

    def _end_claim(self, name: str, number: int) -> None:
        with self._changed:
            if name in self._reservations and self._reservations[name].number == number:
                del self._reservations[name]
                self._changed.notify_all()


class Claim:
    """A name that is reserved, unless it has a `holder`. It belongs to its connections, so it outlives nobody."""

    def __init__(self, link: Link, name: str, listers: Sequence[Peer], pinned: fanout.Pinned, replace: bool) -> None:
        self._link = link
        self.name = name
        self._first, *self._others = listers
        self._pinned = pinned
        outcome = self._await_outcome(replace)
        self.holder = outcome.holder
        self._replaces = outcome.replaces
        self._number = outcome.number or 0

    def ask_all(self, peers: Sequence[Peer], request: Request[Reply]) -> None:
        """What the peers tie to the session of this request lasts as long as the claim."""
        fanout.ask_all(self._link, dict.fromkeys(peers, request), pinned=self._pinned)

    def exchange(self) -> Exchange:
        """An exchange in the sessions that last as long as the claim."""
        return Exchange(self._link, pinned=self._pinned)

    def renew(self) -> None:
        self._link.ask(self._first, RenewClaim(self.name, self._number))

    def publish(self, entry: Entry) -> None:
        """The first node comes last, so that whoever finds the name there finds it everywhere."""
        copy = Publish(entry, self._number, decides=False, replaces=self._replaces)
        copied = fanout.ask_each(self._link, dict.fromkeys(self._others, copy), pinned=self._pinned)
        failures = [outcome for outcome in copied.values() if outcome is not None]
        try:
            if failures:
                raise failures[0]
            self.ask_all([self._first], Publish(entry, self._number, decides=True))
        except Error as error:
            # A first node that has not answered may yet list the entry, and then the copies must be there.
            if failures or not is_silence(error):
                listing_it = [peer for peer, outcome in copied.items() if outcome is None]
                fanout.ask_each(self._link, dict.fromkeys(listing_it, Withdraw(entry)))
            raise
        if self._replaces:  # A peer that misses this frees the old rows when the name is next dropped or replaced.
            fanout.ask_each(
                self._link, dict.fromkeys(_listers(self._link, self._replaces), RemoveEntry(self._replaces))
            )

    def _await_outcome(self, replace: bool) -> ClaimOutcome:
        link, suspicion = self._link, Suspicion()
        request = ClaimName(self.name, link.own_rank, link.access.silence_timeout, replace)
        while True:
            outcome = fanout.ask_all(link, {self._first: request}, pinned=self._pinned)[self._first]
            if outcome.number or outcome.holder:
                return outcome
            with Exchange(link):
                suspicion.note([] if outcome.rank is None else link.find_stopped([link.ranks[outcome.rank]]))


@contextmanager
def claiming(link: Link, name: str, holders: Sequence[Peer] = (), *, replace: bool = False) -> Iterator[Claim]:
    pinned: fanout.Pinned = {}
    try:
        claim = Claim(link, name, list(dict.fromkeys([*link.nodes, *holders])), pinned, replace)
        with threads.heartbeat(link.access.silence_timeout / LOOKS, claim.renew):
            yield claim
    finally:
        for connection in list(pinned.values()):
            connection.close()


def everything(link: Link, name: str | None = None) -> list[Entry]:
    """The group's entries: from the first node, or if that does not answer soon, from whichever node does."""
    request, patience = ListEntries(name), link.access.silence_timeout
    try:
        return link.ask(link.nodes[0], request, patience / LOOKS)
    except UnavailableError as error:
        failure = error
    arriving = fanout.outcomes(link, dict.fromkeys(link.nodes, request), patience - patience / LOOKS)
    with closing(arriving):
        for _, outcome in arriving:
            if not isinstance(outcome, Error):
                return outcome
            if not isinstance(outcome, UnavailableError):
                raise outcome
    raise failure


def listing(link: Link, kind: type[E], name: str | None = None) -> list[E]:
    return [entry for entry in everything(link, name) if isinstance(entry, kind)]


def look_up(link: Link, kind: type[E], name: str) -> E:
    found = listing(link, kind, text.check_name(name, kind.kind))
    if found:
        return found[0]
    others = text.some(repr(entry.name) for entry in listing(link, kind))
    raise NotFoundError(f"Group {link.access.name!r} has no {kind.kind} named {name!r}. Its {kind.kind}s: {others}.")


def remove(link: Link, entry: Entry) -> None:
    """Free a name, and a tensor's memory with it."""
    outcomes = fanout.ask_each(link, dict.fromkeys(_listers(link, entry), RemoveEntry(entry))).values()
    failures = [outcome for outcome in outcomes if isinstance(outcome, Error)]
    for failure in failures:
        # A peer that is gone holds nothing. One that is stopped still does.
        is_gone = isinstance(failure, UnavailableError) and not is_silence(failure)
        if not is_gone or len(failures) == len(outcomes):
            raise failure
    goes_with_its_owner = isinstance(entry, TensorEntry) and entry.owner  # A loop over all tensors drops both.
    if True not in outcomes and not goes_with_its_owner:
        raise NotFoundError(f"The {entry.kind} {entry.name!r} has already been dropped.")


def amend(link: Link, entry: ObjectEntry) -> None:
    """A node that misses this lists the old methods. Handles ask the object about any that they do not know."""
    fanout.ask_each(link, dict.fromkeys(link.nodes, AmendEntry(entry)))


def _listers(link: Link, entry: Entry) -> list[Peer]:
    return link.nodes + link.shards if isinstance(entry, TensorEntry) and entry.device == "cuda" else link.nodes


def taken(link: Link, name: str, kind: str, *, can_replace: bool = False) -> NameTakenError:
    return NameTakenError(
        f"Group {link.access.name!r} already has {'a' if kind == 'tensor' else 'an'} {kind} named {name!r}. "
        f"Choose another name, {'pass replace=True, ' * can_replace}or drop that one first."
    )


def _claim_lost(name: str) -> StateError:
    return StateError(
        f"The name {name!r} went to another process, because this one was stopped or silent for longer than "
        "GPUMUSTER_SILENCE_TIMEOUT while it was making it. Nothing was made. Try again."
    )
