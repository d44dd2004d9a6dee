"""Reads a pickle as plain data. Nothing that it names is imported or called, so none of its code can run.

torch's own safe loader refuses a whole checkpoint for one object that it does not know, such as the run's arguments.
"""

import pickle
from dataclasses import dataclass
from typing import Any, ClassVar

from gpumuster_core.rows.io.files import Stream


class Record:
    """Stands in for an object: the `name` of what would have made it, and all that the pickle gives to that."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]  # What is put into a dictionary or appended to a list, with its key or place.

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.state, record.entries = arguments, None, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        self.entries.append((len(self.entries), value))

    def __call__(self, *arguments: Any) -> "Record":
        """A pickle may call what another call has returned, such as a method from `getattr`."""
        return Record(*arguments)


@dataclass(frozen=True, eq=False)
class Reference:
    """Something that the pickle leaves to the file around it, as torch does with the values of a tensor."""

    id: Any


# The unpickler in C allocates by the numbers that it reads, so one wrong bit in a file could exhaust the memory.
class _Reader(pickle._Unpickler):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self.references: list[Reference] = []

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, id: Any) -> Any:
        if id[0] == "module":  # torch's old format keeps the source of a module's class beside that class.
            return id[1]
        self.references.append(Reference(id))
        return self.references[-1]


def read(stream: Stream) -> Any:
    return _Reader(stream).load()


def read_with_references(stream: Stream) -> tuple[Any, list[Reference]]:
    reader = _Reader(stream)
    return reader.load(), reader.references
