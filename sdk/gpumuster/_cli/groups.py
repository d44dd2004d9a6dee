"""The commands for groups, and `run`, which makes one for a single command."""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.terminal import GroupName, Json, Url, integers, printable, show
from gpumuster._output import LogPosition, Printer
from gpumuster_core import limits, text
from gpumuster_core.models import GroupInfo, LogLine, rank_rows
from gpumuster_core.system.console import Console

app = typer.Typer(help="Take GPUs as a group, look at it, and release it.", no_args_is_help=True)

Gpus = Annotated[str | None, typer.Option(help='A count, ids such as 1,2,6 or 0-3, or all. For one id, write "3,".')]
GpusPerRank = Annotated[float | None, typer.Option(help="2 or more, or a fraction such as 0.25.")]
Ranks = Annotated[int | None, typer.Option(help="The number of ranks. Alone, it makes a group without GPUs.")]
RanksPerNode = Annotated[int | None, typer.Option(help="The most ranks on one node.")]
CpusPerRank = Annotated[int | None, typer.Option(help="CPUs to book for each rank.")]
Model = Annotated[str | None, typer.Option(help="Only GPUs with this in the name of their model.")]
MinMemory = Annotated[str | None, typer.Option(help="Only GPUs with this much memory, such as 40GiB.")]
Strategy = Annotated[str | None, typer.Option(metavar="pack|spread", help="Use the fewest nodes, or the most.")]
Wait = Annotated[float | None, typer.Option(help="Seconds to spend in the queue if the GPUs are taken.")]
Name = Annotated[str | None, typer.Option(help="What others can find the group by.")]
MemoryPerRank = Annotated[str | None, typer.Option(help="With --ranks, share GPUs: so much for each, such as 4GiB.")]
Priority = Annotated[int | None, typer.Option(help="A higher one goes first, and may preempt. 0 by default.")]
Preemptible = Annotated[bool | None, typer.Option("--preemptible", help="Let a higher priority take the GPUs.")]


class _JsonPrinter(Printer):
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
    terms = _terms(locals()) | ({"detach": True} if ttl is None else {"ttl": ttl})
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
    with gm.connect(url) as cluster, closing(_JsonPrinter() if as_json else _LogPrinter()) as printer:
        path, position = f"/v1/groups/{cluster.find(group).id}/logs", LogPosition()
        while True:
            query = {"wait": limits.CLIENT_POLL_SECONDS, "after": position.after, "live": position.live}
            try:
                lines = cluster._client.get(list[LogLine], path, **(query if follow else {}))
            except gm.NotFoundError:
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


def run(
    command: Annotated[list[str], typer.Argument(help="What each rank runs, such as: -- python train.py")],
    gpus: Gpus = None,
    group: Annotated[str | None, typer.Option(help="Use this group, and leave it there afterwards.")] = None,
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
    timeout: Annotated[float | None, typer.Option(help="Stop it after this many seconds.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable. May be repeated.")
    ] = None,
    working_dir: Annotated[
        Path | None, typer.Option(help="Start in this folder, copied to nodes that lack it.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Queue it and return. Its GPUs are freed when it ends.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line, and then the outcome, as JSON.")] = False,
    url: Url = None,
) -> None:
    """Run a torchrun script on GPUs of the cluster. Exits with the code of the first rank that failed."""
    terms = _terms(locals())
    if group and terms:
        raise gm.InvalidError(f"--group has its GPUs already, so leave out --{min(terms).replace('_', '-')}.")
    variables = _variables(env or [])
    if detach:
        options = {"timeout": timeout, "env": variables, "working_dir": working_dir}
        with gm.connect(url) as cluster:
            _run_detached(cluster, command, group, terms, options, as_json)
        return
    _exit_on_signals()
    with gm.connect(url) as cluster:
        chosen = cluster.find(group) if group else cluster.group(**terms)
        started = chosen.options(timeout=timeout, env=variables, working_dir=working_dir).launch(command, wait=False)
        if as_json:
            started._printer = _JsonPrinter()
        try:
            started.result()
        finally:
            if not started.done():
                started.cancel()
            info = started.info()
            show(replace(info, lines=()), as_json)
    if info.error:
        print(f"gpumuster: {info.error['detail']}", file=sys.stderr)
        code = info.error["exit_code"]
        raise typer.Exit(code if code > 0 else 128 - code)


def _run_detached(
    cluster: "gm.Cluster",
    command: list[str],
    group: str | None,
    terms: dict[str, Any],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    if group:
        run = cluster.find(group).options(**options).launch(command, wait=False)
        show(run.info(), as_json, f"Run {run.id} is on group {group}, which stays when it has ended.")
    else:
        info = cluster.launch(command, **options, **terms)._shared.info
        group = info.name
        show(info, as_json, f"Group {group} is {info.state}. {_remark(info)}".rstrip())
    if not as_json:
        print(f"Follow it: gpumuster group logs -f {group}\nAfterwards: gpumuster history {group}")


def parse_gpus(given: str) -> Any:
    if given == "all":
        return given
    return int(given) if given.removeprefix("-").isdecimal() else integers(given, "--gpus")


def _variables(pairs: list[str]) -> dict[str, str]:
    variables = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise gm.InvalidError(f"--env takes NAME=VALUE, and not {pair!r}.")
        variables[name] = value
    return variables


def _exit_on_signals() -> None:
    """Turn SIGTERM and SIGHUP into an orderly exit, which cancels the run and releases its GPUs."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(number, lambda got, _: sys.exit(128 + got))


def _terms(options: dict[str, Any]) -> dict[str, Any]:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    known = "gpus name gpus_per_rank ranks ranks_per_node cpus_per_rank model min_memory strategy memory_per_rank wait"
    known += " priority preemptible idle_timeout"
    terms = {name: options[name] for name in known.split() if options.get(name) is not None}
    if "gpus" in terms:
        terms["gpus"] = parse_gpus(terms["gpus"])
    for name in terms.keys() & {"min_memory", "memory_per_rank"}:
        try:
            terms[name] = int(TypeAdapter(ByteSize).validate_python(terms[name]))
        except ValidationError:
            option = name.replace("_", "-")
            raise gm.InvalidError(f"--{option} takes a size such as 40GiB, not {terms[name]!r}.") from None
    return terms


def _row(info: GroupInfo) -> tuple[object, ...]:
    gpus, age = _gpus(info) if info.ranks else "", text.duration(time.time() - info.created)
    priority = f"{info.priority}{', preemptible' * info.preemptible}"
    use, remark = (words.partition("\n")[0] for words in (_use(info)[:50], _remark(info)))
    return info.name, info.state, info.world_size, gpus, info.owner, priority, age, use, remark


def _use(info: GroupInfo) -> str:
    if info.running:
        return f"running {info.running}"
    return f"used {text.duration(time.time() - info.last_used)} ago" if info.state in ("ready", "failed") else ""


def _gpus(info: GroupInfo) -> str:
    return text.some(info.gpus) + (" (simulated)" if info.simulated else "")


def _remark(info: GroupInfo) -> str:
    if info.error:
        return str(info.error["detail"])
    if info.place:
        return f"Number {info.place} in the queue. {info.waiting_for}"
    return info.preempted or ""


def _show_group(info: GroupInfo, as_json: bool) -> None:
    summary = f"Group {info.name} is {info.state}. GPUs: {_gpus(info)}. {_remark(info)}".strip()
    facts = [
        f"made by {info.owner} {text.duration(time.time() - info.created)} ago for {info.asked_for}",
        _use(info),
        f"priority {info.priority}" * bool(info.priority),
        "preemptible" * info.preemptible,
        f"released after {info.idle_timeout:g} s without use" if info.idle_timeout else "",
    ]
    tables = [rank_rows(info.ranks)] if info.ranks else []
    show(info, as_json, summary, text.sentence("; ".join(filter(None, facts))), *tables)
