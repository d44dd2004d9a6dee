"""All ranks together make one tensor from the rows that each of them has."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gpumuster_core import codec, text
from gpumuster_core.arrays import Spec, dtype_name
from gpumuster_core.collectives import require_joinable
from gpumuster_core.errors import Error, InvalidError, MismatchError
from gpumuster_core.meetings import Attendee
from gpumuster_core.names import TensorEntry
from gpumuster_core.rows.create import creating
from gpumuster_core.rows.table import Table
from gpumuster_core.tensors import as_tensor, to_tensor


def stitch(me: Attendee, name: str, rows: Any) -> Table:
    """Each step ends in a meeting, so that an error on one rank is raised on all, and none is left waiting."""

    def together(step: Callable[[], object]) -> list[Any]:
        try:
            outcome = step()
        except Error as error:
            outcome = error
        return me.swap(outcome)

    def describe() -> tuple[str, Spec]:
        tensor = as_tensor(rows)
        if not tensor.ndim:
            raise InvalidError("stitch joins tensors by rows, and a scalar has none. Pass a vector.")
        return text.check_name(name, "tensor"), Spec(tuple(tensor.shape), dtype_name(tensor.dtype))

    def allocate() -> TensorEntry | None:
        if me.rank:
            return None
        lengths = [spec.rows for spec in specs]
        return stack.enter_context(creating(me.link, name, specs[0].with_rows(sum(lengths)), lengths)).entry

    def copy() -> None:
        to_tensor(table.shard(me.rank)).copy_(as_tensor(rows))

    offers = codec.decode(list[tuple[str, Spec]], together(describe))
    if len(asked := dict.fromkeys(name for name, _ in offers)) > 1:
        raise MismatchError(f"The ranks are stitching different tensors at once: {text.some(map(repr, asked))}.")
    specs = [spec for _, spec in offers]
    require_joinable(specs, f"Stitching {name!r}")
    with ExitStack() as stack:
        table = Table(me.link, codec.decode(TensorEntry, together(allocate)[0]))
        together(copy)
        together(stack.close)
    return table
