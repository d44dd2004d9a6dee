"""Asks every node for its facts, for `gpumuster doctor`."""

import asyncio

from gpumuster_core import text
from gpumuster_core.diagnostics.checkup import Checkup, NodeFacts
from gpumuster_core.errors import Error
from gpumuster_core.models import describe_drain, describe_faulty_gpus
from gpumuster_service.resources.nodes import Machine, Nodes


async def examine(nodes: Nodes, timeout: float) -> Checkup:
    wakings = nodes.wake(nodes.resting)
    if wakings:
        await asyncio.wait(wakings, timeout=timeout)
    machines = [machine for machine in nodes.living.values() if machine.id not in nodes.resting]
    peers, trouble = [machine.report.endpoint for machine in machines], list(nodes.trouble.values())
    trouble += [f"The node server on {nodes.all[node].host} has not started yet." for node in sorted(nodes.resting)]

    async def facts_of(machine: Machine) -> NodeFacts | None:
        try:
            async with asyncio.timeout(timeout + len(peers) / 10):  # It dials each of them.
                facts: NodeFacts = await machine.actor.call("examine", peers)
                return facts
        except (Error, TimeoutError) as error:
            trouble.append(f"{machine.report.host} did not answer: {error!r}")
            return None

    found = await asyncio.gather(*map(facts_of, machines))
    lost = tuple(node.host for node in nodes.all if not (node.alive or node.forgotten or node.id in nodes.left_idle))
    drained = tuple(text.sentence(describe_drain(node)) for node in nodes.all if node.alive and node.drained)
    return Checkup(tuple(filter(None, found)), tuple(trouble), lost, drained, tuple(describe_faulty_gpus(nodes.all)))
