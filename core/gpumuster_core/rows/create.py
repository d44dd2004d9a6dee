"""Making a sharded tensor. Nobody sees it until all rows are in place, and a failure changes nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gpumuster_core import limits, text
from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError, LimitError, NameTakenError
from gpumuster_core.link.pool import Link, Progress
from gpumuster_core.models import Device
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.layout import split_evenly
from gpumuster_core.rows.protocol import Allocate
from gpumuster_core.serialization.arrays import Array, Spec


@contextmanager
def creating(
    link: Link,
    name: str,
    spec: Spec,
    device: Device = "cpu",
    shard_rows: Sequence[int] | None = None,
    *,
    replace: bool = False,
) -> Iterator[Table]:
    """Yield a tensor of zeros to be filled, split evenly unless `shard_rows` says otherwise."""
    check_spec(spec)
    with claiming(link, name, device, replace=replace) as claim:
        table = allocate(link, claim, spec, device, shard_rows)
        yield table
        claim.publish(table.entry)


@contextmanager
def claiming(link: Link, name: str, device: Device, *, replace: bool) -> Iterator[names.Claim]:
    """Reserve a name for a new tensor. With `replace`, a tensor that has it stays until the new one is published."""
    text.check_name(name, "tensor")
    with names.claiming(link, name, link.shards if device == "cuda" else (), replace=replace) as claim:
        if claim.holder:
            raise names.taken(link, name, claim.holder.kind, can_replace=claim.holder.kind == "tensor")
        yield claim


def allocate(
    link: Link,
    claim: names.Claim,
    spec: Spec,
    device: Device,
    shard_rows: Sequence[int] | None = None,
    *,
    gradually: bool = False,
    owner: int | None = None,
    role: names.Role | None = None,
) -> Table:
    """The memory belongs to the claim until the tensor is published."""
    shard_rows = tuple(shard_rows or split_evenly(spec.rows, len(link.access.rank_nodes)))
    entry = names.TensorEntry(claim.name, names.new_generation(), spec, shard_rows, device, owner=owner, role=role)
    table = Table(link, entry)
    claim.ask_all(table.holders, Allocate(table.entry, gradually))
    return table


def get_or_create(link: Link, name: str, role: names.Role, make: Callable[[names.Claim], Table]) -> names.TensorEntry:
    """Any number of processes may do this at once, and one of them calls `make`."""
    with names.claiming(link, text.check_name(name, role)) as claim:
        found = claim.holder
        if found is None:
            found = make(claim).entry
            claim.publish(found)
    if isinstance(found, names.TensorEntry) and found.role == role:
        return found
    other = "an object" if isinstance(found, names.ObjectEntry) else f"a {found.role or 'tensor'}"
    raise NameTakenError(
        f"The name {name!r} in group {link.access.name!r} belongs to {other}, and not to a {role}. "
        "Choose another name, or drop that one first."
    )


def on_first_node(link: Link, rows: int) -> tuple[int, ...]:
    """The lengths of the shards of a tensor that lies wholly on the group's first node."""
    owner = link.access.rank_nodes.index(0)
    return tuple(rows if rank == owner else 0 for rank in range(len(link.ranks)))


def check_spec(spec: Spec) -> None:
    if not spec.shape:
        raise InvalidError("A sharded tensor is split by rows, and a scalar has none. Give it at least one dimension.")
    if spec.row_bytes > limits.ROW_BYTES:
        raise LimitError(f"A row of {spec} is {text.size(spec.row_bytes)}, and the limit is 2 GiB. Use more rows.")


def device_named(device: object) -> Device:
    name = "cpu" if device is None else str(device)
    if name not in ("cpu", "cuda"):
        raise InvalidError(f'The device is {name!r:.80}. Use "cpu", or "cuda" for each rank\'s own GPU.')
    return "cuda" if name == "cuda" else "cpu"


def zeros(link: Link, name: str, spec: Spec, device: Device, *, replace: bool = False) -> Table:
    with creating(link, name, spec, device, replace=replace) as table:
        return table


def put(
    link: Link,
    name: str,
    spec: Spec,
    device: Device,
    read: Callable[[int, int], Array],
    progress: Progress | None = None,
    *,
    replace: bool = False,
) -> Table:
    """Make a tensor from a function that returns rows `start` to `stop`."""
    with creating(link, name, spec, device, replace=replace) as table:
        table.fill(read, progress)
    return table
