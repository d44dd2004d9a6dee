"""Routes for sharded tensors. The service is one more client of the node servers."""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Header, Query, Request, Response

from gpumuster_core import codec, limits, text
from gpumuster_core.coordination import names
from gpumuster_core.errors import CapacityError, Error, FileError, InvalidError, LimitError, MismatchError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device, TensorInfo
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.io import formats, loading, paths, saving
from gpumuster_core.rows.io.files import File
from gpumuster_core.rows.io.formats import safetensors_files
from gpumuster_core.rows.io.loading import LoadSpec
from gpumuster_core.serialization.arrays import Array, Spec, broadcast, dtype_name, raw
from gpumuster_core.serialization.json_values import array_from_json, array_to_json, check_json_size
from gpumuster_service.api import common
from gpumuster_service.api.common import TheCluster, TheGroup, json_response, too_large
from gpumuster_service.api.schemas import GatherRequest, SaveRequest, TensorJson, TensorRequest, WriteRequest

router = APIRouter(prefix="/groups/{group}/tensors", tags=["tensors"])

NPY, SAFETENSORS, RAW = "application/x-npy", "application/x-safetensors", "application/octet-stream"


@router.get("")
async def list_tensors(group: TheGroup) -> list[TensorInfo]:
    """The group's tensors."""
    link = group.link
    return [Table(link, entry).info for entry in await group.tensor_threads.run(names.listing, link, names.TensorEntry)]


@router.put("/{name}", status_code=201, openapi_extra=common.documented_body(TensorRequest, NPY, SAFETENSORS, RAW))
async def put_tensor(
    request: Request,
    cluster: TheCluster,
    group: TheGroup,
    name: str,
    key: Annotated[list[str] | None, Query(description="Which tensor of a binary body, or which columns.")] = None,
    dtype: Annotated[str | None, Query(description="The values are converted to it.")] = None,
    device: Annotated[Device, Query(description="Where the shards of a binary body go.")] = "cpu",
    replace: Annotated[bool, Query(description="Take the place of a tensor with this name.")] = False,
) -> TensorInfo:
    """Make a tensor, split evenly by rows: from JSON, a shape, the paths of files, or a file as the body."""
    link = group.link
    columns = tuple(key) if key and len(key) > 1 else key[0] if key else None
    asked = LoadSpec(name, (), columns, None if dtype is None else dtype_name(dtype), device, replace)
    if int(request.headers.get("Content-Length", 0)) > limits.UPLOAD_BYTES:
        raise too_large(limits.UPLOAD_BYTES)
    threads = group.tensor_threads
    with cluster.attending(group):
        body = await threads.run(partial(tempfile.NamedTemporaryFile, prefix="gpumuster-upload-"))
        try:
            size = 0
            async for chunk in request.stream():
                size += len(chunk)
                if size > limits.UPLOAD_BYTES:
                    raise too_large(limits.UPLOAD_BYTES)
                await threads.run(partial(body.write, chunk))
            await threads.run(body.flush)
            return (await threads.run(_from_body, link, Path(body.name), asked)).info
        except Error:
            raise
        except OSError as error:
            raise CapacityError(f"The service cannot keep the body on its disk: {error.strerror}.") from None
        finally:
            with suppress(OSError):
                await threads.run(body.close)


@router.get("/{name}")
async def show_tensor(group: TheGroup, name: str) -> TensorInfo:
    """A tensor's shape, dtype and shards."""
    return (await group.tensor_threads.run(_table, group.link, name)).info


@router.delete("/{name}", status_code=204)
async def drop_tensor(group: TheGroup, name: str) -> None:
    """Free a tensor's memory and its name."""
    table = await group.tensor_threads.run(_table, group.link, name)
    await group.tensor_threads.run(names.remove, table.link, table.entry)


@router.post(
    "/{name}/gather", response_model=TensorJson, responses={200: {"content": {NPY: {}, SAFETENSORS: {}, RAW: {}}}}
)
async def gather_rows(
    group: TheGroup, name: str, body: GatherRequest, accept: Annotated[str, Header()] = ""
) -> Response:
    """Rows of a tensor, as JSON or in the binary format that `Accept` names."""
    asked = [kind.partition(";")[0].strip().lower() for kind in accept.split(",")]
    kind = next((kind for kind in asked if kind in _ENCODERS or kind == "application/json"), None)
    return await group.tensor_threads.run(_gather, group.link, name, body, kind)


@router.post("/{name}/write", status_code=204)
async def write_rows(group: TheGroup, name: str, body: WriteRequest) -> None:
    """Set rows. Of repeated ones, the last wins. Every reader sees them once this has answered."""
    await group.tensor_threads.run(partial(_write, group.link, name, body, add=False))


@router.post("/{name}/add", status_code=204)
async def add_to_rows(group: TheGroup, name: str, body: WriteRequest) -> None:
    """Add to rows. Every addition counts, from repeated rows and from other writers."""
    await group.tensor_threads.run(partial(_write, group.link, name, body, add=True))


@router.post("/{name}/save", status_code=204)
async def save_tensor(cluster: TheCluster, group: TheGroup, name: str, body: SaveRequest) -> None:
    """Write a folder that can be loaded on any number of ranks. An earlier save stays whole until this one is."""
    if not Path(body.path).is_absolute():
        raise InvalidError(f"The path {body.path!r:.200} is relative, and the nodes have no common working folder.")
    with cluster.attending(group):
        table = await group.tensor_threads.run(_table, group.link, name)
        await group.tensor_threads.run(partial(saving.save, table, Path(body.path), quiet=True))


def _gather(link: Link, name: str, body: GatherRequest, kind: str | None) -> Response:
    table = _table(link, name)
    spec, numbers = table.entry.spec, row_numbers(body.rows, table)
    size = numbers.size * spec.row_bytes
    if size > limits.REST_RESULT_BYTES:
        limit = text.size(limits.REST_RESULT_BYTES)
        raise LimitError(f"These rows are {text.size(size)}, and a reply is limited to {limit}. Work in batches.")
    if kind not in _ENCODERS:
        check_json_size((*numbers.shape, *spec.shape[1:]))
        return json_response(array_to_json(table.gather(numbers)))
    rows = table.gather(numbers)
    headers = {"Tensor-Shape": json.dumps(rows.shape), "Tensor-Dtype": spec.dtype}
    return Response(_ENCODERS[kind](rows), media_type=kind, headers=headers)


def _write(link: Link, name: str, body: WriteRequest, *, add: bool) -> None:
    table = _table(link, name)
    spec, numbers = table.entry.spec, row_numbers(body.rows, table)
    values = array_from_json(body.values, spec.dtype, '"values"')
    if dtype_name(values.dtype) != spec.dtype:
        raise MismatchError(f"The values are {dtype_name(values.dtype)}, but the tensor is {spec.dtype}.")
    shape = (*numbers.shape, *spec.shape[1:])
    table.write(numbers, broadcast(values, shape) if numbers.size else values, add=add)


def _table(link: Link, name: str) -> Table:
    return Table(link, names.look_up(link, names.TensorEntry, name))


def _from_body(link: Link, path: Path, asked: LoadSpec) -> Table:
    with path.open("rb") as stream:
        format = formats.format_of(stream)  # Told apart by content, since curl calls everything a form.
    if format in formats.SELF_CONTAINED:
        return _from_upload(link, str(path), asked)
    if format is not formats.JSON:
        raise FileError(
            "The body must be a JSON object, .npy, .npz, safetensors, .pt, Parquet or Arrow. "
            'Load a folder by its "path".'
        )
    if path.stat().st_size > limits.JSON_BYTES:
        raise too_large(limits.JSON_BYTES)
    return _from_json(link, path.read_bytes(), asked)


def _from_json(link: Link, content: bytes, asked: LoadSpec) -> Table:
    codec.check_depth(content)
    body = common.parse(TensorRequest, content)
    name, replace, wanted = asked.name, asked.replace or body.replace, asked.dtype if body.dtype is None else body.dtype
    if body.path is not None:
        key = tuple(body.key) if isinstance(body.key, list) else body.key
        dtype = None if wanted is None else dtype_name(wanted)
        return loading.load_on_nodes(link, LoadSpec(name, paths.as_texts(body.path), key, dtype, body.device, replace))
    if body.data is None:
        spec = Spec(tuple(body.shape or ()), dtype_name(wanted or "float32"))
        return create.zeros(link, name, spec, body.device, replace=replace)
    array = array_from_json({"data": body.data, "shape": body.shape, "dtype": wanted})
    return create.put(link, name, Spec.of(array), body.device, lambda start, stop: array[start:stop], replace=replace)


def _from_upload(link: Link, path: str, asked: LoadSpec) -> Table:
    try:
        source = formats.inspect([File.at(path)], asked.key, asked.dtype)
        return loading.from_source(link, asked, source, lambda nbytes: None, ask_holders=False)
    except Error as error:
        detail = str(error).replace(path, "the body")
        raise Error.from_problem(error.to_problem() | {"detail": detail[:1].upper() + detail[1:]}) from None


def _as_npy(rows: Array) -> bytes:
    if rows.dtype.names:
        raise InvalidError(f".npy has no {dtype_name(rows.dtype)}. Ask for {SAFETENSORS} or {RAW}.")
    file = io.BytesIO()
    np.save(file, rows)
    return file.getvalue()


def _as_safetensors(rows: Array) -> bytes:
    return b"".join((safetensors_files.header_for("rows", Spec.of(rows)), raw(rows).data))


_ENCODERS: dict[str | None, Callable[[Array], bytes | memoryview]] = {
    NPY: _as_npy,
    SAFETENSORS: _as_safetensors,
    RAW: lambda rows: raw(rows).data,
}
