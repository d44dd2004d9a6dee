"""Rank 0's part in a spawn: it grants the lease to one caller at a time, and starts a new epoch after a failure.

A caller that is stopped while it has the lease would keep all others waiting. So while somebody waits, the ranks are
asked what they are doing for the holder, and after a silence timeout in which they only wait for it, it is revoked.
"""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Protocol

from gpumuster_core.errors import Error, StateError
from gpumuster_core.link.connection import LOOKS
from gpumuster_core.objects.protocol import Epoch, Grant
from gpumuster_core.system import threads
from gpumuster_core.wire.server import Session

log = logging.getLogger("gpumuster")

# After one rank has failed or the caller has gone, ranks that are still at it after this long may be waiting in a
# collective. Aborting the group at once would spoil what holds on to it, such as DDP, after every harmless error.
_PATIENCE_SECONDS = 1.0
_CALM_SECONDS = 0.1  # With no second caller for this long, the first may keep its lease between calls.
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class LeaseUse:
    """The latest call that one rank has got under a lease, or 0, and whether the rank is still at work on it."""

    call_id: int = 0
    is_running: bool = False


class LeaseLog:
    """Every rank's record of the calls to all ranks of one spawn. It refuses those whose lease has been revoked."""

    def __init__(self) -> None:
        self.running: set[int] = set()
        """The ids of the calls that have begun. Whoever ends one takes it out."""
        self._lease = self._call_id = self._revoked = 0
        self._lock = threading.Lock()

    def begin(self, lease: int, call_id: int) -> None:
        with self._lock:
            if lease <= self._revoked:
                raise StateError(
                    "This process was stopped or silent, in a call to all ranks, for longer than "
                    "GPUMUSTER_SILENCE_TIMEOUT, so other callers went ahead. The call may have run on only some ranks."
                )
            self._lease, self._call_id = lease, call_id
            self.running.add(call_id)

    @property
    def highest_lease(self) -> int:
        return max(self._lease, self._revoked)

    def report(self, lease: int, *, revoke: bool) -> LeaseUse:
        with self._lock:
            if revoke:
                self._revoked = max(self._revoked, lease)
            return LeaseUse(self._call_id, self._call_id in self.running) if lease == self._lease else LeaseUse()


class Ranks(Protocol):
    """What the sequencer needs of the ranks of its spawn."""

    def open_store(self) -> tuple[object, int]:
        """A store at which a new process group can form, and its port. It is open while something refers to it."""

    def abort(self, epoch: Epoch) -> None:
        """Abort this epoch's process group on all ranks."""

    def are_in_step(self, epoch: Epoch) -> bool:
        """Whether all ranks began the same collectives in the last call."""

    def use_of(self, lease: int, *, revoke: bool) -> list[LeaseUse] | None:
        """Every rank's `LeaseLog.report`, or None unless all answer."""


@dataclass
class _Stall:
    """For how many `looks` in a row the ranks have given this same report on a lease that others are waiting for."""

    lease: int
    next_look: float
    uses: list[LeaseUse] | None = None
    looks: int = 0


class Sequencer:
    """Its epochs and leases are numbered from the one after `epoch` and `lease`."""

    def __init__(self, ranks: Ranks, silence_timeout: float, epoch: int = 0, lease: int = 0) -> None:
        self._ranks = ranks
        self._look_seconds = silence_timeout / LOOKS
        self._waiting = 0
        self._stall = _Stall(0, 0)
        self._holder: Session | None = None
        self._last_holder: Session | None = None
        self._lease = lease
        self._contested = 0.0
        self._trouble_since: float | None = None
        self._refusal: Error | None = None
        self._changed = threading.Condition()
        self._stores: list[object] = []
        self._epoch = Epoch(epoch, 0)
        self._ended: list[Epoch] = []
        self._wake_watcher = threading.Event()
        self._begin_epoch()
        threads.start("sequencer", self._watch)

    @property
    def highest(self) -> tuple[int, int]:
        """The numbers of the latest epoch and lease."""
        return self._epoch.number, self._lease

    def acquire(self, session: Session) -> Grant:
        """Wait for the lease."""
        with self._changed:
            while self._holder and not self._refusal:
                self._contested = time.monotonic()
                self._waiting += 1
                self._changed.wait(1)
                self._waiting -= 1
                if session.client_has_gone():
                    self._changed.notify()
                    raise ConnectionResetError
            if self._refusal:
                raise Error.from_problem(self._refusal.to_problem())
            if self._last_holder is not session:
                self._contested = time.monotonic()
            self._holder = self._last_holder = session
            self._lease += 1
            return Grant(self._lease, self._epoch, time.monotonic() > self._contested + _CALM_SECONDS)

    def release(self, session: Session) -> None:
        with self._changed:
            if self._holder is not session:
                return
            epoch, has_raised = self._epoch, self._trouble_since is not None
            self._trouble_since = None
        if has_raised and not self._ranks.are_in_step(epoch):
            self.end_epoch(epoch)
        with self._changed:
            if self._holder is session:
                self._holder = self._trouble_since = None
                self._changed.notify()

    def note_raised(self, epoch: Epoch) -> None:
        """A method has raised on some rank. The epoch ends unless the others finish soon."""
        with self._changed:
            if self._holder and epoch == self._epoch:
                self._trouble_since = self._trouble_since or time.monotonic()

    def end_epoch(self, epoch: Epoch) -> None:
        with self._changed:
            if epoch == self._epoch and not self._refusal:
                self._trouble_since = None
                self._begin_epoch()
                self._ended.append(epoch)
                self._wake_watcher.set()

    def close(self, refusal: Error, *, abort: bool) -> None:
        """No call to all ranks can work any more. Callers get `refusal` from now on."""
        with self._changed:
            if abort and not self._refusal:
                self._ended.append(self._epoch)
            self._refusal = refusal
            self._changed.notify_all()
            self._wake_watcher.set()

    def _begin_epoch(self) -> None:
        """The last store is kept for ranks that are late, which would otherwise knock on a closed port."""
        store, port = self._ranks.open_store()
        self._stores = [*self._stores[-1:], store]
        self._epoch = Epoch(self._epoch.number + 1, port)

    def _watch(self) -> None:
        """The thread that took the lease may itself be stuck in a collective, so another one looks out for trouble."""
        while self._ended or not self._refusal:
            self._wake_watcher.wait(_WATCH_SECONDS)
            self._wake_watcher.clear()
            try:
                self._check_holder()
                self._check_stall()
            except Exception:  # There may be no descriptor for a new store just now.
                log.exception("The sequencer of a spawn failed, and tries again")
            while self._ended:
                self._ranks.abort(self._ended.pop(0))

    def _check_holder(self) -> None:
        with self._changed:
            holder = self._holder
            gone = holder is not None and holder.client_has_gone()
            if gone:
                self.note_raised(self._epoch)
            if self._trouble_since and time.monotonic() > self._trouble_since + _PATIENCE_SECONDS:
                self.end_epoch(self._epoch)
                if holder and gone:
                    self.release(holder)

    def _check_stall(self) -> None:
        with self._changed:
            holder, lease, epoch = self._holder, self._lease, self._epoch
            if not (holder and self._waiting):
                return
        if self._stall.lease != lease:
            self._stall = _Stall(lease, time.monotonic() + self._look_seconds)
        stall = self._stall
        if time.monotonic() < stall.next_look:
            return
        uses = self._ranks.use_of(lease, revoke=False)
        if uses is None or _is_at_work(uses):
            stall.looks = 0
        else:
            stall.looks = stall.looks + 1 if uses == stall.uses else 1
        stall.uses, stall.next_look = uses, time.monotonic() + self._look_seconds
        if stall.looks >= LOOKS:
            self._revoke(holder, lease, epoch)

    def _revoke(self, holder: Session, lease: int, epoch: Epoch) -> None:
        """The process group is kept unless a call has reached only some ranks."""
        uses = self._ranks.use_of(lease, revoke=True)
        if uses is not None and _is_at_work(uses):  # The holder has woken just in time for this one call.
            return
        if uses is None or not _have_the_same_call(uses):
            self.end_epoch(epoch)
        if self._lease == lease:
            self.release(holder)


def _have_the_same_call(uses: list[LeaseUse]) -> bool:
    return len({use.call_id for use in uses}) == 1


def _is_at_work(uses: list[LeaseUse]) -> bool:
    """Otherwise the ranks are waiting for the caller: to send its call to the rest, or to give the lease back."""
    return _have_the_same_call(uses) and any(use.is_running for use in uses)
