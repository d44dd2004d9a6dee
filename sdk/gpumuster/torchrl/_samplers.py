"""TorchRL's samplers for a shared buffer. Each process draws its own random numbers."""

import json
import math
import numbers
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import PrioritizedSampler, RandomSampler, Sampler

from gpumuster.torchrl._items import WEIGHT
from gpumuster.torchrl._storage import SharedStorage
from gpumuster_core.errors import InvalidError, MismatchError, StateError
from gpumuster_core.replay import priorities
from gpumuster_core.replay.client import Replay
from gpumuster_core.rows.io.files import explaining
from gpumuster_core.rows.io.saving import replace_file
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import as_tensor, to_array

REDUCTIONS = {
    "max": lambda values: values.amax(1),
    "min": lambda values: values.amin(1),
    "mean": lambda values: values.mean(1),
    "median": lambda values: values.median(1).values,
    "sum": lambda values: values.sum(1),
}
_SETTINGS = "settings.json"


class EmptyBufferError(StateError, RuntimeError):
    """The replay buffer has no items.

    TorchRL's own buffers raise `RuntimeError` then.
    """

    @classmethod
    def of(cls, replay: Replay) -> "EmptyBufferError":
        return cls(f"Cannot sample from the empty replay buffer {replay.name!r}. To wait for items, pass wait=True.")


class SharedRandomSampler(RandomSampler):
    def sample(self, storage: SharedStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        length = len(storage)
        if not length:
            raise EmptyBufferError.of(storage.replay)
        return torch.randint(length, (batch_size,), generator=self._rng, device="cpu"), {}


class SharedPrioritizedSampler(PrioritizedSampler):
    """The first node has the priorities and alpha. It is a `PrioritizedSampler` since TorchRL's trainers look for one.

    That one's constructor is not called, because it needs TorchRL's compiled trees.
    """

    requires_shared_state = False
    device = torch.device("cpu")

    def __init__(self, replay: Replay, beta: float, reduction: str) -> None:
        assert replay.description.prioritization
        self.beta = beta
        self.reduction = reduction
        self._replay = replay
        self._max_capacity = replay.description.capacity
        self._depth = priorities.depth_for(replay.description.capacity)
        self._eps = replay.description.prioritization.eps

    @property
    def alpha(self) -> float:
        return self._replay.weighting().alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._replay.weighting(not_negative(value, "alpha"))

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = not_negative(value, "beta")

    @property
    def default_priority(self) -> float:
        return self._replay.weighting().max_priority

    def sample(self, storage: SharedStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        uniforms = torch.rand(self._depth, batch_size, dtype=torch.float64, generator=self._rng, device="cpu")
        drawn = self._replay.draw(uniforms.numpy())
        if drawn is None:
            raise EmptyBufferError.of(self._replay)
        slots, multiples = drawn
        return torch.from_numpy(slots), {WEIGHT: torch.from_numpy((multiples**-self._beta).astype(np.float32))}

    def add(self, index: Any) -> None:
        """An item gets its priority in the step that adds it."""

    extend = add

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """For whatever items the slots have now. As in TorchRL, negative indices are skipped."""
        slots, values = as_tensor(index), as_tensor(priority)
        if slots.is_floating_point() and slots.numel():
            raise InvalidError(f"The index must be integers, but has the dtype {slots.dtype}.")
        values = values.expand(slots.numel()) if values.numel() == 1 and values.ndim < 2 else values
        numbers = to_array(slots).astype(np.int64).reshape(-1)
        reduced = self.reduced(values, len(numbers), "A priority")
        self._replay.set_priorities(numbers[numbers >= 0], None, reduced[numbers >= 0])

    def reduced(self, values: torch.Tensor, count: int, subject: str) -> Array:
        """One checked priority for each of `count` items."""
        if not count:
            return np.empty(0)
        if not values.numel() or values.numel() % count or values.is_complex():
            raise MismatchError(f"{subject} is {tuple(values.shape)} {values.dtype}, which does not fit {count} items.")
        values = values.detach().to("cpu", torch.float64).reshape(count, -1)
        priorities.check(values.numpy(), subject)
        reduced: Array = REDUCTIONS[self.reduction](values).numpy()
        priorities.check(reduced, subject)
        return reduced

    def _empty(self) -> None:
        """The writer does that, in one step with its cursor."""

    def state_dict(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        settings = checked_settings(state_dict, "the state_dict")
        if settings:
            self.alpha, self.beta = settings["alpha"], settings["beta"]

    def dumps(self, path: str | Path) -> None:
        write_settings(Path(path), self.state_dict())

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(read_settings(Path(path)))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = Sampler.__getstate__(self)  # TorchRL's refuses, since its trees cannot be shared.
        return state

    def __repr__(self) -> str:
        return f"SharedPrioritizedSampler(beta={self._beta}, eps={self._eps}, reduction={self.reduction})"


def write_settings(folder: Path, settings: dict[str, float]) -> None:
    if settings:
        folder.mkdir(exist_ok=True)
        replace_file(folder / _SETTINGS, json.dumps(settings).encode())
    else:
        (folder / _SETTINGS).unlink(missing_ok=True)


def read_settings(folder: Path) -> dict[str, float]:
    file = folder / _SETTINGS
    if not file.exists():
        return {}
    with explaining(str(file)):
        return checked_settings(json.loads(file.read_bytes()), str(file))


def checked_settings(settings: dict[str, Any], source: str) -> dict[str, float]:
    """They are empty if the buffer that was saved had no priorities."""
    if settings == {}:
        return {}
    return {name: not_negative(settings.get(name), f"{name} in {source}") for name in ("alpha", "beta")}


def not_negative(value: Any, name: str) -> float:
    number = value.item() if isinstance(value, torch.Tensor | np.ndarray) and not value.ndim else value
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < math.inf):
        raise InvalidError(f"{name} must be a finite number that is not negative, but is {value!r:.80}.")
    return float(number)
