"""Puts the routes together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from gpumuster_core.models import ClusterInfo
from gpumuster_service.api import collectives, groups, objects, problems, relay, runs, tensors
from gpumuster_service.api.guard import Guard
from gpumuster_service.cluster import Cluster


def create_app(cluster: Cluster, about: ClusterInfo, token: str) -> Guard:
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": problems.ProblemDetails, "content": {problems.MEDIA_TYPE: {}}, "description": "Refused"}
    }
    app = FastAPI(
        title="gpumuster", version=version("gpumuster"), docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.cluster = cluster
    problems.install(app)

    @app.get("/healthz", tags=["server"], openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        """Answers while the service is up. It needs no token."""
        return {"status": "ok"}

    @app.get("/v1/cluster", tags=["server"], responses=errors)
    async def show_cluster() -> ClusterInfo:
        """What a machine needs to know to join."""
        return about

    for module in (groups, collectives, tensors, objects, runs, relay):
        app.include_router(module.router, prefix="/v1", responses=errors)

    def document() -> dict[str, Any]:
        schema = FastAPI.openapi(app)
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    app.openapi = document  # type: ignore[method-assign]
    return Guard(app, token, [cluster.settings.host, *cluster.settings.allowed_hosts.split(",")])
