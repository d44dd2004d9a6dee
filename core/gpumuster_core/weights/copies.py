"""Every node's side of a set of weights: it takes new versions from publishers, and lends the newest to agents.

A version stays on the node that it was published on. Another node fetches it when one of its own processes first asks.

The first node numbers a version, so until its reply the publisher's node knows the block by a token:

1. `announce` keeps the block under a new token, and sends that to the first node.
2. `confirm` makes it the newest block once its number is known: from the reply, or from a node that asks for it sooner.
3. If no reply comes, the token stays unanswered, and `resolve_unanswered` asks about it before the next publish.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpumuster_core.coordination.names import new_generation
from gpumuster_core.errors import Error, NotFoundError, UnavailableError
from gpumuster_core.link.connection import LOOKS, is_silence
from gpumuster_core.link.pool import Link
from gpumuster_core.link.writes import WriteExchange
from gpumuster_core.rows.holder import Store
from gpumuster_core.system import threads
from gpumuster_core.system.memory import Budget
from gpumuster_core.weights import loans
from gpumuster_core.weights.blocks import Block, Blocks
from gpumuster_core.weights.loans import Address, FetchVersion, PublishVersion, PullVersion
from gpumuster_core.weights.versions import Announce, AwaitVersion, Latest, dropped
from gpumuster_core.wire.messages import Reply, Request, answers
from gpumuster_core.wire.server import Session

log = logging.getLogger("gpumuster")

_NEVER = 1 << 62  # No version gets this high, so only a drop ends the wait for a later one.


class Copy:
    """One node's versions of one set of weights. `groups` are those whose processes have used them."""

    def __init__(self, address: Address, budget: Budget) -> None:
        self.blocks = Blocks(address.name, budget)
        self.groups: set[object] = set()
        self._address = address
        self._link = Link.of_node(address.access, None)
        self._find_latest = AwaitVersion(address.generation, newer_than=0, seconds=0)
        self._has_originals = False  # Without those, it is only a cache.
        self._announced: dict[int, Block] = {}  # By token, until their numbers are known.
        self._unanswered: set[int] = set()
        self._lock = threading.Lock()
        self._fetching = threading.Lock()
        self._failure: tuple[float, Error] | None = None
        self._closed = threading.Event()

    def announce(self, block: Block, request: PublishVersion) -> int:
        token = new_generation()
        with self._lock:
            self.blocks.use(block)
            self._announced[token], self._has_originals = block, True
        try:
            version = self._tell(Announce(self._address.generation, request.node, token, request.specs))
        except UnavailableError:
            with self._lock:  # The first node may yet count it, and then it is asked for by its token.
                self._unanswered.add(token)
            raise
        except BaseException:
            self._forget(token)
            raise
        self.confirm(Latest(version, request.node, token))
        return version

    def resolve_unanswered(self) -> None:
        """Find out what has become of announcements that got no answer, so that their blocks do not pile up."""
        with self._lock:
            tokens = list(self._unanswered)
        if tokens:
            self.confirm(self._tell(self._find_latest))
        for token in tokens:
            self._forget(token)

    def confirm(self, latest: Latest) -> None:
        """The number of a version can come with a request for it, before the first node's reply does."""
        with self._lock:
            block = self._announced.get(latest.token)
            if block:
                self.blocks.offer(block, latest.version)
        self._forget(latest.token)

    def catch_up(self, version: int) -> None:
        """Have this version or a later one. Processes that ask at once share one fetch, and also its failure."""
        if self.blocks.version >= version:
            return
        began = time.monotonic()
        with self._fetching:
            if self.blocks.version >= version:
                return
            if self._failure and self._failure[0] > began:
                raise Error.from_problem(self._failure[1].to_problem())
            try:
                self._fetch_latest()
            except Error as error:
                self._failure = time.monotonic(), error
                raise

    def await_drop(self) -> None:
        """Returns when the weights have been dropped, or their group released, or this copy closed."""
        seconds = self._link.access.silence_timeout / LOOKS
        while not self._closed.is_set():
            try:
                self._link.ask(self._link.nodes[0], AwaitVersion(self._address.generation, _NEVER, seconds))
            except NotFoundError:
                return
            except Error as error:
                if not (self._has_originals or is_silence(error)):  # The first node seems to be gone for good.
                    return
                log.debug("The weights %r may still be there. %s", self._address.name, error)
                self._closed.wait(seconds)

    def close(self) -> None:
        self._closed.set()
        self.blocks.close()
        for token in list(self._announced):
            self._forget(token)

    def _fetch_latest(self) -> None:
        link = self._link
        latest = link.ask(link.nodes[0], self._find_latest)
        while True:
            try:
                return self._fetch(latest)
            except NotFoundError:  # A node forgets an unanswered version once there is a later one.
                tried, latest = latest, link.ask(link.nodes[0], self._find_latest)
                if latest.version == tried.version:
                    raise

    def _fetch(self, latest: Latest) -> None:
        link = self._link
        self.confirm(latest)
        if self.blocks.version >= latest.version:
            return
        with (
            loans.borrowing(link, link.nodes[latest.node], FetchVersion(self._address, latest)) as borrowed,
            self.blocks.writing(borrowed.loan.nbytes) as block,
        ):
            borrowed.receive(block.memory)
            borrowed.give_back()
            self.blocks.offer(block, borrowed.loan.version)

    def _tell(self, request: Request[Reply]) -> Reply:
        """As a write: by the reply, any announcement that was given up has been counted, or never will be."""
        link = self._link
        return WriteExchange(link, link.deadline_for(request, None)).ask(link.nodes[0], request)

    def _forget(self, token: int) -> None:
        with self._lock:
            self._unanswered.discard(token)
            block = self._announced.pop(token, None)
        if block:
            self.blocks.release(block)


class Copies:
    """All of a node's copies. Groups that share the node share them too, if they know the secret of the weights."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._copies: dict[tuple[str, int], Copy] = {}
        self._lock = threading.Lock()

    def find(self, address: Address, group: object) -> Copy:
        key = address.access.secret, address.generation
        with self._lock:
            if key not in self._copies:
                copy = Copy(address, self._budget)
                threads.start("weights", self._close_when_dropped, key, copy)
                self._copies[key] = copy
            self._copies[key].groups.add(group)
            return self._copies[key]

    def leave(self, group: object) -> None:
        """Free the copies that only this group has used."""
        with self._lock:
            for copy in self._copies.values():
                copy.groups.discard(group)
            unused = [self._copies.pop(key) for key, copy in list(self._copies.items()) if not copy.groups]
        for copy in unused:
            copy.close()

    def _close_when_dropped(self, key: tuple[str, int], copy: Copy) -> None:
        copy.await_drop()
        with self._lock:
            if self._copies.get(key) is copy:
                del self._copies[key]
        copy.close()


class CopyServer:
    """Answers the processes of one group. What it sends over the network counts as served by that group's `store`."""

    def __init__(self, copies: Copies, store: Store) -> None:
        self._copies = copies
        self._store = store
        self._is_closed = False

    @answers
    def publish_version(self, session: Session, request: PublishVersion) -> int:
        with self._using(request.address) as copy:
            copy.resolve_unanswered()
            with copy.blocks.writing(request.nbytes) as block:
                loans.lend(session, block, copy.blocks.ids(), maps=request.maps, to_write=True)
                return copy.announce(block, request)

    @answers
    def pull_version(self, session: Session, request: PullVersion) -> None:
        with self._using(request.address) as copy:
            copy.catch_up(request.at_least)
            self._lend_newest(session, copy, maps=request.maps)

    @answers
    def fetch_version(self, session: Session, request: FetchVersion) -> None:
        with self._using(request.address) as copy:
            copy.confirm(request.latest)
            if copy.blocks.version < request.latest.version:
                raise dropped()
            self._lend_newest(session, copy, maps=False)

    def close(self) -> None:
        self._is_closed = True
        self._copies.leave(self)

    def _lend_newest(self, session: Session, copy: Copy, *, maps: bool) -> None:
        with copy.blocks.reading() as block:
            if not maps:
                self._store.bytes_served += block.nbytes
            loans.lend(session, block, copy.blocks.ids(), maps=maps, to_write=False)

    @contextmanager
    def _using(self, address: Address) -> Iterator[Copy]:
        try:
            yield self._copies.find(address, self)
        finally:
            if self._is_closed:  # The group was released during this request.
                self._copies.leave(self)
