"""The command line."""

import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from gpumuster_core.errors import Error
from gpumuster_core.network import is_loopback

if TYPE_CHECKING:
    from gpumuster._server import Server

app = typer.Typer(
    help="Find every GPU in a cluster, take some as a torch process group, and use them like one machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Simulate = Annotated[str | None, typer.Option(metavar="NODESxGPUS", help="Simulate nodes and GPUs, such as 2x4.")]


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Loopback by default.")] = None,
    port: Annotated[int | None, typer.Option(help="7411 by default. 0 takes a free one.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="Use this Ray cluster instead of starting one.")] = None,
    simulate: Simulate = None,
    state_dir: Annotated[Path | None, typer.Option(help="Where the token and the state are kept.")] = None,
    keep_warm: Annotated[float | None, typer.Option(help="Seconds for which an idle GPU keeps a rank ready.")] = None,
    start_timeout: Annotated[float | None, typer.Option(help="Seconds that a node or group may take to start.")] = None,
    grace: Annotated[float | None, typer.Option(help="Seconds that an interrupted rank gets to come free.")] = None,
    tensor_memory: Annotated[
        str | None, typer.Option(help="The most that tensors may take here, such as 64GiB.")
    ] = None,
    allowed_hosts: Annotated[str | None, typer.Option(help="More names of this server, with commas between.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's key, if it is in another file.")] = None,
) -> None:
    """Start a cluster on this machine and serve it. Each option is also a GPUMUSTER_* variable."""
    settings = dict(locals())
    server = _start(settings)
    try:
        url, token = server.started.url, server.started.token
        print(f"{server.started.topology}\n")
        print(f"Serving at {url}. The token is in {server.started.token_file}.")
        print("On this machine, gm.connect() finds both.")
        if server.started.joinable and not is_loopback(urlsplit(url).hostname):
            # Anything but a terminal is likely to be a log file.
            secret = (
                shlex.quote(token) if sys.stdout.isatty() else f"$(cat {shlex.quote(server.started.token_file or '')})"
            )
            print(f"To add a machine, run there:\n\n  GPUMUSTER_TOKEN={secret} gpumuster join {url}\n")
        sys.stdout.flush()
        raise typer.Exit(server.wait())
    finally:
        server.stop()


@app.command()
def join(
    url: Annotated[str, typer.Argument(envvar="GPUMUSTER_URL", help='What "gpumuster serve" printed.')],
    host: Annotated[
        str | None, typer.Option(help="This machine's address. By default, the one facing the URL.")
    ] = None,
    simulate: Simulate = None,
) -> None:
    """Add this machine's GPUs to a cluster, until this command is stopped. The token comes from GPUMUSTER_TOKEN."""
    server = _start({"host": host, "simulate": simulate}, url)
    try:
        print(f"Joined {server.started.url}. This machine leaves when this command is stopped.", flush=True)
        raise typer.Exit(server.wait())
    finally:
        server.stop()


@app.command()
def demo() -> None:
    """Show the main job on a simulated cluster of 2 nodes with 4 GPUs each."""
    from rich.console import Console

    from gpumuster._demo import demo

    demo(Console())


def _start(settings: dict[str, Any], join: str | None = None) -> "Server":
    from gpumuster._server import Server
    from gpumuster_core.orders import Orders

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    given = {name: value for name, value in settings.items() if value is not None}
    return Server(Orders(given, join=join), lambda doing: print(f"{doing}...", file=sys.stderr, flush=True))


def main() -> None:
    try:
        app(prog_name="gpumuster")
    except Error as error:
        sys.exit(f"gpumuster: {error}")
