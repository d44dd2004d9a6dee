"""Finds a tensor in a safetensors or .npy file, by content and not by name, and reads a range of its rows."""

import json
import socket
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors

from gpumuster_core import text
from gpumuster_core.arrays import DTYPES, Array, Spec, dtype_name
from gpumuster_core.errors import Error, FileError, InvalidError, NotFoundError

SAFETENSORS_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


@dataclass(frozen=True)
class Source:
    """Where the values of a tensor lie in a file."""

    path: str
    spec: Spec
    offset: int
    column_major: bool = False
    big_endian: bool = False


def inspect(path: str, key: str | None) -> Source:
    with _opened(path) as file:
        start = file.read(9)
        file.seek(0)
        if start.startswith(b"\x93NUMPY"):
            return _inspect_npy(file, path, key)
        if start[8:] == b"{":
            return _inspect_safetensors(file, path, key)
    raise FileError(f"{path} is {'in an unknown format' if start else 'empty'}. safetensors and .npy can be loaded.")


def is_known(path: str) -> bool:
    """Whether a file starts like one of the formats. A safetensors header is far shorter than 2**56 bytes."""
    with _opened(path) as file:
        start = file.read(9)
    return start.startswith(b"\x93NUMPY") or start[5:] == b"\0\0\0{"


def safetensors_header(key: str, spec: Spec) -> bytes:
    """What precedes the values in a file that holds one tensor. The library would need a copy of them all."""
    code = next((code for code, name in SAFETENSORS_DTYPES.items() if name == spec.dtype), None)
    if code is None:
        raise InvalidError(f"safetensors has no {spec.dtype}.")
    header = json.dumps({key: {"dtype": code, "shape": spec.shape, "data_offsets": [0, spec.nbytes]}}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def read(source: Source, start: int, out: Array) -> None:
    """Fill `out` with the rows from `start` on."""
    spec = source.spec
    with _opened(source.path) as file:
        _check_length(file, source)
        if source.column_major:
            out[...] = np.memmap(file, DTYPES[spec.dtype], "r", source.offset, spec.shape, "F")[start:][: len(out)]
        else:
            file.seek(source.offset + start * spec.row_bytes)
            if file.readinto(out.reshape(-1).view(np.uint8)) != out.nbytes:  # type: ignore[attr-defined]
                raise FileError(f"{source.path} became shorter while it was being read.")
    if source.big_endian:
        out.byteswap(inplace=True)


def choose_key(path: str, keys: Collection[str], key: str | None) -> str:
    listed = text.some(map(repr, sorted(keys)), 50)
    if key is None and len(keys) != 1:
        raise InvalidError(f"{path} holds {len(keys)} tensors, so say which with key=. Its keys: {listed}.")
    if key is not None and key not in keys:
        raise NotFoundError(f"{path} has no tensor with the key {key!r}. Its keys: {listed}.")
    return next(iter(keys)) if key is None else key


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise FileError(f"{path} is not a regular file.")
        with Path(path).open("rb") as file:
            yield file
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"There is no file {path} on {socket.gethostname()}. Check the path.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path} on {socket.gethostname()}: {error.strerror or error}.") from None
    except (ValueError, safetensors.SafetensorError) as error:
        raise FileError(f"{path} is damaged or cut short: {error}") from None


def _inspect_npy(file: BinaryIO, path: str, key: str | None) -> Source:
    if key is not None:
        raise InvalidError(f"{path} is a .npy file, which holds one array and has no keys. Leave out key=.")
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    source = Source(path, Spec(shape, dtype_name(dtype)), file.tell(), column_major, dtype.byteorder == ">")
    _check_length(file, source)
    return source


def _inspect_safetensors(file: BinaryIO, path: str, key: str | None) -> Source:
    # The library checks the header against the file, but tells no offsets, and its slices are copies.
    with safetensors.safe_open(path, "numpy") as checked:
        key = choose_key(path, checked.keys(), key)
    length = int.from_bytes(file.read(8), "little")
    about = json.loads(file.read(length))[key]
    spec = Spec(tuple(about["shape"]), SAFETENSORS_DTYPES.get(about["dtype"], about["dtype"]))
    return Source(path, spec, 8 + length + about["data_offsets"][0])


def _check_length(file: BinaryIO, source: Source) -> None:
    if (missing := source.offset + source.spec.nbytes - file.seek(0, 2)) > 0:
        raise FileError(f"{source.path} is cut short: {missing:,} bytes of its {source.spec} tensor are missing.")
