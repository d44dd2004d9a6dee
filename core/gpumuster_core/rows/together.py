"""Steps that all ranks take together. An error on one is raised on all, so that none is left waiting."""

from collections.abc import Callable
from typing import Any

from gpumuster_core import codec, limits
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.coordination.rendezvous import Participant
from gpumuster_core.errors import Error, MismatchError
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.tables import Plan


def step_together(
    me: Participant, doing: str, step: Callable[[], object], timeout: float | None = limits.SLOW_SECONDS
) -> list[Any]:
    """Every rank's result, by rank."""
    try:
        outcome = step()
    except Error as error:
        outcome = error
    except Exception as error:
        failure = Error(f"{doing} failed with {type(error).__name__}: {error}")
        try:
            return me.swap(failure, timeout)
        except Error as shared:
            raise shared from error
    return me.swap(outcome, timeout)


def make_together(me: Participant, plan: Callable[[], Plan]) -> Table:
    """Rank 0 makes the tensor as a client would, once all ranks have asked for the same one."""
    own: Plan | None = None

    def check_arguments() -> dict[str, str]:
        nonlocal own
        own = plan()
        return {term: repr(value) for term, value in own.terms.items()}

    def make() -> TensorEntry | None:
        assert own
        return None if me.rank else own.make().entry

    _require_agreement(step_together(me, "Making the tensor", check_arguments))
    # A load may take any time. The wait ends if rank 0 leaves or is stopped.
    return Table(me.link, codec.decode(TensorEntry, step_together(me, "Making the tensor", make, None)[0]))


def require_one_call(offers: list[Any]) -> None:
    """A stitch begins with an offer of another type than the other calls do."""
    if len(set(map(type, offers))) > 1:
        raise MismatchError("Some ranks are stitching while others call put, zeros or load. All must make one call.")


def _require_agreement(asked: list[dict[str, str]]) -> None:
    require_one_call(asked)
    for term, value in asked[0].items():
        others = [rank for rank, terms in enumerate(asked) if terms.get(term, value) != value]
        if others:
            raise MismatchError(
                f"The ranks differ in the {term}: rank 0 gave {value:.200}, and rank {others[0]} "
                f"{asked[others[0]][term]:.200}. All must ask for the same tensor. To join their own rows, use stitch."
            )
