"""Functions on handles."""

from gpumuster_core import names
from gpumuster_core.errors import InvalidError
from gpumuster_core.rows.tensor import ShardedTensor


def drop(handle: object) -> None:
    """Free a sharded tensor and its name. All handles to it then raise `NotFoundError`."""
    if not isinstance(handle, ShardedTensor):
        raise InvalidError(f"Only a sharded tensor can be dropped, not a {type(handle).__name__}.")
    names.remove(handle._table.link, handle._table.entry)
