"""Files from `torch.save`: a zip archive with a pickle and the storages, or before torch 1.6 those in a row.

torch itself is not used. It would map the file or read all of it, and importing it takes a node server seconds.
"""

import re
import zipfile
from dataclasses import replace

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.formats import pickles, torch_tensors, zip_members
from gpumuster_core.rows.io.formats.torch_tensors import Storage, View
from gpumuster_core.rows.io.source import Key, Source, Strided, stored_spec
from gpumuster_core.rows.io.strided import extent
from gpumuster_core.serialization.arrays import DTYPES, Spec

_OLD_MAGIC = b"\x6c\xfc\x9c\x46\xf9\x20"
_PICKLE = re.compile(r"[^/]*/data\.pkl")
_LENGTH_BYTES = 8  # In the old format, each storage begins with its length.


def recognises(start: bytes) -> bool:
    if start.startswith(b"PK\x03\x04"):  # torch writes the pickle first.
        return start[30 : 30 + int.from_bytes(start[26:28], "little")].endswith(b"/data.pkl")
    return start[:1] == b"\x80" and _OLD_MAGIC in start[:24]


def inspect(file: File, stream: Stream, key: Key) -> Source:
    stream.seek(0)
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    spec, encoding = in_archive(file.path, stream, key) if is_zip else _in_old_format(file, stream, key)
    return Source.whole(file, spec, encoding)


def pickle_in(archive: zipfile.ZipFile) -> str | None:
    return next(filter(_PICKLE.fullmatch, archive.namelist()), None)


def in_archive(path: str, stream: Stream, key: Key) -> tuple[Spec, Strided]:
    archive = zip_members.open_archive(stream)
    if min(member.header_offset for member in archive.infolist()):  # zipfile has found the last of several.
        raise _several_saves(path)
    name = pickle_in(archive)
    if name is None:
        raise ValueError("it has no data.pkl")
    folder = name.removesuffix("data.pkl")
    zip_members.require_open(path, archive.getinfo(name))
    with _unchecked(archive, name) as pickled:
        view = torch_tensors.choose(path, pickles.read(pickled), key)
    member = archive.getinfo(f"{folder}data/{view.storage.key}")
    spec, inside = _within_storage(path, view, member.file_size)
    if f"{folder}byteorder" in archive.namelist():
        with _unchecked(archive, f"{folder}byteorder") as order:
            inside = replace(inside, big_endian=order.read(8) == b"big")
    return spec, zip_members.place(path, stream, member, inside)


def _unchecked(archive: zipfile.ZipFile, name: str) -> Stream:
    """torch can be told to write no checksums, and zipfile checks none where a member has none."""
    member = archive.getinfo(name)
    if not member.CRC:
        del member.CRC
    return archive.open(member)


def _in_old_format(file: File, stream: Stream, key: Key) -> tuple[Spec, Strided]:
    for _ in ("magic number", "version", "sizes of C's types"):
        pickles.read(stream)
    content, references = pickles.read_with_references(stream)
    storages = [Storage.of(reference) for reference in references]
    sizes = {storage.key: storage.length * DTYPES[storage.dtype].itemsize for storage in storages}
    order, starts, position = pickles.read(stream), {}, stream.tell()
    for stored in order:
        starts[stored] = position + _LENGTH_BYTES
        position = starts[stored] + sizes[stored]
    if position > file.size:
        raise EOFError(f"{position - file.size:,} bytes are missing")
    stream.seek(position)
    if recognises(stream.read(1024)):
        raise _several_saves(file.path)
    view = torch_tensors.choose(file.path, content, key)
    spec, inside = _within_storage(file.path, view, sizes[view.storage.key])
    return spec, replace(inside, offset=starts[view.storage.key] + inside.offset)


def _within_storage(path: str, view: View, storage_bytes: int) -> tuple[Spec, Strided]:
    spec = stored_spec(path, view.shape, view.dtype)
    size = DTYPES[spec.dtype].itemsize
    offset, strides = view.offset * size, tuple(stride * size for stride in view.strides)
    if min((offset, *strides)) < 0 or (spec.nbytes and offset + extent(spec.shape, strides, size) > storage_bytes):
        raise ValueError(f"its {spec} tensor does not fit in its storage")
    return spec, Strided(offset, strides, conjugate=view.conjugate, negate=view.negate)


def _several_saves(path: str) -> FileError:
    return FileError(
        f"{path} holds several saves in a row, as a part of a distributed checkpoint does. "
        "Load the checkpoint's folder, and choose a tensor with key=."
    )
