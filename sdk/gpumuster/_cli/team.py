"""The commands for sharing a cluster: users, the maintenance of nodes, and the history."""

import sys
import time
from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.terminal import Json, Url, show
from gpumuster_core import text
from gpumuster_core.team import HistoryEntry, User

app = typer.Typer(help="Add users, each with a token and a quota. For the administrator.", no_args_is_help=True)

UserName = Annotated[str, typer.Argument(metavar="NAME")]
NodeName = Annotated[str, typer.Argument(metavar="NODE", help="The node's number or host name.")]
MaxGpus = Annotated[float | None, typer.Option(help="The most GPUs that they may hold at once, or inf.")]
MaxPriority = Annotated[int | None, typer.Option(help="The highest priority that they may ask for. At first 0.")]


@app.command()
def add(
    name: UserName, max_gpus: MaxGpus = None, max_priority: MaxPriority = None, as_json: Json = False, url: Url = None
) -> None:
    """Add a user, and print their token. It cannot be read again."""
    with gm.connect(url) as cluster:
        _show_token(name, cluster.add_user(name, **_limits(max_gpus, max_priority)), as_json)


@app.command("list")
def list_users(as_json: Json = False, url: Url = None) -> None:
    """List the users, with their quotas and what they hold."""
    with gm.connect(url) as cluster:
        users = cluster.users()
    show(users, as_json, _user_rows(users) if users else 'There are no users. Add one with "gpumuster user add".')


@app.command()
def update(
    name: UserName, max_gpus: MaxGpus = None, max_priority: MaxPriority = None, as_json: Json = False, url: Url = None
) -> None:
    """Change a user's limits. Groups that hold GPUs keep them."""
    with gm.connect(url) as cluster:
        user = cluster.update_user(name, **_limits(max_gpus, max_priority))
    show(user, as_json, _user_rows([user]))


@app.command()
def replace_token(name: UserName, as_json: Json = False, url: Url = None) -> None:
    """End a user's token, and print a new one. Their jobs and detached groups stay."""
    with gm.connect(url) as cluster:
        _show_token(name, cluster.replace_token(name), as_json)


@app.command()
def remove(name: UserName, url: Url = None) -> None:
    """End a user's token, and release their groups."""
    with gm.connect(url) as cluster:
        cluster.remove_user(name)


def whoami(as_json: Json = False, url: Url = None) -> None:
    """Show whose token you have, with its quota and what it holds."""
    with gm.connect(url) as cluster:
        user = cluster.whoami()
    show(user, as_json, _user_rows([user]))


def drain(
    node: NodeName,
    reason: Annotated[str | None, typer.Option(help="Shown with the node, and to those who wait for it.")] = None,
    url: Url = None,
) -> None:
    """Give a node no new groups, and name those that are still on it."""
    with gm.connect(url) as cluster:
        cluster.drain(node, reason)
        nodes = cluster.topology().nodes
        host = next((known.host for known in nodes if str(known.id) == node), node)
        infos = [group._shared.info for group in cluster.groups()]
    staying = [f"{info.name} ({info.owner})" for info in infos if any(rank.host == host for rank in info.ranks)]
    rest = f"These groups are still on it: {text.some(staying)}." if staying else "No group is on it."
    show(None, False, f"{host} is drained. {rest}")


def resume(node: NodeName, url: Url = None) -> None:
    """Put a drained node back in service."""
    with gm.connect(url) as cluster:
        cluster.resume(node)


def forget(node: NodeName, url: Url = None) -> None:
    """Stop showing a lost node. No number changes."""
    with gm.connect(url) as cluster:
        cluster.forget(node)


def history(
    group: Annotated[
        str | None, typer.Argument(help="Only this group, by name or id, with whole reasons and the end of its logs.")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    kind: Annotated[str | None, typer.Option(metavar="group|run", help="Only groups, or only runs.")] = None,
    limit: Annotated[int, typer.Option(help="The most entries, up to 1000.")] = 20,
    logs: Annotated[bool, typer.Option("--logs", help="Show whole reasons and the end of the logs.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Show groups and runs that have ended, newest first."""
    filters: dict[str, Any] = {"kind": kind, "owner": owner, "group": group}
    with gm.connect(url) as cluster:
        entries = cluster.history(limit, **filters)
        is_there = any(group in (found.name, found.id) for found in cluster.groups())
    heading = "Ended", "Group", "Run", "Owner", "GPUs", "Time", "GPU-hours", "Outcome", "Reason"
    table = [heading, *map(_history_row, entries)] if entries else "The history has no such entry."
    notes = [_in_full(entry) for entry in entries if not _is_repeat(entry, entries)] if group or logs else []
    if is_there:
        notes.append(f"Group {group} has not ended yet.")
    show(entries, as_json, table, *notes)


def _limits(max_gpus: float | None, max_priority: int | None) -> dict[str, Any]:
    given = {"max_gpus": max_gpus, "max_priority": max_priority}
    return {name: value for name, value in given.items() if value is not None}


def _show_token(name: str, token: str, as_json: bool) -> None:
    """The token alone goes to standard output, so that it can be captured."""
    show({"token": token}, as_json, token)
    if not as_json:
        print(f"Give this to {name}, for GPUMUSTER_TOKEN. It cannot be shown again.", file=sys.stderr)


def _user_rows(users: list[User]) -> list[tuple[object, ...]]:
    def limit(value: float | None) -> str:
        return "no limit" if value is None else f"{value:g}"

    rows = [(user.name, f"{user.gpus:g}", limit(user.max_gpus), limit(user.max_priority)) for user in users]
    return [("Name", "GPUs held", "Quota", "Highest priority"), *rows]


def _history_row(entry: HistoryEntry) -> tuple[object, ...]:
    took = "" if entry.started is None else text.duration(entry.ended - entry.started)
    reason = "" if entry.outcome == "succeeded" else entry.reason.partition("\n")[0]
    run = entry.name.partition("\n")[0][:40] if entry.kind == "run" else ""
    numbers = f"{entry.gpus:g}", took, f"{entry.gpu_hours:.3f}"
    return _when(entry), entry.group, run, entry.owner, *numbers, entry.outcome, reason


def _is_repeat(entry: HistoryEntry, entries: list[HistoryEntry]) -> bool:
    """Whether it is a run whose reason and logs are in its group's entry too, as a job's are."""
    groups = (other for other in entries if other.kind == "group" and other.id == entry.group_id)
    return entry.kind == "run" and any(group.logs == entry.logs and entry.reason in group.reason for group in groups)


def _in_full(entry: HistoryEntry) -> str:
    what = f"Group {entry.group}" if entry.kind == "group" else f"Run {entry.name} of group {entry.group}"
    return "\n".join(filter(None, [f"\n{what}, {_when(entry)}: {entry.outcome}", entry.reason, entry.logs.rstrip()]))


def _when(entry: HistoryEntry) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.ended))
