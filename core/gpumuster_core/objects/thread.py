"""An object's own thread. It runs the constructor and the calls, so whatever belongs to a thread lasts between them."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from gpumuster_core.objects.borrowing import BorrowedSessions, Serve
from gpumuster_core.system import threads
from gpumuster_core.wire.server import Session

T = TypeVar("T")

_LOOK_SECONDS = 1  # How often a job that waits for its turn looks whether its caller is still there.
_END_SECONDS = 5


class ThreadEnded(Exception):
    """The object has been freed."""


class _Job:
    def __init__(self, work: Callable[[], object], has_left: Callable[[], bool] | None) -> None:
        self.work: Callable[[], object] | None = work
        self.has_left = has_left
        self.error: BaseException | None = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        work, self.work = self.work, None
        assert work
        try:
            if self.has_left and self.has_left():
                raise ConnectionResetError
            work()
        except BaseException as error:
            self.error = error


class ObjectThread:
    """Between jobs it reads the sessions that it has borrowed. Once the object has an event loop, it runs that instead.

    Attributes:
        ident: As `threading.get_ident` gives it.
    """

    def __init__(self) -> None:
        self.ident: int | None = None
        self._jobs: deque[_Job] = deque()
        self._is_closed = False
        self._last: Callable[[], object] = bool
        self._lock = threading.Lock()
        self._quiet = threading.Lock()  # Released to wake the thread.
        self._ended = threading.Event()
        self._borrowed = BorrowedSessions()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        threads.start("object", self._work)

    def run(self, work: Callable[[], object], has_left: Callable[[], bool] = bool) -> None:
        """Have the thread do this, and wait for it. If it must wait for its turn and `has_left`, it is not done."""
        job = _Job(work, has_left if self._jobs or self._borrowed.is_busy else None)
        self._add(job)
        while not job.unfinished.acquire(timeout=_LOOK_SECONDS):
            with self._lock:
                if job in self._jobs and has_left():
                    self._jobs.remove(job)
                    raise ConnectionResetError
        error, job.error = job.error, None
        if error:
            raise error

    def submit(self, work: Callable[[], object]) -> None:
        """Like `run`, but nobody waits for the work or hears how it went."""
        self._add(_Job(work, None))

    def borrow(self, session: Session, generation: int, serve: Serve) -> None:
        """Let the thread read the session's next calls. This returns when the session is the caller's again."""
        borrowed = None if self._loop else self._borrowed.add(session, generation, serve)
        if borrowed:
            self._wake()
            borrowed.acquire()

    def complete(self, awaitable: Awaitable[T]) -> T:
        """Wait for this on the object's event loop. From another thread, it runs beside what the loop is doing."""
        outcome: Future[T] = Future()

        async def watch() -> None:
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:  # SystemExit would end the loop.
                outcome.set_exception(error)

        def start() -> asyncio.Task[None]:
            task = self._own_loop().create_task(watch(), context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return task

        context = contextvars.copy_context()
        if threading.get_ident() == self.ident:
            self._run_loop_until(start())
        else:
            self.submit(start)
        return outcome.result()

    def close(self, last: Callable[[], object]) -> None:
        """End the thread when it has done the jobs that it has, and then `last`. An idle thread is waited for."""
        with self._lock:
            if self._is_closed:
                return
            is_idle = not (self._jobs or self._borrowed.is_busy or self._tasks)
            self._is_closed, self._last = True, last
        self._wake()
        if is_idle and threading.get_ident() != self.ident:
            self._ended.wait(_END_SECONDS)

    def _add(self, job: _Job) -> None:
        with self._lock:
            if self._is_closed:
                raise ThreadEnded
            self._jobs.append(job)
        self._wake()

    def _wake(self) -> None:
        """Whichever way the thread waits."""
        self._borrowed.wake()
        with suppress(RuntimeError):  # It has been released already.
            self._quiet.release()
        if self._loop:
            with suppress(RuntimeError):  # It has been closed.
                self._loop.call_soon_threadsafe(self._woken.set)

    def _work(self) -> None:
        self.ident = threading.get_ident()
        try:
            while self._do_jobs() or self._tasks:
                if self._loop and _is_usable(self._loop):
                    self._run_loop_until(self._loop.create_task(self._await_news()))
                elif not self._borrowed.serve_until_woken():
                    self._quiet.acquire()
            self._borrowed.close()
            self._close_loop()
            self._last()
        finally:
            self.ident = None
            self._ended.set()

    def _do_jobs(self) -> bool:
        """Returns whether more may come."""
        while True:
            with self._lock:
                if not self._jobs:
                    return not self._is_closed
                job = self._jobs.popleft()
                self._borrowed.begin(job)
            job.run()
            self._borrowed.end()
            job.unfinished.release()

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None or not _is_usable(self._loop):
            self._loop = asyncio.new_event_loop()
            self._woken = asyncio.Event()
            asyncio.set_event_loop(self._loop)
            self._borrowed.close()
        return self._loop

    def _run_loop_until(self, task: asyncio.Task[None]) -> None:
        """The object's own tasks may stop the loop, or exit. That must not end the thread."""
        while not task.done() and _is_usable(task.get_loop()):
            with suppress(RuntimeError, SystemExit, KeyboardInterrupt):
                task.get_loop().run_until_complete(task)

    async def _await_news(self) -> None:
        if self._is_closed and self._tasks:
            await asyncio.wait(self._tasks)
        else:
            await self._woken.wait()
            self._woken.clear()

    def _close_loop(self) -> None:
        if self._loop and _is_usable(self._loop):
            left: list[Any] = [task for task in asyncio.all_tasks(self._loop) if task.cancel()]
            if left:
                self._loop.run_until_complete(asyncio.wait(left, timeout=_END_SECONDS))
            self._loop.close()


def _is_usable(loop: asyncio.AbstractEventLoop) -> bool:
    """A method may have closed it, or have another thread run it."""
    return not (loop.is_closed() or loop.is_running())
