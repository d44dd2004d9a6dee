"""Checkpoints from `torch.distributed.checkpoint`. The pickle `.metadata` says where each chunk of each tensor lies.

torch's own reader would unpickle that, and so run any code in it.
"""

import io
import math
from dataclasses import replace
from typing import Any

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, Stream, Window, reading
from gpumuster_core.rows.io.formats import pickles, torch_files
from gpumuster_core.rows.io.formats.pickles import Record
from gpumuster_core.rows.io.source import Key, Part, Source, choose_key, stored_spec
from gpumuster_core.serialization.arrays import Spec


def recognises(start: bytes) -> bool:
    return start[:1] == b"\x80" and b"checkpoint.metadata" in start[:100]


def inspect(file: File, stream: Stream, key: Key) -> Source:
    metadata = pickles.read(stream).state
    tensors = {
        name: about.state
        for name, about in metadata["state_dict_metadata"].items()
        if about.name.endswith(".TensorStorageMetadata")
    }
    key = choose_key(file.path, tensors, key)
    properties = tensors[key]["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    spec = stored_spec(file.path, _size(tensors[key]["size"]), dtype.name.removeprefix("torch."))
    places = {
        _size(index.state["offset"]): place.state
        for index, place in metadata["storage_data"].items()
        if index.state["fqn"] == key
    }
    chunks = {(_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in tensors[key]["chunks"]}
    parts = [
        _chunk(file, places[corner], corner, Spec(shape, spec.dtype))
        for corner, shape in sorted(chunks)
        if math.prod(shape)
    ]
    if not _make_up(parts, spec):
        raise FileError(f"The chunks that {file.path} lists do not make up the whole of {key!r}, which is {spec}.")
    return Source(spec, tuple(parts), (file,))


def _size(size: Record) -> tuple[int, ...]:
    return tuple(size.arguments[0])


def _chunk(metadata: File, place: dict[str, Any], corner: tuple[int, ...], expected: Spec) -> Part:
    """Each is a whole `torch.save`, somewhere in one of the files."""
    if place.get("transform_descriptors"):
        raise FileError(f"{metadata.path} was saved with the extensions {place['transform_descriptors']}. Use none.")
    file, start = metadata.beside(place["relative_path"]), place["offset"]
    with reading(file) as stream:
        if start + place["length"] > file.size:
            raise EOFError(f"{metadata.name} expects at least {start + place['length']:,} bytes")
        chunk = io.BufferedReader(Window(stream, start, place["length"]))
        if not torch_files.recognises(chunk.read(1024)):
            raise FileError(
                f"{file.path} has no torch.save where {metadata.name} expects one. "
                "It is damaged, is from another save, or was written as safetensors."
            )
        spec, inside = torch_files.in_archive(file.path, chunk, None)
        if spec != expected or inside.member:
            raise FileError(f"{file.path} holds a chunk of {spec}, where {metadata.name} expects {expected}.")
    return Part(file, corner, spec, replace(inside, offset=start + inside.offset))


def _make_up(parts: list[Part], spec: Spec) -> bool:
    """torch has checked that the chunks do not overlap."""
    inside = all(
        0 <= at <= whole - length
        for part in parts
        for at, length, whole in zip(part.corner, part.spec.shape, spec.shape, strict=True)
    )
    return inside and sum(part.spec.nbytes for part in parts) == spec.nbytes
