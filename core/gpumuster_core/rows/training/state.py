"""An optimizer's state for one table. It lies in tables that all trainers share, and that are dropped with that one."""

import os
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from gpumuster_core.coordination import names
from gpumuster_core.errors import NameTakenError, NotFoundError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import Peer
from gpumuster_core.models import Device
from gpumuster_core.objects.futures import in_background
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.device import own_stores
from gpumuster_core.rows.training.updater import (
    STEP_COUNT,
    CountStep,
    FillWith,
    WarmUp,
    find_states,
    state_dropped,
)
from gpumuster_core.rows.updates import WORKING_DTYPES, Rule, Update
from gpumuster_core.serialization.arrays import Array, Spec
from gpumuster_core.serialization.tensors import to_array

STEP, MASTER_WEIGHTS = "step", "master_weights"

_LONGEST_PREFIX = 90  # A name has at most 128 characters.
_FIRST, _ONE = np.zeros(1, np.int64), np.ones(1, np.int64)


class TrainedTable:
    """A table with its `states`, by torch's names for them."""

    def __init__(self, table: Table, rule: Rule, states: Mapping[str, Table]) -> None:
        self.table = table
        self.states = dict(states)
        own = [state.entry.generation for name, state in states.items() if name not in (STEP, MASTER_WEIGHTS)]
        master = states[MASTER_WEIGHTS].entry.generation if MASTER_WEIGHTS in states else 0
        self.update = Update(rule, *own)._replace(master_weights=master)
        """The step's sizes are still to be filled in."""

    @classmethod
    def get_or_create(
        cls, table: Table, rule: Rule, initial_values: Mapping[str, float], *, master_weights: bool
    ) -> "TrainedTable":
        """`initial_values` names the rule's states, in its order. A table of 32 or 64 bits has no master weights."""
        entry = table.entry
        spec = Spec(entry.spec.shape, WORKING_DTYPES[entry.spec.dtype])
        wanted = dict(initial_values) | ({MASTER_WEIGHTS: 0} if master_weights and spec != entry.spec else {})
        table.require_listed()
        states = {name: _get_or_create(table, rule, name, spec, value) for name, value in wanted.items()}
        if rule != Rule.SGD:
            states[STEP] = _get_or_create(table, rule, STEP, STEP_COUNT, 0)
        trained = cls(table, rule, states)
        if table.on_gpus:
            fanout.ask_all(table.link, dict.fromkeys(_holders(table), WarmUp(entry.generation, trained.update)))
        return trained

    def count_step(self, *, needs_number: bool) -> int:
        """The number of this step among all trainers'. Without `needs_number` it is 0, which is quicker to get."""
        count = self.states.get(STEP)
        if count and needs_number:
            return count.link.ask(count.holders[count.layout.spans[0].node], CountStep(count.entry.generation))
        if count:
            try:
                count.write(_FIRST, _ONE, add=True)
            except NotFoundError:
                self.table.require_listed()
                raise state_dropped() from None
        return 0

    def step(self, update: Update, rows: Array, gradients: torch.Tensor) -> None:
        """The rows must be distinct and rising. Gradients for a shard on this rank's own GPU stay there."""
        table = self.table
        store = own_stores.get(table.link.access.group) if table.on_gpus and gradients.numel() else None
        if store and store.pid == os.getpid() and store.device == gradients.device:
            shard = table.layout.shards[store.rank]
            if shard.start <= rows[0] and rows[-1] < shard.stop:
                held, own = store.find(table.entry.generation), store.rows_of(table.entry.generation)
                if gradients.is_cuda:
                    torch.cuda.current_stream(gradients.device).synchronize()
                apply = partial(own.update, update, rows - shard.start, gradients, find_states(store, held, update))
                # On this thread, an interrupt could come between the rows and their state.
                if not in_background(apply, None).result():
                    raise store.missing()
                return
        table.update(update, rows, to_array(gradients))


def _get_or_create(table: Table, rule: Rule, state: str, spec: Spec, initial_value: float) -> Table:
    """Any number of trainers may do this at once. All but the step count are sharded as the table is."""
    link, owner = table.link, table.entry
    name = f"{_prefix(owner.name)}.{rule.name.lower()}.{state}"
    device: Device = "cpu" if state == STEP else owner.device
    shard_rows = None if state == STEP else owner.shard_rows
    while True:
        with names.claiming(link, name, link.shards if device == "cuda" else ()) as claim:
            found = claim.holder
            if found is None:
                made = create.allocate(link, claim, spec, device, shard_rows, owner=owner.generation)
                if initial_value:
                    claim.ask_all(_holders(made), FillWith(made.entry.generation, initial_value))
                claim.publish(made.entry)
                found = made.entry
        if not isinstance(found, names.TensorEntry) or found.owner is None:
            raise NameTakenError(
                f"The optimizer's state of {owner.name!r} needs the name {name!r}, which another {found.kind} has. "
                "Drop that one, or give the table another name."
            )
        is_ours = found.owner == owner.generation
        try:
            table.require_listed()
        except NotFoundError:
            if is_ours:  # The table went while this was being made.
                names.remove(link, found)
            raise
        if is_ours:
            return Table(link, found)
        names.remove(link, found)  # Its maker died before it could do the same.


def _prefix(name: str) -> str:
    return name if len(name) <= _LONGEST_PREFIX else f"{name[:_LONGEST_PREFIX]}-{zlib.crc32(name.encode()):08x}"


def _holders(table: Table) -> list[Peer]:
    """Those that have some of its values."""
    spans = table.layout.spans if table.entry.spec.nbytes else []
    return list(dict.fromkeys(table.holders[span.node] for span in spans))
