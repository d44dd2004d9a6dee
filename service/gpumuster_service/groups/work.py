"""Turns requests for runs and collectives into jobs for the ranks."""

import asyncio
import pickle
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from gpumuster_core.coordination import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows import collectives
from gpumuster_core.rows.collectives import FROM_ROOT, ONE_RESULT, Collective, Op
from gpumuster_core.rows.create import creating
from gpumuster_core.rows.reader import Table
from gpumuster_core.serialization.arrays import Array, Spec
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.run import Run
from gpumuster_workers.jobs import Attempt, Code, CollectiveJob, Outcome


def new_run_id() -> str:
    return f"r-{secrets.token_hex(6)}"


def submit_code(group: Group, id: str, name: str, code: Code, timeout: float | None, retries: int) -> Run:
    run = Run(id, name, is_command=bool(code.command), retries=retries)

    @cache
    def store_address(ranks: Ranks, attempt: Attempt) -> asyncio.Task[Any]:
        """A command makes a process group of its own, so it needs a store of its own."""
        return asyncio.create_task(ranks.call(0, "open_store", True))

    async def begin(ranks: Ranks, rank: int) -> Outcome:
        job = code
        if code.command:
            if isinstance(place := await store_address(ranks, run.attempt), Outcome):
                return place if rank == 0 else Outcome()
            job = replace(code, store_address=place)
        return await ranks.execute(rank, run.attempt, job, name)

    group.submit(run, begin, timeout)
    return run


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
    group: Group, kind: Collective, inputs: Sequence[Array] | str, op: Op, root: int, into: str | None, timeout: float
) -> list[Array] | Table:
    """The outputs, of which there may be one or none, or with `into` the tensor that holds them."""
    link, world_size = group.working().link, group.resources.ranks
    given: Sequence[Array | names.TensorEntry]
    if isinstance(inputs, str):
        source = await asyncio.to_thread(names.look_up, link, names.TensorEntry, inputs)
        given, specs = [source] * world_size, [source.spec.with_rows(rows) for rows in source.shard_rows]
    else:
        given, specs = inputs, [Spec.of(array) for array in inputs]
    if kind in FROM_ROOT and len(specs) == world_size and isinstance(inputs, str) and 0 <= root < world_size:
        specs = [specs[root]]  # The other shards are not read, so they may have any length.
    plan = collectives.plan(kind, specs, world_size, op, root)
    if into is not None and not plan.outputs:
        raise InvalidError("A barrier has no outputs to keep. Leave out into.")
    run = Run(new_run_id(), kind)

    async def begin(ranks: Ranks, rank: int) -> Outcome:
        needed = given and (rank == root or kind not in FROM_ROOT)
        job = CollectiveJob(plan, given[rank % len(given)] if needed else None, target.entry if target else None)
        return await ranks.execute(rank, run.attempt, job, kind)

    with ExitStack() as stack:
        target = None
        if into is not None:
            rows = [spec.rows for spec in plan.outputs]
            making = creating(link, into, plan.outputs[root].with_rows(sum(rows)), shard_rows=rows)
            target = await asyncio.to_thread(stack.enter_context, making)
        group.submit(run, begin, timeout, listed=False)
        await group.changes.until(lambda: run.done)
        if run.error:
            raise run.error
        if target:
            await asyncio.to_thread(stack.close)
            return target
    values: list[Any] = run.values
    return [values[root]] if kind in ONE_RESULT else values if plan.outputs else []
