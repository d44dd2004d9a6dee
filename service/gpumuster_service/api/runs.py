"""Routes for functions and commands that run on a group's ranks."""

import base64
import shlex
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from gpumuster_core import limits, text
from gpumuster_core.errors import CancelledError, InvalidError, StateError, UnavailableError
from gpumuster_core.models import LogLine, RunInfo, chosen_ranks
from gpumuster_core.serialization.shipping import require_same_python
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.rest import CLOCK_HEADER, FIRST_SENT_HEADER
from gpumuster_service.api import common
from gpumuster_service.api.common import Live, TheCluster, TheGroup, Wait, json_response
from gpumuster_service.api.groups import follow_logs
from gpumuster_service.api.schemas import FramedRunRequest, RunRequest
from gpumuster_service.groups import work
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle.events import RunCancelled, RunSpec
from gpumuster_service.groups.runs import RunRecord, Work
from gpumuster_workers.jobs import Attempt, Code

router = APIRouter(prefix="/groups/{group}/runs", tags=["runs"])

After = Annotated[int | None, Query(ge=0, description="Include the run's lines that have a higher number.")]
FirstSent = Annotated[float | None, Header(alias=FIRST_SENT_HEADER, ge=0, include_in_schema=False)]

DISK_SECONDS = 10  # A queued run is on the disk before its client is answered, unless that takes longer.


@router.post("", status_code=202, response_model=RunInfo, openapi_extra=common.documented_body(RunRequest))
async def start_run(
    request: Request,
    cluster: TheCluster,
    group: TheGroup,
    wait: Wait = 0,
    after: After = None,
    first_sent: FirstSent = None,
) -> Response:
    """Queue a command or a pickled function. The answer is 201 if it has ended within `wait`, and otherwise 202."""
    run = await _submit(request, cluster, group, first_sent)
    if run.info.state == "queued":
        await group.runs.settle(run.info.id, DISK_SECONDS)
    await _await_news(cluster, group, run, wait, after)
    status = 201 if run.info.done else 202
    response = await _report(request, group, run, after)
    response.status_code = status
    response.headers["Location"] = f"/v1/groups/{group.id}/runs/{run.info.id}"
    response.headers[CLOCK_HEADER] = str(cluster.controller.now())
    return response


@router.get("", response_model=list[RunInfo])
async def list_runs(group: TheGroup) -> Response:
    """The group's latest runs, oldest first."""
    await group.await_adoption()
    return json_response([run.info for run in group.runs.listed.values()])


@router.get("/{run}", response_model=RunInfo)
async def show_run(
    request: Request,
    cluster: TheCluster,
    group: TheGroup,
    run: str,
    wait: Wait = 0,
    after: After = None,
    live: Live = None,
    results: Annotated[bool, Query(description="With false, leave the results unfetched.")] = True,
) -> Response:
    """A run's state, and once it has ended its exit codes, results or error."""
    found = await _find(group, run)
    await _await_news(cluster, group, found, wait, after, live)
    if not results:
        return json_response(replace(found.info, lines=_lines(group, found, after, live)))
    return await _report(request, group, found, after, live)


@router.delete("/{run}/results", status_code=204, include_in_schema=False)
async def discard_results(group: TheGroup, run: str) -> None:
    """The SDK says that large results have arrived whole. Until then they are kept."""
    found = await _find(group, run)
    if found.attempt.as_json:  # Whoever sent it may not have fetched them. They go when their room is needed.
        return
    group.runs.discard_values(found)
    if found.info.done and group.ranks:
        group.ranks.forget_values(found.attempt.id)


@router.get("/{run}/logs", response_model=list[LogLine], responses={200: {"content": {"text/plain": {}}}})
async def run_logs(
    request: Request,
    group: TheGroup,
    run: str,
    after: After = None,
    follow: Annotated[bool, Query(description="Stream plain text until the run ends.")] = False,
) -> Response:
    """What the ranks printed during a run."""
    await _find(group, run)
    if follow:
        return follow_logs(request, group, after or 0, run)
    return json_response(group.logs.after(after or 0, run))


@router.post("/{run}/cancel", response_model=RunInfo)
async def cancel_run(cluster: TheCluster, group: TheGroup, run: str) -> Response:
    """Stop a run, or take it out of the queue. The group stays usable."""
    found = await _find(group, run)
    cluster.controller.dispatch(RunCancelled(group.id, run, CancelledError(f"{found.info.name} was cancelled.")))
    await group.changes.until(lambda: found.info.done)
    await group.runs.settle(run, DISK_SECONDS)
    return json_response(found.info)


async def _find(group: Group, id: str) -> RunRecord:
    if not await group.await_adoption() and id not in group.runs:
        raise StateError(f"The ranks of group {group.name!r} are too busy to tell the new service of {id}. Try again.")
    return await group.runs.find(id)


async def _submit(request: Request, cluster: Cluster, group: Group, first_sent: float | None) -> RunRecord:
    """The request's body is let go of when this returns. `first_sent` is given if it may have arrived before."""
    is_adopted = await group.await_adoption()
    announced = int(request.headers.get("Content-Length", 0))
    if announced > limits.INLINE_PAYLOAD_BYTES and not group.life.is_free and first_sent is None:
        cluster.spool.require_room(announced)  # Or it would be refused only after it had been read.
    frame = await common.read_frame(request)
    body = FramedRunRequest.model_validate(frame.json()) if frame else common.parse(RunRequest, await request.body())
    id = work.new_run_id() if body.id is None else text.check_name(body.id, "run")
    if id in group.runs:
        return await group.runs.find(id)
    if first_sent is not None and (not is_adopted or first_sent <= group.runs.forgotten_until):
        raise UnavailableError(
            f"Run {id} was sent again after an error from a proxy, and the service can no longer tell whether it has "
            "run already, so it was not started. Send it again if a second start would do no harm."
        )
    ranks = None if body.ranks is None else chosen_ranks(body.ranks, group.life.resources.ranks)
    return cluster.submit(
        group, RunSpec(new_attempt(cluster, id, body, frame, ranks), body.retries), work_for(body, frame)
    )


def new_attempt(
    cluster: Cluster, id: str, body: RunRequest, frame: Frame | None, ranks: tuple[int, ...] | None = None
) -> Attempt:
    name = body.name or (shlex.join(body.command)[:200] if body.command else "function")
    return Attempt(
        id,
        name.encode(errors="backslashreplace").decode(),  # A file's name need not be UTF-8, and Ray's titles must be.
        cluster.controller.now(),
        body.timeout,
        listed=True,
        is_command=bool(body.command),
        as_json=frame is None,
        ranks=ranks,
    )


def work_for(body: RunRequest, frame: Frame | None, sent: float | None = None) -> Work:
    payload = frame.buffers[0] if frame and frame.buffers else None
    if body.function is not None:
        try:
            payload = work.function_payload(base64.b64decode(body.function), body.args, body.kwargs)
        except (ValueError, RecursionError) as error:
            raise InvalidError(f"The function must be in base64, and its arguments plain JSON: {error}.") from None
    if (body.command and body.function is not None) or not (body.command or payload is not None):
        raise InvalidError('Give either "command", such as ["python", "train.py"], or "function".')
    if body.command and (body.args or body.kwargs):
        raise InvalidError('"args" and "kwargs" are for a function. Put the arguments of a command in its list.')
    if body.command and body.ranks is not None:
        raise InvalidError('"ranks" is for a function. A command is started on every rank, as torchrun would.')
    if not body.command and body.python is not None:
        require_same_python(body.python)
    folder = body.working_dir or getattr(body, "client_dir", None)
    command = tuple(body.command) if body.command else None
    return Work(Code(command, body.env, folder, bool(body.working_dir), sent=sent), [payload])


def _lines(group: Group, run: RunRecord, after: int | None, live: int | None) -> tuple[LogLine, ...]:
    finished = () if after is None else group.logs.after(max(after, run.lines_before), run.info.id)
    return finished + group.logs.live_after(live, run.info.id)


async def _await_news(
    cluster: Cluster, group: Group, run: RunRecord, wait: float, after: int | None, live: int | None = None
) -> None:
    run.watchers += 1
    try:
        with cluster.attending(group):
            await group.changes.until(lambda: run.info.done or _lines(group, run, after, live), wait)
    finally:
        run.watchers -= 1


async def _report(
    request: Request, group: Group, run: RunRecord, after: int | None, live: int | None = None
) -> Response:
    """Pickled values are only for the SDK. Any other look at such a run leaves it unfetched."""
    info, wants_frame = replace(run.info, lines=_lines(group, run, after, live)), common.wants_frame(request)
    if not info.done or not (wants_frame or run.attempt.as_json):
        return common.frame_response(Frame.of_json(info)) if wants_frame else json_response(info)
    values = await group.runs.values_of(run)
    if request.method == "POST" or not await request.is_disconnected():  # As it is after Ctrl-C in a long wait.
        group.runs.note_sent(run, values)
    if wants_frame:
        return common.frame_response(Frame.of_json(info, values))
    return json_response(replace(info, results=[Frame.view(value).json() for value in values] or None))
