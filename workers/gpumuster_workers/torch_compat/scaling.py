"""How a `GradScaler` talks to an optimizer that unscales its own gradients, as torch's fused ones do."""

import sys
from types import FrameType

import torch
from torch.amp.grad_scaler import GradScaler


class ScaledOptimizer(torch.optim.Optimizer):
    """A scaler calls `step` even after an overflow, so ranks that step together all come."""

    _step_supports_amp_scaling = True

    def _has_overflowed(self) -> bool:
        """This and the other methods are for use inside `step`."""
        return bool(getattr(self, "found_inf", False))

    def _gradient_scale(self) -> float:
        """It is 1 without a scaler, and after its `unscale_`."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def _forget_scaler(self) -> None:
        """After a step that raises, a scaler leaves these, and would multiply the next step's scale by this one's."""
        for name in ("grad_scale", "found_inf"):
            vars(self).pop(name, None)

    def _tell_scaler(self, has_overflowed: bool) -> None:
        """Tell the scaler what all ranks have found, if there is one.

        If its scale did not fall after an overflow on another rank, DDP's replicas would part. And its `update` fails
        unless it has had some finding, which a rank without a gradient would not give it.
        A scaler passes itself to `step` only by a deprecated argument, so it is looked for among the callers.
        """
        frame: FrameType | None = sys._getframe() if hasattr(self, "found_inf") else None
        while frame:
            scaler = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
            if isinstance(scaler, GradScaler):
                cpu = torch.device("cpu")
                found = torch.tensor(float(has_overflowed or self._has_overflowed()), dtype=torch.float32, device=cpu)
                scaler._per_optimizer_states[id(self)]["found_inf_per_device"][cpu] = found
                return
            frame = frame.f_back
