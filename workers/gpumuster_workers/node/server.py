"""The node server: it holds the names and rows of every group on its node, in a process apart from the ranks."""

import os
import socket
import threading
from contextlib import ExitStack
from dataclasses import dataclass

from gpumuster_core.compiled import core
from gpumuster_core.coordination.rendezvous import Rendezvous
from gpumuster_core.replay.node import ReplayServer
from gpumuster_core.rows.holder import NodeStore, Store
from gpumuster_core.rows.io.loading import Loader
from gpumuster_core.rows.io.restoring import Restorer
from gpumuster_core.rows.io.saving import Saver
from gpumuster_core.rows.staging import Fetcher, StagedBlocks
from gpumuster_core.rows.training.updater import Updater
from gpumuster_core.system.folders import temporary_folder
from gpumuster_core.system.memory import Budget, tensor_memory
from gpumuster_core.weights.copies import Copies, CopyServer
from gpumuster_core.weights.versions import VersionServer
from gpumuster_core.wire.activity import Activity
from gpumuster_core.wire.frames import Kind
from gpumuster_core.wire.loops import Loops
from gpumuster_core.wire.messages import Request, answers, dispatcher
from gpumuster_core.wire.server import Handler, Server, Session
from gpumuster_workers.node.events import SERVICE, Flush, NamesChanged, NodeEvent, Publisher, Used
from gpumuster_workers.node.roster import Member, Roster

SCRATCH_VARIABLE = "GPUMUSTER_SCRATCH_FOLDER"
"""Names a folder that is removed even if the node server is killed."""


@dataclass(frozen=True)
class FindScratchFolder(Request[str]):
    """Asks for a folder on the node that is removed with the group."""


def serving(
    store: Store, *others: object, staged: StagedBlocks | None = None, activity: Activity | None = None
) -> dict[int, Handler]:
    """The handlers of a holder of rows, which also answers the requests of these others."""
    activity = activity or Activity()
    updater = Updater(store)
    files = Loader(store), Saver(store), Restorer(store)
    requests = dispatcher(store, store.directory, *files, Fetcher(store, staged), updater, *others, activity=activity)
    of_rows = updater.handlers() | store.handlers() | (staged.handlers() if staged else {})
    return {Kind.JSON: requests, **{kind: activity.counting(handler) for kind, handler in of_rows.items()}}


class Tenant:
    """What a node holds for one group."""

    def __init__(
        self, group: str, node: int, rank_nodes: tuple[int, ...], budget: Budget, copies: Copies, wake: threading.Event
    ) -> None:
        self.roster = Roster(group, wake)
        self._group = group
        self._is_first_node = node == 0
        self._generations: list[int] = []
        self.rendezvous = Rendezvous(len(rank_nodes))
        self.store = NodeStore(node, rank_nodes, budget)
        self._staged = StagedBlocks(budget)
        self._weights = CopyServer(copies, self.store)
        self._replay = ReplayServer(self.store, node, budget)
        self._activity = Activity()
        self._cleanup = ExitStack()
        scratch = temporary_folder("gpumuster-group-", os.environ.get(SCRATCH_VARIABLE))
        self._scratch = self._cleanup.enter_context(scratch)

    def handlers(self) -> dict[int, Handler]:
        others = self.roster, self.rendezvous, self._replay, VersionServer(self.store), self._weights
        return (
            serving(self.store, self, *others, staged=self._staged, activity=self._activity) | self._replay.handlers()
        )

    @answers
    def scratch_folder(self, session: Session, request: FindScratchFolder) -> str:
        return str(self._scratch)

    def events(self, *, flush: bool, afresh: bool) -> list[NodeEvent]:
        found = self.roster.events(flush=flush, afresh=afresh)
        generations = self.store.directory.generations() if self._is_first_node else []
        if generations != self._generations:
            self._generations = generations
            found.append(NamesChanged(self._group))
        return found

    def take_use(self) -> bool:
        """Each source is asked, so that none reports the same use again."""
        ranks = [member.take_use() for member in self.roster.members()]
        return any([self.store.take_use(), self._activity.take_use(), *ranks])

    def close(self) -> None:
        self.store.close()
        self._weights.close()
        self._cleanup.close()


class NodeServer:
    def __init__(self, address: str, host: str | None = None) -> None:
        self._server = Server(address, Loops(core) if core else None)
        self._budget = Budget(host or socket.gethostname(), tensor_memory())
        self._copies = Copies(self._budget)
        self.endpoint = self._server.endpoint
        self.tenants: dict[str, Tenant] = {}
        self._wake = threading.Event()

    def publish_events(self, secret: str) -> Publisher:
        """To a service that knows this secret."""
        publisher = Publisher(self._events, self._wake, self._take_use)
        self._server.admit(SERVICE, secret, {Kind.JSON: publisher.serve})
        return publisher

    def open(self, group: str, secret: str, node: int, rank_nodes: tuple[int, ...]) -> Tenant:
        """Start serving a group, as the node at position `node` among its nodes."""
        tenant = self.tenants[group] = Tenant(group, node, rank_nodes, self._budget, self._copies, self._wake)
        self._server.admit(group, secret, tenant.handlers(), tenant.store.segments)
        return tenant

    def close(self, group: str) -> None:
        self._server.expel(group)
        if group in self.tenants:
            self.tenants.pop(group).close()

    def members(self) -> list[Member]:
        """The ranks of all groups."""
        return [member for tenant in list(self.tenants.values()) for member in tenant.roster.members()]

    def _take_use(self) -> list[Used]:
        return [Used(group) for group, tenant in list(self.tenants.items()) if tenant.take_use()]

    def _events(self, flush: Flush | None, afresh: bool) -> list[NodeEvent]:
        tenants = [tenant for group, tenant in list(self.tenants.items()) if flush is None or group == flush.group]
        unfinished_lines = bool(flush and flush.unfinished_lines)
        return [event for tenant in tenants for event in tenant.events(flush=unfinished_lines, afresh=afresh)]
