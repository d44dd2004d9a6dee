"""Addresses, interfaces and listening sockets."""

import ipaddress
import os
import random
import re
import socket
from contextlib import suppress

from gpumuster_core import text
from gpumuster_core.errors import InvalidError, StateError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_this_machine(host: str | None) -> bool:
    """Whether `host` is loopback or an address of one of this machine's interfaces. No name is looked up."""
    if is_loopback(host) or host in ("0.0.0.0", "::"):
        return True
    import psutil

    return any(entry.address == host for entries in psutil.net_if_addrs().values() for entry in entries)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def port_range(ports: str | None) -> range:
    """From `20000-20999`. Empty if it is anything else."""
    found = re.fullmatch(r"(\d{1,5})-(\d{1,5})", ports or "")
    return range(int(found[1]), int(found[2]) + 1) if found and 0 < int(found[1]) <= int(found[2]) < 65536 else range(0)


def listen(address: str, port: int | None = None) -> socket.socket:
    """A TCP socket listening on one address only. With no port, on a free one: Ray has the range's lower half."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    allowed = port_range(os.environ.get("GPUMUSTER_NODE_PORTS"))
    if port is not None or not allowed:
        return socket.create_server((address, port or 0), family=family, backlog=socket.SOMAXCONN)
    ours = allowed[len(allowed) // 2 :]
    for candidate in random.SystemRandom().sample(ours, len(ours)):
        with suppress(OSError):
            return listen(address, candidate)
    raise StateError(f"No port from {ours[0]} to {ours[-1]} is free on {address}. Widen --node-ports.")


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    """The name of the network interface that owns `address`."""
    import psutil

    owners = {entry.address.partition("%")[0]: name for name, all in psutil.net_if_addrs().items() for entry in all}
    name = owners.get(address) or (owners.get("127.0.0.1") if is_loopback(address) else None)
    if name is None:
        own = text.some(f"{owned} ({owner})" for owned, owner in owners.items() if "." in owned)
        raise InvalidError(f"No network interface of {socket.gethostname()} has the address {address}. It has {own}.")
    return name
