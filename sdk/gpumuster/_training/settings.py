"""The settings of an optimizer's parameter groups: which are refused, and their form in a checkpoint."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpumuster_core.errors import InvalidError

_EVERY_ROW = "It would move every row in every step, and not only those that were looked up."
_UNSUPPORTED = {
    "momentum": f"{_EVERY_ROW} Use SparseAdam, or if a scheduler has set it, give that cycle_momentum=False.",
    "dampening": "It belongs to momentum.",
    "nesterov": "It belongs to momentum.",
    "weight_decay": f"{_EVERY_ROW} Add a penalty on the rows that you get to the loss.",
    "foreach": "A step is always fused, where the rows are.",
    "fused": "A step is always fused, where the rows are.",
    "differentiable": "A step happens in another process, where autograd cannot follow.",
}


def check(group: Mapping[str, Any]) -> None:
    """Before every step too, since schedulers and users change settings."""
    for name, why in _UNSUPPORTED.items():
        if group.get(name):
            raise InvalidError(f"{name}={group[name]!r:.80} is not supported. {why}")
    for name in ("lr", "lr_decay", "eps", "initial_accumulator_value"):
        if name in group and not _is_below(group[name], math.inf):
            raise InvalidError(f"{name} must be a finite number that is not negative, but is {group[name]!r:.80}.")
    betas = group.get("betas", (0, 0))
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(_is_below(beta, 1) for beta in betas)):
        raise InvalidError(f"betas must be two numbers from 0 to below 1, but is {betas!r:.80}.")


def _is_below(value: Any, limit: float) -> bool:
    is_number = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float | np.number)
    return is_number and 0 <= float(value) < limit


def to_json(group: Mapping[str, Any]) -> dict[str, Any]:
    """All but the tables, with whatever a scheduler or the user has added."""
    found = {}
    for name, value in group.items():
        try:
            if name != "params":
                found[str(name)] = json.loads(json.dumps(value, default=lambda item: item.tolist(), allow_nan=False))
        except (AttributeError, TypeError, ValueError):
            raise InvalidError(
                f"The setting {name!r} is {value!r:.80}, and a checkpoint holds only finite numbers, text, lists and "
                "dicts. Take it out of param_groups."
            ) from None
    return found


def restore(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Tensors and tuples stay what they are."""
    for name, value in saved.items():
        current = group.get(name)
        if isinstance(current, torch.Tensor):
            group[name] = current.new_tensor(value)
        elif name != "params":
            group[name] = tuple(value) if isinstance(current, tuple) and isinstance(value, list) else value
