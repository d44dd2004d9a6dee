"""The commands for groups."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

import gpumuster as gm
from gpumuster._cli.terminal import GroupName, Json, Url, integers, printable, show
from gpumuster._cli.terms import (
    CpusPerRank,
    Gpus,
    GpusPerRank,
    MemoryPerRank,
    MinMemory,
    Model,
    Name,
    Preemptible,
    Priority,
    Ranks,
    RanksPerNode,
    Strategy,
    Wait,
    terms_of,
)
from gpumuster._output import LogPosition, Printer
from gpumuster_core import limits, text
from gpumuster_core.models import GroupInfo, LogLine, rank_rows
from gpumuster_core.system.console import Console

app = typer.Typer(help="Take GPUs as a group, look at it, and release it.", no_args_is_help=True)


class JsonPrinter(Printer):
    """Programs read this, and would take each state of a bar for a line."""

    def show(self, lines: Sequence[LogLine]) -> None:
        for line in lines:
            if line.finished:
                show(line, True)


class _LogPrinter(Printer):
    """A log is one text, and may be somebody else's."""

    def __init__(self) -> None:
        self.console = Console(all_to_stdout=True)

    def show(self, lines: Sequence[LogLine]) -> None:
        super().show([replace(line, text=printable(line.text)) for line in lines])


@app.command()
def create(
    gpus: Gpus = None,
    name: Name = None,
    gpus_per_rank: GpusPerRank = None,
    ranks: Ranks = None,
    ranks_per_node: RanksPerNode = None,
    cpus_per_rank: CpusPerRank = None,
    model: Model = None,
    min_memory: MinMemory = None,
    strategy: Strategy = None,
    memory_per_rank: MemoryPerRank = None,
    wait: Wait = None,
    priority: Priority = None,
    preemptible: Preemptible = None,
    ttl: Annotated[
        float | None, typer.Option(help="Release it after so many seconds with no request to it. By default, never.")
    ] = None,
    idle_timeout: Annotated[
        float | None, typer.Option(help="Release it after so many seconds with no run, call, read or write.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say where it would go, or why not.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Take GPUs, and keep them after this command has ended."""
    terms = terms_of(locals()) | ({"detach": True} if ttl is None else {"ttl": ttl})
    with gm.connect(url) as cluster:
        if dry_run:
            proposal = cluster.dry_run(**terms)
            show(proposal, as_json, proposal.reason or rank_rows(proposal.ranks))
            raise typer.Exit(0 if proposal.fits else 4)
        group = cluster.group(**terms)
        cluster._leases.drop(group.id)
        _show_group(group.info(), as_json)


@app.command("list")
def list_groups(as_json: Json = False, url: Url = None) -> None:
    """List all groups, and the requests in the queue."""
    with gm.connect(url) as cluster:
        infos = [group._shared.info for group in cluster.groups()]
    heading = "Name", "State", "Ranks", "GPUs", "Owner", "Priority", "Age", "Use", ""
    show(infos, as_json, [heading, *map(_row, infos)] if infos else "There are no groups.")


@app.command("show")
def show_group(group: GroupName, as_json: Json = False, url: Url = None) -> None:
    """Show a group's state and ranks."""
    with gm.connect(url) as cluster:
        _show_group(cluster.find(group).info(), as_json)


@app.command()
def logs(
    group: GroupName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the group is released.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Show what the ranks have printed. As JSON, each line is one object."""
    with gm.connect(url) as cluster, closing(JsonPrinter() if as_json else _LogPrinter()) as printer:
        found = cluster.find(group)
        path, position = f"/v1/groups/{found.id}/logs", LogPosition()
        while True:
            query = {"wait": limits.CLIENT_POLL_SECONDS, "after": position.after, "live": position.live}
            try:
                lines = cluster._client.get(list[LogLine], path, **(query if follow else {}))
            except gm.NotFoundError as ended:
                if not str(ended).endswith("has been released."):
                    print(printable(str(ended)), file=sys.stderr)
                return
            printer.show(position.advance(lines))
            if not follow:
                return


@app.command()
def diagnose(group: GroupName, as_json: Json = False, url: Url = None) -> None:
    """Show every rank's stack, and who has not reached the collective that the others wait in."""
    with gm.connect(url) as cluster:
        diagnosis = cluster.find(group).diagnose()
    show(diagnosis, as_json, diagnosis.report)


@app.command()
def restart(
    group: GroupName,
    ranks: Annotated[str, typer.Option(help="Living ranks to replace too, such as 1,2.")] = "",
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Replace dead ranks on the same GPUs. Tensors in host memory are kept."""
    with gm.connect(url) as cluster:
        found = cluster.find(group)
        found.restart(integers(ranks, "--ranks"))
        _show_group(found.info(), as_json)


@app.command()
def release(group: GroupName, url: Url = None) -> None:
    """End a group's ranks and free its GPUs, or take its request out of the queue."""
    with gm.connect(url) as cluster:
        cluster.find(group).close()


def _row(info: GroupInfo) -> tuple[object, ...]:
    gpus, age = _gpus(info) if info.ranks else "", text.duration(time.time() - info.created)
    priority = f"{info.priority}{', preemptible' * info.preemptible}"
    use, remark = (words.partition("\n")[0] for words in (_use(info)[:50], remark_on(info)))
    return info.name, info.state, info.world_size, gpus, info.owner, priority, age, use, remark


def _use(info: GroupInfo) -> str:
    if info.running:
        return f"running {info.running}"
    return f"used {text.duration(time.time() - info.last_used)} ago" if info.state in ("ready", "failed") else ""


def _gpus(info: GroupInfo) -> str:
    return text.some(info.gpus) + (" (simulated)" if info.simulated else "")


def remark_on(info: GroupInfo) -> str:
    if info.error:
        return str(info.error["detail"])
    if info.place:
        return f"Number {info.place} in the queue. {info.waiting_for}"
    return info.preempted or ""


def _show_group(info: GroupInfo, as_json: bool) -> None:
    summary = f"Group {info.name} is {info.state}. GPUs: {_gpus(info)}. {remark_on(info)}".strip()
    facts = [
        f"made by {info.owner} {text.duration(time.time() - info.created)} ago for {info.asked_for}",
        _use(info),
        f"priority {info.priority}" * bool(info.priority),
        "preemptible" * info.preemptible,
        f"released after {info.idle_timeout:g} s without use" if info.idle_timeout else "",
    ]
    tables = [rank_rows(info.ranks)] if info.ranks else []
    show(info, as_json, summary, text.sentence("; ".join(filter(None, facts))), *tables)
