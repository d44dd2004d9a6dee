"""Says what a file is that no format recognises, and what to do with it."""

from gpumuster_core.errors import FileError

_LOADABLE = "safetensors, .npy, .npz, torch's .pt, Parquet, Arrow, and the folders of models and of saves can be loaded"
_BY_PUT = "Open it with its own library, and pass the array to put"
_COMPRESSED = "is compressed as a whole, with {}. Unpack it first"
_BY_START = {
    b"version https://git-lfs": 'is a Git LFS pointer, and not the file itself. Fetch that with "git lfs pull"',
    b"\x89HDF": "is an HDF5 file. put reads a dataset piece by piece: put(name, h5py.File(path)[key])",
    b"\x00\x05\x16\x07": "holds macOS's notes on another file. Load the one without ._ in its name",
    b"\x1f\x8b": _COMPRESSED.format("gzip"),
    b"BZh": _COMPRESSED.format("bzip2"),
    b"\xfd7zXZ": _COMPRESSED.format("xz"),
    b"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd"),
    b"FEA1": "is in Feather's first format. Write it again with today's pyarrow",
    b"ORC": f"is an ORC file. {_BY_PUT}",
    b"MATLAB": f"is a MATLAB file. {_BY_PUT}",
    b"GGUF": f"is a GGUF file. {_BY_PUT}",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "is a plain pickle, and opening one runs its code. If you trust it, unpickle it yourself and use put",
    ),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"), "is a web page. Did its download fail?"),
}


def refusal(path: str, start: bytes) -> FileError:
    if not start:
        return FileError(f"{path} is empty.")
    for magic, cause in _BY_START.items():
        if start.startswith(magic):
            return FileError(f"{path} {cause}{'' if cause.endswith('?') else '.'}")
    if start[257:262] == b"ustar":
        return FileError(f"{path} is a tar archive. Unpack it first.")
    return FileError(
        f"{path} is in an unknown format. {_LOADABLE}. "
        "For text such as CSV, pass pandas' DataFrame to put. For raw values, pass it an np.memmap."
    )
