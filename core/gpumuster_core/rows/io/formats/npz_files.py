"""Files from `np.savez` and `np.savez_compressed`."""

from pathlib import PurePosixPath

from gpumuster_core import text
from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.checksums import Checksum
from gpumuster_core.rows.io.files import File, Stream
from gpumuster_core.rows.io.formats import npy_files, torch_files, zip_members
from gpumuster_core.rows.io.source import Key, Source, choose_key


def recognises(start: bytes) -> bool:
    return start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def inspect(file: File, stream: Stream, key: Key) -> Source:
    archive = zip_members.open_archive(stream)
    if torch_files.pickle_in(archive):  # It has been packed again, so its members are in another order.
        return torch_files.inspect(file, stream, key)
    arrays = {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not PurePosixPath(member.filename).name.startswith("._")
    }
    if archive.namelist() and not arrays:
        raise FileError(f"{file.path} is a zip archive of {text.some(archive.namelist())}. Unpack it first.")
    if isinstance(key, str) and key not in arrays and key.removesuffix(".npy") in arrays:
        key = key.removesuffix(".npy")  # NumPy takes both.
    key = choose_key(file.path, arrays, key)
    member = arrays[key]
    zip_members.require_open(file.path, member)
    with archive.open(member) as array:
        spec, inside = npy_files.read_header(f"The array {key!r} in {file.path}", array, member.file_size)
    encoding = zip_members.place(file.path, stream, member, inside)
    if encoding.member:  # zipfile checks it while unpacking.
        return Source.whole(file, spec, encoding)
    start = encoding.offset - inside.offset
    return Source.whole(file, spec, encoding, Checksum(start, start + member.file_size, member.CRC))
