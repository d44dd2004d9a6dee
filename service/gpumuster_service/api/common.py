"""What the routes share: finding the cluster, the caller and the group, and reading and writing bodies."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Header, Path, Query, Request, Response
from fastapi.requests import HTTPConnection
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from gpumuster_core import codec, limits, text
from gpumuster_core.errors import InvalidError, LimitError
from gpumuster_core.wire.frames import MEDIA_TYPE, Frame
from gpumuster_service.api.callers import Caller
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group

M = TypeVar("M", bound=BaseModel)

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
"""The headers of a stream, with which nginx passes each part on at once."""

_CHUNK_BYTES = 1 << 20


async def _cluster(connection: HTTPConnection) -> Cluster:
    cluster: Cluster = connection.app.state.cluster
    return cluster


TheCluster = Annotated[Cluster, Depends(_cluster)]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]
GroupName = Annotated[str, Path(description="Its name or its id.")]


async def require_admin(caller: TheCaller) -> None:
    caller.require_admin()


async def _group(request: Request, group: GroupName) -> Group:
    """Using a group renews its lease. Looking at it does not, or a watcher would keep it alive."""
    cluster, caller = await _cluster(request), await _caller(request)
    found = cluster.find(group)
    caller.require_owner(found)
    if request.method != "GET":
        cluster.renew(found)
    return found


async def _own_key(
    caller: TheCaller,
    idempotency_key: Annotated[str | None, Header(description="Requests with one key make one group.")] = None,
) -> str | None:
    """Each user has keys of their own. No header holds a line break, so none can pass for another's."""
    return f"{caller.name}\n{idempotency_key}" if idempotency_key and not caller.is_admin else idempotency_key


TheGroup = Annotated[Group, Depends(_group)]
"""For its owner and the administrator."""
IdempotencyKey = Annotated[str | None, Depends(_own_key)]
Wait = Annotated[float, Query(ge=0, le=limits.POLL_SECONDS, description="Seconds to wait for news before answering.")]
Live = Annotated[
    int | None, Query(ge=0, description="Also give the live lines, such as progress bars, that have a higher number.")
]


def parse(model: type[M], body: bytes) -> M:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"The body is not valid JSON: {error}.") from None
    return model.model_validate(value)


async def read_frame(request: Request) -> Frame | None:
    """The SDK's form of a request, in which tensors and pickles lie beside the JSON. It is in memory only once."""
    if request.headers["Content-Type"] != MEDIA_TYPE:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.FRAME_BYTES:
            raise too_large(limits.FRAME_BYTES)
    return Frame.view(body)


def too_large(most: int) -> LimitError:
    return LimitError(f"The request is over the limit of {text.size(most)}. Send less at once, or a binary format.")


def wants_frame(request: Request) -> bool:
    return request.headers.get("Accept") == MEDIA_TYPE


def frame_response(frame: Frame, status: int = 200) -> Response:
    """A large frame is sent in chunks, so that it is never copied whole."""
    pieces = [memoryview(piece).cast("B") for piece in frame.pieces()]
    size = sum(map(len, pieces))
    if size <= _CHUNK_BYTES:
        return Response(b"".join(pieces), status, media_type=MEDIA_TYPE)

    async def chunks() -> AsyncIterator[bytes]:
        for piece in pieces:
            for start in range(0, len(piece), _CHUNK_BYTES):
                yield bytes(piece[start : start + _CHUNK_BYTES])

    return StreamingResponse(chunks(), status, {"Content-Length": str(size)}, MEDIA_TYPE)


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(codec.encode(value), status, headers, "application/json")


def documented_body(model: type[BaseModel], *binary: str) -> dict[str, Any]:
    """OpenAPI's description of a body that the route reads by itself."""
    content = {"application/json": {"schema": model.model_json_schema()}}
    content |= {kind: {"schema": {"type": "string", "format": "binary"}} for kind in binary}
    return {"requestBody": {"required": True, "content": content}}
