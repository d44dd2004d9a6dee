"""Where the values of a tensor lie in files. Each format finds that out, and any process can then read any rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gpumuster_core import text
from gpumuster_core.errors import FileError, InvalidError, MismatchError, NotFoundError
from gpumuster_core.rows.conversion import check_convertible
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import File
from gpumuster_core.serialization.arrays import DTYPES, Spec

Key = str | tuple[str, ...] | None
"""Which tensor of a file, or which columns."""

Container = Literal["parquet", "arrow file", "arrow stream"]


@dataclass(frozen=True)
class Strided:
    """Plain values from byte `offset` on, `strides` bytes apart. They are in the file, or in a compressed `member`."""

    offset: int
    strides: tuple[int, ...]
    big_endian: bool = False
    member: str | None = None
    conjugate: bool = False
    negate: bool = False
    kind: Literal["strided"] = "strided"


@dataclass(frozen=True)
class Columns:
    """Columns of a table. With `lengths` it is one, of lists that are nested so, or of numbers if there are none."""

    container: Container
    names: tuple[str, ...]
    lengths: tuple[int, ...] | None
    kind: Literal["columns"] = "columns"


@dataclass(frozen=True)
class Part:
    """A block of the tensor, whose first value has the index `corner`. Most span whole rows. `spec` is as stored."""

    file: File
    corner: tuple[int, ...]
    spec: Spec
    encoding: Strided | Columns
    checksum: Checksum | None = None

    @property
    def start(self) -> int:
        return self.corner[0]

    @property
    def stop(self) -> int:
        return self.start + self.spec.rows


@dataclass(frozen=True)
class Source:
    """A tensor of `spec`, and the `indexes` that say what its parts are."""

    spec: Spec
    parts: tuple[Part, ...]
    indexes: tuple[File, ...] = ()

    @classmethod
    def whole(cls, file: File, spec: Spec, encoding: Strided | Columns, checksum: Checksum | None = None) -> "Source":
        return cls(spec, (Part(file, (0,) * len(spec.shape), spec, encoding, checksum),))

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys([*self.indexes, *(part.file for part in self.parts)]))


def row_major(spec: Spec) -> tuple[int, ...]:
    """The strides of a tensor whose values lie in order."""
    strides = [DTYPES[spec.dtype].itemsize]
    for length in reversed(spec.shape):
        strides.insert(0, strides[0] * length)
    return tuple(strides[1:])


def join(sources: Sequence[tuple[str, Source]], dtype: str | None) -> Source:
    """One after the other, and as `dtype` if that is given. Each comes with its path."""
    # A table with no rows may not say how long its lists would be.
    shaped = [(path, source) for path, source in sources if any(source.spec.shape)]
    first_path, first = (shaped or sources)[0]
    parts, rows = [], 0
    for path, source in shaped:
        check_convertible(source.spec.dtype, dtype or source.spec.dtype, path)
        same_rows = source.spec.shape[1:] == first.spec.shape[1:]
        if not same_rows or (source.spec.dtype != first.spec.dtype and dtype is None):
            remedy = "Pass dtype= to convert them." if same_rows else "They must agree in shape after dimension 0."
            raise MismatchError(f"The part {path} holds {source.spec}, but {first_path} holds {first.spec}. {remedy}")
        for part in source.parts:
            encoding = _in_the_same_order(part.encoding, first.parts[0].encoding if first.parts else None, path)
            parts.append(replace(part, corner=(rows + part.start, *part.corner[1:]), encoding=encoding))
        rows += source.spec.rows
    indexes = tuple(index for _, source in sources for index in source.indexes)
    return Source(Spec((rows, *first.spec.shape[1:]), dtype or first.spec.dtype), tuple(parts), indexes)


def _in_the_same_order(encoding: Strided | Columns, first: Strided | Columns | None, path: str) -> Strided | Columns:
    """Columns are matched by name."""
    if not (isinstance(encoding, Columns) and isinstance(first, Columns)):
        return encoding
    if set(encoding.names) != set(first.names):
        own, earlier = (text.some(map(repr, columns.names)) for columns in (encoding, first))
        raise MismatchError(f"The part {path} has the columns {own}, but the first part has {earlier}.")
    return replace(encoding, names=first.names)


def choose_key(path: str, keys: Collection[str], key: Key) -> str:
    listed = text.some(map(repr, sorted(keys)), 50)
    if not keys:
        raise FileError(f"{path} holds no tensor.")
    if isinstance(key, tuple):
        raise InvalidError(f"{path} has no columns, so key= must be one key and not a list. Its keys: {listed}.")
    if key is None and len(keys) != 1:
        raise InvalidError(f"{path} holds {len(keys)} tensors, so say which with key=. Its keys: {listed}.")
    if key is not None and key not in keys:
        raise NotFoundError(f"{path} has no tensor with the key {key!r}. Its keys: {listed}.")
    return next(iter(keys)) if key is None else key


def require_no_key(path: str, key: Key) -> None:
    if key is not None:
        raise InvalidError(f"{path} holds one tensor and has no keys. Leave out key=.")


def stored_spec(path: str, shape: Sequence[int], dtype: str) -> Spec:
    """The spec of a tensor in a file, if gpumuster can hold it."""
    try:
        return Spec(tuple(shape), dtype)
    except InvalidError as error:
        raise FileError(f"{path} cannot be loaded. {error}") from None
