"""Routes for the topology and for groups."""

import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from gpumuster_core import limits, text
from gpumuster_core.diagnostics.diagnosis import Diagnosis
from gpumuster_core.errors import CancelledError, Error, NotFoundError
from gpumuster_core.link.membership import Access
from gpumuster_core.models import GroupInfo, LogLine, Proposal, Topology
from gpumuster_service.api.callers import Caller
from gpumuster_service.api.common import (
    UNBUFFERED,
    GroupName,
    IdempotencyKey,
    Live,
    TheCaller,
    TheCluster,
    TheGroup,
    Wait,
    json_response,
)
from gpumuster_service.api.schemas import Choice, Claim, GroupRequest, RestartRequest
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle.events import GroupRequested
from gpumuster_service.scheduler.booking import Terms
from gpumuster_service.scheduler.request import ResourceRequest, resource_request

router = APIRouter(tags=["groups"])

_QUEUE_PATIENCE_SECONDS = 5
_SET_BY_PROXIES = ("Forwarded", "X-Forwarded-For", "Via")


@router.get("/topology", response_model=Topology)
async def topology(cluster: TheCluster) -> Response:
    """Every node and GPU, and who holds each."""
    return json_response(cluster.topology())


@router.post("/dry-run", response_model=Proposal)
async def dry_run(cluster: TheCluster, caller: TheCaller, body: GroupRequest) -> Response:
    """Where a group would go now, or why it would not fit. Nothing is taken."""
    await cluster.survey_if_possible()
    return json_response(cluster.ledger.propose(_resources(cluster, body), _terms(caller, body)))


@router.post("/groups", status_code=201, response_model=GroupInfo, responses={202: {"model": GroupInfo}})
async def create_group(
    cluster: TheCluster,
    caller: TheCaller,
    body: GroupRequest,
    key: IdempotencyKey,
    prefer: Annotated[str, Header(description='"wait=N" answers after N seconds at the latest.')] = "",
) -> Response:
    """Take GPUs. The answer is 201 once the group is ready, or 202 if it is still in the queue after 5 seconds."""
    ttl = None if body.detach else body.ttl
    group = cluster.keyed.get(key or "") or cluster.request(requested(cluster, caller, body, body.wait, ttl), key)
    preferred = re.search(r"\bwait=(\d{1,6})", prefer)
    with cluster.attending(group):
        if preferred:
            await group.changes.until(lambda: group.is_settled, int(preferred[1]))
        else:
            await group.changes.until(lambda: group.is_settled, _QUEUE_PATIENCE_SECONDS)
            await group.changes.until(lambda: group.life.state != "starting")
    info = await current(cluster, group)
    status = 202 if info.state in ("waiting", "starting") else 201
    return json_response(info, status, {"Location": f"/v1/groups/{group.id}"})


@router.get("/groups", response_model=list[GroupInfo])
async def list_groups(cluster: TheCluster) -> Response:
    """All groups, and the requests in the queue."""
    return json_response(cluster.infos())


@router.get("/groups/{group}", response_model=GroupInfo)
async def show_group(cluster: TheCluster, caller: TheCaller, group: GroupName, wait: Wait = 0) -> Response:
    """One group, whoever owns it. One that has been refused or has gone answers with the reason."""
    found = cluster.find(group)
    if not found.is_settled:
        with cluster.attending(found) if caller.speaks_for(found.owner) else nullcontext():
            await found.changes.until(lambda: found.is_settled, wait)
    return json_response(await current(cluster, found))


@router.delete("/groups/{group}", status_code=204)
async def release_group(cluster: TheCluster, caller: TheCaller, group: TheGroup) -> None:
    """End the ranks and free their GPUs, or take a request out of the queue."""
    kind = NotFoundError if group.life.has_started else CancelledError
    by_another = kind(f"Group {group.name!r} was released by the administrator.")
    await cluster.release(group, None if caller.name == group.owner else by_another)
    await cluster.state_file.settle()
    if group.leftover:
        raise Error.from_problem(group.leftover.to_problem())


@router.post("/groups/{group}/renew", status_code=204)
async def renew_lease(group: TheGroup) -> None:
    """Start the group's `ttl` afresh. So does any other request that uses the group."""


@router.post("/groups/{group}/restart", response_model=GroupInfo)
async def restart_group(cluster: TheCluster, group: TheGroup, body: RestartRequest | None = None) -> Response:
    """Replace dead ranks on the same GPUs, and form the process group again. Tensors are kept."""
    with cluster.attending(group):
        await cluster.restart(group, body.ranks if body else [])
    return json_response(await current(cluster, group))


@router.get("/groups/{group}/diagnosis", response_model=Diagnosis)
async def diagnose_group(group: TheGroup) -> Response:
    """Every rank's Python stack, and which ranks have not reached the collective that the others wait in."""
    return json_response(await group.diagnose())


@router.get("/groups/{group}/access")
async def group_access(group: TheGroup) -> Access:
    """The addresses and the secret with which the SDK reaches the group's nodes."""
    return group.link.access


@router.get("/groups/{group}/logs", response_model=list[LogLine], responses={200: {"content": {"text/plain": {}}}})
async def group_logs(
    request: Request,
    cluster: TheCluster,
    caller: TheCaller,
    group: GroupName,
    after: Annotated[int, Query(ge=0, description="Only lines with a higher number.")] = 0,
    follow: Annotated[bool, Query(description="Stream plain text until the group is released.")] = False,
    wait: Wait = 0,
    live: Live = None,
) -> Response:
    """What the ranks have printed. With `wait`, a job that has just ended still gives its last lines."""
    ended = cluster.endings.lingering.get(group)
    found = ended if ended and wait and ended.logs.after(after) else cluster.find(group)
    caller.require_owner(found)
    if follow:
        return follow_logs(request, found, after)
    if found.ranks and found.life.has_started and not wait:
        await found.ranks.flush(unfinished_lines=False)
    await found.changes.until(lambda: found.logs.count > after or found.logs.live_after(live) or found.gone, wait)
    return json_response(found.logs.after(after) + found.logs.live_after(live))


def follow_logs(request: Request, group: Group, after: int, run: str | None = None) -> Response:
    """A proxy would hang up on a silent stream, so one that goes through a proxy gets empty lines meanwhile."""
    filler = "\n" if any(name in request.headers for name in _SET_BY_PROXIES) else ""
    return StreamingResponse(_log_text(group, after, run, filler), headers=UNBUFFERED, media_type="text/plain")


async def _log_text(group: Group, after: int, run: str | None, filler: str) -> AsyncIterator[str]:
    def is_over() -> bool:
        return bool(group.gone or (run and run not in group.runs.unfinished))

    due = time.monotonic() + limits.QUIET_SECONDS
    while True:
        await group.changes.until(lambda: group.logs.count > after or is_over(), due - time.monotonic())  # noqa: B023
        lines, after, over = group.logs.after(after, run), max(after, group.logs.count), is_over()
        if lines or time.monotonic() >= due:
            yield "".join(f"{line}\n" for line in lines) or filler
            due = time.monotonic() + limits.QUIET_SECONDS
        if over:
            return


def requested(cluster: Cluster, caller: Caller, body: Claim, wait: float, ttl: float | None) -> GroupRequested:
    id = f"g-{secrets.token_hex(6)}"
    resources = _resources(cluster, body)
    name = id if body.name is None else text.check_name(body.name, "group")
    return GroupRequested(id, name, resources, wait, ttl, terms=_terms(caller, body))


def _terms(caller: Caller, body: Claim) -> Terms:
    idle_timeout = body.idle_timeout if isinstance(body, GroupRequest) else None
    return Terms(caller.name, body.priority, body.preemptible, idle_timeout)


def _resources(cluster: Cluster, body: Choice) -> ResourceRequest:
    return resource_request(cluster.nodes.all, **body.model_dump(include=set(Choice.model_fields)))


async def current(cluster: Cluster, group: Group) -> GroupInfo:
    await cluster.state_file.settle()
    if group.life.state == "releasing":
        await group.changes.until(lambda: group.gone)
    if group.gone:
        raise Error.from_problem(group.gone.to_problem())
    return cluster.info(group)
