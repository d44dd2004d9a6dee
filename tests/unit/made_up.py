"""Made-up clusters, and the Hypothesis settings that all unit tests share."""

from itertools import count

from hypothesis import HealthCheck, settings

from gpumuster_core.models import Gpu, Node
from gpumuster_service.scheduler.booking import PLAIN_TERMS
from gpumuster_service.scheduler.ledger import Ledger
from gpumuster_service.scheduler.request import resource_request

GIB = 1 << 30

repeatable = settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])


def cluster(*sizes, cpus=8, links=(), large=()):
    """Nodes with these numbers of GPUs. Each set of ids in `links` is joined by NVLink, and `large` ids are H100s."""
    ids = count()

    def gpu(node, index):
        number = next(ids)
        model, memory = ("NVIDIA H100", 80 * GIB) if number in large else ("NVIDIA L4", 24 * GIB)
        peers = sorted(peer for linked in links if number in linked for peer in linked if peer != number)
        return Gpu(number, node, index, f"GPU-{number:04}", model, memory, nvlink_peers=tuple(peers))

    def node(number, size):
        gpus = tuple(gpu(number, index) for index in range(size))
        return Node(number, f"node-{chr(ord('a') + number)}", f"192.0.2.{number + 1}", cpus, 64 * GIB, gpus)

    return tuple(node(number, size) for number, size in enumerate(sizes))


def ask(ledger: Ledger, name, *, now=0, wait=0, ttl=None, terms=PLAIN_TERMS, **choice):
    """Make a request whose id is its name, and return what the ledger then wants done."""
    ledger.request(name, name, resource_request(ledger.nodes, **choice), wait, ttl, now, terms)
    return ledger.advance(now)


def gpus_of(ranks):
    return [rank.gpus for rank in ranks]
