"""Tells the cause of a failed run from its consequences, and says it once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpumuster_core import text
from gpumuster_core.errors import RankError
from gpumuster_core.models import Rank
from gpumuster_core.objects.protocol import is_lost_peer
from gpumuster_workers.jobs import Failure, Outcome


def root_cause(ranks: Sequence[Rank], early: Mapping[int, Outcome], late: Mapping[int, Outcome]) -> RankError | None:
    """The error for the caller, given outcomes in order of arrival.

    `early` ones came before the other ranks were interrupted, and the `late` ones may be due to that. A death
    comes before everything, since the others notice it sooner than Ray does.
    """
    outcomes = {**early, **late}
    failures = {rank: outcome.failure for rank, outcome in outcomes.items() if outcome.failure}
    causes = [f for f in failures.values() if f.died] or [o.failure for o in early.values() if o.failure]
    if not causes:
        return None
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, failure in failures.items():
        alike[failure.what].append(rank)
    distinct = [failures[alike[what][0]] for what in dict.fromkeys(cause.what for cause in causes)]
    first, *others = sorted(distinct, key=_is_lost_peer)
    rank = alike[first.what][0]
    lines = [_sentence(ranks, alike[first.what], first)]
    if first.traceback:
        lines += ["", first.traceback]
    others = [other for other in others if not _is_lost_peer(other)]
    if others:
        lines += ["", *(_sentence(ranks, alike[other.what], other) for other in others[:5])]
    return RankError("\n".join(lines), rank, ranks[rank].host, sorted(alike[first.what]), outcomes[rank].exit_code)


def _sentence(ranks: Sequence[Rank], failed: list[int], failure: Failure) -> str:
    hosts = text.some(dict.fromkeys(ranks[rank].host for rank in sorted(failed)))
    return f"{text.numbered('Rank', failed)} on {hosts} {failure.what}"


def _is_lost_peer(failure: Failure) -> bool:
    return is_lost_peer(failure.what)
