"""Opens the sockets on which peers are reached."""

import errno
import socket

from gpumuster_core.errors import LimitError
from gpumuster_core.system.forks import closed_in_children
from gpumuster_core.wire.frames import tune
from gpumuster_core.wire.server import Endpoint

_LOCAL_BUFFER_BYTES = 1 << 20  # Unlike TCP's it does not grow, and by default it is smaller than one chunk of a write.


def dial_local(endpoint: Endpoint, seconds: float) -> socket.socket:
    sock = _dial(socket.AF_UNIX, "\0" + endpoint.local, seconds)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER_BYTES)
    return sock


def dial_remote(endpoint: Endpoint, seconds: float, cut_off_seconds: float) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET
    sock = _dial(family, (endpoint.address, endpoint.port), seconds)
    tune(sock, cut_off_seconds)
    return sock


def check_own_fault(error: BaseException) -> None:
    """Raise if the error says that this process has run out of descriptors, which is no peer's fault."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        raise LimitError(
            "This process has too many open files to open another connection. Close some, or raise `ulimit -n`."
        ) from None


def _dial(family: socket.AddressFamily, address: str | tuple[str, int], seconds: float) -> socket.socket:
    sock = closed_in_children(socket.socket(family))
    try:
        sock.settimeout(seconds)
        sock.connect(address)
    except BaseException:
        sock.close()
        raise
    return sock
