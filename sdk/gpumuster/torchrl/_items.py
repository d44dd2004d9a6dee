"""Turns TensorDicts into a replay buffer's rows of bytes, and back."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.replay.client import Read, Replay
from gpumuster_core.replay.layout import HEADER_BYTES, Level
from gpumuster_core.serialization import specs
from gpumuster_core.serialization.arrays import DTYPES, Array, raw
from gpumuster_core.serialization.specs import Field
from gpumuster_core.serialization.tensors import spec_of, to_array, to_tensor

INDEX, GENERATION, WEIGHT = "index", "index_generation", "priority_weight"
"""TorchRL's names for the marks that a buffer puts on the items that it returns. They are never stored."""

Key = tuple[str, ...]
Leaves = dict[Key, torch.Tensor]
Marks = dict[str, torch.Tensor]

_CPU = torch.device("cpu")


def as_tensordict(data: Any, what: str) -> TensorDictBase:
    if isinstance(data, TensorDictBase):
        return data
    if is_tensor_collection(data) and not is_non_tensor(data):
        converted: TensorDictBase = data.to_tensordict(retain_none=False)
        return converted
    if isinstance(data, Mapping):
        return TensorDict(dict(data))
    raise InvalidError(f"{what} must be a TensorDict, and not a {type(data).__name__}.")


def describe(example: Any) -> tuple[tuple[Field, ...], tuple[Level, ...]]:
    example = as_tensordict(example, "The example")
    fields = _fields(leaves_of(example), 0)
    if not fields:
        raise InvalidError("The example has no tensors. Give one item, with all the keys that items will have.")
    levels = (Level(key, tuple(value.batch_size)) for key, value in _walk(example) if isinstance(value, TensorDictBase))
    return fields, tuple(levels)


def leaves_of(data: TensorDictBase) -> Leaves:
    return {key: value for key, value in _walk(data) if isinstance(value, torch.Tensor)}


def _walk(data: TensorDictBase, path: Key = ()) -> Iterator[tuple[Key, TensorDictBase | torch.Tensor]]:
    """Each level comes before what it holds."""
    yield path, data
    for name in data.keys():  # noqa: SIM118 - iterating would give its items along the batch
        if not path and name in (INDEX, GENERATION, WEIGHT):
            continue
        key = (*path, name)
        try:
            value = data.get(name)
        except RuntimeError as error:  # A lazy stack of tensors that differ in shape.
            raise InvalidError(f"{specs.shown(key)!r} cannot be stored: {error}") from None
        if isinstance(value, torch.Tensor):
            yield key, value
        elif is_non_tensor(value):
            raise InvalidError(f"{specs.shown(key)!r} is not a tensor, and a replay buffer holds only tensors.")
        else:
            yield from _walk(as_tensordict(value, repr(specs.shown(key))), key)


def _fields(leaves: Leaves, batch_dims: int) -> tuple[Field, ...]:
    return tuple(Field(key, spec_of(tensor, specs.shown(key), batch_dims)) for key, tensor in leaves.items())


class Items:
    """The items of one buffer."""

    def __init__(self, replay: Replay) -> None:
        description = replay.description
        self.specs = {field.key: field.spec for field in description.fields}
        self.columns = description.columns()
        self.batch_size = torch.Size(description.levels[0].batch_size)
        self._name = replay.name
        self._expected = specs.by_key(description.fields)
        self._is_prioritized = bool(description.prioritization)
        self._levels = description.levels

    def check(self, leaves: Leaves, batch_dims: int, *, is_whole: bool = True) -> None:
        """The leaves are items stacked in their first `batch_dims` dimensions, or unless `is_whole` parts of such."""
        given = specs.by_key(_fields(leaves, batch_dims))
        expected = self._expected if is_whole else {key: self._expected[key] for key in self._expected if key in given}
        specs.require_same(given, "An item", expected, f"the replay buffer {self._name!r}")

    def flattened(self, leaves: Leaves, count: int) -> Leaves:
        """Checked leaves with one batch dimension."""
        return {key: tensor.reshape(count, *self.specs[key].shape) for key, tensor in leaves.items()}

    def rows(self, leaves: Leaves) -> Read:
        """Whole rows, whose header is left blank. The leaves have one batch dimension."""
        return lambda piece: self._pack(leaves, piece, HEADER_BYTES)

    def values(self, leaves: Leaves) -> Read:
        """The bytes of these leaves alone, in the order that they have in a row."""
        return lambda piece: self._pack(leaves, piece, 0)

    def _pack(self, leaves: Leaves, piece: slice, start: int) -> Array:
        count = piece.stop - piece.start
        rows = np.empty((count, start + sum(self.specs[key].nbytes for key in leaves)), np.uint8)
        rows[:, :start] = 0
        for key in sorted(leaves):
            tensor, nbytes = leaves[key], self.specs[key].nbytes
            values = to_array(tensor if len(tensor) == count else tensor[piece])
            rows[:, start : start + nbytes] = raw(values).reshape(count, nbytes)
            start += nbytes
        return rows

    def unpack(self, rows: Array, shape: tuple[int, ...], marks: Marks) -> TensorDict:
        """The items of these rows, in this shape. Each tensor has memory of its own."""
        contents: dict[Key, dict[Any, Any]] = {level.key: {} for level in self._levels}
        for key, spec in self.specs.items():
            values = np.ndarray(shape + spec.shape, DTYPES[spec.dtype], rows[:, self.columns[key]].copy())
            contents[key[:-1]][key[-1]] = to_tensor(values)
        contents[()].update({name: self.spread(values) for name, values in marks.items()})
        for level in reversed(self._levels):
            # The public constructor checks each tensor again, and would take longer than the gather.
            made = TensorDict._new_unsafe(contents[level.key], torch.Size(shape + level.batch_size), _CPU, nested=False)
            if level.key:
                contents[level.key[:-1]][level.key[-1]] = made
        return made

    def marks(self, slots: Array, generations: Array) -> Marks:
        """What tells a buffer later which items these are."""
        if not self._is_prioritized:
            return {INDEX: torch.from_numpy(slots)}
        return {INDEX: torch.from_numpy(slots), GENERATION: torch.from_numpy(generations.copy())}

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """One value for each item, repeated along the item's own batch dimensions."""
        if not self.batch_size:
            return values
        return values[(..., *[None] * len(self.batch_size))].expand(*values.shape, *self.batch_size)

    def grouping(self, index: torch.Tensor, batch_dims: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that gives any tensor of the batch with this index one row for each item.

        A transform may have cut or moved the items' own batch dimensions. They are those along which the index stays.
        """
        within: list[int] = []
        for axis in reversed(range(batch_dims)):
            if len(within) < len(self.batch_size) and bool((index == index.narrow(axis, 0, 1)).all()):
                within.insert(0, axis)
        count = math.prod(index.shape[axis] for axis in range(batch_dims) if axis not in within)
        last = list(range(batch_dims - len(within), batch_dims))

        def by_item(values: torch.Tensor) -> torch.Tensor:
            if values.shape[:batch_dims] != index.shape[:batch_dims]:
                raise MismatchError(
                    f"Values of shape {tuple(values.shape)} do not fit the index's {tuple(index.shape)}."
                )
            return (values.movedim(within, last) if within else values).reshape(count, -1)

        return by_item
