"""Making a sharded tensor. Nobody sees its name until all rows are in place, and a failure leaves nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gpumuster_core import codec, limits, names, text
from gpumuster_core.arrays import DTYPES, Array, Spec
from gpumuster_core.errors import InvalidError, LimitError
from gpumuster_core.link import Link
from gpumuster_core.rows import files
from gpumuster_core.rows.files import Source
from gpumuster_core.rows.layout import split_evenly
from gpumuster_core.rows.table import Table
from gpumuster_core.wire.operations import request


@contextmanager
def creating(link: Link, name: str, spec: Spec, shard_rows: Sequence[int] | None = None) -> Iterator[Table]:
    """Yield a tensor of zeros to be filled, split evenly unless `shard_rows` says otherwise."""
    text.check_name(name, "tensor")
    if not spec.shape:
        raise InvalidError("A sharded tensor is split by rows, and a scalar has none. Give it at least one dimension.")
    if spec.row_bytes > limits.ROW_BYTES:
        raise LimitError(f"A row of {spec} is {text.size(spec.row_bytes)}, and the limit is 2 GiB. Use more rows.")
    shard_rows = tuple(shard_rows or split_evenly(spec.rows, len(link.access.rank_nodes)))
    entry = names.TensorEntry(name, names.new_generation(), spec, shard_rows)
    with names.claiming(link, name) as claim:
        if claim.holder:
            raise names.taken(link, name, claim.holder.kind)
        claim.ask(link.nodes, "allocate", entry=entry)  # The memory belongs to the claim until it is published.
        yield Table(link, entry)
        claim.publish(entry)


def zeros(link: Link, name: str, spec: Spec) -> Table:
    with creating(link, name, spec) as table:
        return table


def put(link: Link, name: str, spec: Spec, read: Callable[[int, int], Array]) -> Table:
    """Make a tensor from a function that returns rows `start` to `stop`."""
    with creating(link, name, spec) as table:
        table.fill(read)
    return table


def stream(link: Link, name: str, source: Source) -> Table:
    """Make a tensor from a file that only this process can see."""

    def read(start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *source.spec.shape[1:]), DTYPES[source.spec.dtype])
        files.read(source, start, rows)
        return rows

    return put(link, name, source.spec, read)


def load(link: Link, name: str, path: str, key: str | None) -> Table:
    """Make a tensor from a file that the nodes can see. Each reads its own rows."""
    source = codec.decode(Source, link.ask(link.nodes[0], "inspect_file", limits.SLOW_SECONDS, path=path, key=key))
    with creating(link, name, source.spec) as table:
        frame = request("load_file", generation=table.entry.generation, source=source)
        link.exchange(dict.fromkeys(link.nodes, frame), limits.SLOW_SECONDS)
    return table
