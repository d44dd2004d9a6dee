"""Looks for ranks at breakpoints, and takes the user from one to the next. This is `gpumuster debug`."""

import time
from collections.abc import Callable, Sequence

from gpumuster_core import text
from gpumuster_core.debugging.console import Console, show
from gpumuster_core.debugging.conversation import Conversation, Ending
from gpumuster_core.debugging.protocol import ListStops, StopInfo
from gpumuster_core.errors import Error, NotFoundError
from gpumuster_core.link import fanout
from gpumuster_core.link.pool import Link

_LOOK_SECONDS = 0.25
_ANSWER_SECONDS = 3.0  # A rank that keeps the interpreter to itself must not hide the others for long.
_LINGER_SECONDS = 2.0  # For the next turn of a loop, or for ranks that the last one has kept waiting.


def debug(link: Link, ranks: Sequence[int], console: Console, check_group: Callable[[], object]) -> None:
    """Wait for one of these ranks to stop. Returns when none is stopped any more, or the user has finished.

    `check_group` raises `NotFoundError` once the group is released. That is passed on if no rank has stopped yet.
    """
    stops = _find_stops(link, ranks, check_group)
    if not stops:
        which = "a rank" if len(ranks) > 1 else text.numbered("rank", ranks)
        show(f"Waiting for {which} of group {link.access.name!r} to come to a breakpoint.\n")
    last_seen: float | None = None
    while stops or last_seen is None or time.monotonic() - last_seen < _LINGER_SECONDS:
        held = [(rank, stop) for rank, stop in stops if stop.state != "running"]
        if held:
            rank, stop = min(held, key=lambda found: found[1].state == "attached")
            ending = Conversation(link, rank, console).hold(stop.id, take_over=True)
            if ending in (Ending.TAKEN, Ending.LEFT):
                return
        if stops:
            last_seen = time.monotonic()
        time.sleep(_LOOK_SECONDS)
        try:
            stops = _find_stops(link, ranks, check_group)
        except NotFoundError:
            if last_seen is None:
                raise
            break
    show("No rank is at a breakpoint any more.\n" if len(ranks) > 1 else f"Rank {ranks[0]} has gone on.\n")


def _find_stops(link: Link, ranks: Sequence[int], check_group: Callable[[], object]) -> list[tuple[int, StopInfo]]:
    """A rank that does not answer may be busy or about to be replaced, and is asked again next time."""
    outcomes = fanout.ask_each(link, {link.ranks[rank]: ListStops() for rank in ranks}, _ANSWER_SECONDS)
    answers = {peer.number: outcome for peer, outcome in outcomes.items() if not isinstance(outcome, Error)}
    if not answers:
        check_group()
    return [(rank, stop) for rank, stops in answers.items() for stop in stops]
