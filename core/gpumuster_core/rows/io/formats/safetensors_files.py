"""safetensors files, which saves also write."""

import json
import tempfile

import safetensors

from gpumuster_core.errors import FileError, InvalidError
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.source import Key, Source, Strided, choose_key, row_major, stored_spec
from gpumuster_core.serialization.arrays import Spec

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


def recognises(start: bytes) -> bool:
    return start[5:9] == b"\0\0\0{"  # The length of its header is far below 2**40.


def inspect(file: File, stream: Stream, key: Key) -> Source:
    length = stream.read(8)
    header = stream.read(min(int.from_bytes(length, "little"), _MOST_HEADER_BYTES))
    # The library maps the file that it checks. So it gets one that nobody can change: the header, and then a hole.
    with _temporary_file(file.path) as copy:
        copy.write(length + header)
        copy.truncate(file.size)
        with safetensors.safe_open(copy.name, "numpy") as checked:
            about = json.loads(header)[choose_key(file.path, checked.keys(), key)]  # It tells no offsets.
    spec = stored_spec(file.path, about["shape"], _DTYPES.get(about["dtype"], about["dtype"]))
    return Source.whole(file, spec, Strided(8 + len(header) + about["data_offsets"][0], row_major(spec)))


def _temporary_file(checked: str) -> Stream:
    try:
        return tempfile.NamedTemporaryFile(prefix="gpumuster-header-")
    except OSError as error:
        raise FileError(f"Checking {checked} takes a temporary file: {error}. Set TMPDIR to a folder.") from None


def header_for(key: str, spec: Spec) -> bytes:
    """What precedes the values in a file that holds one tensor. The library would need a copy of them all."""
    code = next((code for code, name in _DTYPES.items() if name == spec.dtype), None)
    if code is None:
        raise InvalidError(f"safetensors has no {spec.dtype}.")
    header = json.dumps({key: {"dtype": code, "shape": spec.shape, "data_offsets": [0, spec.nbytes]}}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header
