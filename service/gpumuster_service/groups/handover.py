"""How a service takes over from the last one, and what it leaves for the next."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from gpumuster_core.errors import Error, NotFoundError, UnavailableError
from gpumuster_service.groups import state
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.lifecycle import events
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.runs import Runs
from gpumuster_service.resources import releases

_SETTLE_SECONDS = 10  # After a crash, Ray takes a moment to free what a half-started group held.


async def take_over(cluster: Cluster, saved: state.State) -> None:
    """Find the nodes, adopt the saved groups, end all else of ours in Ray, and queue the saved requests again."""
    started = [group for group in saved.groups if group.ranks]
    other_releases = releases.other_releases(await cluster.driver.actor_names())
    if other_releases and started:
        raise releases.refusal(other_releases, (group.name for group in started))
    await cluster.state_file.open()
    await cluster.nodes.open()
    found = {group.id: await _find_ranks(cluster, group) for group in started}
    kept = {id: ranks for id, ranks in found.items() if ranks}
    await _clear_ray(cluster, list(kept.values()), keep_node_actors=True)
    sweeps = [asyncio.create_task(m.actor.call("close_groups_but", list(kept))) for m in cluster.nodes.living.values()]
    with suppress(TimeoutError):  # A node that has just died or been stopped is noticed later.
        await asyncio.wait_for(asyncio.gather(*sweeps, return_exceptions=True), cluster.settings.silence_timeout)
    spooled = await cluster.spool.open()
    await cluster.survey()

    for group in started:
        if group.id in kept:
            _adopt(cluster, group, kept[group.id], spooled)
    for name in spooled:
        cluster.spool.remove(name)
    unheard, cluster.unheard = cluster.unheard or [], None
    for event in unheard:
        cluster.hear(event)
    for ranks in kept.values():
        for machine in ranks.allocation.machines.values():
            if cluster.nodes.living.get(machine.id) is not machine:
                cluster.controller.dispatch(events.NodeLost(machine.id))
    for group in saved.groups:
        if group.ranks is None:
            _request_again(cluster, group)


async def hand_over(cluster: Cluster, *, keep_groups: bool) -> None:
    cluster.controller.dispatch(events.ServiceStopping())
    cluster.slots.keep_warm = 0
    ending = [
        group for group in cluster.groups.values() if not (keep_groups and group.life.state in ("ready", "failed"))
    ]
    await asyncio.gather(*(cluster.release(group, NotFoundError("The server has been stopped.")) for group in ending))
    kept = [group.ranks for group in cluster.groups.values() if group.ranks]
    for group in cluster.groups.values():
        group.runs.spool_lingering()
    await cluster.state_file.settle()
    await cluster.spool.settle_all(cluster.settings.grace)
    with suppress(TimeoutError):  # What is left in Ray is removed by the next service.
        await asyncio.wait_for(_clear_ray(cluster, kept, keep_node_actors=bool(kept)), cluster.settings.grace)


async def _find_ranks(cluster: Cluster, group: state.SavedGroup) -> Ranks | None:
    saved, ranks = group.ranks, None
    assert saved
    try:
        ranks = cluster.assemble(group.id, group.name, group.resources, saved.places, saved.access)
        for node in saved.access.nodes:
            if cluster.nodes[node.id].report.endpoint != node.endpoint:
                raise UnavailableError(f"Node {node.id} ({node.host}) has been lost.")
        await ranks.allocation.adopt(saved.slots, saved.cpus, cluster.driver)
        pairs = zip(saved.places, saved.actors, strict=True)
        ranks.actors = {place.rank: cluster.driver.find_actor(name) for place, name in pairs}
    except (Error, LookupError, ValueError) as error:  # The latter two, if the file contradicts itself.
        if ranks:
            ranks.allocation.give_back()
        _give_up(cluster, group, NotFoundError(f"Group {group.name!r} was lost while the service was down. {error}"))
        return None
    return ranks


def _adopt(cluster: Cluster, saved: state.SavedGroup, ranks: Ranks, spooled: dict[str, Any]) -> None:
    runs = Runs(saved.id, saved.name, cluster.spool)
    waiting = runs.restore(spooled, cluster.first_line)
    event = events.GroupAdopted(saved.id, saved.name, saved.resources, saved.ttl, tuple(ranks.places), waiting)
    cluster.controller.dispatch_with(event, partial(_register, cluster, saved, ranks, runs))


def _register(cluster: Cluster, saved: state.SavedGroup, ranks: Ranks, runs: Runs) -> None:
    group = cluster.add_group(saved.id, saved.key)
    group.ranks, group.runs = ranks, runs


def _request_again(cluster: Cluster, group: state.SavedGroup) -> None:
    wait = max(group.wait_until - cluster.controller.now(), _SETTLE_SECONDS)
    try:
        cluster.request(group.resources, group.name, round(wait), group.ttl, group.key, group.id)
    except Error as refusal:
        _give_up(cluster, group, refusal)


def _give_up(cluster: Cluster, group: state.SavedGroup, why: Error) -> None:
    cluster.remember_gone(group.id, why)
    cluster.state_file.remove_group(group.id)


async def _clear_ray(cluster: Cluster, kept: list[Ranks], *, keep_node_actors: bool) -> None:
    """Remove all of ours that none of these groups holds."""
    names = cluster.nodes.actor_names() if keep_node_actors else set()
    for saved in (ranks.saved() for ranks in kept):
        names.update(saved.actors, saved.cpus, *saved.slots)
    await cluster.driver.remove_all_but(names)
