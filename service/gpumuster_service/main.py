"""The service's process: the only Ray driver, and the web server."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import uvicorn
import uvloop

from gpumuster_core import codec, limits
from gpumuster_core.config.settings import Settings
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import Error
from gpumuster_core.models import ClusterInfo
from gpumuster_core.system.processes import Parent
from gpumuster_core.system.versions import versions
from gpumuster_core.wire.relay import MESSAGE_BYTES
from gpumuster_service.api.app import create_app
from gpumuster_service.api.unauthenticated import limiting_protocol
from gpumuster_service.groups import handover, state
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.launch import ServiceLaunchSpec
from gpumuster_service.ray_side.driver import Driver
from gpumuster_service.tasks import in_background
from gpumuster_service.telemetry import journal


class _WebServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()


async def serve(parent: Parent, spec: ServiceLaunchSpec) -> None:
    settings, home = Settings.read(**spec.settings), StateDir(spec.state_dir)
    embedded = settings.ray_address is None
    saved, damage = state.load(home)
    driver = Driver(spec.ray_address, saved.namespace, spec.ray_address.rpartition(":")[0] if embedded else None)
    lost: tuple[state.SavedGroup, ...] = ()
    if saved.ray_session != driver.session:
        saved, lost = replace(saved, nodes=(), groups=()), saved.groups
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    cluster = Cluster(driver, settings, home, saved, spec.url)
    damages = [damage, await cluster.history.open()]
    await handover.take_over(cluster, saved, lost)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    dashboard = f"http://{driver.dashboard}" if driver.dashboard and settings.dashboard else None
    about = ClusterInfo(spec.ray_address if embedded else None, versions(), dashboard, settings.autoscale)
    app = create_app(cluster, about, spec.token)
    config = uvicorn.Config(
        app,
        http=limiting_protocol(app.has_token),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        proxy_headers=False,
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        ws_max_size=MESSAGE_BYTES,
        ws_ping_interval=limits.QUIET_SECONDS,  # So that a proxy leaves the relay open.
        ws_ping_timeout=None,  # A client that is stopped, or has not read its replies yet, answers no ping.
        ws_per_message_deflate=False,
    )
    in_background(_WebServer(config).serve([socket.socket(fileno=spec.listener)]))
    watching = in_background(cluster.keep_surveying()), in_background(cluster.nodes.watch_for_silence())
    parent.tell(ready=(cluster.ledger.topology(), about))
    terminal = sys.stderr if spec.terminal is None else os.fdopen(spec.terminal, "w")
    journal.write_to(terminal, as_json=settings.log_format == "json")
    for warning in filter(None, damages):
        journal.log.warning("%s", warning)
    await stop.wait()
    for task in watching:
        task.cancel()
    await handover.hand_over(cluster, keep_groups=bool(settings.head or settings.ray_address))
    await asyncio.sleep(0.05)  # Clients that were waiting get their answers.
    os._exit(0)  # Threads may still be waiting on sockets, and Python would wait for them.


def main() -> None:
    parent = Parent()
    parent.share_fate()
    try:
        uvloop.run(serve(parent, codec.decode(ServiceLaunchSpec, parent.spec)))
    except Error as error:
        parent.tell(error=error.to_problem())
        os._exit(1)


if __name__ == "__main__":
    main()
