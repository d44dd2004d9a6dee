"""The commands that look at a whole cluster: topology, doctor and bench."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.terminal import Json, Url, show
from gpumuster_core import text
from gpumuster_core.models import Node, Topology

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def topology(
    watch: Annotated[bool, typer.Option("--watch", help="Show it again whenever it changes.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Show every node and GPU, and who holds each."""
    with gm.connect(url) as cluster:
        for current in topologies(cluster._client.events()) if watch else [cluster.topology()]:
            if watch and sys.stdout.isatty() and not as_json:
                print(_CLEAR_SCREEN, end="")
            show(current, as_json, current._rows(), *current._notes())


def topologies(events: Iterable[tuple[str, Any]]) -> Iterator[Topology]:
    """Apply the service's events, and yield the topology each time that one has changed it."""
    from gpumuster_core import codec

    nodes: dict[int, Node] = {}
    previous = None
    for name, data in events:
        if name == "nodes":
            nodes |= {node.id: node for node in codec.decode(list[Node], data)}
        elif name == "readings":
            readings = {gpu: {"utilization": busy, "memory_used": used} for gpu, busy, used in data}
            nodes = {number: _with_readings(node, readings) for number, node in nodes.items()}
        else:
            continue
        current = Topology(tuple(nodes[number] for number in sorted(nodes)))
        if current != previous:
            yield current
        previous = current


def _with_readings(node: Node, readings: dict[int, dict[str, Any]]) -> Node:
    return replace(node, gpus=tuple(replace(gpu, **readings.get(gpu.id, {})) for gpu in node.gpus))


def doctor(
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Also take the free GPUs, and try CUDA and NCCL on them.")
    ] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Check what usually breaks clusters, on and between all nodes. Exits with 1 if there is a problem."""
    with gm.connect(url) as cluster:
        findings = cluster.doctor()
        report: object = findings
        if gpus:
            from gpumuster._gpu_doctor import check_gpus

            on_gpus = check_gpus(cluster)
            findings = [*findings, *on_gpus.findings]
            report = {**vars(on_gpus), "findings": findings, "nodes": cluster._checkup().nodes}
    rows = [(finding.check, finding.level, f"{finding.detail} {finding.remedy}") for finding in findings]
    show(report, as_json, [("Check", "State", "Finding"), *rows])
    raise typer.Exit(any(finding.level == "problem" for finding in findings))


def bench(
    gpus: Annotated[str, typer.Option(help="A count, ids such as 1,2,6, or all.")] = "all",
    largest: Annotated[int, typer.Option(min=1, help="The largest message, in MiB.")] = 64,
    wait: Annotated[float, typer.Option(help="Seconds to wait if the GPUs are taken.")] = 0,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Measure all-reduce and all-gather by size, and gathers between each pair of nodes."""
    from gpumuster._cli.terms import parse_gpus
    from gpumuster_workers.rank import speed

    with gm.connect(url) as cluster, cluster.group(parse_gpus(gpus), wait=wait, strategy="spread") as group:
        collectives = group.run(speed.collectives, largest << 20)[0]
        links = [link for found in group.run(speed.links, largest << 20) for link in found]
        about = f"{group.world_size} ranks, {'simulated GPUs, ' * group.info().simulated}backend {group.info().backend}"
    by_size = [
        (c.collective, text.size(c.bytes), f"{c.seconds * 1e6:,.0f}", f"{c.algorithm_gbps:.3f}", f"{c.bus_gbps:.3f}")
        for c in collectives
    ]
    by_pair = [(link.reader, link.holder, f"{link.gbps:.3f}", "slow" * link.slow) for link in speed.mark_slow(links)]
    show(
        {"about": about, "collectives": collectives, "links": speed.mark_slow(links)},
        as_json,
        f"{about}\n",
        [("Collective", "Size", "Time (µs)", "Algorithm (GB/s)", "Bus (GB/s)"), *by_size],
        "",
        [("Reader", "Rows on", "Gather (GB/s)", ""), *by_pair],
    )
