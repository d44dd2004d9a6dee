"""Keeps the state file up to date, in the background."""

from collections.abc import Sequence

from gpumuster_core import codec
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.models import Node
from gpumuster_service.disk import Writer
from gpumuster_service.groups import state

_DISK_SECONDS = 1  # A client is kept waiting for a slow disk for this long at most.


class StateFile:
    """It starts with the groups that were read, so that a crash during their adoption loses none."""

    def __init__(self, home: StateDir, saved: state.State) -> None:
        self._saved = saved
        self._nodes: Sequence[Node] = saved.nodes
        self._encoded_nodes = codec.encode(saved.nodes)
        self._groups = {group.id: codec.encode(group) for group in saved.groups}
        self._writer = Writer(home.path)

    async def open(self) -> None:
        """The namespace is on the disk, twice, before anything is made in it."""
        self._writer.write(state.NAMESPACE_FILE, lambda: [f"{self._saved.namespace}\n".encode()])
        self._write()
        await self.settle()

    def save_nodes(self, nodes: Sequence[Node]) -> None:
        if nodes != self._nodes:
            self._nodes, self._encoded_nodes = nodes, codec.encode(nodes)
            self._write()

    def save_group(self, group: state.SavedGroup) -> None:
        self._groups[group.id] = codec.encode(group)
        self._write()

    def remove_group(self, id: str) -> None:
        if self._groups.pop(id, None):
            self._write()

    async def settle(self) -> None:
        """Wait until the next service would know what a client is about to be told."""
        await self._writer.settle(state.FILE, _DISK_SECONDS)

    def _write(self) -> None:
        self._writer.write(state.FILE, lambda: state.encode(self._saved, self._encoded_nodes, self._groups.values()))
