"""What Python's operators do with a sharded tensor: they give torch's result, or say how to get a real tensor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from gpumuster_core.rows import comparison
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.comparison import Relation
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.serialization.tensors import to_tensor
from gpumuster_core.system.warning import warn

READ_FIRST = "Get a real tensor first: table[rows] reads some rows, and table[:] reads all of them."


def _arithmetic(symbol: str) -> Callable[[Any, Any], Any]:
    def refuse(self: Any, other: Any) -> Any:
        if type(other) in (bool, int, float, complex) or isinstance(other, torch.Tensor | Operators):
            raise TypeError(f"A sharded tensor does not support {symbol}. {READ_FIRST}")
        return NotImplemented  # NumPy and pandas read the rows by themselves.

    return refuse


def _in_place(symbol: str) -> Callable[[Any, Any], Any]:
    """Without this, `table += array` would bind the name to a new array, and leave the rows as they were."""

    def refuse(self: Any, other: Any) -> NoReturn:
        raise TypeError(
            f"A sharded tensor does not support {symbol}. Write table[:] {symbol} values, which reads all rows into a "
            "real tensor and writes them back. To add while others write too, use index_add_."
        )

    return refuse


def _unary(name: str) -> Callable[[Any], Any]:
    def refuse(self: Any) -> NoReturn:
        raise TypeError(f"A sharded tensor does not support {name}. {READ_FIRST}")

    return refuse


class Operators:
    """The operators of `ShardedTensor`. Modules that it imports know a handle by this class."""

    _table: Table
    shape: torch.Size

    def _whole(self) -> torch.Tensor:
        return to_tensor(self._table.gather(row_numbers(slice(None), self._table)))

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other)

    def __lt__(self, other: object) -> Any:
        return self._compare("lt", other)

    def __le__(self, other: object) -> Any:
        return self._compare("le", other)

    def __gt__(self, other: object) -> Any:
        return self._compare("gt", other)

    def __ge__(self, other: object) -> Any:
        return self._compare("ge", other)

    def _compare(self, relation: Relation, other: object) -> Any:
        if comparison.is_comparable(other):
            return comparison.compare(self._table, relation, other)
        if not isinstance(other, Operators):
            return NotImplemented
        remedy = "To compare their values, read one of them into a real tensor: first == second[:]."
        if relation not in ("eq", "ne"):
            raise TypeError(f"Sharded tensors have no order. {remedy}")
        if other is not self:
            warn(f"== and != between sharded tensors only tell whether they are the same Python object. {remedy}")
        return (other is self) == (relation == "eq")

    def __contains__(self, value: object) -> bool:
        if isinstance(value, Operators):
            raise TypeError(f"One sharded tensor cannot be looked for in another. {READ_FIRST}")
        if isinstance(value, list | tuple):
            raise TypeError(f"Look for a number, a tensor or an array, and not for a {type(value).__name__}.")
        return comparison.is_comparable(value) and comparison.contains(self._table, value)

    def __bool__(self) -> bool:
        if self.shape.numel() == 1:
            return bool(self._whole())
        warn(
            f"The truth of a sharded tensor with {self.shape.numel():,} values only tells whether it has rows, and "
            "torch refuses it. Write `table is not None`, len(table), or (table != 0).any()."
        )
        return self.shape[0] > 0

    def __invert__(self) -> torch.Tensor:
        """For masks. pandas applies it to any mask that has this method."""
        return ~self._whole()

    def __int__(self) -> int:
        return int(self._only_value())

    def __float__(self) -> float:
        return float(self._only_value())

    def __complex__(self) -> complex:
        return complex(self._only_value())

    def _only_value(self) -> torch.Tensor:
        if self.shape.numel() != 1:
            raise TypeError(f"A sharded tensor with {self.shape.numel():,} values is not one number. {READ_FIRST}")
        return self._whole()

    def __delitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"Rows cannot be deleted from a sharded tensor, whose shape is fixed. {READ_FIRST}")

    if not TYPE_CHECKING:  # A type checker should go on reporting what only raises.
        __add__ = __radd__ = _arithmetic("+")
        __sub__ = __rsub__ = _arithmetic("-")
        __mul__ = __rmul__ = _arithmetic("*")
        __matmul__ = __rmatmul__ = _arithmetic("@")
        __truediv__ = __rtruediv__ = _arithmetic("/")
        __floordiv__ = __rfloordiv__ = _arithmetic("//")
        __mod__ = __rmod__ = _arithmetic("%")
        __pow__ = __rpow__ = _arithmetic("**")
        __and__ = __rand__ = _arithmetic("&")
        __or__ = __ror__ = _arithmetic("|")
        __xor__ = __rxor__ = _arithmetic("^")
        __lshift__ = __rlshift__ = _arithmetic("<<")
        __rshift__ = __rrshift__ = _arithmetic(">>")

        __iadd__ = _in_place("+=")
        __isub__ = _in_place("-=")
        __imul__ = _in_place("*=")
        __imatmul__ = _in_place("@=")
        __itruediv__ = _in_place("/=")
        __ifloordiv__ = _in_place("//=")
        __imod__ = _in_place("%=")
        __ipow__ = _in_place("**=")
        __iand__ = _in_place("&=")
        __ior__ = _in_place("|=")
        __ixor__ = _in_place("^=")
        __ilshift__ = _in_place("<<=")
        __irshift__ = _in_place(">>=")

        __neg__ = _unary("-")
        __pos__ = _unary("+")
        __abs__ = _unary("abs()")

        def __getattr__(self, name: str) -> NoReturn:
            missing = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and hasattr(torch.Tensor, name):
                raise AttributeError(f"{missing}. {READ_FIRST}")
            raise AttributeError(missing, name=name, obj=self)


def real(value: Any) -> Any:
    """All rows of a handle, as a tensor. Anything else stays as it is."""
    return value._whole() if isinstance(value, Operators) else value
