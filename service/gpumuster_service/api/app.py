"""Puts the routes together."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI

from gpumuster_core.models import ClusterInfo
from gpumuster_service.api import (
    collectives,
    events,
    groups,
    jobs,
    objects,
    openapi,
    problems,
    relay,
    runs,
    server,
    team,
    tensors,
)
from gpumuster_service.api.callers import Callers
from gpumuster_service.api.deferring import Deferring
from gpumuster_service.api.guard import Guard
from gpumuster_service.groups.cluster import Cluster


def create_app(cluster: Cluster, about: ClusterInfo, token: str) -> Guard:
    app = FastAPI(
        title="gpumuster",
        version=version("gpumuster"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.cluster, app.state.about = cluster, about
    app.state.feed = events.Feed(cluster)
    problems.install(app)
    app.add_middleware(Deferring)
    for module in (runs, groups, jobs, collectives, tensors, objects, events, relay, team):
        app.include_router(module.router, prefix="/v1")
    app.include_router(team.admin_router, prefix="/v1")
    app.include_router(server.router)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return Guard(app, Callers(token, cluster), [cluster.settings.host, *cluster.settings.allowed_hosts.split(",")])
