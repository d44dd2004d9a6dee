"""Waits for runs in threads, for tasks that await them."""

import asyncio
import contextvars
import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpumuster_core.errors import Error
from gpumuster_core.system import threads

_MOST_FOLLOWED = 16  # Each takes a thread and a connection, and a group may have a thousand runs queued.
_SURVEY_SECONDS = 0.25

Follow = Callable[[Callable[[], bool]], Any]
"""Waits for a run and gives its result. It may give up once the function that it is passed returns True."""


@dataclass(eq=False)
class _Wait:
    run: str
    follow: Follow
    outcome: Future[Any] = field(default_factory=Future)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # It tells a notebook the cell.

    def see_through(self) -> None:
        try:
            result = None if self.outcome.cancelled() else self.context.run(self.follow, self.outcome.cancelled)
        except BaseException as error:
            if self.outcome.set_running_or_notify_cancel():
                self.outcome.set_exception(error)
        else:
            if self.outcome.set_running_or_notify_cancel():
                self.outcome.set_result(result)


class Awaited:
    """The awaited runs of one group. asyncio's own threads are few, and are left to the program.

    Some runs are followed, and the rest are parked. One request asks after all of those, by `list_states`, so that one
    which starts or ends out of turn is not kept waiting by the others.
    """

    def __init__(self, list_states: Callable[[], dict[str, str]]) -> None:
        self._list_states = list_states
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._followers = 0
        self._is_surveying = False
        self._parked: dict[_Wait, None] = {}

    async def outcome(self, run: str, follow: Follow) -> Any:
        if self._pid != os.getpid():  # A forked child has none of the threads.
            self._reset()
        wait = _Wait(run, follow)
        with self._lock:
            if self._followers < _MOST_FOLLOWED:
                self._start_follower(wait)
            else:
                if not self._is_surveying:
                    threads.start("survey", self._survey)
                    self._is_surveying = True
                self._parked[wait] = None
        return await asyncio.wrap_future(wait.outcome)

    def _start_follower(self, wait: _Wait) -> None:
        threads.start("await", self._follow, wait)
        self._followers += 1

    def _follow(self, wait: _Wait) -> None:
        while True:
            wait.see_through()
            with self._lock:
                if not self._parked or self._followers > _MOST_FOLLOWED:
                    self._followers -= 1
                    return
                wait = next(iter(self._parked))
                del self._parked[wait]

    def _survey(self) -> None:
        while True:
            time.sleep(_SURVEY_SECONDS)
            with self._lock:
                parked = list(self._parked)
                if not parked:
                    self._is_surveying = False
                    return
            self._attend_to(parked)

    def _attend_to(self, parked: Collection[_Wait]) -> None:
        states = {}
        with suppress(Error):  # Each wait then finds out for itself what is wrong.
            states = self._list_states()
        for wait in parked:
            state = states.get(wait.run)
            with self._lock:
                if wait not in self._parked or (state == "queued" and not wait.outcome.cancelled()):
                    continue
                del self._parked[wait]
                if state == "running":
                    with suppress(Error):  # Without room for a thread, this one has to do.
                        self._start_follower(wait)
                        continue
            wait.see_through()
