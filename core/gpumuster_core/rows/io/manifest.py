"""The list of the parts of a saved tensor, a checkpoint or a replay buffer. docs/formats.md has the formats."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpumuster_core import codec
from gpumuster_core.errors import FileError, InvalidError
from gpumuster_core.rows.io.files import File, reading
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.serialization.specs import Field

FILE = "manifest.json"
FORMAT = "gpumuster.tensor"
CHECKPOINT_FORMAT = "gpumuster.checkpoint"
REPLAY_FORMAT = "gpumuster.replay"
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


@dataclass(frozen=True)
class ReplayState:
    """All that is saved of a replay buffer but its rows."""

    capacity: int
    cursor: int
    write_count: int
    max_priority: float
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class SavedReplay:
    replay: ReplayState
    items: SavedTensor

    @property
    def parts(self) -> tuple[ListedPart, ...]:
        return self.items.parts


Saved = SavedTensor | Checkpoint | SavedReplay


class Format(NamedTuple):
    name: str
    version: int
    holds: str


FORMATS: dict[type[Saved], Format] = {
    SavedTensor: Format(FORMAT, 1, "a saved tensor"),
    Checkpoint: Format(CHECKPOINT_FORMAT, 1, "an optimizer's checkpoint"),
    SavedReplay: Format(REPLAY_FORMAT, 1, "a replay buffer"),
}


def stored_as(spec: Spec) -> Spec:
    """safetensors has no complex128, so that is pairs of float64."""
    return Spec((*spec.shape, 2), "float64") if spec.dtype == "complex128" else spec


def part_name(mark: str, number: int) -> str:
    """All parts of one save have its `mark`."""
    return f"part-{mark}-{number:05}.safetensors"


def first_part_beside(name: str) -> str:
    return part_name(name.split("-")[1], 0)


def encode(saved: Saved) -> bytes:
    format = FORMATS[type(saved)]
    return codec.encode({"format": format.name, "version": format.version, **vars(saved)}) + b"\n"


def read(file: File) -> Saved:
    with reading(file) as stream:
        return parse(file.path, json.loads(stream.read()))


def parse(path: str, content: Any) -> Saved:
    name = content.get("format") if isinstance(content, dict) else None
    kind = next((kind for kind, format in FORMATS.items() if format.name == name), None)
    if kind is None:
        raise FileError(f"{path} is not the manifest of a saved tensor, of a checkpoint or of a replay buffer.")
    version = FORMATS[kind].version
    if content["version"] != version:
        raise FileError(f"{path} has format {content['version']!r}, and this gpumuster reads {version}. Upgrade it.")
    found: Saved = codec.decode(kind, content)
    for tensor in _tensors(found):
        try:
            rows = tensor.spec.rows
        except InvalidError as error:
            raise FileError(f"{path} is damaged: {error}") from None
        starts, stops = [part.start for part in tensor.parts], [part.stop for part in tensor.parts]
        if [*starts, rows] != [0, *stops]:
            raise FileError(f"The parts that {path} lists do not make up its {rows:,} rows.")
    return found


def _tensors(saved: Saved) -> list[SavedTensor]:
    if isinstance(saved, Checkpoint):
        return list(saved.tensors.values())
    return [saved.items if isinstance(saved, SavedReplay) else saved]
