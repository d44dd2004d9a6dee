"""Calls to all ranks of a spawn: one order for all callers, and a process group that is mended after a failure."""

import threading
import time
from contextlib import suppress
from typing import Any

from gpumuster_core.errors import Error, StateError
from gpumuster_core.objects.host import Host
from gpumuster_core.objects.protocol import CREATE, PREFIX, TO_ALL
from gpumuster_core.objects.turns import UNCONTESTED
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.operations import operation
from gpumuster_core.wire.server import Session
from gpumuster_workers import process_group, worlds
from gpumuster_workers.jobs import Meeting

# After one rank has failed or the caller has gone, ranks that are still at it after this long may be waiting in a
# collective. Breaking the group at once would spoil what holds on to it, such as DDP, after every harmless error.
_PATIENCE_SECONDS = 1.0
_CALM_SECONDS = 0.1  # With no second caller for this long, the first may keep its turn between calls.


class _Order:
    """Rank 0's record of who has the turn, and of the store on which the current process group meets."""

    def __init__(self, address: str) -> None:
        self.holder: Session | None = None
        self.last: Session | None = None
        self.contested = 0.0
        self.trouble_since: float | None = None
        self.changed = threading.Condition()
        self._address = address
        self._stores: list[Any] = []
        self.meeting = self.renew()

    def renew(self) -> Meeting:
        """The last store is kept for ranks that are late, which would otherwise knock on a closed port."""
        store, self.meeting = process_group.open_store(self._address)
        self._stores = [*self._stores[-1:], store]
        return self.meeting


class Spawns:
    def __init__(self, host: Host, backend: str) -> None:
        self._host = host
        self._backend = backend
        access = host.link.access
        self._size = len(access.rank_nodes)
        self._address = access.nodes[access.rank_nodes[0]].endpoint.address
        self._orders: dict[int, _Order] = {}
        self._worlds: dict[int, worlds.World] = {}

    def serve(self, session: Session, request: Frame) -> None:
        """Any call. A spawn's methods see its own process group as the default one."""
        flags, port = PREFIX.unpack_from(request.body)
        if not flags & TO_ALL:
            worlds.enter(self._worlds.get(request.key))
            self._host.serve(session, request)
            return
        if not port:  # Only rank 0 is asked without one, by a caller that does not have the turn yet.
            port, uncontested = self._take_turn(session, request.key, creating=bool(flags & CREATE))
            session.send(Frame(Kind.TURN, key=port + UNCONTESTED * uncontested))
        try:
            self._enter_world(request.key, port)
            reply, call = self._host.perform(session, request)
        except Error:
            self._report_trouble(request.key, port)
            raise
        if reply.kind == Kind.RAISED:
            self._report_trouble(request.key, port)
        self._host.finish(session, reply, call)

    def end_turn(self, session: Session, request: Frame) -> None:
        if order := self._orders.get(request.key):
            with order.changed:
                if order.holder is session:
                    order.holder = order.trouble_since = None
                    order.changed.notify()

    @operation
    def note_trouble(self, session: Session, generation: int, port: int) -> None:
        if (order := self._orders.get(generation)) and order.holder and order.meeting.port == port:
            order.trouble_since = order.trouble_since or time.monotonic()

    @operation
    def break_world(self, session: Session, generation: int, port: int) -> None:
        self._world(generation, port).dissolve()

    @operation
    def discard(self, session: Session, generation: int) -> None:
        self._host.discard(session, generation)
        self._orders.pop(generation, None)
        if world := self._worlds.pop(generation, None):
            world.dissolve()

    def _take_turn(self, session: Session, generation: int, *, creating: bool) -> tuple[int, bool]:
        if creating:
            self._orders[generation] = _Order(self._address)
            threading.Thread(target=self._watch, args=(generation,), name="gpumuster-spawn", daemon=True).start()
        if (order := self._orders.get(generation)) is None:
            raise self._host.missing()
        with order.changed:
            while order.holder:
                order.contested = time.monotonic()
                order.changed.wait(1)
                if session.client_has_gone():
                    order.changed.notify()
                    raise ConnectionResetError
                if generation not in self._orders:
                    raise self._host.missing()
            if order.last is not session:
                order.contested = time.monotonic()
            order.holder = order.last = session
            return order.meeting.port, time.monotonic() > order.contested + _CALM_SECONDS

    def _watch(self, generation: int) -> None:
        """The thread that took the turn may itself be stuck in a collective, so another one looks out for trouble."""
        while order := self._orders.get(generation):
            holder = order.holder
            gone = holder is not None and holder.client_has_gone()
            with order.changed:
                if order.holder is holder and gone:
                    order.trouble_since = order.trouble_since or time.monotonic()
                since = order.trouble_since
                if order.holder is holder and since and time.monotonic() > since + _PATIENCE_SECONDS:
                    port, order.trouble_since = order.meeting.port, None
                    order.renew()
                    for rank in range(self._size):
                        with suppress(Error):
                            self._host.link.ask(f"ranks/{rank}", "break_world", 5, generation=generation, port=port)
                    if gone:
                        order.holder = None
                        order.changed.notify()
            time.sleep(0.2)

    def _world(self, generation: int, port: int) -> worlds.World:
        world = self._worlds.get(generation)
        if world is None or world.meeting.port != port:
            world = self._worlds[generation] = worlds.World(Meeting(self._address, port))
        return world

    def _enter_world(self, generation: int, port: int) -> None:
        world = self._world(generation, port)
        worlds.enter(world)
        if not world.formed:
            try:
                if world.broken:
                    raise ConnectionError("another rank has failed")
                world.form(self._host.rank, self._size, self._backend)
            except Exception as error:
                raise StateError(
                    f"Rank {self._host.rank} lost a peer while forming the process group: {error}"
                ) from None

    def _report_trouble(self, generation: int, port: int) -> None:
        with suppress(Error):
            self._host.link.ask("ranks/0", "note_trouble", generation=generation, port=port)
