"""How a service takes over from the last one, and what it leaves for the next."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpumuster_core.errors import Error, NotFoundError, UnavailableError
from gpumuster_service.groups import state
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group
from gpumuster_service.groups.lifecycle import events
from gpumuster_service.groups.lifecycle.phases import Phase
from gpumuster_service.groups.ranks import Ranks
from gpumuster_service.groups.runs import Runs
from gpumuster_service.resources import releases

_SETTLE_SECONDS = 10  # After a crash, Ray takes a moment to free what a half-started group held.


async def take_over(cluster: Cluster, saved: state.State, lost: Sequence[state.SavedGroup] = ()) -> None:
    """Find the nodes, adopt the saved groups, end all else of ours in Ray, and queue the saved requests again.

    The groups in `lost` were on another Ray cluster.
    """
    started = [group for group in saved.groups if group.ranks]
    other_releases = releases.other_releases(await cluster.driver.actor_names())
    if other_releases and started:
        raise releases.refusal(other_releases, (group.name for group in started))
    with suppress(UnavailableError):  # The history matters less than the groups.
        await cluster.endings.recall()
    for group in lost:
        why = NotFoundError(f"Group {group.name!r} was lost with the Ray cluster that it was on.")
        cluster.endings.record_lost(group, why, cluster.controller.now())
    await cluster.history.settle()
    cluster.note_users()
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
    waiting = [group for group in saved.groups if group.ranks is None]
    restored = {group.id: _restore_runs(cluster, group, spooled) for group in waiting}
    for name in spooled:
        cluster.spool.remove(name)
    unheard, cluster.unheard = cluster.unheard or [], None
    for event in unheard:
        cluster.hear(event)
    for ranks in kept.values():
        for machine in ranks.allocation.machines.values():
            if cluster.nodes.living.get(machine.id) is not machine:
                cluster.controller.dispatch(events.NodeLost(machine.id))
    # By priority, since each takes what is free at once.
    for group in sorted(waiting, key=lambda group: -group.terms.priority):
        _request_again(cluster, group, *restored[group.id])


async def hand_over(cluster: Cluster, *, keep_groups: bool) -> None:
    """Requests are withdrawn, since their clients are waiting for an answer. Jobs have none, and can be kept."""

    def is_kept(group: Group) -> bool:
        is_queued_job = group.life.tenure.terms.job is not None and group.life.phase is Phase.QUEUED
        return keep_groups and (is_queued_job or group.life.state in ("ready", "failed"))

    cluster.controller.dispatch(events.ServiceStopping(keep_groups))
    cluster.slots.keep_warm = 0
    ending = [group for group in cluster.groups.values() if not is_kept(group)]
    await asyncio.gather(*(cluster.release(group, NotFoundError("The server has been stopped.")) for group in ending))
    kept = [group.ranks for group in cluster.groups.values() if group.ranks and group.life.has_started]
    for group in cluster.groups.values():
        group.runs.spool_lingering()
    await asyncio.gather(cluster.state_file.settle(), cluster.history.settle())
    await cluster.spool.settle_all(cluster.settings.grace)
    with suppress(TimeoutError):  # What is left in Ray is removed by the next service.
        await asyncio.wait_for(_clear_ray(cluster, kept, keep_node_actors=bool(kept)), cluster.settings.grace)


async def _find_ranks(cluster: Cluster, group: state.SavedGroup) -> Ranks | None:
    saved, ranks = group.ranks, None
    assert saved
    try:
        ranks = cluster.assemble(group.id, group.name, group.terms.owner, group.resources, saved.places, saved.access)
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


def _restore_runs(
    cluster: Cluster, saved: state.SavedGroup, spooled: dict[str, Any]
) -> tuple[Runs, tuple[events.RunSpec, ...]]:
    runs = Runs(saved.id, saved.name, cluster.spool)
    return runs, runs.restore(spooled, cluster.first_line)


def _adopt(cluster: Cluster, saved: state.SavedGroup, ranks: Ranks, spooled: dict[str, Any]) -> None:
    runs, waiting = _restore_runs(cluster, saved, spooled)
    event = events.GroupAdopted(
        saved.id, saved.name, saved.resources, saved.ttl, tuple(ranks.places), waiting, saved.terms, saved.timeline
    )
    cluster.controller.dispatch_with(event, partial(_register, cluster, saved, ranks, runs))


def _register(cluster: Cluster, saved: state.SavedGroup, ranks: Ranks | None, runs: Runs) -> None:
    group = cluster.add_group(saved.id, saved.key)
    group.ranks, group.runs = ranks, runs


def _request_again(cluster: Cluster, saved: state.SavedGroup, runs: Runs, specs: tuple[events.RunSpec, ...]) -> None:
    wait = round(max(saved.wait_until - cluster.controller.now(), _SETTLE_SECONDS))
    timeline = saved.timeline and replace(saved.timeline, started=None)
    event = events.GroupRequested(saved.id, saved.name, saved.resources, wait, saved.ttl, specs, saved.terms, timeline)
    try:
        if saved.terms.job and not specs:
            raise NotFoundError(f"Group {saved.name!r} was lost with its command, which is not in the state folder.")
        cluster.controller.dispatch_with(event, partial(_register, cluster, saved, None, runs))
    except Error as refusal:
        runs.close()
        _give_up(cluster, saved, refusal)


def _give_up(cluster: Cluster, group: state.SavedGroup, why: Error) -> None:
    cluster.endings.record_lost(group, why, cluster.controller.now())
    cluster.state_file.remove_group(group.id)


async def _clear_ray(cluster: Cluster, kept: list[Ranks], *, keep_node_actors: bool) -> None:
    """Remove all of ours that none of these groups holds."""
    names = cluster.nodes.actor_names() if keep_node_actors else set()
    for saved in (ranks.saved() for ranks in kept):
        names.update(saved.actors, saved.cpus, *saved.slots)
    await cluster.driver.remove_all_but(names)
