"""The table API on real node servers, for tests that need no ranks."""

import secrets
from contextlib import contextmanager
from pathlib import Path

import gpumuster as gm
from gpumuster_core.rows.tables import Tables
from support.peers import node_servers
from support.values import bits


class Place(Tables):
    _link = None

    def __init__(self, link, pids):
        self._link = link
        self.pids = pids

    def loaded(self, path, key=None, **options):
        """The shape, dtype and bytes of what a load gives."""
        return self._taken(self.load("made", path, key, **options))

    def sent(self, values, **options):
        return self._taken(self.put("made", values, **options))

    def segments(self):
        """How many each node server holds."""
        links = ([path.resolve().name for path in Path(f"/proc/{pid}/fd").iterdir()] for pid in self.pids)
        return [sum(name.startswith("memfd:gpumuster-") for name in names) for names in links]

    def clear(self):
        for table in self.tensors().values():
            gm.drop(table)

    @staticmethod
    def _taken(table):
        rows = table[:]
        gm.drop(table)
        return bits(rows)


@contextmanager
def place_on_nodes(count=3):
    with node_servers(count, silence=30) as started:
        yield Place(*started)


def sharded(link, tensor):
    """A handle to a copy of the tensor, under a name of its own."""
    return Place(link, []).put(secrets.token_hex(8), tensor)
