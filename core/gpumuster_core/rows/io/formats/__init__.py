"""Finds a tensor in a file, by the file's content and not by its name."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import safetensors

from gpumuster_core import text
from gpumuster_core.errors import FileError, InvalidError, NotFoundError
from gpumuster_core.rows.io import files, manifest
from gpumuster_core.rows.io.files import Part, Reader, Source, opened
from gpumuster_core.serialization.arrays import Spec, dtype_name

SAFETENSORS_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}

_KNOWN = "safetensors, a Hugging Face index, .npy, torch's .pt and a folder from save() can be loaded"
_IN_A_FOLDER = (manifest.FILE, "*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")
_INDEX_BYTES = 256 << 20


def format_of(path: str) -> Literal["npy", "safetensors", "torch", "json"] | None:
    with opened(path) as file:
        start = file.read(1024)
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start[5:9] == b"\0\0\0{":  # The length of its header is far below 2**40.
        return "safetensors"
    if start.startswith(b"PK\x03\x04") or (start[:1] == b"\x80" and b"\x6c\xfc\x9c\x46\xf9\x20" in start[:24]):
        return "torch"
    return "json" if start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{") else None


def inspect(path: str, key: str | None, *, listed: bool = False) -> Source:
    """A file that an index has `listed` may not be another index."""
    if os.path.isdir(path) and not listed:  # noqa: PTH112 - this one accepts any text
        path = _main_file(Path(path))
    kind = format_of(path)
    with opened(path) as file:
        if kind == "npy":
            return _inspect_npy(file, path, key)
        if kind == "safetensors":
            return _inspect_safetensors(file, path, key)
        if kind == "torch":
            from gpumuster_core.rows.io import torch_files

            tensors = torch_files.tensors_in(path)
            return torch_files.source(path, tensors, choose_key(path, tensors, key))
        if kind == "json" and not listed and file.seek(0, 2) <= _INDEX_BYTES:
            match json.loads(Path(path).read_bytes()):
                case {"format": manifest.FORMAT}:
                    return _inspect_saved(path, key)
                case {"weight_map": dict(places)}:
                    key = choose_key(path, places, key)
                    return inspect(_beside(path, places[key]), key, listed=True)
        file.seek(0)
        start = file.read(30)
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f'{path} is a Git LFS pointer, and not the file itself. Fetch that with "git lfs pull".')
    raise FileError(f"{path} is {'in an unknown format' if start else 'empty'}. {_KNOWN}.")


def reader(source: Source) -> Reader:
    if source.order == "torch":
        from gpumuster_core.rows.io import torch_files

        return torch_files.reader(source)
    return files.reader(source)


def safetensors_header(key: str, spec: Spec) -> bytes:
    """What precedes the values in a file that holds one tensor. The library would need a copy of them all."""
    code = next((code for code, name in SAFETENSORS_DTYPES.items() if name == spec.dtype), None)
    if code is None:
        raise InvalidError(f"safetensors has no {spec.dtype}.")
    header = json.dumps({key: {"dtype": code, "shape": spec.shape, "data_offsets": [0, spec.nbytes]}}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def choose_key(path: str, keys: Collection[str], key: str | None) -> str:
    listed = text.some(map(repr, sorted(keys)), 50)
    if not keys:
        raise FileError(f"{path} holds no tensor.")
    if key is None and len(keys) != 1:
        raise InvalidError(f"{path} holds {len(keys)} tensors, so say which with key=. Its keys: {listed}.")
    if key is not None and key not in keys:
        raise NotFoundError(f"{path} has no tensor with the key {key!r}. Its keys: {listed}.")
    return next(iter(keys)) if key is None else key


def _main_file(folder: Path) -> str:
    for pattern in _IN_A_FOLDER:
        found = sorted(folder.glob(pattern))
        if pattern == manifest.FILE and found and manifest.FORMAT not in found[0].read_text(errors="replace"):
            continue
        if len(found) == 1 and not manifest.PART.fullmatch(found[0].name):
            return str(found[0])
        if found and manifest.PART.fullmatch(found[0].name):
            break
        if found:
            raise FileError(f"{folder} holds {text.some(path.name for path in found)}. Name one of them.")
    raise FileError(f"The folder {folder} has no {manifest.FILE}, as after a save that did not finish, and no model.")


def _beside(index: str, name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FileError(f"{index} names the file {name!r}, which is outside its folder.")
    path = Path(index).parent / name
    if not path.exists():
        raise FileError(f"The part {name} is missing from {path.parent}. {Path(index).name} lists it.")
    return str(path)


def _require_no_key(path: str, key: str | None) -> None:
    if key is not None:
        raise InvalidError(f"{path} holds one tensor and has no keys. Leave out key=.")


def _inspect_npy(file: BinaryIO, path: str, key: str | None) -> Source:
    _require_no_key(path, key)
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    spec = Spec(shape, dtype_name(dtype))
    part = Part.of(path, 0, spec.rows, file.tell())
    missing = part.offset + spec.nbytes - part.size
    if missing > 0:
        raise FileError(f"{path} is cut short: {missing:,} bytes of its {spec} tensor are missing.")
    return Source(spec, (part,), "columns" if column_major else "rows", dtype.byteorder == ">")


def _inspect_safetensors(file: BinaryIO, path: str, key: str | None) -> Source:
    # The library checks the header against the file, but tells no offsets, and its slices are copies.
    with safetensors.safe_open(
        f"/proc/self/fd/{file.fileno()}" if not path.isprintable() else path, "numpy"
    ) as checked:
        key = choose_key(path, checked.keys(), key)
    length = int.from_bytes(file.read(8), "little")
    about = json.loads(file.read(length))[key]
    spec = Spec(tuple(about["shape"]), SAFETENSORS_DTYPES.get(about["dtype"], about["dtype"]))
    return Source(spec, (Part.of(path, 0, spec.rows, 8 + length + about["data_offsets"][0]),))


def _inspect_saved(path: str, key: str | None) -> Source:
    _require_no_key(path, key)
    saved, parts = manifest.read(path), []
    for listed in saved.parts:
        part = _beside(path, listed.file)
        with opened(part) as file:
            found = _inspect_safetensors(file, part, manifest.KEY)
        expected = manifest.stored_as(saved.spec.with_rows(listed.stop - listed.start))
        if found.spec != expected:
            raise FileError(f"{part} holds {found.spec}, but {Path(path).name} expects {expected}.")
        parts.append(Part.of(part, listed.start, listed.stop, found.parts[0].offset))
    return Source(saved.spec, tuple(parts))
