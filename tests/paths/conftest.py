"""Real node servers on each of the two data paths, and clients on each."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from gpumuster_core.compiled import core
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.serialization.arrays import Spec
from support.peers import node_servers
from support.waiting import require

PATHS = ("compiled", "python")


@dataclass
class Ends:
    """Two nodes that take turns with four ranks' shards, and the path of the client. Node 0 is the client's own."""

    link: Link
    pids: list[int]
    client: str

    def put(self, values):
        made = create.put(self.link, secrets.token_hex(4), Spec.of(values), "cpu", lambda a, b: values[a:b])
        return self.open(made.entry)

    def zeros(self, shape, dtype):
        return self.open(create.zeros(self.link, secrets.token_hex(4), Spec(shape, dtype), "cpu").entry)

    def open(self, entry):
        return Table(self.link, entry, use_compiled=self.client == "compiled")

    def rows_served_at_home(self):
        return self.link.ask(self.link.nodes[0], CountServed()).rows


@pytest.fixture(scope="session", autouse=True)
def needs_the_compiled_core():
    require(core, "the compiled core, which is not built or is turned off")


@pytest.fixture(scope="package")
def servers():
    with ExitStack() as stack:
        yield {
            path: stack.enter_context(
                node_servers(
                    2, 30, rank_nodes=(0, 1, 0, 1), variables={"GPUMUSTER_COMPILED": str(int(path == "compiled"))}
                )
            )
            for path in PATHS
        }


@pytest.fixture(scope="package")
def all_ends(servers):
    return {(client, server): Ends(*servers[server], client) for client in PATHS for server in PATHS}


@pytest.fixture(params=[(client, server) for client in PATHS for server in PATHS], ids=" to ".join)
def ends(request, all_ends):
    return all_ends[request.param]


@pytest.fixture(params=PATHS)
def alike(request, all_ends):
    """The same path at both ends."""
    return all_ends[request.param, request.param]


@pytest.fixture
def compiled(all_ends):
    return all_ends["compiled", "compiled"]
