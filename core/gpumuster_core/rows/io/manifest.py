"""The list of the parts of a saved tensor, or of a checkpoint. docs/formats.md describes both formats."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gpumuster_core import codec
from gpumuster_core.errors import FileError, InvalidError
from gpumuster_core.rows.io.files import File, reading
from gpumuster_core.serialization.arrays import Spec

FILE = "manifest.json"
FORMAT = "gpumuster.tensor"
VERSION = 1
CHECKPOINT_FORMAT = "gpumuster.checkpoint"
CHECKPOINT_VERSION = 1
KEY = "rows"
PART = re.compile(r"part-[0-9a-f]{12}-\d{5,}\.safetensors")


@dataclass(frozen=True)
class ListedPart:
    file: str
    start: int
    stop: int
    crc32: int | None = None


@dataclass(frozen=True)
class SavedTensor:
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[ListedPart, ...]

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


@dataclass(frozen=True)
class ParamGroup:
    """Tables by name, and the optimizer's settings for them."""

    tables: tuple[str, ...]
    settings: dict[str, Any]


@dataclass(frozen=True)
class SavedOptimizer:
    kind: str
    param_groups: tuple[ParamGroup, ...]

    @property
    def tables(self) -> list[str]:
        return [table for group in self.param_groups for table in group.tables]


@dataclass(frozen=True)
class Checkpoint:
    """The key of a table is its name, and that of its state is `NAME/STATE`."""

    optimizer: SavedOptimizer
    tensors: dict[str, SavedTensor]

    @property
    def parts(self) -> tuple[ListedPart, ...]:
        return tuple(part for tensor in self.tensors.values() for part in tensor.parts)


def stored_as(spec: Spec) -> Spec:
    """safetensors has no complex128, so that is pairs of float64."""
    return Spec((*spec.shape, 2), "float64") if spec.dtype == "complex128" else spec


def part_name(mark: str, number: int) -> str:
    """All parts of one save have its `mark`."""
    return f"part-{mark}-{number:05}.safetensors"


def first_part_beside(name: str) -> str:
    return part_name(name.split("-")[1], 0)


def encode(saved: SavedTensor | Checkpoint) -> bytes:
    format, version = (FORMAT, VERSION) if isinstance(saved, SavedTensor) else (CHECKPOINT_FORMAT, CHECKPOINT_VERSION)
    return codec.encode({"format": format, "version": version, **vars(saved)}) + b"\n"


def read(file: File) -> SavedTensor | Checkpoint:
    with reading(file) as stream:
        return parse(file.path, json.loads(stream.read()))


def parse(path: str, content: object) -> SavedTensor | Checkpoint:
    if not isinstance(content, dict) or content.get("format") not in (FORMAT, CHECKPOINT_FORMAT):
        raise FileError(f"{path} is not the manifest of a saved tensor or of a checkpoint.")
    is_tensor = content["format"] == FORMAT
    version = VERSION if is_tensor else CHECKPOINT_VERSION
    if content["version"] != version:
        raise FileError(f"{path} has format {content['version']!r}, and this gpumuster reads {version}. Upgrade it.")
    found = codec.decode(SavedTensor, content) if is_tensor else codec.decode(Checkpoint, content)
    for tensor in [found] if isinstance(found, SavedTensor) else found.tensors.values():
        try:
            rows = tensor.spec.rows
        except InvalidError as error:
            raise FileError(f"{path} is damaged: {error}") from None
        starts, stops = [part.start for part in tensor.parts], [part.stop for part in tensor.parts]
        if [*starts, rows] != [0, *stops]:
            raise FileError(f"The parts that {path} lists do not make up its {rows:,} rows.")
    return found
