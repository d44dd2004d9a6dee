"""Routes for shared objects and spawns. Arguments and results are JSON, so the service unpickles nothing."""

from fastapi import APIRouter, Response

from gpumuster_core import limits
from gpumuster_core.coordination import names
from gpumuster_core.coordination.names import ObjectEntry
from gpumuster_core.errors import InvalidError, LimitError
from gpumuster_core.objects import sharing
from gpumuster_core.objects.caller import Target
from gpumuster_core.objects.protocol import AS_JSON
from gpumuster_service.api.common import TheCluster, TheGroup, json_response
from gpumuster_service.api.schemas import CallReply, CallRequest, ObjectInfo
from gpumuster_service.groups.group import Group

router = APIRouter(prefix="/groups/{group}/objects", tags=["objects"])


@router.get("")
async def list_objects(group: TheGroup) -> list[ObjectInfo]:
    """The group's shared objects and spawns."""
    return [_info(entry) for entry in await group.tensor_threads.run(names.listing, group.link, ObjectEntry)]


@router.get("/{name}")
async def show_object(group: TheGroup, name: str) -> ObjectInfo:
    """An object's class, rank and public methods."""
    return _info(await _look_up(group, name))


@router.delete("/{name}", status_code=204)
async def drop_object(group: TheGroup, name: str) -> None:
    """Free an object and its name."""
    await group.tensor_threads.run(sharing.drop, group.link, await _look_up(group, name))


@router.post("/{name}/calls/{method}", response_model=CallReply)
async def call_method(
    cluster: TheCluster, group: TheGroup, name: str, method: str, body: CallRequest | None = None
) -> Response:
    """Call a method, or read an attribute. If it raises, the answer is 424 with the traceback."""
    link, body = group.link, body or CallRequest.model_validate({})
    entry = await _look_up(group, name)
    holders = range(len(link.access.rank_nodes)) if entry.rank is None else [entry.rank]
    if body.rank is not None and body.rank not in holders:
        raise InvalidError(f"{name!r} has no instance on rank {body.rank}.")
    if not method.isidentifier():
        raise InvalidError(f"{method!r:.80} is not the name of a method.")
    target = Target(link, entry, entry.rank if body.rank is None else body.rank, (), body.timeout, AS_JSON)
    if group.call_threads.are_all_busy:
        raise LimitError(f"Group {group.name!r} has {limits.REST_CALLS:,} calls under way. Let some finish first.")
    with cluster.attending(group):
        result = await group.call_threads.run(target.call, method, [(tuple(body.args), body.kwargs)])
    return json_response({"results" if target.rank is None else "result": result})


async def _look_up(group: Group, name: str) -> ObjectEntry:
    return await group.tensor_threads.run(names.look_up, group.link, ObjectEntry, name)


def _info(entry: ObjectEntry) -> ObjectInfo:
    public = sorted(name for name in entry.methods if not name.startswith("_"))
    return ObjectInfo(name=entry.name, type=entry.type, rank=entry.rank, methods=public)
