"""TorchRL's storage and writer for a shared buffer. Neither has any state of its own."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Storage, Writer

from gpumuster.torchrl._items import Items, Leaves, Marks, as_tensordict, leaves_of
from gpumuster_core.errors import BadIndexError, InvalidError, MismatchError
from gpumuster_core.replay import saving
from gpumuster_core.replay.client import Replay
from gpumuster_core.replay.layout import header
from gpumuster_core.replay.ring import require_below
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import to_array

F = TypeVar("F", bound=Callable[..., Any])


def not_compiled(method: F) -> F:
    """`torch.compile` cannot trace sockets and shared memory, so it breaks its graph at such a method."""
    return cast(F, torch.compiler.disable(method))


class SharedStorage(Storage):
    """A read gives a copy in host memory. What is saved here includes the cursor and the priorities."""

    device = torch.device("cpu")

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay.description.capacity, compilable=True)  # Otherwise it would make process locks.
        self.replay = replay
        self.items = Items(replay)

    @not_compiled
    def __len__(self) -> int:
        return self.replay.counts().length

    @property
    def _last_cursor_index(self) -> int | None:
        counts = self.replay.counts()
        return (counts.cursor - 1) % counts.length if counts.length else None

    @not_compiled
    def get(self, index: Any) -> TensorDictBase:
        if isinstance(index, tuple) and len(index) > 1:
            slots = self.slots_at(index[0])
            within: TensorDictBase = self.read(slots, {})[0][(slice(None),) * slots.ndim + index[1:]]
            return within
        return self.read(self.slots_at(index), {})[0]

    def read(self, slots: Array, marks: Marks) -> tuple[TensorDict, Marks]:
        """The items with these marks and their own, and all those marks. The slots must be below the length."""
        rows = self.replay.slots.read(slots.reshape(-1))
        marks = marks | self.items.marks(slots, header(rows).reshape(slots.shape))
        return self.items.unpack(rows, slots.shape, marks), marks

    @not_compiled
    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Put other items in slots that have some. They keep the slots' priorities."""
        if set_cursor:
            raise InvalidError("This storage is shared, so only its own writer can add to it.")
        data, slots = as_tensordict(data, "An item"), self.slots_at(cursor)
        if data.batch_size == self.items.batch_size and slots.ndim:
            data = data.expand(*slots.shape, *data.batch_size)
        self.assign(slots, leaves_of(data), is_whole=True)

    def assign(self, slots: Array, leaves: Leaves, *, is_whole: bool) -> None:
        self.items.check(leaves, slots.ndim, is_whole=is_whole)
        for key, tensor in leaves.items():
            if tensor.shape[: slots.ndim] != slots.shape:
                raise MismatchError(
                    f"The index chooses items in the shape {slots.shape}, but the values of {'.'.join(key)!r} have "
                    f"{tuple(tensor.shape)}. Nothing has changed."
                )
        flat = self.items.flattened(leaves, slots.size)
        columns = [] if is_whole else [self.items.columns[key] for key in sorted(leaves)]
        if leaves:
            self.replay.assign(slots.reshape(-1), self.items.values(flat), columns)

    def slots_at(self, index: Any) -> Array:
        """As a tensor with one row for each item would be indexed."""
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        length = len(self)
        if isinstance(index, slice) or index is Ellipsis:
            return np.arange(*(slice(None) if index is Ellipsis else index).indices(length), dtype=np.int64)
        given = to_array(index) if isinstance(index, torch.Tensor) else np.asarray(index)
        if given.dtype == bool and given.shape == (length,):
            return np.flatnonzero(given)
        if isinstance(index, tuple) or (given.size and given.dtype.kind not in "iu"):
            raise BadIndexError(
                f"Items are chosen by integers, a slice, or a mask of {length:,} values, and not by {index!r:.80}."
            )
        slots = given.astype(np.int64)
        slots[(slots < 0) & (slots >= -length)] += length
        require_below(slots.reshape(-1), length)
        return slots

    def contains(self, item: Any) -> bool | torch.Tensor:
        if not isinstance(item, int | np.integer | torch.Tensor):
            raise InvalidError(f"Ask whether a slot has an item by its number, not by a {type(item).__name__}.")
        length = len(self)
        return (item >= -length) & (item < length) if isinstance(item, torch.Tensor) else -length <= int(item) < length

    def _empty(self) -> None:
        """The writer does that, in one step with its cursor."""

    def dumps(self, path: str | Path) -> None:
        saving.save(self.replay, Path(path).absolute())

    def loads(self, path: str | Path, when_checked: Callable[[], None] = lambda: None) -> None:
        saving.load(self.replay, Path(path).absolute(), when_checked)

    def state_dict(self) -> dict[str, Any]:
        values, rows = saving.to_values(self.replay)
        return {**values, "rows": torch.from_numpy(rows)}

    def load_state_dict(self, state_dict: dict[str, Any], when_checked: Callable[[], None] = lambda: None) -> None:
        if not {"version", "replay", "rows"} <= state_dict.keys():
            raise MismatchError(
                "This is not the state_dict of a buffer from gpumuster. Load it into one of TorchRL's own, and "
                "extend this one from there."
            )
        saving.from_values(self.replay, state_dict, to_array(state_dict["rows"]), when_checked)

    def __repr__(self) -> str:
        return f"SharedStorage({self.replay.name!r}, max_size={self.max_size})"


class SharedWriter(Writer):
    """Round robin, with one cursor for all processes."""

    _storage: SharedStorage

    def add(self, data: Any) -> int:
        return int(self.append(leaves_of(data), (), None)[0])

    def extend(self, data: Any) -> torch.Tensor:
        return torch.from_numpy(self.append(leaves_of(data), (len(data),), None)[0])

    def append(self, leaves: Leaves, shape: tuple[int, ...], priorities: Array | None) -> tuple[Array, Array]:
        """The leaves have items in this shape. Returns their slots and their generations in it."""
        items, count = self._storage.items, math.prod(shape)
        items.check(leaves, len(shape))
        slots, generations = self._storage.replay.append(count, items.rows(items.flattened(leaves, count)), priorities)
        return slots.reshape(shape), generations.reshape(shape)

    @property
    def _cursor(self) -> int:
        return self._storage.replay.counts().cursor

    @property
    def _write_count(self) -> int:
        return self._storage.replay.counts().write_count

    def _empty(self, empty_write_count: bool = True) -> None:
        self._storage.replay.restart(0, 0, 0 if empty_write_count else None, 1.0)

    def dumps(self, path: str | Path) -> None:
        """The storage saves the cursor, in one step with the items."""

    def loads(self, path: str | Path) -> None:
        """See `dumps`."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """See `dumps`."""
