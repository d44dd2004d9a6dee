"""Puts a pickled call on its connections. On the compiled path, small results that come soon are read as well."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumuster_core.compiled import core
from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.objects.borrowing import SMALL_BYTES
from gpumuster_core.objects.lease import SequencerLease
from gpumuster_core.objects.lock import Chain
from gpumuster_core.objects.protocol import AS_JSON, TO_ALL, pack_header
from gpumuster_core.wire.frames import HEAD, Buffer, Frame, Kind

_CALL = Kind.CALL  # An enum is slow to give its members.


@dataclass(slots=True)
class Pickled:
    """A call's `Message` as bytes, what its frame and header need, and the user's modules that come with it."""

    generation: int
    flags: int
    causes: Chain
    body: Buffer
    buffers: Sequence[Buffer] = ()
    modules: frozenset[str] = frozenset()


def write(connections: Sequence[PeerConnection], request: Pickled, header: bytes) -> None:
    pieces = Frame(_CALL, header + request.body, request.buffers, request.generation).pieces()
    for connection in connections:
        for piece in pieces:
            connection.write(piece)


def send(connections: Sequence[PeerConnection], request: Pickled, header: bytes) -> list[bytes] | None:
    """Like `write`, but it may return each connection's pickled result. With None, all replies are still to be read.

    So whatever is slow, large, printed or raised is left to the caller's usual waits.
    """
    size, sockets = len(header) + len(request.body), []
    for connection in connections:
        if connection.socket:
            sockets.append(connection.socket)
    is_plain = size <= SMALL_BYTES and not (request.buffers or request.modules or request.flags & AS_JSON)
    if not (core and is_plain and len(sockets) == len(connections)):
        write(connections, request, header)
        return None
    frame = HEAD.pack(_CALL, 0, request.generation, size) + header + request.body
    pickles, sent, rest, error_number = core.round_trip(sockets, frame, connections[0].inbox)
    if len(pickles) == len(sockets):
        return pickles
    _take_over(connections, frame, sent, pickles, rest, error_number)
    return None


def send_to_all(
    lease: SequencerLease, requests: Sequence[Pickled], present: tuple[int, ...], call_id: int
) -> list[bytes] | None:
    """As `send`. Without a grant, the call to rank 0 also asks for one, and the others are called when it has come."""
    request, grant, connections = requests[0], lease.grant, lease.connections
    if grant and len(requests) == 1:
        return send(connections, request, pack_header(request.flags | TO_ALL, request.causes, present, call_id, grant))
    if grant is None:
        write(connections[:1], request, pack_header(request.flags | TO_ALL, request.causes, present, call_id))
        grant, connections, requests = lease.await_grant(), connections[1:], requests[1:] or requests
    each = [[connection] for connection in connections] if len(requests) > 1 else [connections]
    for some, request in zip(each, requests, strict=True):
        write(some, request, pack_header(request.flags | TO_ALL, request.causes, present, call_id, grant))
    return None


def _take_over(
    connections: Sequence[PeerConnection], frame: bytes, sent: int, pickles: list[bytes], rest: bytes, error_number: int
) -> None:
    """Go on from where `Core.round_trip` has stopped, and put back what it has read."""
    done, offset = divmod(sent, len(frame))
    if error_number:
        raise connections[done if done < len(connections) else len(pickles)].lost(error_number)
    for connection in connections[done:]:
        connection.write(frame[offset:])
        offset = 0
    for connection, body in zip(connections, pickles, strict=False):
        connection.unread(Frame(Kind.PICKLE, body).to_bytes())
    connections[len(pickles)].unread(rest)
