"""One conversation between the user and pdb on a rank."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto

from gpumuster_core.debugging import protocol
from gpumuster_core.debugging.console import Console, NoInputError, show
from gpumuster_core.debugging.protocol import Attach, Leave, Talk, Turn
from gpumuster_core.errors import Error
from gpumuster_core.link.connection import PeerConnection, deadline_in, has_passed
from gpumuster_core.link.membership import Peer
from gpumuster_core.link.pool import Exchange, Link
from gpumuster_core.wire.messages import Reply, Request

_LEAVE_SECONDS = 1.0


class Ending(Enum):
    MISSED = auto()  # The stop was over, or had a debugger.
    OVER = auto()  # The code has gone on, or has been cancelled, or its rank is lost.
    TAKEN = auto()  # Another debugger has attached.
    LEFT = auto()  # Input or time has run out.


@dataclass(frozen=True)
class Patience:
    """How long the client waits: until a time on the monotonic clock, or until a function says so."""

    deadline: float | None = None
    is_abandoned: Callable[[], bool] | None = None

    def is_over(self) -> bool:
        return has_passed(self.deadline) or bool(self.is_abandoned and self.is_abandoned())


_ENDLESS = Patience()


class Conversation:
    """It has a connection of its own, so the rank notices when this process goes away.

    If input ends after a command, the code goes on. If it ends before, the rank waits for another debugger, unless
    the user counts as `has_spoken`. So it does after Ctrl-C, and when `patience` is over.
    """

    def __init__(
        self, link: Link, rank: int, console: Console, patience: Patience = _ENDLESS, *, has_spoken: bool = False
    ) -> None:
        self.has_spoken = has_spoken
        self._link = link
        self._peer = link.ranks[rank]
        self._console = console
        self._patience = patience
        self._turn = Turn("busy")

    def hold(self, stop: str, *, take_over: bool) -> Ending:
        try:
            connection = self._link.connect(self._peer, self._patience.deadline)
        except Error:
            return Ending.MISSED
        with closing(connection):
            ending, resume = Ending.LEFT, False
            try:
                is_attached = self._ask(connection, Attach(stop, take_over))
                ending = self._take_turns(connection) if is_attached else Ending.MISSED
            except EOFError:
                resume = self.has_spoken or self._console.is_live
            except NoInputError:
                pass
            except Error as error:
                if not self._patience.is_over():
                    show(f"{error}\n")
                    ending = Ending.OVER
            finally:
                if ending is Ending.LEFT:
                    self._leave(connection, resume=resume)
        return ending

    def _take_turns(self, connection: PeerConnection) -> Ending:
        def is_wanted() -> bool:
            # An error must not pass through the console, which would take it for a fault of its stream.
            with suppress(Error):
                self._turn = self._ask(connection, Talk())
                return self._turn.state == "reading" and not self._patience.is_over()
            self._turn = Turn("cancelled")
            return False

        while self._turn.state in ("busy", "reading"):
            if self._patience.is_over():
                return Ending.LEFT
            line = None
            if self._turn.state == "reading":
                line = self._console.read(self._turn.prompt, is_wanted)
                if line is None:
                    continue
                self.has_spoken = True
            self._turn = self._ask(connection, Talk(line and protocol.sendable(line)))
            show(self._turn.output)
        if self._turn.state == "taken":
            show(f"Another debugger has taken over rank {self._peer.number}.\n")
            return Ending.TAKEN
        if self._patience.is_over():
            return Ending.LEFT
        if self._turn.state == "cancelled":
            show(f"Rank {self._peer.number} is no longer at the breakpoint.\n")
        return Ending.OVER

    def _ask(self, connection: PeerConnection, request: Request[Reply]) -> Reply:
        return Exchange(self._link, self._patience.deadline, {self._peer: connection}).ask(self._peer, request)

    def _leave(self, attached: PeerConnection, *, resume: bool) -> None:
        """If this fails, the rank finds the connection closed, and goes on."""
        with suppress(Error):
            ask_apart(self._link, self._peer, Leave(attached.session_id.hex(), resume), deadline_in(_LEAVE_SECONDS))


def ask_apart(link: Link, peer: Peer, request: Request[Reply], deadline: float | None) -> Reply:
    """On a new connection, so that the answer depends on no thread that serves calls, and may be the stopped one."""
    with closing(link.connect(peer, deadline)) as connection:
        return Exchange(link, deadline, {peer: connection}).ask(peer, request)
