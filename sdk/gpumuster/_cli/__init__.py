"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from gpumuster._cli import cluster, debugging, groups, running, servers, team, tensors
from gpumuster._cli.terminal import exit_code, printable
from gpumuster_core.errors import Error

app = typer.Typer(
    help="Find every GPU in a cluster, take some as a torch process group, and use them like one machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    servers.serve,
    servers.join,
    servers.head,
    cluster.topology,
    tensors.collective,
    debugging.debug,
    cluster.doctor,
    cluster.bench,
    servers.demo,
    team.history,
    team.whoami,
    team.drain,
    team.resume,
    team.forget,
):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(running.run)
app.add_typer(groups.app, name="group")
app.add_typer(tensors.app, name="tensor")
app.add_typer(team.app, name="user")


def _show_version(asked: bool) -> None:
    if asked:
        import gpumuster

        print(gpumuster.__version__)  # type: ignore[attr-defined]
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="gpumuster")
    except Error as error:
        print(f"gpumuster: {printable(str(error))}", file=sys.stderr)
        sys.exit(exit_code(error))
