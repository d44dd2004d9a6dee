"""Finds the files that a user's paths mean: a path may also be a folder, a URL or a pattern."""

import fnmatch
import glob
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpumuster_core import text
from gpumuster_core.errors import FileError, InvalidError, NotFoundError
from gpumuster_core.rows.io import manifest, urls
from gpumuster_core.rows.io.files import File, explaining, open_stream

# What a folder is loaded by: the first of these that it has. It must have only one of a kind.
_IN_A_FOLDER = (
    *("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin"),
    *(".metadata", "__*.metadata"),
)
_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".arrow", ".feather")
# pyarrow too leaves out names that begin with _.
_PARQUET = re.compile(r"[^_].*\.(parquet|parq|pq)(\.(gzip|snappy|zstd?|lz4|brotli))?")
_NOT_DATA = {"_SUCCESS", "_metadata", "_common_metadata", "_temporary"}  # What Spark and Dask write beside their parts.
_NUMBER = re.compile(r"([0-9]+)")


def as_texts(given: Any) -> tuple[str, ...]:
    """One path or several, as the SDK takes them."""
    one = isinstance(given, str | bytes | os.PathLike) or not hasattr(given, "__iter__")
    paths = [given] if one else list(given)
    if not paths:
        raise InvalidError("The list of paths is empty. Did a search for files find nothing?")
    for path in paths:
        if not isinstance(path, str | bytes | os.PathLike):
            raise InvalidError(f"A path must be text or a Path, but is {path!r:.80}. For values in memory, use put.")
        if "\0" in os.fsdecode(path):
            raise InvalidError(f"The path {os.fsdecode(path)!r:.200} has a NUL character, which no path may have.")
    return tuple(map(os.fsdecode, paths))


def absolute(path: str) -> str:
    """As another process needs it."""
    if path.startswith("file://"):
        path = path.removeprefix("file://")
        return absolute(path if os.path.lexists(path) else unquote(path))
    if urls.is_url(path):
        return path
    if re.match(r"(s3a?|gs|gcs|az|abfs|hf|https?):/[^/]", path) and not os.path.lexists(path):
        raise InvalidError(f"{path} looks like a URL that has lost a slash, as it does in a Path. Pass it as text.")
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 - Path raises for a user who does not exist


def is_here(path: str) -> bool:
    return urls.is_url(path) or os.path.exists(path) or bool(_local_matches(path))  # noqa: PTH110 - it takes any text


def find(paths: Sequence[str]) -> list[File]:
    """The files to join. A list keeps its order, unless its paths differ only in their numbers."""
    if len({_NUMBER.sub("0", path) for path in paths}) == 1:
        paths = in_natural_order(paths)
    found = []
    for match in (match for path in paths for match in _matches(path)):
        found += _in_folder(match) if _kind_of(match) == "directory" else [match]
    return [File.at(path) for path in _without_listed_parts(found)]


def in_natural_order(paths: Sequence[str]) -> list[str]:
    """`part-2` comes before `part-10`."""

    def pieces(path: str) -> tuple[list[Any], str]:
        return [int(piece) if place % 2 else piece for place, piece in enumerate(_NUMBER.split(path))], path

    return sorted(paths, key=pieces)


def _without_listed_parts(paths: list[str]) -> list[str]:
    """`saved/*` matches a manifest and also the parts that it lists."""
    places = [path.rpartition("/") for path in paths]
    saves = {folder for folder, _, name in places if name == manifest.FILE}
    return ["".join(place) for place in places if not (place[0] in saves and manifest.PART.fullmatch(place[2]))]


def _kind_of(path: str) -> str | None:
    if urls.is_url(path):
        return urls.kind_of(path)
    return "directory" if os.path.isdir(path) else "file" if os.path.lexists(path) else None  # noqa: PTH112


def _matches(path: str) -> list[str]:
    is_http = path.startswith(("http://", "https://"))  # There, ? begins a query.
    if is_http or not re.search(r"[*?[]", path) or _kind_of(path):
        return [path]
    with explaining(path):
        found = [match.rstrip("/") for match in (urls.matches if urls.is_url(path) else _local_matches)(path)]
    folders_above = {match.rpartition("/")[0] for match in found}  # `**` matches those too.
    not_data = _NOT_DATA.difference(path.split("/"))
    found = [match for match in found if match not in folders_above and not_data.isdisjoint(match.split("/"))]
    if not found:
        place = "" if urls.is_url(path) else f" on {socket.gethostname()}"
        raise NotFoundError(f"There is no file {path}{place}, and none matches it as a pattern. Check the path.")
    return in_natural_order(found)


def _local_matches(pattern: str) -> list[str]:
    """Folders that exist are taken literally, whatever their names."""
    fixed = next((folder for folder in Path(pattern).parents if os.path.isdir(folder)), None)  # noqa: PTH112
    if fixed is None:
        return []
    found = glob.glob(str(Path(pattern).relative_to(fixed)), root_dir=fixed, recursive=True)  # noqa: PTH207
    return [str(fixed / match) for match in found]


def _in_folder(folder: str) -> list[str]:
    prefix = folder.rstrip("/") + "/"
    with explaining(folder):
        names = urls.names_in(folder) if urls.is_url(folder) else os.listdir(folder)  # noqa: PTH208
    # Hidden files are no data. macOS puts a ._name beside each file on a foreign disk.
    names = in_natural_order([name for name in names if name == ".metadata" or not name.startswith(".")])
    if manifest.FILE in names and _is_our_manifest(prefix + manifest.FILE):
        return [prefix + manifest.FILE]
    if any(map(manifest.PART.fullmatch, names)):
        raise FileError(f"The folder {folder} has parts but no valid {manifest.FILE}, so its save did not finish.")
    if "_delta_log" in names:
        raise FileError(f"{folder} is a Delta Lake table, which keeps outdated files too. List its current ones.")
    for pattern in _IN_A_FOLDER:
        found = fnmatch.filter(names, pattern)
        if len(found) > 1:
            raise _must_choose(folder, found)
        if found:
            return [prefix + name for name in found]
    if fnmatch.filter(names, "*.distcp"):
        raise FileError(f"The distributed checkpoint {folder} has no .metadata. Its save or its copy did not finish.")
    if "state.json" in names and fnmatch.filter(names, "data-*.arrow"):  # A Hugging Face dataset.
        return [prefix + "state.json"]
    if any(map(_PARQUET.fullmatch, names)):
        return _parquet_parts(folder, names)
    found = [name for name in names if name.endswith(_ENDINGS)]
    if len(found) > 1:
        raise _must_choose(folder, found)
    if not found:
        holds = f"holds {text.some(names)}" if names else "is empty"
        raise FileError(
            f"The folder {folder} {holds}, so it has no saved tensor, model, checkpoint or Parquet parts. "
            "Name a file, or give a pattern such as '**/*.parquet'."
        )
    return [prefix + found[0]]


def _parquet_parts(folder: str, names: list[str]) -> list[str]:
    """Nothing that may hold rows too is passed over in silence."""
    prefix = folder.rstrip("/") + "/"
    parts = [name for name in names if _PARQUET.fullmatch(name)]
    for name in sorted(set(names).difference(parts)):
        if name.endswith(_ENDINGS) or (not name.startswith("_") and _kind_of(prefix + name) == "directory"):
            raise FileError(
                f"{folder} holds {name} beside Parquet files. Name a file, or give a pattern such as '**/*.parquet'."
            )
    return [prefix + name for name in parts]


def _is_our_manifest(path: str) -> bool:
    with explaining(path), open_stream(path) as stream:
        start = stream.read(1 << 20).replace(b"\0", b"").decode(errors="replace")
    return any(format.name in start for format in manifest.FORMATS.values())


def _must_choose(folder: str, names: list[str]) -> FileError:
    return FileError(f"{folder} holds {text.some(names)}. Name one of them, or join them with a pattern.")
