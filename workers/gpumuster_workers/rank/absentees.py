"""Makes work on some of a world's ranks fail when it needs the others, for which it would otherwise wait in vain."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import TracebackType

from gpumuster_core import text
from gpumuster_core.coordination import rendezvous
from gpumuster_core.errors import MismatchError
from gpumuster_core.system import threads
from gpumuster_workers.torch_compat import partners, registry
from gpumuster_workers.torch_compat.world import World

_LOOK_SECONDS = 0.1


class AbsenteeWatch:
    """Encloses work that only the ranks in `present` do, of the `size` that the world has. `what` is "run" or "call".

    A send, a receive, a new group or a tensor that needs an absent rank raises `MismatchError` before it begins.
    Collectives also begin in C++, as DDP's do, so they are noticed afterwards, by their count. Then the world is
    aborted, `stop` is called from another thread if the work is still going on, and the block raises `MismatchError`
    in place of whatever else it did. Groups that have no absent member can be used freely.
    """

    def __init__(
        self, world: World, present: Collection[int], size: int, what: str, stop: Callable[[], object] | None = None
    ) -> None:
        self.world = world
        self._present = present
        self._absent = set(range(size)).difference(present)
        self._what = what
        self._stop = stop
        self._begun: dict[str, int] = {}
        self._transfers = 0
        self._error: MismatchError | None = None
        self._is_over = False
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._begun = self.world.collectives_begun_by_backend()
        _patrol.add(self)
        partners.add(self)
        rendezvous.checks.append(self._refuse_round)

    def __exit__(self, _: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        rendezvous.checks.remove(self._refuse_round)
        partners.remove(self)
        _patrol.remove(self)
        with self._lock:
            self._is_over = True
            self._count()
        if self._error:
            self.world.abort()
            raise self._error.with_traceback(traceback) from None  # That shows where the work was waiting.

    def look(self) -> None:
        with self._lock:
            if not self._is_over:
                self._count()
            if self._error and not self._is_over:
                self._is_over = True
                if self._stop:
                    self._stop()
                self.world.abort()

    def making_group(self, ranks: Collection[int] | None) -> None:
        self._require("Making a process group", self._absent if ranks is None else ranks)

    @contextmanager
    def transferring(self, peer: int | None) -> Iterator[None]:
        """gloo counts sends and receives as collectives, so what is counted meanwhile is passed over."""
        if peer is not None or len(self._present) == 1:
            self._require("A send or receive", self._absent if peer is None else [peer])
        try:
            with self._lock:
                self._count()
                self._transfers += 1
            yield
        finally:
            with self._lock:
                self._transfers -= 1
                self._begun = self.world.collectives_begun_by_backend()

    def _refuse_round(self) -> None:
        if registry.current() is self.world:
            self._require("Making a tensor with stitch, put, zeros or load", self._absent)

    def _count(self) -> None:
        if self._transfers or self._error:
            return
        before, self._begun = self._begun, self.world.collectives_begun_by_backend()
        for key, begun in self._begun.items():
            if begun > before.get(key, 0):
                self._error = self._error or self._mismatch("A collective", self.world.ranks_behind(key))

    def _require(self, doing: str, ranks: Collection[int]) -> None:
        error = self._mismatch(doing, ranks)
        if error:
            raise error

    def _mismatch(self, doing: str, ranks: Collection[int]) -> MismatchError | None:
        missing = self._absent.intersection(ranks)
        if not missing:
            return None
        return MismatchError(
            f"{doing} needs {text.numbered('rank', missing)}, but this {self._what} is only on "
            f"{text.numbered('rank', self._present)}. Make the {self._what} on all ranks."
        )


class _Patrol:
    """One thread looks at all watches, and lasts a little longer than they do. So a short call starts no thread."""

    def __init__(self) -> None:
        self._watches: set[AbsenteeWatch] = set()
        self._is_running = False
        self._lock = threading.Lock()

    def add(self, watch: AbsenteeWatch) -> None:
        with self._lock:
            if not self._is_running:
                threads.start("absentees", self._keep_looking)
                self._is_running = True
            self._watches.add(watch)

    def remove(self, watch: AbsenteeWatch) -> None:
        with self._lock:
            self._watches.discard(watch)

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                watches = list(self._watches)
                if not watches:
                    self._is_running = False
                    return
            for watch in watches:
                watch.look()


_patrol = _Patrol()
