"""Routes for sharded tensors. The service is one more client of the node servers."""

import asyncio
import io
import json
import tempfile
from collections.abc import Callable
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from fastapi import APIRouter, Header, Query, Request, Response

from gpumuster_core import limits, names
from gpumuster_core.arrays import Array, Spec, dtype_name, raw
from gpumuster_core.errors import Error, InvalidError
from gpumuster_core.json_values import array_from_json, array_to_json
from gpumuster_core.link import Link
from gpumuster_core.models import TensorInfo
from gpumuster_core.rows import create, files
from gpumuster_core.rows.indexing import row_numbers
from gpumuster_core.rows.table import Table
from gpumuster_service.api import common
from gpumuster_service.api.common import TheGroup, json_response
from gpumuster_service.api.guard import too_large
from gpumuster_service.api.schemas import GatherRequest, TensorJson, TensorRequest
from gpumuster_service.group import Group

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
        if body.read(1024).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] not in b"{[" or files.is_known(body.name):
            return (await asyncio.to_thread(_from_upload, link, name, body.name, key)).info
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
    rows = table.gather(row_numbers(body.rows, table))
    asked = [kind.partition(";")[0].strip().lower() for kind in accept.split(",")]
    kind = next((kind for kind in asked if kind in _ENCODERS or kind == "application/json"), None)
    if kind not in _ENCODERS:
        return json_response(array_to_json(rows))
    headers = {"Tensor-Shape": json.dumps(rows.shape), "Tensor-Dtype": table.entry.spec.dtype}
    return Response(_ENCODERS[kind](rows), media_type=kind, headers=headers)


def _table(group: Group, name: str) -> Table:
    """Kept between requests, because mapping a segment costs far more than a gather."""
    link, known = group.started().link, _tables.setdefault(group, {})
    entry = names.look_up(link, names.TensorEntry, name)
    if (table := known.get(name)) is None or table.entry != entry:
        table = known[name] = Table(link, entry)
    return table


def _from_json(link: Link, name: str, content: bytes) -> Table:
    body = common.parse(TensorRequest, content)
    if body.path is not None:
        return create.load(link, name, body.path, body.key)
    if body.data is None:
        return create.zeros(link, name, Spec(tuple(body.shape or ()), dtype_name(body.dtype or "float32")))
    array = array_from_json({"data": body.data, "shape": body.shape, "dtype": body.dtype})
    return create.put(link, name, Spec.of(array), lambda start, stop: array[start:stop])


def _from_upload(link: Link, name: str, path: str, key: str | None) -> Table:
    try:
        return create.stream(link, name, files.inspect(path, key))
    except Error as error:
        raise Error.from_problem(error.to_problem() | {"detail": str(error).replace(path, "The body")}) from None


def _as_npy(rows: Array) -> bytes:
    if rows.dtype.names:
        raise InvalidError(f".npy has no {dtype_name(rows.dtype)}. Ask for {SAFETENSORS} or {RAW}.")
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def _as_safetensors(rows: Array) -> bytes:
    return b"".join((files.safetensors_header("rows", Spec.of(rows)), raw(rows).data))


_ENCODERS: dict[str | None, Callable[[Array], bytes | memoryview]] = {
    NPY: _as_npy,
    SAFETENSORS: _as_safetensors,
    RAW: lambda rows: raw(rows).data,
}
