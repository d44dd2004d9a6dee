"""The orders and the environment of the processes that the supervisor starts."""

import site
import socket
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from gpumuster_core.config import credentials
from gpumuster_core.errors import InvalidError
from gpumuster_core.system.network import interface_of, is_loopback
from gpumuster_workers.node.server import SCRATCH_VARIABLE

EVERYWHERE = ("0.0.0.0", "::")
_BRIDGES = ("docker", "br-", "virbr", "cni", "lxc")  # They lead to containers, and not to other machines.

NUMBER_LABEL = "gpumuster/simulated-number"
"""On the simulated nodes that gpumuster starts: the number at the end of the node's host name."""

HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "2000",
    "RAY_health_check_period_ms": "250",
    "RAY_health_check_timeout_ms": "1500",
    "RAY_health_check_failure_threshold": "4",
}
"""For Ray's head. A node that is lost shows after about 1 s instead of 15, and after 7 s if it is merely silent."""


@dataclass(frozen=True)
class RayLaunchSpec:
    """Start a head, or join the one at `head`. `simulated` gives the GPUs of each simulated node, by its number."""

    address: str
    folder: Path
    head: str | None
    simulated: dict[int, int]
    users_home: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ServiceLaunchSpec:
    """`listener` and `terminal` are inherited descriptors. The port stays open while the service is started again."""

    settings: dict[str, Any]
    state_dir: Path
    ray_address: str
    listener: int
    terminal: int | None
    token: str = field(repr=False)
    url: str


def own_address(host: str) -> str:
    """The address under which other machines know this one, given the host that it listens on."""
    if host in EVERYWHERE:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        outward, states = {route[0] for route in routes if route[1] == "00000000"}, psutil.net_if_stats()
        found = [
            (is_loopback(entry.address), name not in outward, name.startswith(_BRIDGES), entry.address)
            for name, entries in psutil.net_if_addrs().items()
            for entry in entries
            if entry.family == socket.AF_INET and name in states and states[name].isup
        ]
        return min(found)[-1] if found else "127.0.0.1"
    try:
        resolved = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidError(
            f"The host {host!r} is not an address or a known name. Give this machine's address."
        ) from None
    address = str(min(resolved, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if is_loopback(address) and not is_loopback(host):
        raise InvalidError(
            f"The name {host!r} stands for {address} here, which no other machine can reach. Give an address."
        )
    interface_of(address)
    return address


def simulated_host(host: str, number: int | str) -> str:
    return f"{host}-sim{number}"


def simulated_hosts(gpus: Sequence[int], in_use: Set[str]) -> dict[int, int]:
    """The lowest free numbers, so that a simulated node that comes back has its old name, and so its old GPUs."""
    numbers = (number for number in count() if simulated_host(socket.gethostname(), number) not in in_use)
    return dict(zip(numbers, gpus, strict=False))


def ray_variables(inherited: Mapping[str, str], address: str, token: str) -> dict[str, str]:
    """For any process that belongs to an embedded cluster."""
    of_another = "RAY_ADDRESS", "GPUMUSTER_TOKEN", credentials.GROUP_TOKEN_VARIABLE, credentials.GROUP_URL_VARIABLE
    env = {name: value for name, value in inherited.items() if name not in of_another}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}
    # With statistics off, the head still posts one report that says so. This is no URL, so the post fails unsent.
    env["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"
    env |= proxy_exemption(inherited)
    if is_loopback(address):
        # Otherwise Ray swaps a loopback address for the one that leads to a public resolver, and listens there.
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return env


def start_limits(start_timeout: float) -> dict[str, str]:
    """Raise Ray's own limits on the steps of a start, so that none of them ends it before `start_timeout` does."""
    seconds = int(min(max(start_timeout, 60), 10**6)) + 1  # Ray keeps milliseconds in 32 bits.
    return {
        "RAY_gcs_server_port_wait_time_s": str(seconds),
        "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(seconds),
        "RAY_agent_register_timeout_ms": str(seconds * 1000),
    }


def proxy_exemption(inherited: Mapping[str, str]) -> dict[str, str]:
    """Keep Ray's metrics away from the user's proxy, without changing what ranks send through it.

    Each process of Ray sends them by gRPC to an agent on loopback, and they alone of Ray's connections follow
    `http_proxy`. Only gRPC reads `no_grpc_proxy`, and then ignores `no_proxy`, so the user's entries are carried over.
    """
    exempt = inherited.get("no_grpc_proxy", inherited.get("no_proxy", ""))
    return {"no_grpc_proxy": ",".join(filter(None, [exempt, "127.0.0.1", "::1", "localhost"]))}


def embedded_variables(inherited: Mapping[str, str], spec: RayLaunchSpec, token: str) -> dict[str, str]:
    """For the process that starts Ray's nodes. This also prepares their home folder."""
    # Even with usage statistics off, the head asks cloud metadata addresses where it is, unless it finds this file.
    home = spec.folder / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    defaults = {
        "PYTHONUSERBASE": site.getuserbase(),
        **HEALTH_CHECKS,
        "RAY_gcs_rpc_server_reconnect_timeout_s": "20",
        # Ray would kill the newest workers of all groups, and the node server. The node server ends the guilty rank.
        "RAY_memory_monitor_refresh_ms": "0",
        # Ranks lower their own priority. Ray would lower the node server's too, and so delay readers.
        "RAY_worker_niceness": "0",
        # Ray never uses idle workers for GPU actors, and starting them only takes CPU time.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    env = (
        defaults
        | ray_variables(inherited, spec.address, token)
        | {"HOME": str(home), SCRATCH_VARIABLE: str(spec.folder)}
    )
    preset = [entry for entry in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry]
    if spec.simulated and (len(spec.simulated) > 1 or len(preset) < sum(spec.simulated.values())):
        env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray refuses more GPUs than it lists.
    return env
