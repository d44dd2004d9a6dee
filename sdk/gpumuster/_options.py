"""What `Group.options` sets, and what is said when something is started with an option that it cannot follow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from gpumuster_core import text
from gpumuster_core.errors import InvalidError
from gpumuster_core.system import warning

_PROCESS_WIDE = "That would change a rank's whole process, which objects share with runs."
_NOT_RETRIED = "Only runs are tried again."


@dataclass(frozen=True)
class Options:
    """`rank` is None until it is given, since even `rank=0` shows what the user expects."""

    timeout: float | None = None
    retries: int = 0
    env: Mapping[str, object] | None = None
    working_dir: str | os.PathLike[str] | None = None
    quiet: bool = False
    rank: int | None = None
    concurrent: bool = False
    name: str | None = None
    ranks: tuple[int, ...] | None = None

    def check_for_function(self) -> None:
        if self.rank is not None and self.ranks is None:
            _ignored("A run", "rank", f"It is on all ranks. For only that one, use options(ranks=[{self.rank}]).")
        self._check_for_run()

    def check_for_command(self) -> None:
        self._refuse_ranks("launch starts a command on every rank, as torchrun does", "Or run subprocess.run on them.")
        if self.rank is not None:
            _ignored("launch", "rank", "It starts the command on all ranks.")
        self._check_for_run()

    def check_for_collective(self, kind: str) -> None:
        self._refuse_ranks(f"{kind} needs every rank")
        if self.rank is not None:
            _ignored(kind, "rank", "All ranks take part. A collective that has a root takes root=.")
        if self.retries:
            _ignored(kind, "retries", _NOT_RETRIED)

    def check_for_tensor(self) -> None:
        self._refuse_ranks("A tensor has a shard on every rank")
        if self.rank is not None:
            _ignored("A new tensor", "rank", "It has a shard on every rank.")

    def check_for_spawn(self) -> None:
        self._refuse_ranks("spawn makes an instance on every rank", "To call only some, take a slice of the spawn.")
        if self.rank is not None:
            _ignored("spawn", "rank", "It makes an instance on every rank. For one instance, use share.")
        self._check_for_object("spawn")

    def check_for_share(self, name: str) -> None:
        if self.rank is None:
            self._refuse_ranks("share makes one object", "Choose its place with options(rank=...).")
        if self.name not in (None, name):
            _ignored("share", "name", f"The object's name is the first argument, {name!r}.")
        self._check_for_object("share")

    def _check_for_run(self) -> None:
        if self.concurrent:
            _ignored("A run", "concurrent", "A group's runs take turns. For work that overlaps, use share or spawn.")

    def _check_for_object(self, method: str) -> None:
        if self.env:
            _ignored(method, "env", f"{_PROCESS_WIDE} Pass the values as arguments.")
        if self.working_dir is not None:
            _ignored(method, "working_dir", f"{_PROCESS_WIDE} Give the object absolute paths.")
        if self.retries:
            _ignored(method, "retries", _NOT_RETRIED)

    def _refuse_ranks(self, why: str, remedy: str = "") -> None:
        if self.ranks is not None:
            chosen = text.numbered("rank", self.ranks)
            raise InvalidError(f"{why}, but the options choose {chosen}. Leave out ranks. {remedy}".rstrip())


def _ignored(what: str, option: str, why: str) -> None:
    warning.warn(f"{what} ignores options({option}=...). {why}")
