"""Where each rank of a group is, and who is waiting for whom."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpumuster_core import text


@dataclass(frozen=True)
class StackDump:
    """One look at a rank: its stacks as text, the collective that they are in, and how many this run has begun.

    `queued` names the run and the spawns that have begun NCCL collectives, and whose work on the GPU is unfinished.
    `breakpoints` has the places at which threads are held for a debugger, and `debug_command` attaches one.
    """

    rank: int
    stack: str
    collective: str | None = None
    begun: int | None = None
    queued: tuple[str, ...] = ()
    breakpoints: tuple[str, ...] = ()
    debug_command: str | None = None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Where each rank of a group is, from `group.diagnose()`. It prints as its `report`.

    Attributes:
        ranks: Each rank's stacks, by rank.
        waiting: The ranks that are in a collective.
        missing: The ranks that have not reached that collective.
        report: All of this as text, in which equal stacks are shown once.
        at_breakpoint: The ranks that are held at a `breakpoint()`, with or without a debugger.

    Example:
        >>> group.diagnose().missing
        (1,)
    """

    ranks: tuple[StackDump, ...]
    waiting: tuple[int, ...]
    missing: tuple[int, ...]
    report: str
    at_breakpoint: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return self.report


def diagnose(dumps: Sequence[StackDump]) -> Diagnosis:
    places = _alike((seen.rank, seen.collective) for seen in dumps if seen.collective)
    waiting = tuple(seen.rank for seen in dumps if seen.collective)
    lines = [f"{_subject(ranks, 'is', 'are')} waiting in {name}." for name, ranks in places.items()]
    # Under NCCL, and in DDP's backward pass, no stack shows the collective. The count tells, but it includes sends.
    counts = {seen.begun for seen in dumps} - {None}
    if not waiting and len(counts) > 1:
        furthest = max(filter(None, counts))
        waiting = tuple(seen.rank for seen in dumps if seen.begun == furthest and seen.stack)
        if waiting:
            lines = [f"{_subject(waiting, 'has', 'have')} begun the most collectives, and may be waiting in the last."]
    missing = tuple(seen.rank for seen in dumps if waiting and seen.rank not in waiting)
    if missing:
        lines.append(f"{_subject(missing, 'has', 'have')} not reached it.")
    crossed = _alike((seen.rank, " and ".join(seen.queued)) for seen in dumps if len(seen.queued) > 1)
    lines += [
        f"{_subject(ranks, 'has', 'have')} NCCL collectives of {owners} on the GPU at once. Those can deadlock when "
        "ranks launch them in different orders, so let one finish before the other begins."
        for owners, ranks in crossed.items()
    ]
    held = [seen for seen in dumps if seen.breakpoints]
    stops = _alike((seen.rank, place) for seen in held for place in dict.fromkeys(seen.breakpoints))
    lines += [f"{_subject(ranks, 'is', 'are')} at a breakpoint in {place}." for place, ranks in stops.items()]
    if held:
        lines.append(f'Attach with "{held[0].debug_command}".')
    stacks = _alike((seen.rank, seen.stack.rstrip() or "  idle") for seen in dumps)
    parts = [" ".join(lines), *(f"{text.numbered('Rank', ranks)}:\n{stack}" for stack, ranks in stacks.items())]
    report = "\n\n".join(filter(None, parts))
    return Diagnosis(tuple(dumps), waiting, missing, report, tuple(seen.rank for seen in held))


def _subject(ranks: Sequence[int], one: str, many: str) -> str:
    return f"{text.numbered('Rank', ranks)} {one if len(ranks) == 1 else many}"


def _alike(pairs: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, value in pairs:
        ranks[value].append(rank)
    return ranks
