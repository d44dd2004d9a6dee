"""A function or command that is running on a group's ranks."""

import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpumuster._awaiting import Awaited
from gpumuster._options import Options
from gpumuster._output import LogPosition, Printer
from gpumuster_core import codec, limits
from gpumuster_core.debugging.client import on_line
from gpumuster_core.debugging.protocol import is_notice
from gpumuster_core.errors import DeadlineError, Error, InvalidError, LimitError, NotFoundError, RankError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import LogLine, RunInfo, RunState
from gpumuster_core.serialization import pickling, shipping
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.rest import Client

_AWAIT_POLL_SECONDS = 1  # So long may a thread go on waiting for a task that has been cancelled.
_FRESH_SECONDS = 1  # A state that is older is asked for again before it is shown.


def function_request(function: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> Frame:
    if not callable(function):
        raise InvalidError(f"Pass the function itself, not a {type(function).__name__}. For a command, use launch().")
    options.check_for_function()
    name = str(getattr(function, "__name__", type(function).__name__))[:200]
    payload = shipping.pack((function, args, kwargs), f"{name} or one of its arguments", _working_files(options))
    return _request({"name": name, "python": shipping.PYTHON}, payload, options)


def command_request(command: Sequence[str | os.PathLike[str] | float], options: Options) -> Frame:
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise InvalidError('Give the command as a list, such as ["python", "train.py"]. No shell is used.')
    options.check_for_command()
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
    trees = _working_files(options) or {str(Path.cwd()): shipping.script_files(words, Path.cwd())}
    payload = shipping.pack(
        None, "", {folder: files for folder, files in trees.items() if files or options.working_dir}
    )
    return _request({"command": words}, payload, options)


def _working_files(options: Options) -> shipping.Trees:
    if options.working_dir is None:
        return {}
    folder = Path(options.working_dir).expanduser().resolve()
    return {str(folder): shipping.folder_files(folder)}


def _request(what: dict[str, Any], payload: Frame, options: Options) -> Frame:
    if options.working_dir is None:
        what["client_dir"] = str(Path.cwd())
    else:
        what["working_dir"] = str(Path(options.working_dir).expanduser().resolve())
    if options.name is not None:
        what["name"] = options.name
    if options.ranks is not None:
        what["ranks"] = options.ranks
    env = {name: str(value) for name, value in (options.env or {}).items()}
    return Frame.of_json(
        {**what, "env": env, "timeout": options.timeout, "retries": options.retries}, [payload.to_bytes()]
    )


class Run:
    """A function or command that is queued or running on the ranks, from `group.submit` or `launch(wait=False)`.

    The service keeps its outcome until `result` has fetched it, or the group is released. Any client can find it
    again with `group.runs` or `group.find_run`.

    `await run` does what `result` does, without blocking the event loop. If the task that awaits it is cancelled, as
    by `asyncio.wait_for`, the run goes on until you `cancel` it, and can be awaited again.

    Attributes:
        id: The run's id, as REST and the page show it.

    Example:
        >>> run = group.submit(train, epochs=3)
        >>> run.status
        'running'
        >>> losses = run.result()
    """

    def __init__(
        self,
        client: Client,
        group_path: str,
        link: Link,
        awaited: Awaited,
        *,
        quiet: bool,
        found: RunInfo | None = None,
    ) -> None:
        self.id = found.id if found else f"r-{secrets.token_hex(6)}"
        self._client = client
        self._link = link
        self._awaited = awaited
        self._last_seen, self._seen_at = found, time.monotonic()
        self._runs = f"{group_path}/runs"
        self._printer = None if quiet else Printer()
        self._shown = LogPosition()
        self._notices: deque[LogLine] = deque()  # Of ranks at breakpoints.
        self._info: RunInfo | None = None
        self._values: Sequence[Any] = ()
        self._results: list[Any] | None = None
        self._lock = threading.RLock()  # Ctrl-C just after `acquire` leaves it held, and `result` may be called again.

    def _start(self, request: Frame, wait: float) -> None:
        frame = Frame.of_json({**request.json(), "id": self.id}, request.buffers)
        query = {"wait": wait, "after": 0} if wait else {}
        # The service knows a repeat by its id.
        self._take_in(self._client.exchange("POST", self._runs, frame, harmless=True, **query))

    @contextmanager
    def _cancelled_on_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            try:
                with suppress(NotFoundError):  # It has not been sent yet, or has gone with its group.
                    self.cancel()
            except Error as error:
                interrupt.add_note(f"Run {self.id} could not be cancelled, and may go on. {error}")
            raise

    @property
    def status(self) -> RunState:
        """queued, running, succeeded, failed or cancelled."""
        return self.info().state

    def info(self) -> RunInfo:
        """The run's state as it is now, with its error or exit codes once it has ended.

        Raises:
            NotFoundError: The group has been released.
        """
        if self._info and self._info.done:
            return self._info
        return self._note(self._client.get(RunInfo, f"{self._runs}/{self.id}", results=False))

    def done(self) -> bool:
        """Whether the run has succeeded, failed or been cancelled."""
        return self.info().done

    def result(self, timeout: float | None = None) -> list[Any]:
        """Wait for the run, and meanwhile print what the ranks print. It may be called again, also after Ctrl-C.

        Args:
            timeout: The most seconds to wait. If they pass first, the run goes on.

        Returns:
            Each rank's return value, or for a command its exit code. With `ranks`, those of the chosen ranks.

        Raises:
            RankError: A rank raised, died or was stopped.
            DeadlineError: This `timeout` has passed, or the one from `group.options`.
            CancelledError: The run was cancelled, or its group was restarted.
            NotFoundError: The group has been released.
            StateError: The results were large, and another `Run` has fetched them already.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while not (self._info and self._info.done):
                self._debug(deadline=None if timeout is None else deadline)
                wait = max(0, deadline - time.monotonic())
                if not self._poll(min(wait, limits.CLIENT_POLL_SECONDS)) and not wait:
                    raise DeadlineError(f"The run has not ended after {timeout:g} s. It goes on until you cancel it.")
            self._show(self._info.lines)
        finally:
            self._stop_showing()
        codes = self._info.exit_codes
        if self._info.error:
            error = Error.from_problem(self._info.error)
            if not (codes and isinstance(error, RankError) and codes[error.rank] is not None):
                raise error
        with self._lock:
            if self._results is None:
                self._results = list(codes) if codes else [_unpack(value) for value in self._values]
                self._values = ()
        return self._results

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self._awaited.outcome(self.id, self._result_unless).__await__()

    def cancel(self) -> bool:
        """Stop the run. False if it had ended already. The group stays usable."""
        info = self._client.post(RunInfo, f"{self._runs}/{self.id}/cancel", harmless=True)
        return self._note(info).state == "cancelled"

    def logs(self) -> str:
        """What the ranks have printed in this run so far, each line with its rank in front."""
        return "".join(f"{line}\n" for line in self._client.get(list[LogLine], f"{self._runs}/{self.id}/logs"))

    def _result_unless(self, is_abandoned: Callable[[], bool]) -> list[Any] | None:
        try:
            while not is_abandoned():
                self._debug(is_abandoned=is_abandoned)
                if self._poll(_AWAIT_POLL_SECONDS):
                    return self.result()
        finally:
            self._stop_showing()
        return None

    def _note(self, info: RunInfo) -> RunInfo:
        self._last_seen, self._seen_at = info, time.monotonic()
        return info

    def _poll(self, wait: float) -> bool:
        """Wait for news for so long at most, and show it. Returns whether the outcome is here."""
        deadline = time.monotonic() + wait
        if self._lock.acquire(timeout=wait):  # Another thread may be waiting too, and for longer.
            try:
                if not (self._info and self._info.done):
                    query: dict[str, Any] = {"wait": max(0, deadline - time.monotonic()), "after": self._shown.after}
                    if self._printer:
                        query["live"] = self._shown.live
                    self._take_in(self._client.exchange("GET", f"{self._runs}/{self.id}", None, **query))
            finally:
                self._lock.release()
        return bool(self._info and self._info.done)

    def _take_in(self, frame: Frame) -> None:
        info = self._note(codec.decode(RunInfo, frame.json()))
        self._values = frame.buffers
        self._info = info  # Last, so that after Ctrl-C the results are here whole, or are fetched again.
        if sum(map(len, frame.buffers)) > limits.KEPT_RESULT_BYTES:
            with suppress(Error):  # Otherwise the service keeps them until the group is released.
                self._client.request("DELETE", f"{self._runs}/{self.id}/results", patient=False)
        self._show(info.lines)

    def _show(self, lines: Sequence[LogLine]) -> None:
        new = self._shown.advance(lines) if lines else None
        if new and self._printer:
            self._printer.show(new)
        self._notices.extend(line for line in new or () if line.finished and is_notice(line.text))

    def _debug(self, *, deadline: float | None = None, is_abandoned: Callable[[], bool] | None = None) -> None:
        """Open pdb on the ranks that have said that they are at a breakpoint."""
        while self._notices:
            try:
                line = self._notices.popleft()
            except IndexError:  # Another thread has taken it.
                return
            self._stop_showing()
            quiet = self._printer is None
            on_line(self._link, line.rank, line.text, deadline=deadline, is_abandoned=is_abandoned, quiet=quiet)

    def _stop_showing(self) -> None:
        self._shown.live = 0  # The next wait has to draw the bars again.
        if self._printer:
            self._printer.close()

    def __repr__(self) -> str:
        if not (self._last_seen and self._last_seen.done) and time.monotonic() - self._seen_at > _FRESH_SECONDS:
            try:
                path, query = f"{self._runs}/{self.id}", {"results": False}
                answer = self._client.request("GET", path, query=query, patient=False, seconds=_FRESH_SECONDS)
                self._note(codec.decode(RunInfo, answer.json()))
            except Error:
                return self._described("unknown")
        return self._described(self._last_seen.state if self._last_seen else "unknown")

    def _described(self, state: str) -> str:
        name = f" {self._last_seen.name!r}" if self._last_seen else ""
        return f"<Run {self.id}{name}: {state}>"


def _unpack(value: Any) -> Any:
    try:
        frame = Frame.from_bytes(value)
        return frame.json() if frame.kind == Kind.JSON else pickling.load(frame)  # A run may have been sent as JSON.
    except LimitError:
        raise
    except Exception as error:
        raise InvalidError(f"The run succeeded, but its result cannot be unpickled here: {error!r}") from error
