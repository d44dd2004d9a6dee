"""The commands that start something: serve, head, join and demo."""

import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn
from urllib.parse import urlsplit

import typer

from gpumuster._cli.terminal import show
from gpumuster_core.system.network import is_loopback

if TYPE_CHECKING:
    from gpumuster._server import Server
    from gpumuster_core.config.launch_spec import Started

Simulate = Annotated[str | None, typer.Option(metavar="NODESxGPUS", help="Simulate nodes and GPUs, such as 2x4.")]
TokenFile = Annotated[Path | None, typer.Option(help="Read the token from this file.")]
TensorMemory = Annotated[str | None, typer.Option(help="The most that tensors may take on this node, such as 64GiB.")]
NodePorts = Annotated[
    str | None, typer.Option(metavar="LOW-HIGH", help="The ports for this node's Ray, rows and calls.")
]
Dashboard = Annotated[bool | None, typer.Option(help="Start Ray's dashboard, as is the default.")]
DashboardPort = Annotated[int | None, typer.Option(help="By default the first free one from 8265.")]
StartTimeout = Annotated[float | None, typer.Option(help="Seconds that a node or group may take to start.")]


def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Loopback by default.")] = None,
    port: Annotated[int | None, typer.Option(help="7411 by default. 0 takes a free one.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="Use this Ray cluster instead of starting one.")] = None,
    head: Annotated[str | None, typer.Option(metavar="HOST:PORT", help='Use this machine\'s "gpumuster head".')] = None,
    simulate: Simulate = None,
    state_dir: Annotated[Path | None, typer.Option(help="Where the token and the state are kept.")] = None,
    token_file: TokenFile = None,
    connection_file: Annotated[Path | None, typer.Option(help="Write the URL and the token here, for clients.")] = None,
    keep_warm: Annotated[float | None, typer.Option(help="Seconds for which an idle GPU keeps a rank ready.")] = None,
    start_timeout: StartTimeout = None,
    grace: Annotated[float | None, typer.Option(help="Seconds that an interrupted rank gets to come free.")] = None,
    preempt_grace: Annotated[
        float | None, typer.Option(help="Seconds that a preempted group gets to save its work.")
    ] = None,
    autoscale: Annotated[
        bool | None, typer.Option(help="With --ray-address, ask its autoscaler for the nodes that requests wait for.")
    ] = None,
    silence_timeout: Annotated[
        float | None, typer.Option(help="Seconds after which a stopped process makes its callers fail.")
    ] = None,
    spool_limit: Annotated[
        str | None, typer.Option(help="The most that queued runs and unfetched results may take, such as 64GiB.")
    ] = None,
    tensor_memory: TensorMemory = None,
    allowed_hosts: Annotated[str | None, typer.Option(help="More names of this server, with commas between.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's key, if it is in another file.")] = None,
    dashboard: Dashboard = None,
    dashboard_port: DashboardPort = None,
    ray_port: Annotated[int | None, typer.Option(help="The port of Ray's head. By default a free one.")] = None,
    node_ports: NodePorts = None,
    log_format: Annotated[str | None, typer.Option(metavar="text|json", help="How the server logs.")] = None,
) -> None:
    """Start a cluster on this machine and serve it. Each option is also a GPUMUSTER_* variable."""
    server = _start(dict(locals()))
    try:
        _announce(server.started)
        raise typer.Exit(server.wait())
    finally:
        server.stop()


def head(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Loopback by default.")] = None,
    ray_port: Annotated[int, typer.Option(envvar="GPUMUSTER_RAY_PORT", help="The port to listen on.")] = 6379,
    simulate: Simulate = None,
    token_file: TokenFile = None,
    start_timeout: StartTimeout = None,
    tensor_memory: TensorMemory = None,
    dashboard: Dashboard = None,
    dashboard_port: DashboardPort = None,
    node_ports: NodePorts = None,
) -> None:
    """Start only Ray's head, so that "gpumuster serve --head" can be restarted without losing the groups."""
    server = _start(dict(locals()), only_head=True)
    try:
        print(f"Ray's head is up. Now run here: gpumuster serve --head {server.started.url}", flush=True)
        raise typer.Exit(server.wait())
    finally:
        server.stop()


def join(
    url: Annotated[str, typer.Argument(envvar="GPUMUSTER_URL", help="The server's URL, or its connection file.")],
    host: Annotated[
        str | None, typer.Option(help="This machine's address. By default, the one facing the URL.")
    ] = None,
    wait: Annotated[float, typer.Option(envvar="GPUMUSTER_WAIT", help="Seconds to wait for the server, or inf.")] = 0,
    simulate: Simulate = None,
    token_file: TokenFile = None,
    start_timeout: StartTimeout = None,
    tensor_memory: TensorMemory = None,
    node_ports: NodePorts = None,
) -> None:
    """Add this machine's GPUs to a cluster, until this command is stopped. The token comes from GPUMUSTER_TOKEN."""
    settings = dict(locals())
    server = _start(settings, settings.pop("url"), min(settings.pop("wait"), 10**9))
    try:
        print(f"Joined {server.started.url}. This machine leaves when this command is stopped.", flush=True)
        raise typer.Exit(server.wait())
    finally:
        server.stop()


def demo() -> None:
    """Show the main job on a simulated cluster of 2 nodes with 4 GPUs each."""
    from rich.console import Console

    from gpumuster._cli.demo import demo

    demo(Console())


def _start(settings: dict[str, Any], join: str | None = None, wait: float = 0, *, only_head: bool = False) -> "Server":
    from gpumuster._server import Server
    from gpumuster_core.config.launch_spec import LaunchSpec

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    given = {name: value for name, value in settings.items() if value is not None}
    return Server(
        LaunchSpec(given, False, join, wait, only_head), lambda doing: print(f"{doing}...", file=sys.stderr, flush=True)
    )


def _stop(*_: object) -> NoReturn:
    """SIGTERM often comes twice, from a launcher and from a script, and the second must not cut the clean-up short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(0)


def _announce(started: "Started") -> None:
    from gpumuster_core.config.state_dir import StateDir
    from gpumuster_core.wire.rest import page_link

    assert started.about
    folder = Path(started.token_file or "").parent
    usual = folder == StateDir.for_port(urlsplit(started.url).port or 0).path
    condition = "" if usual else f" if GPUMUSTER_STATE_DIR is {folder.absolute()}"
    private = sys.stdout.isatty()  # Anything else is likely to be a log file, and gets no token.
    lines = [f"{started.topology}\n", f"Web page: {page_link(started.url, started.token) if private else started.url}"]
    if started.about.dashboard_url:
        lines.append(f"Ray dashboard: {started.about.dashboard_url}")
    if started.about.ray_address and not is_loopback(urlsplit(started.url).hostname):
        secret = shlex.quote(started.token) if private else f"$(cat {shlex.quote(started.token_file or '')})"
        lines.append(f"To add a machine, run there:\n\n  GPUMUSTER_TOKEN={secret} gpumuster join {started.url}\n")
    lines += [
        f"Serving at {started.url}. The token is in {started.token_file}.",
        f"On this machine, gm.connect() finds both{condition}.",
    ]
    show(None, False, "\n".join(lines))
