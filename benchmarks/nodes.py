"""A table on real node servers, with no Ray around them."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from gpumuster_core import codec
from gpumuster_core.link.membership import Access, NodeAccess
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.system.processes import Child
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.attach.node import STOP_SIGNAL, NodeLaunchSpec

ROWS, COLUMNS = 1_000_000, 128


def numbered(rows: np.ndarray) -> np.ndarray:
    """What these rows hold at first: each its own number."""
    return rows.astype("f4")[:, None].repeat(COLUMNS, 1)


def is_right(_: object, rows: np.ndarray, got: np.ndarray) -> bool:
    return np.array_equal(got[:, -1], rows)


@contextmanager
def table_on(servers: int, variables: Mapping[str, str] | None = None) -> Iterator[Table]:
    """The first node is this process's own. `variables` are added to the servers' environment."""
    secret, holders = secrets.token_hex(), tuple(range(servers))
    environment = {**os.environ, **(variables or {})}
    with ExitStack() as stack:
        specs = [NodeLaunchSpec("127.0.0.1", "g", secret, node, holders, (os.getpid(),)) for node in holders]
        children = [Child("gpumuster_workers.attach.node", spec, env=environment) for spec in specs]
        for child in children:
            stack.callback(child.process.wait, 60)
            stack.callback(child.process.send_signal, STOP_SIGNAL)
        ends = [codec.decode(Endpoint, child.await_ready("A node server", 300)) for child in children]
        link = Link.to(Access("g", "g", secret, tuple(NodeAccess(n, "here", ends[n]) for n in holders), holders))
        spec = Spec((ROWS, COLUMNS), "float32")
        yield create.put(link, "t", spec, "cpu", lambda start, stop: numbered(np.arange(start, stop)))
