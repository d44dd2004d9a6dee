"""The settings of an optimizer's parameter groups: which are refused, and their form in a checkpoint."""

import json
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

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
    for name in ("collective", "master_weights"):
        if name in group:
            raise InvalidError(f"{name} is an argument of the whole optimizer, and no setting of a parameter group.")
    for name, why in _UNSUPPORTED.items():
        if group.get(name):
            raise InvalidError(f"{name}={group[name]!r:.80} is not supported. {why}")
    for name in ("lr", "lr_decay", "eps", "initial_accumulator_value"):
        if name in group and not _is_below(group[name], math.inf):
            raise InvalidError(f"{name} must be a finite number that is not negative, but is {group[name]!r:.80}.")
    betas = group.get("betas", (0, 0))
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(_is_below(beta, 1) for beta in betas)):
        raise InvalidError(f"betas must be two numbers from 0 to below 1, but is {betas!r:.80}.")
    if "betas" in group and group.get("eps") == 0:
        raise InvalidError("eps must be above 0, or a row whose gradient is zero would become NaN.")


def _is_below(value: Any, limit: float) -> bool:
    try:
        return isinstance(value, SupportsFloat) and 0 <= float(value) < limit
    except (TypeError, ValueError, OverflowError, RuntimeError):  # Such as for an array of several numbers.
        return False


def to_json(group: Mapping[str, Any]) -> dict[str, Any]:
    """All but the tables, with whatever a scheduler or the user has added."""
    check(group)
    found = {}
    for name, value in group.items():
        try:
            if name != "params":
                found[str(name)] = json.loads(json.dumps(value, default=_plain, allow_nan=False))
        except (AttributeError, TypeError, ValueError):
            raise InvalidError(
                f"The setting {name!r} is {value!r:.80}, and a checkpoint holds only finite numbers, text, lists and "
                "dicts. Take it out of param_groups."
            ) from None
    return found


def _plain(array: Any) -> Any:
    """torch takes a tensor of any shape for a number, if it has one element."""
    return array.item() if math.prod(array.shape) == 1 else array.tolist()


def restore(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Tensors and tuples stay what they are."""
    for name, value in saved.items():
        current: Any = group.get(name)
        if hasattr(current, "new_tensor") and isinstance(value, int | float | list):
            group[name] = current.new_tensor(value)
        elif name != "params":
            group[name] = tuple(value) if isinstance(current, tuple) and isinstance(value, list) else value
