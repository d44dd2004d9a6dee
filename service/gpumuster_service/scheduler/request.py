"""What a request for a group asks for, checked and put into one form."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gpumuster_core import text
from gpumuster_core.errors import CapacityError, InvalidError, NotFoundError
from gpumuster_core.models import HOW_TO_SIMULATE, Gpu, Node, describe_drain, describe_faults, describe_faulty_gpus

WHOLE = 720_720
"""One GPU, in units that every fraction from a half to a sixteenth divides exactly."""

SMALLEST_FRACTION = 0.02  # An actor takes 0.01 of its slot's GPU in Ray's books, and the one that waits needs room.

Strategy = Literal["pack", "spread"]


@dataclass(frozen=True)
class ResourceRequest:
    """`ranks` ranks, each taking `share` units of each of `width` GPUs. CPU-only ranks have width 0.

    Where ranks share GPUs, `together` of them go to a GPU at a time. With `memory`, in bytes, a rank takes the part of
    its GPU that has so much, and `share` is only the least that it takes.
    """

    ranks: int
    width: int = 1
    share: int = WHOLE
    together: int = 1
    ids: frozenset[int] | None = None
    ranks_per_node: int | None = None
    cpus_per_rank: int | None = None
    model: str | None = None
    min_memory: int = 0
    strategy: Strategy = "pack"
    memory: int = 0

    def share_of(self, gpu: Gpu) -> int:
        """The units that one rank takes of this GPU, rounded up."""
        return max(self.share, -(-self.memory * WHOLE // gpu.memory)) if self.memory else self.share

    def accepts(self, gpu: Gpu) -> bool:
        return (
            self.width > 0
            and not gpu.fault
            and (self.ids is None or gpu.id in self.ids)
            and gpu.memory >= self.min_memory
            and gpu.memory >= self.memory
            and (self.model is None or self.model.casefold() in gpu.model.casefold())
        )

    def __str__(self) -> str:
        gpus = text.count(self.ranks * self.width // self.together, "GPU")
        if self.ids:
            gpus = f"{text.count(self.ranks, 'rank')} on " * bool(self.memory) + text.numbered("GPU", self.ids)
        elif not self.width:
            gpus = text.count(self.ranks, "CPU-only rank")
        elif self.share < WHOLE and self.together == 1:
            gpus = text.count(self.ranks, "rank")
        part = text.size(self.memory) if self.memory else f"{self.share / WHOLE:.3g}"
        terms = [
            self.width > 1 and f"{self.width} GPUs for each rank",
            self.share < WHOLE and f"{part} of a GPU for each rank",
            self.cpus_per_rank and f"{text.count(self.cpus_per_rank, 'CPU')} for each rank",
            self.ranks_per_node and f"at most {text.count(self.ranks_per_node, 'rank')} on a node",
            self.model and f"model {self.model!r}",
            self.min_memory and f"at least {text.size(self.min_memory)} of memory",
        ]
        given = ", ".join(str(term) for term in terms if term)
        return f"{gpus} ({given})" if given else gpus


def resource_request(
    nodes: Sequence[Node],
    *,
    gpus: int | Sequence[int] | Literal["all"] | None = None,
    gpus_per_rank: float | None = None,
    ranks: int | None = None,
    ranks_per_node: int | None = None,
    cpus_per_rank: int | None = None,
    model: str | None = None,
    min_memory: int = 0,
    strategy: Strategy = "pack",
    memory_per_rank: int | None = None,
) -> ResourceRequest:
    """Work out the ranks from whichever of `gpus`, `gpus_per_rank` and `ranks` were given."""
    counts = {"ranks": ranks, "ranks_per_node": ranks_per_node, "cpus_per_rank": cpus_per_rank}
    for name, value in (counts | {"memory_per_rank": memory_per_rank}).items():
        if value is not None and value < 1:
            raise InvalidError(f"{name} must be at least 1, but is {value}.")
    if memory_per_rank and (gpus_per_rank is not None or isinstance(gpus, int | str) or not (ranks or ranks_per_node)):
        raise InvalidError(
            "memory_per_rank decides how many GPUs the ranks need. Give ranks with it, and neither gpus_per_rank nor a "
            "count of gpus. A list of ids in gpus limits which are used."
        )
    filters = ResourceRequest(0, model=model, min_memory=min_memory, memory=memory_per_rank or 0)
    count, ids = _choice(gpus, nodes, filters)
    if memory_per_rank:
        count, gpus_per_rank, filters = None, SMALLEST_FRACTION, replace(filters, ids=ids)
    if count is None and ranks is None:
        if ranks_per_node is None:
            raise InvalidError(
                'Say what the group needs: gpus=4, gpus=[1, 2, 6], gpus="all", or ranks=4 for CPUs only.'
            )
        usable = (any(map(filters.accepts, node.gpus)) if gpus_per_rank else node.cpus for node in in_service(nodes))
        ranks = ranks_per_node * max(1, sum(map(bool, usable)))
    if count is None and not gpus_per_rank:
        if model or min_memory:
            raise InvalidError("model and min_memory choose among GPUs, but none were asked for. Add gpus=.")
        assert ranks
        return ResourceRequest(ranks, 0, ranks_per_node=ranks_per_node, cpus_per_rank=cpus_per_rank, strategy=strategy)

    if gpus_per_rank is None:
        assert count
        if ranks and max(count, ranks) % min(count, ranks):
            raise InvalidError(f"{text.count(count, 'GPU')} cannot be shared equally among {ranks} ranks.")
        most = round(1 / SMALLEST_FRACTION)
        if ranks and ranks > count * most:
            raise InvalidError(
                f"Asked for {ranks} ranks on {text.count(count, 'GPU')}. At most {most} ranks can share a GPU."
            )
        gpus_per_rank = count / (ranks or count)
    if not (SMALLEST_FRACTION <= gpus_per_rank < 1 or (gpus_per_rank >= 1 and gpus_per_rank % 1 == 0)):
        raise InvalidError(
            f"gpus_per_rank is {gpus_per_rank:g}. Use a whole number, or a fraction from {SMALLEST_FRACTION} to 1."
        )
    width, share = max(1, int(gpus_per_rank)), min(WHOLE, int(gpus_per_rank * WHOLE + 1e-6))
    together = WHOLE // share if count else 1
    if count:
        if count % width:
            raise InvalidError(
                f"{text.count(count, 'GPU')} cannot be divided into ranks of {width}. Ask for a multiple of {width}."
            )
        implied = count // width * together
        if ranks not in (None, implied):
            raise InvalidError(
                f"{text.count(count, 'GPU')} at {gpus_per_rank:g} for each rank make {text.count(implied, 'rank')}, "
                f"not {ranks}. Leave out one of the three numbers."
            )
        ranks = implied
    assert ranks
    return ResourceRequest(
        ranks, width, share, together, ids, ranks_per_node, cpus_per_rank, model, min_memory, strategy, filters.memory
    )


def in_service(nodes: Sequence[Node]) -> list[Node]:
    """Those that are neither lost nor drained."""
    return [node for node in nodes if node.alive and not node.drained]


def explain_missing_gpus(refusal: str, nodes: Sequence[Node]) -> str:
    """Add what is faulty to a refusal. If nothing is, and there are no GPUs, say how to simulate some."""
    faults = describe_faulty_gpus(nodes)[:12] + describe_faults(nodes)
    if faults or any(node.gpus for node in nodes):
        return " ".join([refusal, *faults])
    return f"{refusal} {HOW_TO_SIMULATE}"


def _choice(
    gpus: int | Sequence[int] | Literal["all"] | None, nodes: Sequence[Node], filters: ResourceRequest
) -> tuple[int | None, frozenset[int] | None]:
    """How many GPUs were asked for, and which if they were named."""
    if gpus is None:
        return None, None
    if isinstance(gpus, int):
        if gpus < 1:
            raise InvalidError(f"gpus must be at least 1, but is {gpus}. For a group without GPUs, give ranks= alone.")
        return gpus, None
    known = {gpu.id for node in nodes for gpu in node.gpus}
    if isinstance(gpus, str):
        if gpus != "all":
            raise InvalidError(f'gpus is {gpus!r:.80}. Use a count, a list of ids or "all".')
        matching = sum(filters.accepts(gpu) for node in in_service(nodes) for gpu in node.gpus)
        if matching:
            return matching, None
        refusal = f"Asked for all GPUs, and the cluster has {len(known)}."
        drains = [describe_drain(node) for node in nodes if node.alive and node.drained]
        if drains:
            refusal += f" None is in service and passes the filters: {text.some(drains)}."
        elif known:
            refusal += " None that is alive passes the filters."
        raise CapacityError(explain_missing_gpus(refusal, nodes))
    if not gpus:
        raise InvalidError("The list of GPU ids is empty. Name at least one.")
    repeated = [gpu for gpu, times in Counter(gpus).items() if times > 1]
    if repeated:
        raise InvalidError(f"The list has {text.numbered('GPU', repeated)} more than once. Name each GPU once.")
    unknown = set(gpus) - known
    if unknown:
        refusal = f"The cluster has no {text.numbered('GPU', unknown)}."
        if known:
            refusal += f" Its GPUs are 0 to {max(known)}."
        raise NotFoundError(explain_missing_gpus(refusal, nodes))
    return len(gpus), frozenset(gpus)
