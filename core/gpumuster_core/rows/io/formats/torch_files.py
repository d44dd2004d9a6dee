"""Files from `torch.save`. They are pickles, so they are opened with `weights_only`, which runs none of their code."""

import pickle
import re
import socket
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import Part, Reader, Source, opened
from gpumuster_core.serialization.arrays import Array, Spec, dtype_name
from gpumuster_core.serialization.tensors import as_tensor, to_array
from gpumuster_core.system.memory import Budget


def tensors_in(path: str) -> dict[str, torch.Tensor]:
    """By key. Those of nested dictionaries and lists are joined with dots. The file is mapped where it can be."""
    with opened(path) as file, warnings.catch_warnings(action="ignore"):
        mappable = file.read(2) == b"PK"
        if mappable:
            members = zipfile.ZipFile(file).infolist()
            if not any(member.filename.endswith("data.pkl") for member in members):
                raise FileError(f"{path} is a zip or .npz archive, and not from torch.save. Unpack it first.")
            mappable = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        if not mappable:
            with Budget(socket.gethostname()).spending(file.seek(0, 2), f"{path} can only be read whole, which"):
                pass
        file.seek(0)
        try:
            # By its descriptor, because torch goes by a name's ending.
            opening: Any = f"/dev/fd/{file.fileno()}" if mappable else file
            pairs = list(_flatten(torch.load(opening, "cpu", weights_only=True, mmap=mappable), ()))
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            cause = "is damaged, or has a pickle protocol that torch cannot load safely"
            if found:
                cause = f"holds more than tensors and plain values ({found[1]}), and loading that would run its code"
            raise FileError(f"{path} {cause}. Save the tensor by itself, or as safetensors.") from None
    tensors = dict(pairs)
    if len(tensors) < len(pairs):
        raise FileError(f"In {path}, two tensors get one key when nested keys are joined with dots. Rename one.")
    return tensors


def source(path: str, tensors: Mapping[str, torch.Tensor], key: str) -> Source:
    tensor = as_tensor(tensors[key])
    spec = Spec(tuple(tensor.shape), dtype_name(tensor.dtype))
    return Source(spec, (Part.of(path, 0, spec.rows, 0),), "torch", key=key)


def reader(wanted: Source) -> Reader:
    path = wanted.parts[0].path
    tensors = tensors_in(path)
    if wanted.key not in tensors or source(path, tensors, wanted.key).spec != wanted.spec:
        raise FileError(f"{path} is being changed, or the nodes have different files under this name.")
    tensor = tensors[wanted.key]

    def read(start: int, out: Array) -> None:
        out[...] = to_array(tensor[start : start + len(out)])

    return read


def _flatten(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(keys), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, (*keys, str(key)))
