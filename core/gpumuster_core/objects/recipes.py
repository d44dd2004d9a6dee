"""Keeps what a spawn was made from on each node's disk, where it outlives the ranks."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gpumuster_core import limits, text
from gpumuster_core.errors import StateError
from gpumuster_core.wire.frames import Frame

Part = Literal["constructor", "class"]
"""The call that made the spawn, and the class that `gm.reload` has given it last."""


class Recipes:
    """A node's ranks share `folder`, and only one of them `writes`."""

    def __init__(self, folder: Path, *, writes: bool) -> None:
        self._folder = folder
        self._writes = writes

    def save(self, generation: int, part: Part, packed: Frame) -> None:
        """A spawn works without its recipe. So if there is no room, only `load` complains."""
        if not self._writes:
            return
        path, pieces = self._path(generation, part), packed.pieces()
        try:
            if sum(memoryview(piece).nbytes for piece in pieces) <= limits.CODE_BYTES:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(pieces)
                return
        except OSError:
            pass
        self.remove(generation)

    def load(self, generation: int, part: Part) -> Frame | None:
        """A spawn that has never been reloaded has no class."""
        with suppress(FileNotFoundError):
            return Frame.from_bytes(self._path(generation, part).read_bytes())
        if part == "class":
            return None
        raise StateError(
            "The spawn's class and arguments were not kept, because they take more than "
            f"{text.size(limits.CODE_BYTES)} or the node's disk was full. Drop the spawn and make it again."
        )

    def remove(self, generation: int) -> None:
        shutil.rmtree(self._folder / str(generation), ignore_errors=True)

    def _path(self, generation: int, part: Part) -> Path:
        return self._folder / str(generation) / part
