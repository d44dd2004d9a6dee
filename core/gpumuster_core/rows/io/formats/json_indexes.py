"""JSON files that list the files beside them: the manifest of a save or a checkpoint, and Hugging Face's indexes."""

import json
from dataclasses import replace

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io import manifest
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import File, Stream, reading
from gpumuster_core.rows.io.formats import arrow_files, npz_files, safetensors_files, torch_files, unreadable
from gpumuster_core.rows.io.manifest import ListedPart, SavedTensor
from gpumuster_core.rows.io.source import Key, Part, Source, Strided, choose_key, join, require_no_key, row_major

_MOST_BYTES = 256 << 20


def recognises(start: bytes) -> bool:
    return start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def inspect(file: File, stream: Stream, key: Key) -> Source:
    try:
        content = json.loads(stream.read()) if file.size <= _MOST_BYTES else None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        content = None  # JSON Lines.
    match content:
        case {"format": manifest.FORMAT | manifest.CHECKPOINT_FORMAT | manifest.REPLAY_FORMAT}:
            saved = manifest.parse(file.path, content)
            if isinstance(saved, SavedTensor):
                require_no_key(file.path, key)
                return saved_source(file, saved)
            if isinstance(saved, manifest.SavedReplay):
                raise FileError(f"{file.path} lists a replay buffer. Pass the folder that dumps got to buffer.loads.")
            keys = saved.optimizer.tables if key is None else saved.tensors  # State is loaded only when asked for.
            return saved_source(file, saved.tensors[choose_key(file.path, keys, key)])
        case {"weight_map": dict(places)}:
            key = choose_key(file.path, places, key)
            return replace(_shard(file.beside(places[key]), key), indexes=(file,))
        case {"_data_files": [_, *_] as shards}:  # The state.json of a dataset.
            parts = [file.beside(shard["filename"]) for shard in shards]
            return replace(join([(part.path, _shard(part, key)) for part in parts], None), indexes=(file,))
    raise FileError(
        f"{file.path} is JSON, but neither the manifest of a saved tensor nor the index of a model. "
        "For values in JSON, pass pandas' DataFrame to put."
    )


def saved_source(index: File, saved: SavedTensor) -> Source:
    """The manifest is left out of the source: parts never change, so they stay right when it is replaced."""
    return Source(saved.spec, tuple(_saved_part(index, saved, listed) for listed in saved.parts))


def _shard(file: File, key: Key) -> Source:
    """One of the files of a model or a dataset. `npz_files` also takes a torch archive that has been packed again."""
    with reading(file) as stream:
        start = stream.read(1024)
        stream.seek(0)
        for format in (safetensors_files, torch_files, npz_files, arrow_files):
            if format.recognises(start):
                source: Source = format.inspect(file, stream, key)
                return source
    raise unreadable.refusal(file.path, start)


def _saved_part(index: File, saved: SavedTensor, listed: ListedPart) -> Part:
    file, spec = index.beside(listed.file), saved.spec.with_rows(listed.stop - listed.start)
    with reading(file) as stream:
        (found,) = safetensors_files.inspect(file, stream, manifest.KEY).parts
    if found.spec != manifest.stored_as(spec):
        raise FileError(f"{file.path} holds {found.spec}, but {index.name} expects {manifest.stored_as(spec)}.")
    assert isinstance(found.encoding, Strided)
    offset = found.encoding.offset
    checksum = None if listed.crc32 is None else Checksum(offset, offset + spec.nbytes, listed.crc32)
    return Part(
        file, (listed.start, *found.corner[1 : len(spec.shape)]), spec, Strided(offset, row_major(spec)), checksum
    )
