"""Ranks that are threads of this process, behind real sockets, and have nothing but the debugger."""

import pdb
import secrets
from concurrent.futures import ThreadPoolExecutor

from gpumuster_core import codec
from gpumuster_core.debugging import protocol
from gpumuster_core.debugging.protocol import ListStops
from gpumuster_core.link.membership import Access, FindRank, ListStoppedRanks, NodeAccess
from gpumuster_core.link.pool import Link
from gpumuster_core.objects.interrupts import Interrupts
from gpumuster_core.wire.frames import Kind
from gpumuster_core.wire.messages import answers, dispatcher
from gpumuster_core.wire.server import Server
from gpumuster_workers.rank import debugger
from gpumuster_workers.rank.stops import PATIENCE_SECONDS, Stops
from support.waiting import eventually

CLIENT = """
import json
from gpumuster_core import codec
from gpumuster_core.debugging.client import on_line
from gpumuster_core.link.pool import Access, Link
link = Link.to(codec.decode(Access, json.loads({access!r})))
print("held:", on_line(link, {rank}, {notice!r}))
"""


class Ranks:
    def __init__(self, monkeypatch, count=2):
        monkeypatch.setenv("PYTHONBREAKPOINT", "")
        for owner, name in ((pdb, "set_trace"), (pdb, "post_mortem"), (debugger, "_stops")):
            monkeypatch.setattr(owner, name, getattr(owner, name))
        group, secret = secrets.token_hex(4), secrets.token_hex(8)
        self.stops = [Stops("team", rank) for rank in range(count)]
        self._servers = [Server("127.0.0.1") for _ in range(count + 1)]
        for server, owner in zip(self._servers, [*self.stops, self], strict=True):
            server.admit(group, secret, {Kind.JSON: dispatcher(owner)})
        node = NodeAccess(0, "host", self._servers[-1].endpoint)
        self.link = Link.to(Access(group, "team", secret, (node,), (0,) * count))
        self._interrupts = Interrupts()
        self._pool = ThreadPoolExecutor(4)
        self._calls = []

    @answers
    def find_rank(self, session, request: FindRank):
        return self._servers[request.rank].endpoint

    @answers
    def list_stopped(self, session, request: ListStoppedRanks):
        return []

    def start(self, function, *args, rank=0):
        """The future of a call. Only the frames of `function` count as the user's."""
        debugger.install(self.stops[rank])
        call = len(self._calls)
        self._calls.append(self._pool.submit(self._interrupts.run, call, function, *args))
        return self._calls[call]

    def stop_in(self, function, *args, rank=0):
        known = len(self.held(rank))
        future = self.start(function, *args, rank=rank)
        eventually(lambda: len(self.held(rank)) > known, 10)
        return future

    def interrupt(self, future):
        self._interrupts.interrupt(self._calls.index(future))

    def listed(self, rank=0):
        return self.link.ask(self.link.ranks[rank], ListStops())

    def held(self, rank=0):
        return [stop for stop in self.listed(rank) if stop.state != "running"]

    def states(self, rank=0):
        return [stop.state for stop in self.listed(rank)]

    def notice(self, rank=0):
        return protocol.notice("team", rank, self.held(rank)[0].place, PATIENCE_SECONDS)

    def client(self, rank=0):
        """The source of a client that has just read this rank's notice."""
        return CLIENT.format(access=codec.encode(self.link.access).decode(), rank=rank, notice=self.notice(rank))

    def close(self):
        for call in self._calls:
            self.interrupt(call)
        self._pool.shutdown()
        for server in self._servers:
            server.close()
