"""Checks that a group has left nothing behind."""

from contextlib import contextmanager

from support.servers import segments
from support.waiting import eventually, is_running


def our_sockets():
    """The local sockets of node servers and ranks that are listening or connected, by their names."""
    with open("/proc/thread-self/net/unix") as table:  # noqa: PTH123
        return {line.split()[-1] for line in table if "@gpumuster-" in line}


@contextmanager
def leaving_nothing(cluster):
    """Yields a list for the ids of processes that must be gone too."""

    def held():
        return [gpu.free for gpu in cluster.topology().gpus], our_sockets(), segments()

    before, pids = held(), []
    yield pids
    eventually(lambda: held() == before and not any(map(is_running, pids)), 10)
