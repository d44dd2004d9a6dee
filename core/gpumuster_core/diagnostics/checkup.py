"""What usually breaks clusters: the facts that nodes report, and what follows from them."""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from gpumuster_core import limits, text
from gpumuster_core.models import HOW_TO_REPAIR_A_NODE
from gpumuster_core.system.network import host_and_port, is_loopback
from gpumuster_core.wire.server import Endpoint

_HOW_TO_REPAIR_A_GPU = 'Drain its node, stop it, and reset the GPU with "nvidia-smi --gpu-reset" or a reboot.'
_HOW_TO_LET_GO = 'Start it again if it is wanted, or else use "gpumuster forget".'


@dataclass(frozen=True)
class NodeFacts:
    """`presets` are the user's own choices of interface. CUDA's versions are major ones. A limit of None is none.

    `data_path` is what `compiled.describe()` gives on the node. A gpumuster that has no compiled path sends none.
    """

    host: str
    endpoint: Endpoint
    versions: dict[str, str]
    interface: str
    presets: dict[str, str]
    unreachable: tuple[Endpoint, ...]
    real_gpus: int
    driver: str | None
    driver_cuda: int | None
    torch_cuda: int | None
    memory: int
    available: int
    shared_memory: int
    locked_memory: int | None
    open_files: int | None
    fault: str | None = None
    data_path: str = "Python (older gpumuster)"


@dataclass(frozen=True)
class ClientFacts:
    """About whoever asks. `platform` is its `sys.platform`."""

    versions: Mapping[str, str]
    unreachable: Sequence[Endpoint]
    data_path: str
    platform: str


@dataclass(frozen=True)
class Checkup:
    nodes: tuple[NodeFacts, ...]
    trouble: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    drained: tuple[str, ...] = ()
    faulty_gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """The result of one check, from `cluster.doctor()`.

    Attributes:
        check: What was checked.
        level: "ok", "warning" or "problem".
        detail: What was found.
        remedy: What to do about it. It is empty if the level is "ok".

    Example:
        >>> [finding.remedy for finding in cluster.doctor() if finding.level != "ok"]
        []
    """

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str = ""


Fault = tuple[Literal["warning", "problem"], str, str]
Nodes = Sequence[NodeFacts]


def unreachable(endpoints: Sequence[Endpoint]) -> tuple[Endpoint, ...]:
    def fails(endpoint: Endpoint) -> bool:
        try:
            socket.create_connection((endpoint.address, endpoint.port), limits.CONNECT_SECONDS).close()
        except OSError:
            return True
        return False

    with ThreadPoolExecutor(64) as pool:
        return tuple(end for end, failed in zip(endpoints, pool.map(fails, endpoints), strict=True) if failed)


def findings(checkup: Checkup, client: ClientFacts) -> list[Finding]:
    nodes = checkup.nodes
    lost: list[Fault] = [("problem", detail, "Read the log of that node.") for detail in checkup.trouble]
    lost += [("problem", detail, _HOW_TO_REPAIR_A_GPU) for detail in checkup.faulty_gpus]
    lost += [("warning", f"{host} has left or been lost.", _HOW_TO_LET_GO) for host in checkup.lost]
    lost += [("warning", detail, '"gpumuster resume" puts it back in service.') for detail in checkup.drained]
    drivers = _differing(nodes, lambda node: node.driver or "no NVIDIA driver")
    versions = ", ".join(map(" ".join, nodes[0].versions.items())) if nodes else ""
    reached = "The nodes reach each other, and this client reaches them."
    checks = {
        "nodes": (iter(lost), f"{text.count(len(nodes), 'node')} answered."),
        "versions": (_versions(nodes, client.versions), versions),
        "reachability": (_reachability(nodes, client.unreachable), reached),
        "interfaces": (_interfaces(nodes), _differing(nodes, lambda node: node.interface)),
        "driver": (_drivers(nodes), drivers),
        "memory": (_memory(nodes), _differing(nodes, lambda node: text.size(node.memory))),
        "data path": (_slow_data_paths(nodes, client), _data_paths(nodes, client)),
    }
    return [
        finding
        for check, (faults, fine) in checks.items()
        for finding in [Finding(check, *fault) for fault in faults] or [Finding(check, "ok", fine)]
    ]


def _differing(nodes: Nodes, value: Callable[[NodeFacts], str]) -> str:
    hosts = defaultdict(list)
    for node in nodes:
        hosts[value(node)].append(node.host)
    return "; ".join(f"{shown} on {text.some(names, 4)}" for shown, names in hosts.items())


def _versions(nodes: Nodes, client: Mapping[str, str]) -> Iterator[Fault]:
    for name in nodes[0].versions if nodes else ():
        if len({node.versions[name] for node in nodes}) > 1:
            found = _differing(nodes, lambda node: node.versions[name])  # noqa: B023
            yield "problem", f"The nodes differ in {name}: {found}.", "Install the same version on every node."
            continue
        ours, theirs = client.get(name), nodes[0].versions[name]
        if ours and ours.split(".")[:2] != theirs.split(".")[:2]:
            yield (
                "warning",
                f"This client has {name} {ours}, and the nodes {theirs}.",
                f"Use {theirs} to send functions.",
            )


def _reachability(nodes: Nodes, hidden: Sequence[Endpoint]) -> Iterator[Fault]:
    names = {
        node.endpoint: f"{node.host} ({host_and_port(node.endpoint.address, node.endpoint.port)})" for node in nodes
    }
    for node in nodes:
        if node.unreachable:
            detail = f"{node.host} cannot reach {text.some(names.get(end, end.address) for end in node.unreachable)}."
            yield "problem", detail, "Let all TCP through between the nodes: gloo and NCCL choose ports at random."
    if hidden:
        detail = f"This client cannot reach {text.some(map(names.get, hidden))}, so rows and calls are relayed."
        yield "warning", detail, "That works, but is slower. For the direct path, open --node-ports to this machine."


def _interfaces(nodes: Nodes) -> Iterator[Fault]:
    for node in nodes:
        if is_loopback(node.endpoint.address) and not all(is_loopback(other.endpoint.address) for other in nodes):
            yield "problem", f"{node.host} has joined on loopback.", "Start it with --host and its real address."
        for name, value in node.presets.items():
            listed = any(node.interface.startswith(part) for part in value.lstrip("^=").split(","))
            if listed == value.startswith("^"):
                detail = f"{name} is {value!r} on {node.host}, but its cluster address is on {node.interface}."
                yield "warning", detail, "Unset it there, unless that other network connects all nodes."


def _drivers(nodes: Nodes) -> Iterator[Fault]:
    for node in nodes:
        if node.fault:
            yield "problem", f"{node.host} is faulty. {node.fault}", HOW_TO_REPAIR_A_NODE
    for node in (node for node in nodes if node.real_gpus):
        if node.torch_cuda is None:
            yield "problem", f"{node.host} has GPUs, but a CPU build of torch.", "Install a CUDA build of torch there."
        elif node.driver_cuda and node.driver_cuda < node.torch_cuda:
            detail = (
                f"torch on {node.host} needs CUDA {node.torch_cuda}, but driver {node.driver} has {node.driver_cuda}."
            )
            yield "problem", detail, f"Update the driver, or install torch for CUDA {node.driver_cuda}."


def _memory(nodes: Nodes) -> Iterator[Fault]:
    for node in nodes:
        if node.available < node.memory / 8:
            detail = f"{node.host} has {text.size(node.available)} left of {text.size(node.memory)}."
            yield "warning", detail, "Drop tensors or end other work. A rank that fills the rest is ended."
        if node.real_gpus and node.shared_memory < 1 << 30:
            detail = f"/dev/shm on {node.host} has {text.size(node.shared_memory)}, and NCCL needs about 1 GiB."
            yield "warning", detail, "Give the container more, as with --shm-size=2g."
        if node.real_gpus and node.locked_memory is not None:
            detail = f"Locked memory on {node.host} is limited to {text.size(node.locked_memory)}."
            yield "warning", detail, 'InfiniBand needs "ulimit -l unlimited", or LimitMEMLOCK=infinity under systemd.'
        if node.open_files is not None and node.open_files < 4096:
            yield "warning", f"{node.host} allows {node.open_files} open files.", 'Raise "ulimit -n" to 65536.'


def _data_paths(nodes: Nodes, client: ClientFacts) -> str:
    on_nodes = _differing(nodes, lambda node: node.data_path)
    return f"This client: {client.data_path}. Nodes: {on_nodes or 'none'}."


def _slow_data_paths(nodes: Nodes, client: ClientFacts) -> Iterator[Fault]:
    paths = {node.data_path for node in nodes}
    if client.platform == "linux":  # No other system can have the compiled path.
        paths.add(client.data_path)
    remedies = {
        "Where GPUMUSTER_COMPILED is 0, unset it and restart."
        if "GPUMUSTER_COMPILED" in path
        else "Where it is not built, install a C compiler and Python's headers, reinstall gpumuster and restart."
        for path in paths - {"compiled"}
    }
    if remedies:
        remedy = " ".join(sorted(remedies))
        yield "warning", _data_paths(nodes, client), f"The Python path works, but is slower. {remedy}"
