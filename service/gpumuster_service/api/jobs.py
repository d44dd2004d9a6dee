"""The route for jobs: commands that wait for their GPUs, and free them when they end, with no client attached."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from gpumuster_core.models import GroupInfo
from gpumuster_service.api import common, groups, runs
from gpumuster_service.api.common import IdempotencyKey, TheCaller, TheCluster, json_response
from gpumuster_service.api.schemas import Claim, FramedJobRequest, FramedRunRequest, JobRequest
from gpumuster_service.groups import work
from gpumuster_service.groups.lifecycle.events import RunSpec

router = APIRouter(tags=["groups"])


@router.post("/jobs", status_code=202, response_model=GroupInfo, openapi_extra=common.documented_body(JobRequest))
async def start_job(request: Request, cluster: TheCluster, caller: TheCaller, key: IdempotencyKey) -> Response:
    """Queue a command with a group of its own, which is released when the command ends. See /v1/history then."""
    frame = await common.read_frame(request)
    body = FramedJobRequest.model_validate(frame.json()) if frame else common.parse(JobRequest, await request.body())
    ended = cluster.endings.jobs_by_key.get(key or "")
    if ended:
        return json_response(ended, 202, {"Location": f"/v1/groups/{ended.id}"})
    group = cluster.keyed.get(key or "")
    if group is None:
        run = FramedRunRequest.model_validate(body.model_dump(exclude={*Claim.model_fields, "wait"}))
        spec = RunSpec(runs.new_attempt(cluster, work.new_run_id(), run, frame), run.retries)
        event = groups.requested(cluster, caller, body, body.wait, None)
        event = replace(event, runs=(spec,), terms=replace(event.terms, job=spec.id))
        group = cluster.request(event, key, runs.work_for(run, frame, spec.attempt.submitted))
    info = await groups.current(cluster, group)
    await group.runs.settle(info.job or "", runs.DISK_SECONDS)
    return json_response(info, 202, {"Location": f"/v1/groups/{group.id}"})
