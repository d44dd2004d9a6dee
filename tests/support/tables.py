"""The table API on real node servers, for tests that need no ranks."""

import secrets
from contextlib import contextmanager

import gpumuster as gm
from gpumuster_core.link.pool import Link
from gpumuster_core.rows.tables import Tables
from gpumuster_core.weights.place import SetsOfWeights
from support.peers import descriptors_of, node_servers
from support.values import bits


class Place(Tables, SetsOfWeights):
    _link = None

    def __init__(self, link, pids):
        self._link = link
        self.pids = pids

    def seen_from(self, node):
        """As a process on that node has it, or with None a client on none of them."""
        return Place(Link.of_node(self._link.access, node), self.pids)

    def loaded(self, path, key=None, **options):
        """The shape, dtype and bytes of what a load gives."""
        return self._taken(self.load("made", path, key, **options))

    def sent(self, values, **options):
        return self._taken(self.put("made", values, **options))

    def segments(self):
        """How many each node server holds. One that it is handing to a reader is open twice, and counts once."""
        return [
            len({name for name in descriptors_of(pid) if name.startswith("/memfd:gpumuster-")}) for pid in self.pids
        ]

    def clear(self):
        for table in self.tensors().values():
            gm.drop(table)

    @staticmethod
    def _taken(table):
        rows = table[:]
        gm.drop(table)
        return bits(rows)


@contextmanager
def place_on_nodes(count=3, silence=30, **options):
    with node_servers(count, silence, **options) as started:
        yield Place(*started)


def sharded(link, tensor):
    """A handle to a copy of the tensor, under a name of its own."""
    return Place(link, []).put(secrets.token_hex(8), tensor)
