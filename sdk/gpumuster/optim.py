"""torch's sparse optimizers, for the modules of `gpumuster.nn`.

Their state lies in tables beside the rows, and a step is applied there, so only gradients travel.
"""

import math
from collections.abc import Iterable

import torch

from gpumuster._training.optimizer import Group, Params, TableOptimizer
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.updates import Rule, Update

__all__ = ["SGD", "Adagrad", "SparseAdam", "clip_grad_norm_"]


class SGD(TableOptimizer):
    """Like `torch.optim.SGD` on sparse gradients.

    Args:
        params: Modules of `gm.nn`, or parameter groups that list them.
        lr: The learning rate.
        maximize: Step along the gradient, and not against it.
        collective: Step together with all ranks of the process group, on the mean of their gradients, as DDP does.
            Otherwise a step needs no other trainer.
        master_weights: Keep a float32 copy of a float16 or bfloat16 table. Without one, a step that is smaller than
            half the gap between two of the table's values is lost.
        momentum: Not supported, because it moves rows that were not looked up. Neither are `dampening`,
            `weight_decay`, `nesterov`, `foreach`, `differentiable` and `fused`.

    Raises:
        InvalidError: An argument is not supported or out of range, or `params` has something else.
        CapacityError: There is no room for the state.
        NameTakenError: Something else has a name that the state needs, such as "words.sgd.master_weights".

    Example:
        >>> optimizer = gm.optim.SGD([embedding], lr=0.1)
        >>> embedding(ids).sum().backward()
        >>> optimizer.step()
    """

    _rule = Rule.SGD

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        collective: bool = False,
        master_weights: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, collective, master_weights)

    def _initial_state(self, group: Group) -> dict[str, float]:
        return {}

    def _needs_step_number(self, group: Group) -> bool:
        return False

    def _sized(self, update: Update, group: Group, number: int) -> Update:
        return update._replace(step_size=float(group["lr"]))


class Adagrad(TableOptimizer):
    """Like `torch.optim.Adagrad` on sparse gradients. See `SGD` for the other arguments, and the errors.

    Args:
        params: Modules of `gm.nn`, or parameter groups that list them.
        lr: The learning rate.
        lr_decay: The rate is divided by `1 + lr_decay * steps`, where the steps of all trainers count.
        weight_decay: Not supported, as in torch.
        initial_accumulator_value: What the sums of squares begin with, if the table has none yet.
        eps: Is added to their roots.

    Example:
        >>> optimizer = gm.optim.Adagrad([embedding], lr=0.1, collective=True)
    """

    _rule = Rule.ADAGRAD

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        collective: bool = False,
        master_weights: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, collective, master_weights)

    def _initial_state(self, group: Group) -> dict[str, float]:
        return {"sum": float(group["initial_accumulator_value"])}

    def _needs_step_number(self, group: Group) -> bool:
        return bool(group["lr_decay"])

    def _sized(self, update: Update, group: Group, number: int) -> Update:
        step_size = float(group["lr"]) / (1 + (number - 1) * float(group["lr_decay"]))
        return update._replace(step_size=step_size, eps=float(group["eps"]))


class SparseAdam(TableOptimizer):
    """Like `torch.optim.SparseAdam`. See `SGD` for the other arguments, and the errors.

    As in torch, a table has one step count, and only the rows that were looked up have their averages changed.

    Args:
        params: Modules of `gm.nn`, or parameter groups that list them.
        lr: The learning rate.
        betas: How much of themselves the averages of the gradient and of its square keep in a step.
        eps: Is added to the root of the second.

    Example:
        >>> optimizer = gm.optim.SparseAdam([embedding], lr=1e-3)
    """

    _rule = Rule.ADAM

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        collective: bool = False,
        master_weights: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}
        super().__init__(params, defaults, collective, master_weights)

    def _initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}

    def _needs_step_number(self, group: Group) -> bool:
        return True

    def _sized(self, update: Update, group: Group, number: int) -> Update:
        first, second = map(float, group["betas"])
        step_size = float(group["lr"]) * math.sqrt(1 - second**number) / (1 - first**number)
        return update._replace(
            step_size=step_size, eps=float(group["eps"]), first_rate=1 - first, second_rate=1 - second
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def clip_grad_norm_(
    parameters: torch.Tensor | TableOptimizer | Iterable[torch.Tensor | TableOptimizer],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, for a model's gradients and those of its tables as one.

    If an optimizer is collective, all its ranks must call this. They get the norm of the mean gradient, so that DDP's
    replicas stay equal. If the norm is not finite, finite gradients become zero: a `GradScaler` skips only the
    optimizer in which it has seen the overflow.

    Args:
        parameters: The model's parameters, and the optimizers of its tables.
        max_norm: The largest norm that is left.
        norm_type: Which norm. It must be above 0, and may be infinite.
        error_if_nonfinite: Raise torch's `RuntimeError` if the norm is not finite.

    Returns:
        The norm before clipping.

    Raises:
        InvalidError: `parameters` has something else, or `norm_type` is not above 0.

    Example:
        >>> gm.optim.clip_grad_norm_([*model.parameters(), optimizer], max_norm=1.0)
    """
    given = list(parameters) if isinstance(parameters, Iterable) and not torch.is_tensor(parameters) else [parameters]
    tensors = [item for item in given if isinstance(item, torch.Tensor)]
    optimizers = list(dict.fromkeys(item for item in given if isinstance(item, TableOptimizer)))
    for item in given:
        if not isinstance(item, torch.Tensor | TableOptimizer):
            raise InvalidError(f"This takes parameters and optimizers of gm.optim, and got a {type(item).__name__}.")
    if not float(norm_type) > 0:
        raise InvalidError(f"norm_type must be above 0, but is {norm_type!r:.80}.")
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    models_norm = torch.nn.utils.get_total_norm(gradients, norm_type)
    norms = [models_norm.full_tensor() if hasattr(models_norm, "full_tensor") else models_norm]  # FSDP's is a DTensor.
    norms += [optimizer._gradient_norms(float(norm_type)) for optimizer in optimizers]
    norm: torch.Tensor = torch.nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    stand_ins = [stand_in for optimizer in optimizers for stand_in in optimizer._modules]
    for clipped in (tensors, stand_ins):  # One call cannot take DTensors and others.
        torch.nn.utils.clip_grads_with_norm_(clipped, max_norm, norm.nan_to_num(math.inf, math.inf))
    return norm
