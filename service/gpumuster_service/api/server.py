"""Routes about the server itself: its health, its metrics and its page."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, RedirectResponse

from gpumuster_core.diagnostics.checkup import Checkup
from gpumuster_core.errors import NotFoundError, UnavailableError
from gpumuster_core.models import ClusterInfo
from gpumuster_core.wire.rest import CLOCK_HEADER
from gpumuster_service.api.common import TheCaller, TheCluster
from gpumuster_service.telemetry.metrics import Snapshot

router = APIRouter(tags=["server"])

_FILES = {path.name: path for path in (Path(__file__).parents[1] / "web").iterdir()}
_POLICY = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
OPEN = {"/healthz", "/", "/docs", *(f"/static/{name}" for name in _FILES)}
"""The paths that need no token. They tell nothing about the cluster."""


@router.get("/healthz", openapi_extra={"security": []})
async def health(cluster: TheCluster) -> dict[str, str]:
    """Answers 503 if the service cannot serve, because Ray does not answer or no thread starts. It needs no token."""
    cluster.require_healthy()
    try:
        threading.Thread(name="gpumuster-health").start()
    except RuntimeError:
        raise UnavailableError("The service cannot start a thread. Raise its limit on processes.") from None
    return {"status": "ok"}


@router.get("/v1/cluster")
async def show_cluster(request: Request, response: Response, cluster: TheCluster, caller: TheCaller) -> ClusterInfo:
    """What a machine needs to know to join, and where Ray's dashboard is."""
    response.headers[CLOCK_HEADER] = str(cluster.controller.now())
    about: ClusterInfo = request.app.state.about
    return replace(about, user=caller.name)


@router.get("/v1/checkup")
async def check_nodes(cluster: TheCluster) -> Checkup:
    """Each node's versions, interface, driver and limits, and the nodes that it cannot reach."""
    return await cluster.examine()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(cluster: TheCluster) -> Response:
    """Metrics for Prometheus."""
    running = {g.name: g.ranks for g in cluster.groups.values() if g.ranks and g.life.state in ("ready", "failed")}
    answers = await asyncio.gather(*(ranks.served() for ranks in running.values()))
    served = {
        (name, peer): sent for name, by_peer in zip(running, answers, strict=True) for peer, sent in by_peer.items()
    }
    waits = [cluster.controller.now() - booking.asked for booking in cluster.ledger.queue.values()]
    states: list[str] = [group.life.state for group in cluster.groups.values()]
    return Response(
        Snapshot(cluster.ledger.topology(), states, waits, served).text(), media_type="text/plain; version=0.0.4"
    )


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return await static_file("index.html")


@router.get("/docs", include_in_schema=False)
async def api_page() -> Response:
    return RedirectResponse("./#/api")


@router.get("/static/{name}", include_in_schema=False)
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError("The page has no such file.")
    return FileResponse(_FILES[name], headers=_POLICY)
