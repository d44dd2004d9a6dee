"""Routes for functions and commands that run on every rank."""

import base64
import shlex
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from gpumuster_core import text
from gpumuster_core.errors import CancelledError, InvalidError, StateError
from gpumuster_core.models import LogLine, RunInfo
from gpumuster_core.serialization.shipping import require_same_python
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_service.api import common
from gpumuster_service.api.common import TheGroup, Wait, json_response
from gpumuster_service.api.groups import follow_logs
from gpumuster_service.api.schemas import FramedRunRequest, RunRequest
from gpumuster_service.groups import work
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.run import Run
from gpumuster_workers.jobs import Code, Outcome

router = APIRouter(prefix="/groups/{group}/runs", tags=["runs"])

After = Annotated[int | None, Query(ge=0, description="Include the run's lines that have a higher number.")]

_KEPT_RESULT_BYTES = 1 << 16  # Larger results are forgotten once the SDK has them.


@router.post("", status_code=202, response_model=RunInfo, openapi_extra=common.documented_body(RunRequest))
async def start_run(request: Request, group: TheGroup, wait: Wait = 0, after: After = None) -> Response:
    """Queue a command or a pickled function. The answer is 201 if it has ended within `wait`, and otherwise 202."""
    frame = await common.read_frame(request)
    body = FramedRunRequest.model_validate(frame.json()) if frame else common.parse(RunRequest, await request.body())
    id = work.new_run_id() if body.id is None else text.check_name(body.id, "run")
    name = body.name or (shlex.join(body.command)[:200] if body.command else "function")
    run = group.runs.get(id) or work.submit_code(group, id, name, _code(body, frame), body.timeout, body.retries)
    response = await _report(request, group, run, wait, after)
    response.status_code = 201 if run.done else 202
    response.headers["Location"] = f"/v1/groups/{group.id}/runs/{id}"
    return response


@router.get("")
async def list_runs(group: TheGroup) -> list[RunInfo]:
    """The group's latest runs, oldest first."""
    return [run.info() for run in group.runs.values()]


@router.get("/{run}", response_model=RunInfo)
async def show_run(request: Request, group: TheGroup, run: str, wait: Wait = 0, after: After = None) -> Response:
    """A run's state, and once it has ended its exit codes, results or error."""
    return await _report(request, group, group.find_run(run), wait, after)


@router.get("/{run}/logs", response_model=list[LogLine], responses={200: {"content": {"text/plain": {}}}})
async def run_logs(
    group: TheGroup,
    run: str,
    after: After = None,
    follow: Annotated[bool, Query(description="Stream plain text until the run ends.")] = False,
) -> Response:
    """What the ranks printed during a run."""
    group.find_run(run)
    if follow:
        return StreamingResponse(follow_logs(group, after or 0, run), media_type="text/plain")
    return json_response(group.logs.after(after or 0, run))


@router.post("/{run}/cancel")
async def cancel_run(group: TheGroup, run: str) -> RunInfo:
    """Stop a run, or take it out of the queue. The group stays usable."""
    found = group.find_run(run)
    group.cancel(found, CancelledError(f"{found.name} was cancelled."))
    await group.changes.until(lambda: found.done)
    return found.info()


def _code(body: RunRequest, frame: Frame | None) -> Code:
    payload = bytes(frame.buffers[0]) if frame and frame.buffers else None
    if body.function is not None:
        try:
            payload = work.function_payload(base64.b64decode(body.function), body.args, body.kwargs)
        except (ValueError, RecursionError) as error:
            raise InvalidError(f"The function must be in base64, and its arguments plain JSON: {error}.") from None
    if (body.command and body.function is not None) or not (body.command or payload):
        raise InvalidError('Give either "command", such as ["python", "train.py"], or "function".')
    if body.command and (body.args or body.kwargs):
        raise InvalidError('"args" and "kwargs" are for a function. Put the arguments of a command in its list.')
    if not body.command and body.python is not None:
        require_same_python(body.python)
    folder = body.working_dir or getattr(body, "client_dir", None)
    command = tuple(body.command) if body.command else None
    return Code(payload, command, body.env, folder, bool(body.working_dir), json_result=frame is None)


async def _report(request: Request, group: Group, run: Run, wait: float, after: int | None) -> Response:
    def lines() -> tuple[LogLine, ...]:
        return () if after is None else group.logs.after(max(after, run.lines_before), run.id)

    with group.attended():
        await group.changes.until(lambda: run.done or lines(), wait)
    info = run.info(lines())
    values = run.values if run.state == "succeeded" and not run.is_command else []
    if not common.wants_frame(request):
        frames = [Frame.from_bytes(value) for value in values if value and value[0] == Kind.JSON]
        return json_response(replace(info, results=[frame.json() for frame in frames] or None))
    if None in values:
        raise StateError(f"The results of {run.name} have been fetched already.")
    if sum(map(len, values)) > _KEPT_RESULT_BYTES:
        run.outcomes = dict.fromkeys(run.outcomes, Outcome())
    return common.frame_response(Frame.of_json(info, values))
