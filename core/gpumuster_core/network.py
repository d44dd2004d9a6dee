"""Addresses, interfaces and listening sockets."""

import ipaddress
import socket

from gpumuster_core import text
from gpumuster_core.errors import InvalidError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(address: str, port: int = 0) -> socket.socket:
    """A TCP socket listening on one address only."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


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
