"""A group of ranks, as its client sees it."""

from __future__ import annotations

import copy
import os
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from gpumuster._awaiting import Awaited
from gpumuster._collectives import Collectives
from gpumuster._lease import Leases
from gpumuster._options import Options
from gpumuster._run import Run, command_request, function_request
from gpumuster_core import text
from gpumuster_core.diagnostics.diagnosis import Diagnosis
from gpumuster_core.errors import CancelledError, CapacityError, Error, NotFoundError, RankError
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link
from gpumuster_core.models import GroupInfo, LogLine, Rank, RunInfo, chosen_ranks, rank_rows
from gpumuster_core.objects import sharing
from gpumuster_core.objects.sharing import ObjectOptions, Objects
from gpumuster_core.rows.tables import Plan, Tables
from gpumuster_core.weights.place import SetsOfWeights
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.rest import Client

if TYPE_CHECKING:
    from types import EllipsisType

    from gpumuster_core.rows.client.table import Table

T = TypeVar("T")
Command = Sequence[str | os.PathLike[str] | float]

_DEATH_NOTICE_SECONDS = 5
_REASON_SECONDS = 2


@dataclass
class _Shared:
    """What a group and its copies from `options` have in common."""

    info: GroupInfo
    awaited: Awaited
    link: Link | None = None


def _run_states(client: Client, group_path: str) -> dict[str, str]:
    return {info.id: info.state for info in client.get(list[RunInfo], f"{group_path}/runs")}


class Group(Collectives, Tables, Objects, SetsOfWeights):
    """Ranks that form a torch process group, from `cluster.group`. Closing it releases their GPUs.

    Besides the errors that they list, methods raise `NotFoundError` once the group has been released, and
    `UnavailableError` if the service or a node cannot be reached. Those that need the ranks raise `StateError` while
    the group is still in the queue or starting.

    Attributes:
        id: Identifies the group, and is never used for another.
        name: The name that it was given, or a generated one.
        world_size: The number of ranks.

    Example:
        >>> with cluster.group(gpus=2) as pair:
        ...     pair.run(lambda: gm.here().rank)
        [0, 1]
    """

    def __init__(self, client: Client, leases: Leases, info: GroupInfo) -> None:
        self.id = info.id
        self.name = info.name
        self.world_size = info.world_size
        self._client = client
        self._leases = leases
        self._path = f"/v1/groups/{info.id}"
        self._shared = _Shared(info, Awaited(partial(_run_states, client, self._path)))
        self._options = Options()

    @property
    def _is_quiet(self) -> bool:
        return self._options.quiet

    @property
    def ranks(self) -> tuple[Rank, ...]:
        """Where each rank runs, with its GPU ids and its process id."""
        known = self._shared.info
        return (known if known.state == "ready" else self.info()).ranks

    @property
    def gpus(self) -> list[int]:
        """The ids of the group's GPUs."""
        return sorted({gpu for rank in self.ranks for gpu in rank.gpus})

    def info(self) -> GroupInfo:
        """Ask the service for the group's state, and for its place if it is in the queue.

        Raises:
            Error: The group never became ready. The errors are those of `wait`.

        Example:
            >>> group.info().state
            'ready'
        """
        self._shared.info = self._client.get(GroupInfo, self._path)
        return self._shared.info

    def wait(self) -> Self:
        """Wait until the group is ready. Its place in the queue is shown on standard error.

        Returns:
            This group.

        Raises:
            CapacityError: The GPUs did not come free within the request's `wait`.
            CancelledError: Somebody released the group before it was ready.
            DeadlineError: The ranks did not start within the server's `start_timeout`.
            RankError: A rank failed while it started.

        Example:
            >>> cluster.request(gpus=1, wait=600).wait().close()
        """
        shown = None
        while self._shared.info.state in ("waiting", "starting"):
            info = self._shared.info
            standing = f"Group {self.name!r} is number {info.place} in the queue. {info.waiting_for}"
            if info.waiting_for and standing != shown:
                print(standing, file=sys.stderr, flush=True)
                shown = standing
            self._shared.info = self._client.get(GroupInfo, self._path, wait=1)
        return self

    def options(
        self,
        *,
        timeout: float | EllipsisType | None = ...,
        retries: int | EllipsisType = ...,
        env: Mapping[str, object] | EllipsisType | None = ...,
        working_dir: str | os.PathLike[str] | EllipsisType | None = ...,
        quiet: bool | EllipsisType = ...,
        rank: int | EllipsisType = ...,
        concurrent: bool | EllipsisType = ...,
        name: str | EllipsisType | None = ...,
        ranks: Iterable[int] | EllipsisType | None = ...,
    ) -> Self:
        """Make a copy of this handle, with options for whatever is started through the copy.

        Options that are left out keep their values. They are checked when they are used, and what is started with an
        option that it would have to ignore gives a warning.

        Args:
            timeout: Seconds after which a run or collective is stopped, counted from when it is asked for.
                Handles from `share` and `spawn` give up on each call after that long.
            retries: How often a run is tried again, after a restart, when a rank dies in it.
            env: Environment variables for a run.
            working_dir: A folder in which a run starts. Nodes that lack its files get a copy.
            quiet: Do not print what the ranks print, nor the progress of a load.
            rank: The rank on which `share` makes an object.
            concurrent: Let the calls of a new object overlap. The object must then do its own locking.
            name: The name of a new spawn or run.
            ranks: `run` and `submit` call the function on these ranks only, and give their results in this order.
                None means all. Whatever else needs every rank refuses it.

        Raises:
            InvalidError: `ranks` is empty, repeats a rank, or has one that the group lacks.

        Example:
            >>> group.options(timeout=60, env={"SEED": 7}).run(lambda: os.environ["SEED"])
            ['7', '7']
        """
        given = {"timeout": timeout, "retries": retries, "env": env, "working_dir": working_dir, "quiet": quiet}
        given |= {"rank": rank, "concurrent": concurrent, "name": name}
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not ...}
        if ranks is not ...:
            changes["ranks"] = None if ranks is None else chosen_ranks(ranks, self.world_size)
        other = copy.copy(self)
        other._options = replace(self._options, **changes)
        chosen = other._options
        other._object_options = ObjectOptions(
            0 if chosen.rank is None else chosen.rank, chosen.concurrent, chosen.timeout, chosen.quiet
        )
        return other

    @overload
    def run(self, function: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> list[T]: ...
    @overload
    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]: ...
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a function on every rank, with the process group ready. Ctrl-C cancels the run.

        Args:
            function: It is pickled, together with those of your own modules that it uses. It may be `async`.
            *args: Passed to the function.
            **kwargs: Passed to the function. Options for the run itself go to `options`.

        Returns:
            The function's results, by rank or in the order of `ranks` from `options`. Tensors arrive on the CPU.

        Raises:
            RankError: The function raised, its result cannot be pickled, or a rank died. The earliest failure is named.
            InvalidError: `function` is not callable, it or an argument cannot be pickled, or a result cannot be
                unpickled here.
            VersionError: The cluster runs another minor version of Python.
            DeadlineError: The `timeout` from `options` has passed.
            CancelledError: The run was cancelled, or the group was restarted or released meanwhile.
            LimitError: The code is too large, or too many runs are waiting.

        Example:
            >>> group.run(lambda step: step * gm.here().rank, 10)
            [0, 10]
        """
        return self._finish(function_request(function, args, kwargs, self._options))

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Run:
        """Start a run as `run` does, but return without waiting for it.

        Args:
            function: It is pickled, together with those of your own modules that it uses.
            *args: Passed to the function.
            **kwargs: Passed to the function.

        Returns:
            The run. Its `result()` returns or raises what `run` would, and so does awaiting it.

        Raises:
            InvalidError: `function` is not callable, or it or an argument cannot be pickled.
            VersionError: The cluster runs another minor version of Python.
            LimitError: The code is too large, too many runs are waiting, or the server's `spool_limit` is reached.

        Example:
            >>> run = group.submit(pow, 2, 10)
            >>> run.result()
            [1024, 1024]
        """
        return self._begin(function_request(function, args, kwargs, self._options))

    @overload
    def launch(self, command: Command, *, wait: Literal[True] = True) -> list[int]: ...
    @overload
    def launch(self, command: Command, *, wait: Literal[False]) -> Run: ...
    def launch(self, command: Command, *, wait: bool = True) -> list[int] | Run:
        """Run a command once for each rank, as torchrun would.

        Soon after one rank's command has failed, the others are ended by a signal.

        Args:
            command: The program and its arguments. No shell is used.
            wait: If False, return a `Run` at once.

        Returns:
            The exit codes by rank, or the `Run`. A command that a signal has ended has minus the signal's number.
            An exit code other than 0 is returned, and is not raised.

        Raises:
            InvalidError: `command` is empty, or is one string and not a list.
            RankError: A rank died.
            DeadlineError: The `timeout` from `options` has passed.
            CancelledError: The run was cancelled, or the group was restarted or released meanwhile.
            LimitError: The files to be sent are too large, or too many runs are waiting.

        Example:
            >>> group.launch(["python", "-c", "import os; assert 'RANK' in os.environ"])
            [0, 0]
        """
        request = command_request(command, self._options)
        return self._finish(request) if wait else self._begin(request)

    def runs(self) -> list[Run]:
        """The group's last 1,000 functions and commands, oldest first, whichever client has started them.

        Example:
            >>> _ = group.run(pow, 2, 10)
            >>> group.runs()[-1].result()
            [1024, 1024]
        """
        return [self._new_run(info) for info in self._client.get(list[RunInfo], f"{self._path}/runs")]

    def find_run(self, id: str) -> Run:
        """Get a run by its id, for its logs and its result. It may still be going.

        Args:
            id: The run's `id`, which the page and REST show too.

        Raises:
            InvalidError: No run can have this id.
            NotFoundError: The group has no such run, or no longer keeps it.

        Example:
            >>> id = group.submit(pow, 2, 10).id
            >>> group.find_run(id).result()
            [1024, 1024]
        """
        path = f"{self._path}/runs/{text.check_name(id, 'run')}"
        return self._new_run(self._client.get(RunInfo, path, results=False))

    def spawn(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make one instance on each rank, with that rank's GPU as the current device.

        Args:
            factory: A class, or a function that returns the instance. What it raises is raised here.
            *args: Passed to the factory.
            **kwargs: Passed to the factory.

        Returns:
            A `Spawn`, which calls a method on all instances at once.

        Raises:
            InvalidError: `factory` is not callable, or it or an argument cannot be pickled.
            NameTakenError: A tensor or an object has the `name` from `options`.
            RankError: A rank died.
            DeadlineError: The `timeout` from `options` has passed.

        Example:
            >>> lists = group.spawn(list, "aab")
            >>> lists.count("a"), lists.count.each(["a", "b"]), lists[1].count("b")
            ([2, 2], [2, 1], 1)
        """
        self._options.check_for_spawn()
        return sharing.spawn(self._link, self._options.name, factory, args, kwargs, self._object_options)

    @wraps(Objects.share, assigned=["__doc__"])
    def share(self, name: str, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._options.check_for_share(name)
        return super().share(name, factory, *args, **kwargs)

    def logs(self) -> str:
        """The last 10,000 lines that the ranks have printed, each with its rank in front.

        Example:
            >>> _ = group.options(quiet=True).run(print, "hello")
            >>> "[rank 1] hello" in group.logs()
            True
        """
        return "".join(f"{line}\n" for line in self._client.get(list[LogLine], f"{self._path}/logs"))

    def diagnose(self) -> Diagnosis:
        """Take a stack dump of every rank, and find those that have not reached the collective the others wait in.

        Example:
            >>> report = group.diagnose().report
        """
        return self._client.get(Diagnosis, f"{self._path}/diagnosis")

    def restart(self, ranks: Iterable[int] = ()) -> None:
        """Replace dead ranks on the same GPUs, and form the process group again. A run in progress is cancelled.

        Tensors in host memory are kept. A replaced rank loses its objects and its shards on GPUs.

        Args:
            ranks: Living ranks to replace too.

        Raises:
            InvalidError: The group has no such rank.
            StateError: One of the group's nodes has been lost. Release the group and make a new one.

        Example:
            >>> group.restart([1])
        """
        self._shared.info = self._client.post(GroupInfo, f"{self._path}/restart", {"ranks": list(ranks)})

    def close(self) -> None:
        """Release the group, or take its request out of the queue. When this returns, the GPUs are free.

        Closing a group that has already gone does nothing.
        """
        self._leases.drop(self.id)
        if not self._client.closed:
            with suppress(NotFoundError, CancelledError, CapacityError, RankError):  # It is gone already.
                self._client.request("DELETE", self._path)

    @property
    def _link(self) -> Link:
        if self._shared.link is None:
            access = self._client.get(Access, f"{self._path}/access")
            self._shared.link = Link.to(replace(access, relay=f"{self._client.url}{self._path}/relay"))
            self._shared.link.replace_dead_ranks = partial(_replace_dead_ranks, self._client, self._path)
            self._shared.link.ask_why_released = partial(_why_released, self._client, self._path)
        return self._shared.link

    def _make_table(self, plan: Callable[[], Plan]) -> Table:
        self._options.check_for_tensor()
        return super()._make_table(plan)

    def _new_run(self, found: RunInfo | None = None) -> Run:
        # Handles among the results must also find this link, which knows the way to the relay.
        return Run(self._client, self._path, self._link, self._shared.awaited, quiet=self._options.quiet, found=found)

    def _begin(self, request: Frame) -> Run:
        run = self._new_run()
        run._start(request, wait=0)
        return run

    def _finish(self, request: Frame) -> list[Any]:
        run = self._new_run()
        with run._cancelled_on_ctrl_c():
            run._start(request, wait=1)
            return run.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Group stays in its client. Inside a rank, use gm.here()")

    def _repr_html_(self) -> str:
        return text.html_table(rank_rows(self._shared.info.ranks), repr(self)[1:-1])

    def __repr__(self) -> str:
        info = self._shared.info
        kind = "simulated GPUs" if info.simulated else "GPUs"
        gpus = f"{kind} {list(info.gpus)}" if info.gpus else "no GPUs"
        return f"<Group {self.name!r}: {info.world_size} ranks, {gpus}>"


def _replace_dead_ranks(client: Client, path: str) -> None:
    """A caller can hear of a death before the service does. A group that is well is left alone, with its run."""
    deadline = time.monotonic() + _DEATH_NOTICE_SECONDS
    while client.get(GroupInfo, path).state == "ready":
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)
    client.post(GroupInfo, f"{path}/restart", {"ranks": []})


def _why_released(client: Client, path: str) -> str:
    """The nodes know only that the group has gone. Empty if the service knows no more than that, or does not answer."""
    try:
        client.request("GET", path, patient=False, seconds=_REASON_SECONDS)
    except NotFoundError as reason:
        return "" if str(reason).endswith("has been released.") else str(reason)
    except Error:
        pass
    return ""
