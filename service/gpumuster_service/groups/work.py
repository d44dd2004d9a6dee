"""Turns requests for runs and collectives into work for the ranks."""

import pickle
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gpumuster_core.coordination import names
from gpumuster_core.errors import Error, InvalidError
from gpumuster_core.rows import collectives
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.collectives import FROM_ROOT, ONE_RESULT, Collective, Op
from gpumuster_core.rows.create import creating
from gpumuster_core.serialization.arrays import Array, Spec, raw
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle.events import RunSpec
from gpumuster_service.groups.runs import Work
from gpumuster_workers.jobs import Attempt, CollectiveJob


def new_run_id() -> str:
    return f"r-{secrets.token_hex(6)}"


@dataclass(frozen=True)
class _Unopened:
    """Becomes the user's function when a rank unpickles it. The service itself never does."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def function_payload(pickled: bytes, args: list[Any], kwargs: dict[str, Any]) -> bytes:
    """What `shipping.pack` would make of a call."""
    return Frame(Kind.PICKLE, pickle.dumps(({}, {}, pickle.dumps((_Unopened(pickled), args, kwargs))))).to_bytes()


async def run_collective(
    cluster: Cluster,
    group: Group,
    kind: Collective,
    inputs: Sequence[Array] | str,
    op: Op,
    root: int,
    into: str | None,
    timeout: float,
) -> list[Array] | Table:
    """The outputs, of which there may be one or none, or with `into` the tensor that holds them."""
    group.life.require_working()
    link, threads, world_size = group.link, group.tensor_threads, group.life.resources.ranks
    source, arrays = None, [] if isinstance(inputs, str) else inputs
    specs = [Spec.of(array) for array in arrays]
    if isinstance(inputs, str):
        source = await threads.run(names.look_up, link, names.TensorEntry, inputs)
        specs = [source.spec.with_rows(rows) for rows in source.shard_rows]
        if kind in FROM_ROOT and 0 <= root < world_size:
            specs = [specs[root]]  # The other shards are not read, so they may have any length.
    plan = collectives.plan(kind, specs, world_size, op, root)
    if into is not None and not plan.outputs:
        raise InvalidError("A barrier has no outputs to keep. Leave out into.")
    senders = [] if not arrays else [root] if kind in FROM_ROOT else range(world_size)
    payloads = [raw(arrays[rank % len(arrays)]) if rank in senders else None for rank in range(world_size)]

    with ExitStack() as stack:
        target = None
        if into is not None:
            rows = [spec.rows for spec in plan.outputs]
            making = creating(link, into, plan.outputs[root].with_rows(sum(rows)), shard_rows=rows)
            target = await threads.run(stack.enter_context, making)
        attempt = Attempt(new_run_id(), kind, cluster.controller.now(), timeout)
        job = CollectiveJob(plan, source, target.entry if target else None)
        run = cluster.submit(group, RunSpec(attempt), Work(job, payloads))
        await group.changes.until(lambda: run.info.done)
        if run.info.error:
            raise Error.from_problem(run.info.error)
        if target:
            await threads.run(stack.close)
            return target
    values = run.values or {}
    receivers = [root] if kind in ONE_RESULT else range(len(plan.outputs))
    return [plan.outputs[rank].view(values.get(rank, b"")) for rank in receivers]
