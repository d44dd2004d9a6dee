"""Where each rank of a group is, and who is waiting for whom."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpumuster_core import text


@dataclass(frozen=True)
class Sighting:
    """One look at a rank: its stacks as text, the collective that they are in, and how many it has begun so far."""

    rank: int
    stack: str
    collective: str | None = None
    begun: int | None = None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """From `group.diagnose()`. The `waiting` ranks are in a collective that the `missing` ones have not reached.

    It prints as its `report`, in which equal stacks are shown once.
    """

    ranks: tuple[Sighting, ...]
    waiting: tuple[int, ...]
    missing: tuple[int, ...]
    report: str

    def __repr__(self) -> str:
        return self.report


def diagnose(sightings: Sequence[Sighting]) -> Diagnosis:
    # Under NCCL, and in DDP's backward pass, no stack shows the collective. Then only the count tells.
    furthest = max((seen.begun or 0 for seen in sightings), default=0)
    ahead = [seen for seen in sightings if seen.begun == furthest]
    if all(seen.begun in (None, furthest) for seen in sightings):
        ahead = [seen for seen in sightings if seen.collective]
    waiting = tuple(seen.rank for seen in ahead)
    missing = tuple(seen.rank for seen in sightings if waiting and seen.rank not in waiting)
    places = _alike((seen.rank, seen.collective or "a collective") for seen in ahead)
    lines = [
        f"{text.numbered('Rank', ranks)} {'is' if len(ranks) == 1 else 'are'} waiting in {name}."
        for name, ranks in places.items()
    ]
    if missing:
        lines.append(f"{text.numbered('Rank', missing)} {'has' if len(missing) == 1 else 'have'} not reached it.")
    stacks = _alike((seen.rank, seen.stack.rstrip() or "  idle") for seen in sightings)
    parts = [" ".join(lines), *(f"{text.numbered('Rank', ranks)}:\n{stack}" for stack, ranks in stacks.items())]
    return Diagnosis(tuple(sightings), waiting, missing, "\n\n".join(filter(None, parts)))


def _alike(pairs: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, value in pairs:
        ranks[value].append(rank)
    return ranks
