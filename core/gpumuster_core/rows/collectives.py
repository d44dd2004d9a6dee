"""Checks a collective before it starts, and works out the shape of what each rank will get.

Backends do not compare shapes: unequal sizes abort a process in `all_reduce`, and half-fill a tensor in `broadcast`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from gpumuster_core import text
from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.rows.layout import split_evenly
from gpumuster_core.serialization.arrays import Spec, is_floating

Collective = Literal[
    "all_reduce", "all_gather", "broadcast", "reduce", "gather", "scatter", "reduce_scatter", "all_to_all", "barrier"
]
Op = Literal["sum", "avg", "min", "max", "product"]

REDUCING = ("all_reduce", "reduce", "reduce_scatter")
FROM_ROOT = ("broadcast", "scatter")
ONE_RESULT = ("all_reduce", "all_gather", "broadcast", "reduce", "gather")


@dataclass(frozen=True)
class Plan:
    """A collective that is safe to start. `inputs` and `outputs` go by rank."""

    collective: Collective
    op: Op
    root: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


def plan(collective: Collective, inputs: Sequence[Spec], world_size: int, op: Op = "sum", root: int = 0) -> Plan:
    """Plan a collective over one input for each rank. `broadcast` and `scatter` may be given the root's alone."""
    if collective not in get_args(Collective):
        raise InvalidError(f"There is no collective {collective!r}. Use one of {text.some(get_args(Collective))}.")
    if op not in get_args(Op):
        raise InvalidError(f"There is no op {op!r}. Use one of {text.some(get_args(Op))}.")
    if not 0 <= root < world_size:
        raise InvalidError(f"The root is {root}, but the group has ranks 0 to {world_size - 1}.")
    if collective == "barrier":
        if inputs:
            raise InvalidError("A barrier takes no inputs.")
        return Plan(collective, op, root, (), ())
    if collective in FROM_ROOT and len(inputs) == 1:
        inputs = list(inputs) * world_size
    if len(inputs) != world_size:
        raise MismatchError(
            f"{collective} needs one input for each of the {text.count(world_size, 'rank')}, but got {len(inputs)}."
        )
    if collective in (*REDUCING, "broadcast"):
        require_alike(inputs, lambda spec: spec, f"{collective} needs the same shape and dtype on every rank")
    else:
        require_joinable(inputs, collective)
    if collective in ("scatter", "reduce_scatter", "all_to_all") and not all(spec.shape for spec in inputs):
        raise MismatchError(f"{collective} splits its inputs by rows, and a scalar has none. Pass a vector.")
    return Plan(collective, op, root, tuple(inputs), tuple(_outputs(collective, inputs, op, root)))


def require_joinable(specs: Sequence[Spec], what: str) -> None:
    """Refuse tensors that cannot be joined along dimension 0."""
    need = f"{what} needs the same dtype on every rank, and the same shape after dimension 0"
    require_alike(specs, lambda spec: (spec.shape[1:], spec.dtype), need)


def require_alike(specs: Sequence[Spec], key: Callable[[Spec], Hashable], need: str) -> None:
    if len({key(spec) for spec in specs}) > 1:
        ranks = defaultdict(list)
        for rank, spec in enumerate(specs):
            ranks[spec].append(rank)
        found = "; ".join(f"{text.numbered('rank', holders)}: {spec}" for spec, holders in ranks.items())
        raise MismatchError(f"{need}, but got {found}.")


def _outputs(collective: Collective, inputs: Sequence[Spec], op: Op, root: int) -> list[Spec]:
    ranks = range(len(inputs))
    whole = inputs[root]
    if collective in REDUCING:
        whole = Spec(whole.shape, _reduced_dtype(whole.dtype, op))
    elif collective in ("all_gather", "gather"):
        whole = whole.with_rows(sum(spec.rows for spec in inputs))
    match collective:
        case "reduce" | "gather":
            return [whole if rank == root else whole.with_rows(0) for rank in ranks]
        case "scatter" | "reduce_scatter":
            return [whole.with_rows(rows) for rows in split_evenly(whole.rows, len(ranks))]
        case "all_to_all":
            sent = [split_evenly(spec.rows, len(ranks)) for spec in inputs]
            return [whole.with_rows(sum(received)) for received in zip(*sent, strict=True)]
    return [whole for _ in ranks]


def _reduced_dtype(dtype: str, op: Op) -> str:
    if dtype.startswith("float8"):
        raise InvalidError(f"{dtype} is for storage and cannot be reduced. Convert the inputs to bfloat16 or float32.")
    if dtype.startswith("complex") and op in ("min", "max"):
        raise InvalidError(f"Complex numbers have no {op}. Use sum, avg or product.")
    return "float64" if op == "avg" and not is_floating(dtype) else dtype
