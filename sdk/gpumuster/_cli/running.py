"""The command `run`, which makes a group for a single command."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.groups import JsonPrinter, remark_on
from gpumuster._cli.terminal import Url, show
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
    terms = terms_of(locals())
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
            started._printer = JsonPrinter()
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
        show(info, as_json, f"Group {group} is {info.state}. {remark_on(info)}".rstrip())
    if not as_json:
        print(f"Follow it: gpumuster group logs -f {group}\nAfterwards: gpumuster history {group}")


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
