"""TorchRL's `TensorDictReplayBuffer`, changed where it assumes that one process has all of the state."""

import math
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.data import ReplayBuffer

from gpumuster.torchrl._items import GENERATION, INDEX, as_tensordict, leaves_of
from gpumuster.torchrl._samplers import SharedPrioritizedSampler, SharedRandomSampler
from gpumuster.torchrl._saving import SavableBuffer
from gpumuster.torchrl._storage import SharedStorage, SharedWriter, not_compiled
from gpumuster_core import handles
from gpumuster_core.errors import InvalidError
from gpumuster_core.replay.client import Replay
from gpumuster_core.rows.checkpoints import warn_if_saving
from gpumuster_core.rows.client.table import Table
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import as_tensor, to_array

_buffers: weakref.WeakSet["SharedReplayBuffer"] = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """What each process chooses for itself. A pickled buffer takes these along."""

    batch_size: int | None
    beta: float
    priority_key: NestedKey
    reduction: str
    transform: Any
    generator: torch.Generator | None
    prefetch: int | None
    pin_memory: bool


class SharedReplayBuffer(SavableBuffer):
    _writer: SharedWriter

    def __init__(self, replay: Replay, options: Options) -> None:
        self._options = options
        self._prioritized = (
            SharedPrioritizedSampler(replay, options.beta, options.reduction)
            if replay.description.prioritization
            else None
        )
        super().__init__(
            storage=SharedStorage(replay),
            writer=SharedWriter(),
            sampler=self._prioritized or SharedRandomSampler(),
            collate_fn=_unchanged,
            batch_size=options.batch_size,
            priority_key=options.priority_key,
            transform=options.transform,
            generator=options.generator,
            prefetch=options.prefetch,
            pin_memory=options.pin_memory,
        )
        _buffers.add(self)

    @property
    def _table(self) -> Table:
        """For `gm.drop`."""
        return self._storage.replay.slots.table

    def _initialize_prioritized_sampler(self) -> None:
        """TorchRL's would give all items that are there the same priority, each time that a process gets the buffer."""

    def share(self, shared: bool = True) -> Self:
        """It is shared already. The lock that TorchRL's would add could die with a process, and block all others."""
        super().share(False)
        return self

    def set_writer(self, writer: object) -> NoReturn:
        raise InvalidError("All processes share this buffer's cursor, so it cannot have another writer.")

    def set_storage(self, storage: object, collate_fn: object = None) -> NoReturn:
        raise InvalidError("This buffer's items lie on the nodes of its group, so it cannot have another storage.")

    @not_compiled
    def add(self, data: Any) -> int | torch.Tensor:
        data = self._to_store(data)
        if data is None:
            return _no_slots()
        return int(self._append(data, (), update_priority=True))

    @not_compiled
    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        data = self._to_store(tensordicts)
        if data is None:
            return _no_slots()
        if not data.ndim:
            raise InvalidError("extend needs a TensorDict with a batch_size, and this has none. For one item, use add.")
        # A collector with a batch of environments gives one dimension for those, and one for their steps.
        shape = data.batch_size[: max(data.ndim - len(self._storage.items.batch_size), 1)]
        return torch.from_numpy(self._append(data, tuple(shape), update_priority is not False).reshape(-1))

    def _to_store(self, data: Any) -> TensorDictBase | None:
        """None if a transform keeps the items back."""
        data = as_tensordict(data, "What is added")
        transformed: TensorDictBase | None = self._transform.inv(data) if len(self._transform) else data
        return transformed

    def _append(self, data: TensorDictBase, shape: tuple[int, ...], update_priority: bool) -> Array:
        """`data` has items in this shape, which is empty for a single one. Returns their slots."""
        items, count, key = self._storage.items, math.prod(shape), _as_tuple(self.priority_key)
        leaves, priorities = leaves_of(data), None
        if self._prioritized and key in leaves:
            priorities = self._reduced(leaves[key], count) if update_priority else None
            if key not in items.specs:
                del leaves[key]
        slots, generations = self._writer.append(leaves, shape, priorities)
        self._notify_replay_state_change()
        can_be_marked = not data.is_locked and data.batch_size == (*shape, *items.batch_size)
        if can_be_marked:
            for name, marks in items.marks(slots.copy(), generations).items():
                data.set(name, items.spread(marks))
        return slots

    @not_compiled
    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Items that have been overwritten since they were sampled are left out."""
        if not self._prioritized:
            return
        if INDEX not in data:
            raise InvalidError(f"The batch has no {INDEX!r}. Pass one that sample or extend has marked.")
        if not data[INDEX].numel():
            return
        by_item = self._storage.items.grouping(data[INDEX], data.ndim or data[INDEX].ndim)
        marks = {key: to_array(by_item(data[key])[:, 0]).astype(np.int64) for key in (INDEX, GENERATION) if key in data}
        errors = data.get(self.priority_key, None)
        priorities = None if errors is None else self._reduced(by_item(errors), len(marks[INDEX]))
        self._storage.replay.set_priorities(marks[INDEX], marks.get(GENERATION), priorities)

    @not_compiled
    def update_priority(self, index: Any, priority: Any) -> None:
        """TorchRL's would make a list of priorities float32."""
        self._sampler.update_priority(index, priority if isinstance(priority, torch.Tensor) else np.array(priority))

    def _reduced(self, values: torch.Tensor, count: int) -> Array:
        assert self._prioritized
        return self._prioritized.reduced(values, count, f"The priority {self.priority_key!r}")

    @not_compiled
    def sample(
        self, batch_size: int | None = None, return_info: bool = False, include_info: bool | None = None, **waiting: Any
    ) -> Any:
        if return_info or include_info is not None or len(self._transform) or not self._has_own_sampler:
            return super().sample(batch_size, return_info, include_info, **waiting)
        # The batch has its marks already, and setting them again would take as long as the gather.
        return ReplayBuffer.sample(self, batch_size, **waiting)

    @property
    def _has_own_sampler(self) -> bool:
        return type(self._sampler) in (SharedRandomSampler, SharedPrioritizedSampler)

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """TorchRL's would hold a lock during the requests, and ask for the length a second time."""
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise InvalidError(f"The batch_size must be 1 or more, but is {batch_size!r:.80}.")
        if not self._has_own_sampler:
            usual: tuple[Any, dict[str, Any]] = super()._sample(batch_size)
            return usual
        index, info = self._sampler.sample(self._storage, batch_size)
        data, info = self._storage.read(index.numpy(), info)
        if len(self._transform):
            data = self._transform(data)
        return data.pin_memory() if self._pin_memory else data, info

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Other processes cannot wake this one. With an event, TorchRL looks again ten times a second."""
        return bool(super().wait_until_sampleable(min_items, timeout, cancel_event or threading.Event()))

    # TorchRL's own forms of the following would write to a copy of the items.

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and all(isinstance(name, str) for name in index)):
            self.set_(index, value)
        else:
            data = self._to_store(value)
            if data is not None:
                self._storage[index] = data

    def set_(self, key: NestedKey, value: Any) -> Self:
        return self.set_at_(key, value, slice(None))

    def set_at_(self, key: NestedKey, value: Any, index: Any) -> Self:
        path = _as_tuple(key)
        below = leaves_of(value) if isinstance(value, TensorDictBase) else {(): as_tensor(value)}
        leaves = {path + rest: tensor for rest, tensor in below.items()}
        self._storage.assign(self._storage.slots_at(index), leaves, is_whole=False)
        return self

    def update_(self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None) -> Self:
        data = as_tensordict(input_dict_or_td, "The update")
        data = data if keys_to_update is None else data.select(*keys_to_update, strict=False)
        self._storage.assign(self._storage.slots_at(slice(None)), leaves_of(data), is_whole=False)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        replay = self._storage.replay
        remedy = "Write the items with buffer.dumps(folder), or put buffer.state_dict() in the checkpoint."
        warn_if_saving(f"items of the replay buffer {replay.name!r}", remedy, sys._getframe().f_back)
        now = {"batch_size": self._batch_size, "priority_key": self.priority_key, "generator": self._rng}
        now["transform"] = self._transform if len(self._transform) else None
        if self._prioritized:
            now |= {"beta": self._prioritized.beta, "reduction": self._prioritized.reduction}
        fields = {"options": vars(self._options) | now, "sampler": None if self._has_own_sampler else self._sampler}
        return handles.reduce("replay", replay.to_fields() | fields)


def buffer_from_fields(fields: handles.Fields) -> SharedReplayBuffer:
    buffer = SharedReplayBuffer(Replay.from_fields(fields), Options(**fields["options"]))
    if fields["sampler"] is not None:
        buffer.set_sampler(fields["sampler"])
    return buffer


def _reset_after_fork() -> None:
    """Another thread may have held a lock during a request, or have been prefetching."""
    for buffer in list(_buffers):
        buffer._reset_worker_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _unchanged(data: TensorDictBase) -> TensorDictBase:
    return data


def _no_slots() -> torch.Tensor:
    return torch.zeros((0, 1), dtype=torch.int64, device="cpu")


def _as_tuple(key: NestedKey) -> tuple[str, ...]:
    names = unravel_key(key)
    return (names,) if isinstance(names, str) else names
