"""Where the members of a zip archive lie. NumPy's .npz and torch's .pt are such archives."""

import struct
import zipfile
from dataclasses import replace

from gpumuster_core.errors import FileError
from gpumuster_core.rows.io.files import Stream
from gpumuster_core.rows.io.source import Strided

# The end of the fixed part of a member's own header: the lengths of the name and the extra field, which follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


def place(path: str, stream: Stream, member: zipfile.ZipInfo, inside: Strided) -> Strided:
    """Values inside a member, as seen from the archive. Those that are not compressed are read straight from there."""
    require_open(path, member)
    if member.compress_type != zipfile.ZIP_STORED:
        return replace(inside, member=member.filename)
    return replace(inside, offset=start_of(stream, member) + inside.offset)


def start_of(stream: Stream, member: zipfile.ZipInfo) -> int:
    stream.seek(member.header_offset)
    header = stream.read(_LOCAL_HEADER.size)
    if not header.startswith(b"PK\x03\x04"):
        raise zipfile.BadZipFile(f"{member.filename} is not where the archive's directory says")
    return member.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))


def require_open(path: str, member: zipfile.ZipInfo) -> None:
    if member.flag_bits & 1:
        raise FileError(f"{path} is encrypted. Unpack it first.")


def open_archive(stream: Stream) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:  # It would say that this is no zip file, although it begins as one.
        raise EOFError(f"the directory at the end of the archive is missing or wrong ({error})") from None
