"""An iterator that stays on its rank. It lives as long as its connection, so nothing has to count references."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpumuster_core.errors import StateError
from gpumuster_core.link.connection import PeerConnection

END = object()


class Cursor(Iterator[Any]):
    """`advance` fetches the next item over the connection, or `END`."""

    def __init__(self, name: str, connection: PeerConnection, advance: Callable[[PeerConnection], Any]) -> None:
        self._name = name
        self._connection: PeerConnection | None = connection
        self._advance = advance
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def __next__(self) -> Any:
        if os.getpid() != self._pid:
            raise StateError(f"An iterator over {self._name} belongs to the process that began it. Begin another here.")
        with self._lock:
            item = END if self._connection is None else self._advance(self._connection)
        if item is END:
            self.close()
            raise StopIteration
        return item

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and os.getpid() == self._pid:
            connection.close()

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator over a shared object stays in its process")
