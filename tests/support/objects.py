"""A rank that holds objects in this very process, behind real sockets and with no Ray."""

from contextlib import contextmanager
from dataclasses import replace

from gpumuster_core.objects.host import Host
from gpumuster_core.objects.sharing import ObjectOptions, Objects
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.wire.frames import Kind
from gpumuster_core.wire.messages import dispatcher
from gpumuster_core.wire.server import Server
from gpumuster_workers.node.roster import RegisterRank


class Place(Objects):
    _link = None

    def __init__(self, link, options=ObjectOptions()):  # noqa: B008 - it is frozen
        self._link, self._object_options = link, options

    def options(self, **options):
        return Place(self._link, replace(self._object_options, **options))


@contextmanager
def rank_in_this_process(link, scratch):
    server, host = Server("127.0.0.1"), Host(link, 0, Unpacker(scratch), [])
    server.admit(link.access.group, link.access.secret, {Kind.CALL: host.serve, Kind.JSON: dispatcher(host)})
    link.ask(link.nodes[0], RegisterRank(0, server.endpoint))
    try:
        yield Place(link, ObjectOptions(timeout=60))
    finally:
        server.close()
