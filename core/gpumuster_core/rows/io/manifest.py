"""The list of a saved tensor's parts. docs/formats.md describes the format."""

import json
import re
from dataclasses import dataclass

from gpumuster_core import codec
from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, reading
from gpumuster_core.serialization.arrays import Spec

FILE = "manifest.json"
FORMAT = "gpumuster.tensor"
VERSION = 1
KEY = "rows"
PART = re.compile(r"part-[0-9a-f]{12}-\d{5,}\.safetensors")


@dataclass(frozen=True)
class ListedPart:
    file: str
    start: int
    stop: int
    crc32: int | None = None


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[ListedPart, ...]

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


def stored_as(spec: Spec) -> Spec:
    """safetensors has no complex128, so that is pairs of float64."""
    return Spec((*spec.shape, 2), "float64") if spec.dtype == "complex128" else spec


def part_name(mark: str, number: int) -> str:
    """All parts of one save have its `mark`."""
    return f"part-{mark}-{number:05}.safetensors"


def first_part_beside(name: str) -> str:
    return part_name(name.split("-")[1], 0)


def read(path: str) -> Manifest:
    with reading(File.at(path)) as stream:
        return parse(path, json.loads(stream.read()))


def parse(path: str, content: object) -> Manifest:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise FileError(f"{path} is not the manifest of a saved tensor.")
    if content["version"] != VERSION:
        raise FileError(f"{path} has format {content['version']!r}, and this gpumuster reads {VERSION}. Upgrade it.")
    found = codec.decode(Manifest, content)
    starts, stops = [part.start for part in found.parts], [part.stop for part in found.parts]
    if [*starts, found.spec.rows] != [0, *stops]:
        raise FileError(f"The parts that {path} lists do not make up its {found.spec.rows:,} rows.")
    return found
