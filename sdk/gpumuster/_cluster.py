"""Connecting to a cluster or starting one, and asking it for GPUs."""

import atexit
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

from gpumuster._arguments import group_request
from gpumuster._group import Command, Group
from gpumuster._lease import Leases
from gpumuster._options import Options
from gpumuster._run import command_request
from gpumuster._server import Server
from gpumuster._team import Team
from gpumuster_core import compiled, text
from gpumuster_core.config import credentials
from gpumuster_core.config.launch_spec import LaunchSpec
from gpumuster_core.config.state_dir import find_server
from gpumuster_core.diagnostics.checkup import Checkup, ClientFacts, Finding, findings, unreachable
from gpumuster_core.errors import AuthError, Error, UnavailableError
from gpumuster_core.models import ClusterInfo, GroupInfo, Proposal, Topology
from gpumuster_core.system.versions import versions
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.rest import Client, normal_url, page_link

Gpus = int | Iterable[int] | Literal["all"] | None

_TTL_SECONDS = 60


class Choice(TypedDict, total=False):
    """The keyword arguments that say which GPUs or CPUs a group needs."""

    gpus_per_rank: float | None
    ranks: int | None
    ranks_per_node: int | None
    cpus_per_rank: int | None
    model: str | None
    min_memory: int
    strategy: Literal["pack", "spread"]
    memory_per_rank: int | None


class JobTerms(Choice, total=False):
    """Those of the keyword arguments of `Cluster.group` that `Cluster.launch` takes too."""

    name: str | None
    wait: float
    priority: int
    preemptible: bool


class Terms(JobTerms, total=False):
    """The keyword arguments of `Cluster.group`."""

    idle_timeout: float | None
    ttl: float
    detach: bool


class Cluster(Team):
    """A connection to a cluster, from `gm.connect()` or `gm.local()`. As a context manager, it closes on exit.

    Every method that asks the service raises `UnavailableError` if the service cannot be reached.

    Attributes:
        url: The service's address.
        token: The secret with which it signs in. The server's own gives full control of the cluster.

    Example:
        >>> with gm.connect() as connection:
        ...     len(connection.topology().gpus)
        8
    """

    def __init__(self, client: Client, server: Server | None = None) -> None:
        self.url = client.url
        self.token = client.token
        self._client = client
        self._server = server
        self._leases = Leases(client)
        self._owner = os.getpid()
        atexit.register(self.close)

    def topology(self) -> Topology:
        """Every node and GPU, as they are now.

        Example:
            >>> cluster.topology().gpus[5].node
            1
        """
        return self._client.get(Topology, "/v1/topology")

    @property
    def page_url(self) -> str:
        """A link to the web page that signs in. It holds the token, so do not share it."""
        return page_link(self.url, self.token)

    @property
    def dashboard_url(self) -> str | None:
        """The address of Ray's dashboard, or None if there is no dashboard."""
        return self._client.get(ClusterInfo, "/v1/cluster").dashboard_url

    def doctor(self) -> list[Finding]:
        """Check what usually breaks clusters, on and between all nodes. It takes no GPUs.

        Returns:
            What each check has found. A problem is returned as a finding, and is not raised.

        Example:
            >>> [finding.remedy for finding in cluster.doctor() if finding.level == "problem"]
            []
        """
        checkup = self._checkup()
        hidden = unreachable([node.endpoint for node in checkup.nodes])
        return findings(checkup, ClientFacts(versions("gpumuster"), hidden, compiled.describe(), sys.platform))

    def group(self, gpus: Gpus = None, **terms: Unpack[Terms]) -> Group:
        """Take GPUs as a torch process group, and wait until it is ready.

        Args:
            gpus: A count, a list of ids, or "all". Leave it out and give `ranks` for a group without GPUs.
            gpus_per_rank: 1 by default. Give 2 or more, or a fraction such as 0.25 for ranks that share a GPU.
            ranks: The number of ranks, if it does not follow from the GPUs.
            ranks_per_node: The most ranks on one node.
            cpus_per_rank: CPUs to reserve for each rank. torch uses that many threads.
            model: Only GPUs with this in the name of their model, such as "H100".
            min_memory: Only GPUs with at least this many bytes.
            strategy: "pack", the default, uses the fewest nodes, and "spread" the most.
            memory_per_rank: Bytes of a GPU for each of `ranks`, which then share GPUs. torch takes no more.
            name: The name by which others can find the group.
            wait: Seconds to spend in the queue if the GPUs are taken, or your quota is used up. 0 by default.
            priority: A higher one goes first in the queue, and may take the GPUs of preemptible groups. 0 by default.
            preemptible: Let a request with a higher priority take this group's GPUs, after a warning.
            idle_timeout: Release the group after so many seconds with no run, no call, and no row read or written.
            ttl: The group is released this many seconds after this process has vanished. 60 by default.
            detach: Keep the group until somebody releases it, even after this process has ended.

        Returns:
            The ready group. If the wait fails or is interrupted, the request is withdrawn.

        Raises:
            InvalidError: An argument is unknown or out of range, or the numbers contradict each other.
            NotFoundError: The cluster has no GPU with one of the ids.
            NameTakenError: Another group has this name.
            CapacityError: The request can never fit or is over your quota, or the GPUs did not come free within `wait`.
            ForbiddenError: The priority is above your highest.
            LimitError: The queue is full.
            CancelledError: Somebody released the group before it was ready.
            DeadlineError: The ranks did not start within the server's `start_timeout`.
            RankError: A rank failed while it started.

        Example:
            >>> with cluster.group(gpus=[6, 7], wait=60) as pair:
            ...     pair.run(lambda: gm.here().gpus)
            [[6], [7]]
        """
        group = self.request(gpus, **terms)
        try:
            return group.wait()
        except BaseException:
            with suppress(Error):
                group.close()
            raise

    def request(self, gpus: Gpus = None, **terms: Unpack[Terms]) -> Group:
        """Ask for a group as `group` does, but return without waiting for it.

        Args:
            gpus: A count, a list of ids, or "all".
            **terms: The keyword arguments of `group`.

        Returns:
            A group that may still be in the queue. `info()` shows its place there, and `wait()` waits for it.

        Raises:
            InvalidError: An argument is unknown or out of range, or the numbers contradict each other.
            NotFoundError: The cluster has no GPU with one of the ids.
            NameTakenError: Another group has this name.
            CapacityError: The request can never fit, or does not fit now and `wait` is 0.
            LimitError: The queue is full.

        Example:
            >>> with cluster.request(gpus=1, wait=600) as later:
            ...     later.wait().info().state
            'ready'
        """
        headers = {"Prefer": "wait=0", "Idempotency-Key": secrets.token_hex(16)}
        info = self._client.post(GroupInfo, "/v1/groups", group_request(gpus, {"ttl": _TTL_SECONDS, **terms}), headers)
        if info.ttl is not None:
            self._leases.keep(info.id, info.ttl)
        return Group(self._client, self._leases, info)

    def launch(
        self,
        command: Command,
        gpus: Gpus = None,
        *,
        env: Mapping[str, object] | None = None,
        working_dir: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        retries: int = 0,
        **terms: Unpack[JobTerms],
    ) -> Group:
        """Queue a command with a group of its own, and return at once. The group is released when the command ends.

        This process may end meanwhile. `history` has the outcome, and the end of what the command printed.

        Args:
            command: The program and its arguments, which each rank runs as under torchrun. No shell is used.
            gpus: A count, a list of ids, or "all".
            env: Environment variables for the command.
            working_dir: A folder in which it starts. Nodes that lack its files get a copy.
            timeout: Seconds after which it is stopped, counted from when its ranks are ready.
            retries: How often it is tried again, after a restart, when a rank dies.
            **terms: As for `group`, without `ttl`, `detach` and `idle_timeout`. By default it waits for any time.

        Returns:
            The group, which may still be in the queue. Closing it cancels the command.

        Raises:
            InvalidError: The command is not a list, or an argument is unknown or out of range.
            CapacityError: The request can never fit, or is over your quota.
            NameTakenError: Another group has this name.
            LimitError: The queue is full, or the files to be sent are too large.

        Example:
            >>> job = cluster.launch(["python", "train.py"], gpus=4, name="night")  # doctest: +SKIP
            >>> cluster.history(group=job.id, kind="group")[0].outcome  # doctest: +SKIP
            'succeeded'
        """
        run = command_request(command, Options(timeout, retries, env, working_dir))
        frame = Frame.of_json(run.json() | group_request(gpus, dict(terms)), run.buffers)
        info = self._client.post(GroupInfo, "/v1/jobs", frame, {"Idempotency-Key": secrets.token_hex(16)})
        return Group(self._client, self._leases, info)

    def dry_run(self, gpus: Gpus = None, **terms: Unpack[Terms]) -> Proposal:
        """Find out where `group` would put the ranks now, or why it could not. Nothing is taken.

        Args:
            gpus: A count, a list of ids, or "all".
            **terms: The keyword arguments of `group`.

        Raises:
            InvalidError: An argument is unknown or out of range, or the numbers contradict each other.
            NotFoundError: The cluster has no GPU with one of the ids.
            CapacityError: `gpus` is "all", and no living GPU passes the filters.

        Example:
            >>> cluster.dry_run(gpus=12).fits
            False
        """
        return self._client.post(Proposal, "/v1/dry-run", group_request(gpus, dict(terms)), harmless=True)

    def groups(self) -> list[Group]:
        """Everybody's groups, and the requests in the queue. Listing them does not renew their leases.

        Example:
            >>> [found.name for found in cluster.groups()]
            ['training']
        """
        return [Group(self._client, self._leases, info) for info in self._client.get(list[GroupInfo], "/v1/groups")]

    def find(self, name: str) -> Group:
        """Look up a group, whoever made it. Holding the result does not keep the group's lease alive.

        Anybody can ask it for its `info`. All else raises `ForbiddenError`, but for its owner and the administrator.

        Args:
            name: The group's name or id.

        Raises:
            InvalidError: No group could have such a name.
            NotFoundError: There is no such group. The id of one that never became ready raises the reason instead.

        Example:
            >>> cluster.find("training").world_size
            2
        """
        info = self._client.get(GroupInfo, f"/v1/groups/{text.check_name(name, 'group')}")
        return Group(self._client, self._leases, info)

    def close(self) -> None:
        """Release the groups that were made here and not detached. After `gm.local()`, end the cluster.

        It also runs when the interpreter exits. In a forked child it does nothing.
        """
        if os.getpid() != self._owner:
            return
        atexit.unregister(self.close)
        try:
            leased = self._leases.drop_all()
            if self._server is None:  # A private cluster's groups end with it.
                for group in leased:
                    with suppress(Error):
                        self._client.request("DELETE", f"/v1/groups/{group}", patient=False)
        finally:
            self._client.close()
            if self._server:
                self._server.stop()

    def _checkup(self) -> Checkup:
        return self._client.get(Checkup, "/v1/checkup")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cluster holds the token and stays in its process. Send handles to tensors or objects")

    def __repr__(self) -> str:
        return f"<Cluster at {self.url}>"


def connect(url: str | os.PathLike[str] | None = None, token: str | None = None) -> Cluster:
    """Connect to a running cluster.

    What is not given comes from the environment, or else from this user's server on this machine. On the ranks
    of a named user's group, the group's own token comes before any but `token`.

    Args:
        url: The service's URL, `host`, `host:port`, or the path of a connection file. By default GPUMUSTER_URL, or
            else GPUMUSTER_CONNECTION_FILE.
        token: By default the one in the connection file, GPUMUSTER_TOKEN, or the content of GPUMUSTER_TOKEN_FILE.

    Raises:
        UnavailableError: No server was found, or it does not answer.
        AuthError: The token is missing or wrong, or the server's certificate is not trusted.
        InvalidError: `url` is not the URL of a server.
        FileError: The connection file, the token file or the certificate file cannot be read.

    Example:
        >>> cluster = gm.connect("10.0.0.1", token="...")  # doctest: +SKIP
    """
    listed_in = os.environ.get("GPUMUSTER_CONNECTION_FILE")
    given = url or os.environ.get("GPUMUSTER_URL") or (Path(listed_in) if listed_in else None)
    given = given or os.environ.get(credentials.GROUP_URL_VARIABLE)
    token = token or os.environ.get(credentials.GROUP_TOKEN_VARIABLE)
    if given and credentials.is_connection_file(given):
        given, listed = credentials.read_connection(given)
        token = token or listed
    url = normal_url(str(given)) if given else None
    token = token or os.environ.get("GPUMUSTER_TOKEN")
    token_file = os.environ.get("GPUMUSTER_TOKEN_FILE")
    if not token and token_file:
        token = credentials.read_token(token_file)
    if not (url and token):
        local_url, local_token = find_server(url) or (None, None)
        url, token = url or local_url, token or local_token
    if not url:
        raise UnavailableError(
            'No server of yours runs on this machine. Start one with "gpumuster serve", '
            "give the URL of another or set GPUMUSTER_URL, or use gm.local()."
        )
    if not token:
        raise AuthError(f"{url} needs a token. Pass token= or set GPUMUSTER_TOKEN.")
    client = Client(url, token)
    client.get(ClusterInfo, "/v1/cluster")
    return Cluster(client)


def local(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    *,
    keep_warm: float | None = None,
    dashboard: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> Cluster:
    """Start a private cluster on this machine's GPUs, or with `nodes` or `gpus_per_node` on simulated ones.

    Simulated nodes are real Ray nodes with real ranks, which use CPU tensors and gloo. The cluster ends when it is
    closed, or when this process ends.

    Args:
        nodes: How many nodes to simulate. 1 if only `gpus_per_node` is given.
        gpus_per_node: How many GPUs to simulate on each node. 1 if only `nodes` is given.
        keep_warm: Seconds for which an idle GPU keeps a process ready for the next group. 600 by default.
        dashboard: Also start Ray's dashboard.
        progress: Called with a description of each step of the start.

    Raises:
        InvalidError: An argument or a GPUMUSTER_* variable is out of range.
        StateError: This machine does not run Linux.
        DeadlineError: The cluster did not start within GPUMUSTER_START_TIMEOUT.
        UnavailableError: One of its processes ended during the start.

    Example:
        >>> with gm.local(nodes=2, gpus_per_node=4) as cluster:  # doctest: +SKIP
        ...     len(cluster.topology().gpus)
        8
    """
    simulate = None
    if nodes is not None or gpus_per_node is not None:
        simulate = f"{1 if nodes is None else nodes}x{1 if gpus_per_node is None else gpus_per_node}"
    settings: dict[str, Any] = {
        "host": "127.0.0.1",
        "port": 0,
        "token": None,
        "ray_address": None,
        "head": None,
        "simulate": simulate,
        "tls_cert": None,
        "tls_key": None,
        "token_file": None,
        "connection_file": None,
        "ray_port": 0,
        "autoscale": False,
        "dashboard": dashboard,
    }
    if keep_warm is not None:
        settings["keep_warm"] = keep_warm
    server = Server(LaunchSpec(settings, private=True), progress)
    return Cluster(Client(server.started.url, server.started.token), server)
