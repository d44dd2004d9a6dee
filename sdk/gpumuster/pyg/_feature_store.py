"""PyG's `FeatureStore` over sharded tensors."""

from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from gpumuster.pyg._arguments import heterogeneous
from gpumuster_core.errors import BadIndexError, InvalidError, MismatchError, NotFoundError
from gpumuster_core.rows.operators import real
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.tensors import as_tensor

_UNSET = TensorAttr().index
_SET_BY_THE_LOADER = frozenset(
    [
        *("edge_index", "n_id", "e_id", "input_id", "batch", "batch_size"),
        *("num_nodes", "num_sampled_nodes", "num_sampled_edges"),
    ]
)


@dataclass
class _Attr(TensorAttr):
    """There is only one group, so it need not be named."""

    group_name: str | None = None

    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _UNSET  # PyG's own `!=` would compare each value of an array.


class FeatureStore(torch_geometric.data.FeatureStore):
    """PyG's `FeatureStore`, in which each feature is a sharded tensor. It can be pickled, and holds no rows.

    A feature whose name starts with "edge_" has one row for each edge, in the order of the graph's `edge_index`. Any
    other has one for each node. In PyG's methods `group_name` is None or left out, and an `index` of None is all rows.

    `put_tensor` and `update_tensor` write rows, which every process then sees. Given a sharded tensor and no index,
    they add it as a feature instead. `remove_tensor` takes a feature out and leaves its table alone. Adding and
    removing change only this copy of the store.

    Args:
        **tables: The features, under the names that they get in a batch.

    Raises:
        InvalidError: A feature is not a sharded tensor, or has a name that the loader sets, such as "n_id".

    Example:
        >>> features = pyg.FeatureStore(x=group.put("x", torch.rand(80, 5)))
        >>> features.get_tensor(attr_name="x", index=torch.tensor([0, 75])).shape
        torch.Size([2, 5])
    """

    def __init__(self, /, **tables: ShardedTensor) -> None:
        super().__init__(_Attr)
        self._tables: dict[str, ShardedTensor] = {}
        for name, table in tables.items():
            self._add(name, table)

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """A new `TensorAttr` for each feature, without an index."""
        return [_Attr(None, name) for name in self._tables]

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`. A write that is refused leaves the feature as it was.

        Args:
            tensor: The new rows, or a sharded tensor to take the feature's place.
            *args: Passed to `TensorAttr`.
            **kwargs: Passed to `TensorAttr`.

        Raises:
            BadIndexError: A row is out of range.
            MismatchError: The rows do not fit the table.
            NotFoundError: There is no such feature.
        """
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _add(self, name: str, table: object) -> None:
        if not isinstance(name, str) or name in _SET_BY_THE_LOADER or name.startswith("_"):
            raise InvalidError(
                f"{name!r:.80} cannot name a feature. Use a string that does not start with '_' and is none of "
                f"those that the loader sets: {', '.join(sorted(_SET_BY_THE_LOADER))}."
            )
        if isinstance(table, dict):
            raise heterogeneous(f"The feature {name!r} has a value for each type", "Pass one sharded tensor.")
        if not isinstance(table, ShardedTensor):
            raise InvalidError(
                f"The feature {name!r} must be a sharded tensor, not a {type(table).__name__}. "
                "Make one with group.put(name, values)."
            )
        self._tables[name] = table

    def _table_of(self, attr: TensorAttr) -> ShardedTensor | None:
        if attr.group_name is not None and attr.group_name is not _UNSET:
            raise heterogeneous(f"group_name is {attr.group_name!r:.80}", "Pass None, or name attr_name by keyword.")
        return self._tables.get(attr.attr_name)

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        table, name = self._table_of(attr), attr.attr_name
        if attr.index is None and (table is None or isinstance(tensor, ShardedTensor)):
            self._add(name, tensor)
            return True
        if table is None:
            raise NotFoundError(f"There is no feature {name!r:.80} to write to. The features: {list(self._tables)}.")
        if attr.index is None and as_tensor(tensor).shape != table.shape:
            raise MismatchError(
                f"The feature {name!r} has shape {tuple(table.shape)}, but the values have "
                f"{tuple(as_tensor(tensor).shape)}. To change its shape, put a sharded tensor in its place."
            )
        table[_rows(attr)] = tensor
        return True

    def _get_tensor(self, attr: TensorAttr) -> torch.Tensor | None:
        table = self._table_of(attr)
        return None if table is None else table.gather(_rows(attr))

    def _multi_get_tensor(self, attrs: list[TensorAttr]) -> list[torch.Tensor | None]:
        """All gathers are under way at once. The first runs in this thread, which would otherwise only wait."""
        if not attrs:
            return []
        others = [(self._table_of(attr), _rows(attr)) for attr in attrs[1:]]
        futures = [None if table is None else table.gather_future(rows) for table, rows in others]
        return [self._get_tensor(attrs[0]), *(None if future is None else future.result() for future in futures)]

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        if self._table_of(attr) is None:
            return False
        if attr.index is not None:
            raise InvalidError("remove_tensor removes a whole feature, so index must be None.")
        del self._tables[attr.attr_name]
        return True

    def _get_tensor_size(self, attr: TensorAttr) -> torch.Size | None:
        table = self._table_of(attr)
        if table is None:
            return None
        try:
            chosen = torch.empty((), dtype=torch.bool, device="cpu").expand(len(table))[real(_rows(attr))]
        except IndexError as error:
            raise BadIndexError(f"The index does not fit the feature {attr.attr_name!r}: {error}") from None
        return chosen.shape + table.shape[1:]

    def __repr__(self) -> str:
        features = ", ".join(f"{name}={list(table.shape)}" for name, table in self._tables.items())
        return f"FeatureStore({features})"


def _rows(attr: TensorAttr) -> Any:
    return slice(None) if attr.index is None else attr.index
