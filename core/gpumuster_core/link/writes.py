"""Keeps a write that was given up from landing after a later one.

After Ctrl-C or a time-out the write's connections are closed, but the holder may have its bytes and not yet have read
them. The next write takes other connections, and could overtake it. So before that one, the holder is told to end the
old sessions, and answers once it has.
"""

from collections.abc import Sequence

from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Exchange
from gpumuster_core.wire.frames import Frame, Kind

_unsettled: dict[tuple[str, Peer], set[bytes]] = {}
"""The ids of the sessions that this process has given up, by group and holder. They outlast the group's link."""


class WriteExchange(Exchange):
    __slots__ = ()

    def take(self, peer: Peer, watched: Sequence[Peer] | None = None) -> PeerConnection:
        connection = super().take(peer, watched)
        sessions = _unsettled.get((self._link.access.group, peer)) if _unsettled else None
        if sessions:
            settled = sessions.copy()
            connection.send(Frame(Kind.SETTLE, b"".join(settled)))
            connection.receive().json()
            sessions -= settled
        return connection

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for connection in self.connections:
                _unsettled.setdefault((self._link.access.group, connection.peer), set()).add(connection.session_id)
        super().__exit__(kind, error, traceback)
