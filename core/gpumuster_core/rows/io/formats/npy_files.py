"""Files from `np.save`."""

import numpy as np

from gpumuster_core import text
from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.source import Key, Source, Strided, require_no_key, row_major, stored_spec
from gpumuster_core.serialization.arrays import DTYPES, Spec, dtype_name


def recognises(start: bytes) -> bool:
    return start.startswith(b"\x93NUMPY")


def inspect(file: File, stream: Stream, key: Key) -> Source:
    spec, encoding = read_header(file.path, stream, file.size)
    require_no_key(file.path, key)
    return Source.whole(file, spec, encoding)


def read_header(what: str, stream: Stream, size: int) -> tuple[Spec, Strided]:
    version = np.lib.format.read_magic(stream)
    if version[0] > 3:
        raise FileError(f"{what} has version {version[0]} of NumPy's format, and 1 to 3 can be loaded.")
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read(stream)
    spec = stored_spec(what, shape, _name_of(dtype, what))
    missing = stream.tell() + spec.nbytes - size
    if missing > 0:
        raise FileError(f"{what} is cut short: {missing:,} bytes of its {spec} tensor are missing.")
    strides = row_major(Spec(shape[::-1], spec.dtype))[::-1] if column_major else row_major(spec)
    return spec, Strided(stream.tell(), strides, dtype.byteorder == ">")


def _name_of(dtype: np.dtype[np.generic], what: str) -> str:
    if dtype in DTYPES.values():
        return dtype_name(dtype)
    if dtype.names:
        raise FileError(
            f"{what} is a structured array, with the fields {text.some(map(repr, dtype.names))}. "
            "Pass one of them to put, as in put(name, np.load(path)[field])."
        )
    if dtype.hasobject:
        raise FileError(
            f"{what} has the dtype object, as a ragged list or a dictionary gets. That is a pickle, and opening one "
            "runs its code. Save an array of numbers."
        )
    if dtype.kind in "SUV":
        holds = "raw bytes, as NumPy saves bfloat16" if dtype.kind == "V" else "text"
        raise FileError(f"{what} holds {holds} ({dtype.str}), and not numbers.")
    return dtype.name
