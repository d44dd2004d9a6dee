"""What only the administrator does: to users, and to nodes. Each is on the disk when it returns."""

import asyncio
from dataclasses import replace

from gpumuster_core.models import ADMIN
from gpumuster_core.team import User
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.scheduler import maintenance, quotas
from gpumuster_service.scheduler.request import WHOLE
from gpumuster_service.telemetry.journal import log


def users(cluster: Cluster) -> dict[str, User]:
    """With what they hold now. The administrator is first."""
    held = quotas.held_by_owner(cluster.ledger.served.values())
    everybody = {ADMIN: User(ADMIN, None, None), **cluster.users.all}
    return {name: replace(user, gpus=round(held[name] / WHOLE, 4)) for name, user in everybody.items()}


async def publish_users(cluster: Cluster, change: str) -> None:
    """After `cluster.users` has been changed. It returns when the GPUs of removed users are free."""
    log.info("%s", change)
    cluster.note_users()
    known = users(cluster)
    orphans = [group for group in cluster.groups.values() if group.owner not in known]
    await asyncio.gather(cluster.users.settle(), *map(cluster.release, orphans))


async def drain(cluster: Cluster, node: str, reason: str | None) -> None:
    found = maintenance.find_nodes(cluster.nodes.all, node)
    cluster.drains.add({node.host for node in found}, reason)
    await _publish_nodes(cluster, f"{found[0].host} is drained.")


async def resume(cluster: Cluster, node: str) -> None:
    """A host that was drained in an earlier Ray cluster may not have joined this one."""
    is_absent = node in cluster.drains.reasons and all(known.host != node for known in cluster.nodes.all)
    host = node if is_absent else maintenance.find_nodes(cluster.nodes.all, node)[0].host
    cluster.drains.remove({host})
    await _publish_nodes(cluster, f"{host} is in service.")


async def forget(cluster: Cluster, node: str) -> None:
    """Its drain goes with it, unless another node has the same host name."""
    nodes = cluster.nodes
    lost = maintenance.forgettable(
        maintenance.find_nodes(nodes.all, node), cluster.ledger.served.values(), nodes.silent
    )
    nodes.all = maintenance.with_forgotten(nodes.all, {node.id for node in lost})
    cluster.drains.remove({lost[0].host} - {node.host for node in nodes.all if not node.forgotten})
    await _publish_nodes(cluster, f"{lost[0].host} is forgotten.")


async def _publish_nodes(cluster: Cluster, change: str) -> None:
    log.info("%s", change)
    cluster.nodes.set_drains(cluster.drains.reasons)
    cluster.note_resources()
    await asyncio.gather(cluster.drains.settle(), cluster.state_file.settle())
