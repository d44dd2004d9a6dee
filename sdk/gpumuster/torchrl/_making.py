"""Checks the arguments for a replay buffer, and finds or makes it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.data import TensorDictReplayBuffer

from gpumuster.torchrl import _items
from gpumuster.torchrl._buffer import Options, SharedReplayBuffer
from gpumuster.torchrl._samplers import REDUCTIONS, not_negative
from gpumuster_core.errors import InvalidError
from gpumuster_core.replay.client import Replay
from gpumuster_core.replay.layout import Description, Prioritization
from gpumuster_core.rows.tables import Tables

if TYPE_CHECKING:
    from gpumuster import Group, Here


def replay_buffer(
    place: "Group | Here",
    name: str,
    capacity: int,
    example: TensorDictBase | Mapping[str, Any],
    *,
    batch_size: int | None = None,
    prioritized: bool = False,
    alpha: float = 0.7,
    beta: float = 0.5,
    eps: float = 1e-8,
    priority_key: NestedKey = "td_error",
    reduction: str = "max",
    transform: Any = None,
    generator: torch.Generator | None = None,
    prefetch: int | None = None,
    pin_memory: bool = False,
) -> TensorDictReplayBuffer:
    """Get the replay buffer with this name, or make it. Any one process may call this, and the result can be pickled.

    `capacity`, `example`, `prioritized`, `alpha` and `eps` must be the same in all calls. The other arguments are each
    process's own.

    Args:
        place: A group, or a rank's `gm.here()`.
        name: Its name in the group. It is listed among the tensors, and `gm.drop` frees it.
        capacity: The number of items, after which the oldest are overwritten. Their memory is taken at once.
        example: One item. All items must have its keys, shapes and dtypes.
        batch_size: The number of items in a sample, unless `sample` is given another.
        prioritized: Sample each item in proportion to `(priority + eps) ** alpha`, and not uniformly.
        alpha: See `prioritized`.
        beta: The exponent of the importance weights, which a sample has as "priority_weight".
        eps: See `prioritized`.
        priority_key: Where `add`, `extend` and `update_tensordict_priority` find priorities.
        reduction: How several values there become one priority: "max", "min", "mean", "median" or "sum".
        transform: A TorchRL transform or a function for samples. Its inverse is applied to what is added.
        generator: The source of random numbers, on the CPU. The default is torch's own.
        prefetch: How many samples to fetch ahead, in threads.
        pin_memory: Return samples in pinned memory.

    Raises:
        InvalidError: An argument is not valid, or the example has a value that is no dense tensor.
        MismatchError: The buffer is there, and was made with other arguments.
        NameTakenError: Something else has this name.
        CapacityError: A node has no room for its share.

    Example:
        >>> buffer = replay_buffer(group, "replay", 1_000_000, first_batch[0], batch_size=256, prioritized=True)
    """
    if not isinstance(place, Tables):
        raise InvalidError(f"The place must be a group or gm.here(), and not a {type(place).__name__}.")
    if reduction not in REDUCTIONS:
        raise InvalidError(f"The reduction must be one of {', '.join(REDUCTIONS)}, but is {reduction!r:.80}.")
    if not not_negative(eps, "eps"):
        raise InvalidError("eps must be above 0, or an item with the priority 0 would make all importance weights 0.")
    if generator is not None and not (isinstance(generator, torch.Generator) and generator.device.type == "cpu"):
        raise InvalidError(f"The generator must be a torch.Generator on the CPU, but is {generator!r:.80}.")
    if transform is not None and not callable(transform):
        raise InvalidError(f"The transform must be one of TorchRL's or a function, not a {type(transform).__name__}.")
    if not (isinstance(priority_key, str | tuple) and unravel_key(priority_key)):
        raise InvalidError(f"The priority_key must be a string or a tuple of them, but is {priority_key!r:.80}.")
    if prefetch and batch_size is None:
        raise InvalidError("prefetch needs a batch_size.")
    alpha = not_negative(alpha, "alpha")
    prioritization = Prioritization(alpha, float(eps)) if prioritized else None
    description = Description(_count(capacity, "capacity"), *_items.describe(example), prioritization)
    options = Options(
        batch_size=None if batch_size is None else _count(batch_size, "batch_size"),
        beta=not_negative(beta, "beta"),
        priority_key=priority_key,
        reduction=reduction,
        transform=transform,
        generator=generator,
        prefetch=_count(prefetch, "prefetch") if prefetch else None,
        pin_memory=bool(pin_memory),
    )
    return SharedReplayBuffer(Replay.get_or_create(place._link, name, description), options)


def _count(value: object, name: str) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise InvalidError(f"{name} must be a whole number from 1 on, but is {value!r:.80}.")
    return int(value)
