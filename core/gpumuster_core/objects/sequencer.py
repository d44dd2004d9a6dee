"""Rank 0's part in a spawn: it gives callers their turns, and starts a new epoch when the process group has failed."""

import threading
import time
from collections.abc import Callable

from gpumuster_core.errors import Error
from gpumuster_core.objects.lease import Grant
from gpumuster_core.objects.protocol import Epoch
from gpumuster_core.wire.server import Session

# After one rank has failed or the caller has gone, ranks that are still at it after this long may be waiting in a
# collective. Aborting the group at once would spoil what holds on to it, such as DDP, after every harmless error.
_PATIENCE_SECONDS = 1.0
_CALM_SECONDS = 0.1  # With no second caller for this long, the first may keep its turn between calls.
_WATCH_SECONDS = 0.2


class Sequencer:
    """`abort` is called, in a thread of this object's, with each epoch that has to be aborted on all ranks.

    After a call that has raised, `are_in_step` is asked whether all ranks began the same collectives in it.
    """

    def __init__(
        self,
        open_store: Callable[[], tuple[object, int]],
        abort: Callable[[Epoch], None],
        are_in_step: Callable[[Epoch], bool],
    ) -> None:
        self._open_store = open_store
        self._abort = abort
        self._are_in_step = are_in_step
        self._holder: Session | None = None
        self._last_holder: Session | None = None
        self._lease = 0
        self._contested = 0.0
        self._trouble_since: float | None = None
        self._refusal: Error | None = None
        self._changed = threading.Condition()
        self._stores: list[object] = []
        self._epoch = Epoch(0, 0)
        self._ended: list[Epoch] = []
        self._wake_watcher = threading.Event()
        self._begin_epoch()
        threading.Thread(target=self._watch, name="gpumuster-sequencer", daemon=True).start()

    def acquire(self, session: Session) -> Grant:
        """Wait for the lease."""
        with self._changed:
            while self._holder and not self._refusal:
                self._contested = time.monotonic()
                self._changed.wait(1)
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
        if has_raised and not self._are_in_step(epoch):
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
        store, port = self._open_store()
        self._stores = [*self._stores[-1:], store]
        self._epoch = Epoch(self._epoch.number + 1, port)

    def _watch(self) -> None:
        """The thread that took the turn may itself be stuck in a collective, so another one looks out for trouble."""
        while self._ended or not self._refusal:
            self._wake_watcher.wait(_WATCH_SECONDS)
            self._wake_watcher.clear()
            self._check_holder()
            while self._ended:
                self._abort(self._ended.pop(0))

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
