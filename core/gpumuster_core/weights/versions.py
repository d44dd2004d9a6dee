"""The first node's side of a set of weights: it numbers the versions, and knows which node has the latest.

The number is also the one value of the tensor that has the weights' name, so asking for it is a gather.
"""

import threading
from dataclasses import dataclass

import numpy as np

from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import NotFoundError
from gpumuster_core.rows.holder import Held, Store
from gpumuster_core.serialization import specs
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session

VERSION_NUMBER = Spec((1,), "int64")

Specs = dict[str, Spec | None]
"""The keys of a `state_dict`. One whose value is no tensor has None."""


@dataclass(frozen=True)
class Latest:
    """A version, and the position of the node that it was published on. That node knows it by the `token`."""

    version: int = 0
    node: int = 0
    token: int = 0


@dataclass(frozen=True)
class OpenWeights(Request[None]):
    entry: TensorEntry


@dataclass(frozen=True)
class ListSpecs(Request[Specs | None]):
    """Those of the first version, which all later ones have too. None if there is no version yet."""

    generation: int


@dataclass(frozen=True)
class Announce(Request[int]):
    """A node has a whole new version. The reply is its number. A publisher that has checked its `specs` omits them."""

    generation: int
    node: int
    token: int
    specs: Specs | None


@dataclass(frozen=True)
class AwaitVersion(Request[Latest]):
    """The reply comes as soon as there is a version above `newer_than`, or else after that many seconds."""

    generation: int
    newer_than: int
    seconds: float


class Versions:
    def __init__(self, number: Held) -> None:
        self.specs: Specs | None = None
        self._number = number
        self._latest = Latest()
        self._is_closed = False
        self._changed = threading.Condition()

    def announce(self, request: Announce) -> int:
        number = self._number
        with self._changed:
            if request.specs and self.specs:
                require_fitting(request.specs, "The state_dict", self.specs, number.entry.name)
            self.specs = self.specs or request.specs
            latest = Latest(self._latest.version + 1, request.node, request.token)
            value = np.array([latest.version], np.int64).view(number.cell)
            if not number.rows.change(np.zeros(1, np.int64), value, add=False):
                raise dropped()
            self._latest = latest
            self._changed.notify_all()
        return latest.version

    def wait(self, newer_than: int, seconds: float) -> Latest:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._latest.version > newer_than, seconds)
            if self._is_closed:
                raise dropped()
            return self._latest

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


class VersionServer:
    def __init__(self, store: Store) -> None:
        self._store = store

    @answers
    def open_weights(self, session: Session, request: OpenWeights) -> None:
        self._store.attach(session, request.entry, Versions(self._store.find(request.entry.generation)))

    @answers
    def list_specs(self, session: Session, request: ListSpecs) -> Specs | None:
        return self._find(request.generation).specs

    @answers
    def announce(self, session: Session, request: Announce) -> int:
        return self._find(request.generation).announce(request)

    @answers
    def await_version(self, session: Session, request: AwaitVersion) -> Latest:
        return self._find(request.generation).wait(request.newer_than, request.seconds)

    def _find(self, generation: int) -> Versions:
        versions = self._store.attached(generation, Versions)
        if versions is None:
            raise dropped()
        return versions


def require_fitting(given: Specs, subject: str, expected: Specs, name: str) -> None:
    differ_by_prefix = given.keys().isdisjoint(expected) and any(
        key.startswith(("module.", "_orig_mod.")) for key in [*given, *expected]
    )
    advice = " DDP and torch.compile put a prefix before each key. Use the model inside them." * differ_by_prefix
    specs.require_same(given, subject, expected, f"the weights {name!r}", advice)


def dropped() -> NotFoundError:
    return NotFoundError("The weights have been dropped. If their name is in use again, ask for a new handle.")
