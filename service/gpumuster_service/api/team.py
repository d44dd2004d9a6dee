"""Routes for sharing a cluster: its users, the maintenance of its nodes, and its history."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query, Response

from gpumuster_core import limits
from gpumuster_core.team import HistoryEntry, User
from gpumuster_service.api.common import TheCaller, TheCluster, json_response, require_admin
from gpumuster_service.api.schemas import DrainRequest, NewUser, Token, UserChange
from gpumuster_service.groups import administration
from gpumuster_service.team.history_table import Query as HistoryQuery

router = APIRouter(tags=["team"])
admin_router = APIRouter(tags=["administration"], dependencies=[Depends(require_admin)])

NodeName = Annotated[str, Path(description="Its number or its host name.")]


@router.get("/me")
async def show_caller(cluster: TheCluster, caller: TheCaller) -> User:
    """Whose token this is, with their quota and what they hold."""
    return administration.users(cluster)[caller.name]


@router.get("/history", response_model=list[HistoryEntry])
async def list_history(
    cluster: TheCluster,
    caller: TheCaller,
    limit: Annotated[int, Query(ge=1, le=limits.HISTORY_PAGE)] = 100,
    kind: Literal["group", "run"] | None = None,
    owner: str | None = None,
    group: Annotated[str | None, Query(description="A name or an id.")] = None,
    before: Annotated[
        float | None, Query(allow_inf_nan=False, description="Only what ended earlier, in seconds since 1970.")
    ] = None,
) -> Response:
    """Groups and runs that have ended, newest first. Only their owner and the administrator get their `logs`."""
    entries = await cluster.history.find(HistoryQuery(limit, kind, owner, group, before))
    return json_response([entry if caller.speaks_for(entry.owner) else replace(entry, logs="") for entry in entries])


@admin_router.get("/users")
async def list_users(cluster: TheCluster) -> list[User]:
    """The named users, with their quotas and what they hold."""
    return [user for user in administration.users(cluster).values() if user.name in cluster.users]


@admin_router.post("/users", status_code=201)
async def add_user(cluster: TheCluster, body: NewUser) -> Token:
    """Add a user. Their token is in the reply, and cannot be read again."""
    token = cluster.users.add(body.name, body.max_gpus, body.max_priority)
    await administration.publish_users(cluster, f"User {body.name} has been added.")
    return Token(token=token)


@admin_router.patch("/users/{user}")
async def update_user(cluster: TheCluster, user: str, body: UserChange) -> User:
    """Change the limits that are given. Groups that hold GPUs keep them."""
    cluster.users.update(user, **body.model_dump(exclude_unset=True))
    changed = administration.users(cluster)[user]
    await administration.publish_users(cluster, f"The limits of user {user} have been changed.")
    return changed


@admin_router.post("/users/{user}/token")
async def replace_token(cluster: TheCluster, user: str) -> Token:
    """End a user's token at once, and make a new one. Their groups stay, unless a lease then runs out."""
    token = cluster.users.replace_token(user)
    await administration.publish_users(cluster, f"The token of user {user} has been replaced.")
    return Token(token=token)


@admin_router.delete("/users/{user}", status_code=204)
async def remove_user(cluster: TheCluster, user: str) -> None:
    """End a user's token at once, and release their groups."""
    cluster.users.remove(user)
    await administration.publish_users(cluster, f"User {user} has been removed.")


@admin_router.post("/nodes/{node}/drain", status_code=204)
async def drain_node(cluster: TheCluster, node: NodeName, body: DrainRequest | None = None) -> None:
    """Give a node no new groups. Those that it has stay until they end."""
    await administration.drain(cluster, node, body.reason or None if body else None)


@admin_router.post("/nodes/{node}/resume", status_code=204)
async def resume_node(cluster: TheCluster, node: NodeName) -> None:
    """End a drain."""
    await administration.resume(cluster, node)


@admin_router.post("/nodes/{node}/forget", status_code=204)
async def forget_node(cluster: TheCluster, node: NodeName) -> None:
    """Stop showing a lost node that holds no group. Its number and those of its GPUs are never used for others."""
    await administration.forget(cluster, node)
