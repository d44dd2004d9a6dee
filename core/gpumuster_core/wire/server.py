"""A socket server, shared by node servers and ranks.

Each connection has a thread. In a compiled node server it has one only for a request that is not about rows, and is
otherwise left to the `Loops`.
"""

import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpumuster_core import limits
from gpumuster_core.compiled import Segments
from gpumuster_core.errors import Error, InvalidError, LimitError
from gpumuster_core.system import network, threads
from gpumuster_core.system.forks import closed_in_children
from gpumuster_core.wire import handshake
from gpumuster_core.wire.frames import Buffer, Connection, Frame, Kind, tune
from gpumuster_core.wire.loops import Loops

log = logging.getLogger("gpumuster")

_PROMPT_MILLISECONDS = 50


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens. `local` names an abstract Unix socket, which only the same machine can reach."""

    address: str
    port: int
    local: str


class Session(Connection):
    """The server's end of a connection. What is put on `cleanup` runs when the client goes, however it goes."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self.socket = sock
        self.id = handshake.new_nonce()
        self.group = ""  # The one that the client has named in the handshake.
        self.ended = threading.Event()
        self.cleanup = ExitStack()
        self.memo: Any = None  # For a handler to keep something between requests.
        self.last_object = 0  # The generation of the object that the client has called last.
        self.keeps_thread = False  # It will not ask for rows, so it is not left to the loops between requests.
        self.unsent = b""
        self.sending = threading.RLock()  # For a handler that sends from several threads.

    def send_descriptors(self, descriptors: list[int]) -> None:
        self.send(Frame.of_json(None))
        self.read(1)
        socket.send_fds(self.socket, [b"\0"], descriptors)

    def report(self, nbytes: int) -> None:
        self.send(Frame(Kind.PROGRESS, key=nbytes))

    def send_promptly(self, frame: Frame | bytes, milliseconds: int = _PROMPT_MILLISECONDS) -> None:
        """Send for as long as the client keeps reading. A copy of what is left stays in `unsent`, for `flush`."""
        pieces: list[Buffer] = [frame] if isinstance(frame, bytes) else frame.pieces()
        if self.unsent:
            pieces.insert(0, self.unsent)
            self.unsent = b""
        while pieces:
            try:
                sent = self.socket.send(pieces[0], socket.MSG_DONTWAIT)
            except BlockingIOError:
                poll = select.poll()
                poll.register(self.socket, select.POLLOUT)
                if not poll.poll(milliseconds):
                    self.unsent = b"".join(pieces)
                    return
                continue
            if sent < len(pieces[0]):
                pieces[0] = memoryview(pieces[0])[sent:]
            else:
                del pieces[0]

    def flush(self) -> None:
        unsent, self.unsent = self.unsent, b""
        if unsent:
            self.socket.sendall(unsent)

    def client_has_gone(self) -> bool:
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


Handler = Callable[[Session, Frame], Frame | None]
"""Returns the reply, or None if it has sent the reply itself."""


@dataclass(frozen=True)
class _Tenant:
    secret: str
    handlers: Mapping[int, Handler]
    segments: Segments | None
    sockets: set[socket.socket] = field(default_factory=set)


class Server:
    """Serves the groups that have been admitted, each to those who know its secret."""

    def __init__(self, address: str, loops: Loops | None = None) -> None:
        self._loops = loops
        self._tenants: dict[str, _Tenant] = {}
        self._sessions: dict[bytes, Session] = {}
        self._unauthenticated: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        tcp = network.listen(address)
        self.endpoint = Endpoint(address, tcp.getsockname()[1], f"gpumuster-{secrets.token_hex(12)}")
        local = socket.socket(socket.AF_UNIX)
        local.bind("\0" + self.endpoint.local)
        local.listen(socket.SOMAXCONN)
        self._listeners = (tcp, local)
        for listener in self._listeners:
            closed_in_children(listener)
            threads.start("accept", self._accept, listener)

    def admit(self, group: str, secret: str, handlers: Mapping[int, Handler], segments: Segments | None = None) -> None:
        self._tenants[group] = _Tenant(secret, {**handlers, Kind.SETTLE: self._settle}, segments)

    def expel(self, group: str) -> None:
        """Stop serving a group, and hang up on its clients."""
        tenant = self._tenants.pop(group, None)
        if tenant:
            for sock in list(tenant.sockets):
                _hang_up(sock)

    def close(self) -> None:
        for listener in self._listeners:
            _hang_up(listener)
            listener.close()
        for group in list(self._tenants):
            self.expel(group)

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                sock, _ = listener.accept()
            except OSError:
                time.sleep(0.05)  # Out of descriptors, or closed.
                continue
            closed_in_children(sock)
            with self._lock:
                # The oldest one makes room, so silent connections cannot keep a real client out.
                if len(self._unauthenticated) >= limits.UNAUTHENTICATED_CONNECTIONS:
                    oldest = next(iter(self._unauthenticated))
                    _hang_up(oldest)
                    del self._unauthenticated[oldest]
                self._unauthenticated[sock] = None
            try:
                threads.start("connection", self._welcome, sock)
            except LimitError as error:
                log.warning("A connection was turned away. %s", error)
                with self._lock:
                    self._unauthenticated.pop(sock, None)
                sock.close()

    def _welcome(self, sock: socket.socket) -> None:
        session, tenant = Session(sock), None
        self._sessions[session.id] = session
        try:
            with suppress(OSError):
                tenant = self._identify(session)
        finally:
            if tenant is None:
                self._end(session)
        if tenant:
            self._serve(session, tenant)

    def _serve(self, session: Session, tenant: _Tenant) -> None:
        """Answer requests until the client goes, or the loops have taken the connection."""
        is_adopted = False
        try:
            with suppress(OSError):
                try:
                    while not is_adopted:
                        is_adopted = self._leave_to_loops(session, tenant)
                        if not is_adopted:
                            _answer(session, session.receive(), tenant.handlers)
                except LimitError as error:
                    session.send(Frame.of_error(error))
        finally:
            if not is_adopted:
                self._end(session)

    def _leave_to_loops(self, session: Session, tenant: _Tenant) -> bool:
        """False if there are none, or if a request has been read that this thread has to answer first."""
        if self._loops is None or tenant.segments is None or session.has_read_ahead or session.keeps_thread:
            return False
        self._loops.adopt(session.socket, tenant.segments, partial(self._resume, session, tenant))
        return True

    def _resume(self, session: Session, tenant: _Tenant, read: bytes | None) -> None:
        """Even ending takes a thread, since a session's clean-up may free a large tensor."""
        try:
            if read:
                session.unread(read)
                threads.start("connection", self._serve, session, tenant)
            else:
                threads.start("connection", self._end, session)
        except LimitError as error:
            log.warning("A connection was ended. %s", error)
            with suppress(OSError):
                session.send_promptly(Frame.of_error(LimitError(f"The node server on {socket.gethostname()}: {error}")))
            self._end(session)

    def _end(self, session: Session) -> None:
        del self._sessions[session.id]
        session.ended.set()
        try:
            session.cleanup.close()
        except Exception:
            log.exception("Cleaning up after a client failed")
        finally:
            session.close()

    def _settle(self, session: Session, request: Frame) -> Frame:
        """End the sessions with these ids. By the reply, each request of theirs has been carried out or never will."""
        ids, size = bytes(request.body), handshake.NONCE_BYTES
        for start in range(0, len(ids), size):
            other = self._sessions.get(ids[start : start + size])
            if other and other is not session and other.group == session.group:
                _hang_up(other.socket)
                while not other.ended.wait(1):
                    if session.client_has_gone():
                        raise ConnectionResetError
        return Frame.of_json(None)

    def _identify(self, session: Session) -> _Tenant | None:
        sock = session.socket
        try:
            tune(sock)
            sock.settimeout(limits.HANDSHAKE_SECONDS)
            group = handshake.challenge(session, partial(self._secret_for, session), session.id)
        finally:
            with self._lock:
                self._unauthenticated.pop(sock, None)
        tenant = None if group is None else self._tenants.get(group)
        if tenant is None:
            return None
        sock.settimeout(None)
        tenant.sockets.add(sock)
        session.cleanup.callback(partial(tenant.sockets.discard, sock))
        return tenant if group in self._tenants else None

    def _secret_for(self, session: Session, group: str) -> str | None:
        session.group = group  # Before the welcome goes out, since the client may give the session up at once.
        tenant = self._tenants.get(group)
        return tenant.secret if tenant else None


def _answer(session: Session, request: Frame, handlers: Mapping[int, Handler]) -> None:
    try:
        if request.kind not in handlers:
            raise InvalidError(f"This server takes no frames of kind {request.kind}.")
        reply = handlers[request.kind](session, request)
    except Exception as error:
        reply = error_reply(error)
    session.flush()
    if reply is not None:
        session.send(reply)


def error_reply(error: Exception) -> Frame:
    """What a client is told when a handler has raised. If it is the connection that has failed, that is raised."""
    if isinstance(error, Error):
        return Frame.of_error(error)
    if isinstance(error, ConnectionError):
        raise error
    log.error("A request failed", exc_info=error)
    return Frame.of_error(Error(f"{type(error).__name__} on {socket.gethostname()}: {error}"))


def _hang_up(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
