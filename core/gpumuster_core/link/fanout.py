"""Asks several peers at once. One rule holds for every caller.

Deadlines. There is one for the whole fan-out, and it covers connecting and the handshake. It is `timeout` from now,
or without that the link's silence timeout. A request that `is_long` has none of its own, and fails when its peer has
been stopped for the silence timeout. Each peer is asked from a thread of its own, so none delays another.

Interrupts. When the caller stops waiting, for Ctrl-C or any other reason, the connections with unread replies are shut.

Partial failure. Each peer has an outcome of its own: its reply, or an `Error`. Nothing is undone or tried again.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from queue import Empty, SimpleQueue

from gpumuster_core.errors import Error, LimitError
from gpumuster_core.link.connection import Lost, PeerConnection, seconds_until
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Exchange, Link, Progress
from gpumuster_core.system import threads
from gpumuster_core.wire.messages import Reply, Request

_GRACE_SECONDS = 0.5  # Each thread keeps the deadline by itself, and knows best whom to blame. This is for the rest.

Pinned = dict[Peer, PeerConnection]


def ask_each(
    link: Link, requests: Mapping[Peer, Request[Reply]], timeout: float | None = None, *, pinned: Pinned | None = None
) -> dict[Peer, Reply | Error]:
    """Every peer's outcome, in the order of the requests. No peer makes this raise."""
    found = dict(outcomes(link, requests, timeout, pinned=pinned))
    return {peer: found[peer] for peer in requests}


def ask_all(
    link: Link,
    requests: Mapping[Peer, Request[Reply]],
    timeout: float | None = None,
    *,
    progress: Progress | None = None,
    pinned: Pinned | None = None,
) -> dict[Peer, Reply]:
    """Every peer's reply, in the order of the requests. The first failure is raised without waiting for the rest."""
    replies = {}
    with closing(outcomes(link, requests, timeout, progress=progress, pinned=pinned)) as arriving:
        for peer, outcome in arriving:
            if isinstance(outcome, Error):
                raise outcome
            replies[peer] = outcome
    return {peer: replies[peer] for peer in requests}


def outcomes(
    link: Link,
    requests: Mapping[Peer, Request[Reply]],
    timeout: float | None = None,
    *,
    progress: Progress | None = None,
    pinned: Pinned | None = None,
) -> Generator[tuple[Peer, Reply | Error], None, None]:
    """The outcomes as they arrive. Close it to stop waiting. `progress` is called on the caller's thread."""
    pending = {peer: Exchange(link, link.deadline_for(request, timeout), pinned) for peer, request in requests.items()}
    events: SimpleQueue[int | tuple[Peer, Reply | Error]] = SimpleQueue()

    def ask(peer: Peer, exchange: Exchange, report: Progress | None) -> None:
        try:
            events.put((peer, exchange.ask(peer, requests[peer], report)))
        except Error as error:
            events.put((peer, error))
        except Exception as error:
            if len(requests) == 1 and progress:  # It may be the caller's own, from `progress`.
                raise
            events.put((peer, Error(f"Asking {link.describe(peer)} failed: {error!r}")))

    try:
        inline = list(pending) if len(pending) == 1 else []
        for peer in [] if inline else pending:
            try:
                threads.start("fanout", ask, peer, pending[peer], events.put)
            except LimitError:  # Asking in turn is slower, and still keeps the deadline.
                inline.append(peer)
        for peer in inline:
            ask(peer, pending[peer], progress)
        last_deadline = _latest([exchange.deadline for exchange in pending.values()])
        while pending:
            try:
                event = events.get(timeout=last_deadline and seconds_until(last_deadline + _GRACE_SECONDS))
            except Empty:
                yield from ((peer, _late(link, peer)) for peer in pending)
                return
            if not isinstance(event, int):
                del pending[event[0]]
                yield event
            elif progress:
                progress(event)
    finally:
        for exchange in pending.values():
            exchange.abort()


def _latest(deadlines: Sequence[float | None]) -> float | None:
    return None if None in deadlines else max(filter(None, deadlines), default=None)


def _late(link: Link, peer: Peer) -> Error:
    lost = Lost(peer, "deadline")
    error = link.explain(lost)
    error.__cause__ = lost
    return error
