"""Routes for shared objects and spawns. Arguments and results are JSON, so the service unpickles nothing."""

import asyncio

from fastapi import APIRouter, Response

from gpumuster_core.coordination import names
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import InvalidError
from gpumuster_core.objects import sharing
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.protocol import AS_JSON
from gpumuster_service.api.common import TheGroup, json_response
from gpumuster_service.api.schemas import CallReply, CallRequest, ObjectInfo

router = APIRouter(prefix="/groups/{group}/objects", tags=["objects"])


@router.get("")
def list_objects(group: TheGroup) -> list[ObjectInfo]:
    """The group's shared objects and spawns."""
    return [_info(entry) for entry in names.listing(group.started().link, ObjectEntry)]


@router.get("/{name}")
def show_object(group: TheGroup, name: str) -> ObjectInfo:
    """An object's class, rank and public methods."""
    return _info(names.look_up(group.started().link, ObjectEntry, name))


@router.delete("/{name}", status_code=204)
def drop_object(group: TheGroup, name: str) -> None:
    """Free an object and its name."""
    link = group.started().link
    sharing.drop(link, names.look_up(link, ObjectEntry, name))


@router.post("/{name}/calls/{method}", response_model=CallReply)
async def call_method(group: TheGroup, name: str, method: str, body: CallRequest | None = None) -> Response:
    """Call a method, or read an attribute. If it raises, the answer is 424 with the traceback."""
    link, body = group.started().link, body or CallRequest.model_validate({})
    entry = await asyncio.to_thread(names.look_up, link, ObjectEntry, name)
    holders = range(len(link.access.rank_nodes)) if entry.rank is None else [entry.rank]
    if body.rank is not None and body.rank not in holders:
        raise InvalidError(f"{name!r} has no instance on rank {body.rank}.")
    if not method.isidentifier():
        raise InvalidError(f"{method!r:.80} is not the name of a method.")
    target = Target(link, entry, entry.rank if body.rank is None else body.rank, (), body.timeout, AS_JSON)
    with group.attended():
        result = await asyncio.to_thread(target.call, method, [(tuple(body.args), body.kwargs)])
    return json_response({"results" if target.rank is None else "result": result})


def _info(entry: ObjectEntry) -> ObjectInfo:
    public = sorted(name for name in entry.methods if not name.startswith("_"))
    return ObjectInfo(name=entry.name, type=entry.type, rank=entry.rank, methods=public)
