"""Says why a request does not fit, or has to wait."""

from collections.abc import Iterable, Mapping, Sequence, Set

from gpumuster_core import text
from gpumuster_core.models import Node, describe_drain
from gpumuster_service.scheduler.booking import Booking
from gpumuster_service.scheduler.occupancy import Foreign
from gpumuster_service.scheduler.placement import Usage, cpus_booked, place
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest, explain_missing_gpus


def impossible(resources: ResourceRequest, nodes: Sequence[Node]) -> str | None:
    """Why a request would not fit even if the cluster were empty."""
    if place(resources, nodes, Usage()):
        return None
    alive = [node for node in nodes if node.alive]
    grow = 'add a node with "gpumuster join"'
    cpus = text.some(f"{node.host}: {node.cpus}" for node in alive)
    if not resources.width:
        if resources.ranks_per_node and resources.ranks > resources.ranks_per_node * len(alive):
            has = f"the cluster has {text.count(len(alive), 'node')}"
            return f"Asked for {resources}, but {has}. Allow more ranks on a node, or {grow}."
        return f"Asked for {resources}, but the nodes have too few CPUs ({cpus}). Ask for less, or {grow}."
    counts = [sum(map(resources.accepts, node.gpus)) for node in alive]
    by_node = text.some(f"{node.host}: {count}" for node, count in zip(alive, counts, strict=True))
    models = {f"{gpu.model} with {text.size(gpu.memory)}": None for node in alive for gpu in node.gpus}
    missed = (node for node in nodes if not (node.alive or node.forgotten))
    lost = [node.host for node in missed if any(map(resources.accepts, node.gpus))]
    if lost:
        by_node += f"; lost: {text.some(lost)}"
    elif not models:
        return explain_missing_gpus(f"Asked for {resources}, but the cluster has 0 GPUs.", alive)
    filtered = bool(resources.model or resources.min_memory or resources.memory)
    has = f"the cluster has {sum(counts)}{' of those' if filtered or resources.ids else ''} ({by_node})"
    seats = sum(WHOLE // resources.share_of(gpu) for node in alive for gpu in node.gpus if resources.accepts(gpu))
    if seats < resources.ranks * resources.width:
        most = sum(count // resources.width * resources.width for count in counts)
        by_ranks = resources.share < WHOLE and resources.together == 1
        enough = text.count(seats, "rank") if by_ranks else most
        fewer = f"Ask for {enough} or fewer" if most and (resources.memory or not resources.ids) else "Ask for others"
        listed = f" Its GPUs: {text.some(models)}." if filtered else ""
        return explain_missing_gpus(f"Asked for {resources}, but {has}.{listed} {fewer}, or {grow}.", nodes)
    rules = "One rank's GPUs are never on two nodes. " * (resources.width > 1)
    rules += f"The nodes' CPUs: {cpus}. " * bool(resources.cpus_per_rank)
    return f"Asked for {resources}, and {has}, but they cannot be laid out that way. {rules}Ask for less, or {grow}."


def obstacles(
    resources: ResourceRequest,
    cluster: Sequence[Node],
    served: Iterable[Booking],
    foreign: Mapping[int, Foreign],
    silent: Set[int],
) -> list[str]:
    """Who holds what a request could use, and which of the nodes that would do are not to be had."""
    usable = {gpu.id: node.id for node in cluster if node.alive for gpu in node.gpus if resources.accepts(gpu)}
    nodes = set(usable.values()) if resources.width else {node.id for node in cluster if node.alive}
    facts = [f"node {node} does not answer" for node in sorted(nodes & silent)]
    facts += [describe_drain(node) for node in cluster if node.drained and node.id in nodes]
    for booking in served:
        ranks = [rank for rank in booking.ranks or () if rank.node in nodes]
        gpus = {gpu for rank in ranks for gpu in rank.gpus if gpu in usable}
        cpus = cpus_booked(booking.resources) * len(ranks)
        who = (
            f"group {booking.name!r}, which has been preempted," if booking.is_preempted else f"group {booking.name!r}"
        )
        if gpus:
            facts.append(f"{who} holds {text.numbered('GPU', gpus)}")
        if cpus_booked(resources) and cpus:
            facts.append(f"{who} holds {text.count(cpus, 'CPU')}")
    for node, theirs in foreign.items():
        gpu_count = max(theirs.gpus, len(theirs.known))
        if node in nodes and resources.width and gpu_count:
            which = f" ({text.numbered('GPU', theirs.known)})" if theirs.known else ""
            facts.append(f"other Ray jobs hold {text.count(gpu_count, 'GPU')} on node {node}{which}")
        if node in nodes and cpus_booked(resources) and theirs.cpus:
            facts.append(f"other Ray jobs hold {text.count(theirs.cpus, 'CPU')} on node {node}")
    return facts


def in_the_way(obstacles: Sequence[str], ahead: Sequence[Booking]) -> str:
    facts = list(obstacles[:21])
    if ahead:
        more = f" and {len(ahead) - 12} more" if len(ahead) > 12 else ""
        facts.append(f"ahead in the queue: {text.some(repr(booking.name) for booking in ahead[:12])}{more}")
    if not facts:
        return "Nothing is in the way."
    return f"In the way: {'; '.join(facts[:20])}{'; and more' if facts[20:] else ''}."
