"""Routes for sharded tensors. The service is one more client of the node servers."""

import asyncio
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from fastapi import APIRouter, Header, Query, Request, Response

from gpumuster_core import codec, limits, text
from gpumuster_core.coordination import names
from gpumuster_core.errors import Error, FileError, InvalidError, LimitError, MismatchError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device, TensorInfo
from gpumuster_core.rows import create
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.io import formats, loading, saving
from gpumuster_core.rows.reader import Table
from gpumuster_core.serialization.arrays import Array, Spec, broadcast, dtype_name, raw
from gpumuster_core.serialization.json_values import array_from_json, array_to_json
from gpumuster_service.api import common
from gpumuster_service.api.common import TheGroup, json_response
from gpumuster_service.api.guard import too_large
from gpumuster_service.api.schemas import GatherRequest, SaveRequest, TensorJson, TensorRequest, WriteRequest
from gpumuster_service.groups.group import Group

router = APIRouter(prefix="/groups/{group}/tensors", tags=["tensors"])

NPY, SAFETENSORS, RAW = "application/x-npy", "application/x-safetensors", "application/octet-stream"

_tables: WeakKeyDictionary[Group, dict[str, Table]] = WeakKeyDictionary()


@router.get("")
def list_tensors(group: TheGroup) -> list[TensorInfo]:
    """The group's tensors."""
    link = group.started().link
    return [Table(link, entry).info for entry in names.listing(link, names.TensorEntry)]


@router.put("/{name}", status_code=201, openapi_extra=common.documented_body(TensorRequest, NPY, SAFETENSORS))
async def put_tensor(
    request: Request,
    group: TheGroup,
    name: str,
    key: Annotated[str | None, Query(description="Which tensor of a safetensors body.")] = None,
    device: Annotated[Device, Query(description="Where the shards of a binary body go.")] = "cpu",
) -> TensorInfo:
    """Make a tensor, split evenly by rows: from JSON, a shape, a file's path, or a .npy or safetensors body."""
    link = group.started().link
    if int(request.headers.get("Content-Length", 0)) > limits.UPLOAD_BYTES:
        raise too_large(limits.UPLOAD_BYTES)
    with group.attended(), tempfile.NamedTemporaryFile(prefix="gpumuster-upload-") as body:
        async for chunk in request.stream():
            body.write(chunk)
            if body.tell() > limits.UPLOAD_BYTES:
                raise too_large(limits.UPLOAD_BYTES)
        size = body.tell()
        body.seek(0)
        # Told apart by content, since curl calls everything a form.
        if (kind := formats.format_of(body.name)) in ("npy", "safetensors"):
            return (await asyncio.to_thread(_from_upload, link, name, body.name, key, device)).info
        if kind != "json":
            raise FileError('The body must be a JSON object, .npy or safetensors. Load a .pt file by its "path".')
        if size > limits.JSON_BYTES:
            raise too_large(limits.JSON_BYTES)
        body.seek(0)
        return (await asyncio.to_thread(_from_json, link, name, body.read())).info


@router.get("/{name}")
def show_tensor(group: TheGroup, name: str) -> TensorInfo:
    """A tensor's shape, dtype and shards."""
    return _table(group, name).info


@router.delete("/{name}", status_code=204)
def drop_tensor(group: TheGroup, name: str) -> None:
    """Free a tensor's memory and its name."""
    table = _table(group, name)
    _tables[group].pop(name, None)
    names.remove(table.link, table.entry)


@router.post(
    "/{name}/gather", response_model=TensorJson, responses={200: {"content": {NPY: {}, SAFETENSORS: {}, RAW: {}}}}
)
def gather_rows(group: TheGroup, name: str, body: GatherRequest, accept: Annotated[str, Header()] = "") -> Response:
    """Rows of a tensor, as JSON or in the binary format that `Accept` names."""
    table = _table(group, name)
    numbers = row_numbers(body.rows, table)
    if (size := numbers.size * table.entry.spec.row_bytes) > limits.REST_RESULT_BYTES:
        limit = text.size(limits.REST_RESULT_BYTES)
        raise LimitError(f"These rows are {text.size(size)}, and a reply is limited to {limit}. Work in batches.")
    rows = table.gather(numbers)
    asked = [kind.partition(";")[0].strip().lower() for kind in accept.split(",")]
    kind = next((kind for kind in asked if kind in _ENCODERS or kind == "application/json"), None)
    if kind not in _ENCODERS:
        return json_response(array_to_json(rows))
    headers = {"Tensor-Shape": json.dumps(rows.shape), "Tensor-Dtype": table.entry.spec.dtype}
    return Response(_ENCODERS[kind](rows), media_type=kind, headers=headers)


@router.post("/{name}/write", status_code=204)
def write_rows(group: TheGroup, name: str, body: WriteRequest) -> None:
    """Set rows. Of repeated ones, the last wins. Every reader sees them once this has answered."""
    _write(_table(group, name), body, add=False)


@router.post("/{name}/add", status_code=204)
def add_to_rows(group: TheGroup, name: str, body: WriteRequest) -> None:
    """Add to rows. Every addition counts, from repeated rows and from other writers."""
    _write(_table(group, name), body, add=True)


@router.post("/{name}/save", status_code=204)
async def save_tensor(group: TheGroup, name: str, body: SaveRequest) -> None:
    """Write a folder that can be loaded on any number of ranks. An earlier save stays whole until this one is."""
    if not Path(body.path).is_absolute():
        raise InvalidError(f"The path {body.path!r:.200} is relative, and the nodes have no common working folder.")
    with group.attended():
        await asyncio.to_thread(lambda: saving.save(_table(group, name), Path(body.path), quiet=True))


def _write(table: Table, body: WriteRequest, *, add: bool) -> None:
    spec, numbers = table.entry.spec, row_numbers(body.rows, table)
    if (given := Spec.of(values := array_from_json(body.values, spec.dtype, '"values"')).dtype) != spec.dtype:
        raise MismatchError(f"The values are {given}, but the tensor is {spec.dtype}.")
    shape = (*numbers.shape, *spec.shape[1:])
    table.write(numbers, broadcast(values, shape) if numbers.size else values, add=add)


def _table(group: Group, name: str) -> Table:
    """Kept between requests, because mapping a segment costs far more than a gather."""
    link, known = group.started().link, _tables.setdefault(group, {})
    entry = names.look_up(link, names.TensorEntry, name)
    if (table := known.get(name)) is None or table.entry != entry:
        table = known[name] = Table(link, entry)
    return table


def _from_json(link: Link, name: str, content: bytes) -> Table:
    codec.check_depth(content)
    body = common.parse(TensorRequest, content)
    if body.path is not None:
        return loading.load_on_nodes(link, name, body.path, body.key, body.device)
    if body.data is None:
        return create.zeros(link, name, Spec(tuple(body.shape or ()), dtype_name(body.dtype or "float32")), body.device)
    array = array_from_json({"data": body.data, "shape": body.shape, "dtype": body.dtype})
    return create.put(link, name, Spec.of(array), body.device, lambda start, stop: array[start:stop])


def _from_upload(link: Link, name: str, path: str, key: str | None, device: Device) -> Table:
    try:
        source = formats.inspect(path, key)
        with create.creating(link, name, source.spec, device) as table:
            loading.send(table, source, table.holders)
        return table
    except Error as error:
        raise Error.from_problem(error.to_problem() | {"detail": str(error).replace(path, "The body")}) from None


def _as_npy(rows: Array) -> bytes:
    if rows.dtype.names:
        raise InvalidError(f".npy has no {dtype_name(rows.dtype)}. Ask for {SAFETENSORS} or {RAW}.")
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def _as_safetensors(rows: Array) -> bytes:
    return b"".join((formats.safetensors_header("rows", Spec.of(rows)), raw(rows).data))


_ENCODERS: dict[str | None, Callable[[Array], bytes | memoryview]] = {
    NPY: _as_npy,
    SAFETENSORS: _as_safetensors,
    RAW: lambda rows: raw(rows).data,
}
