"""A group of ranks, as its client sees it."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from gpumuster._collectives import Collectives
from gpumuster._lease import Leases
from gpumuster._run import Options, Run, command_request, function_request
from gpumuster._tensors import Tensors
from gpumuster_core import text
from gpumuster_core.diagnostics.diagnosis import Diagnosis
from gpumuster_core.errors import CancelledError, CapacityError, Error, NotFoundError, RankError
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link
from gpumuster_core.models import GroupInfo, LogLine, Rank, rank_rows
from gpumuster_core.objects import sharing
from gpumuster_core.objects.sharing import ObjectOptions, Objects
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.rest import Client

if TYPE_CHECKING:
    from types import EllipsisType

T = TypeVar("T")
Command = Sequence[str | os.PathLike[str] | float]


@dataclass
class _Shared:
    """What a group and its copies from `options` have in common."""

    info: GroupInfo
    link: Link | None = None


class Group(Collectives, Tensors, Objects):
    """Ranks that form a torch process group, from `cluster.group`. Closing it releases their GPUs."""

    def __init__(self, client: Client, leases: Leases, info: GroupInfo) -> None:
        self.id = info.id
        self.name = info.name
        self.world_size = info.world_size
        self._client = client
        self._leases = leases
        self._path = f"/v1/groups/{info.id}"
        self._shared = _Shared(info)
        self._options = Options()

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
        """The group's state as it is now, with its place if it is in the queue."""
        self._shared.info = self._client.get(GroupInfo, self._path)
        return self._shared.info

    def wait(self) -> Self:
        """Wait until the group is ready. Its place in the queue is shown on standard error."""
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
    ) -> Self:
        """The same group, with options for what is started through the copy that is returned.

        Args:
            timeout: Seconds after which a run or collective is stopped, counted from when it is asked for.
                Handles from `share` and `spawn` give up on each call after that long.
            retries: How often a run is tried again, after a restart, when a rank dies in it.
            env: Environment variables for a run.
            working_dir: A folder in which a run starts. Nodes that lack its files get a copy.
            quiet: Do not print what the ranks print, nor the progress of a load.
            rank: Where `share` makes an object.
            concurrent: Let the calls of a new object overlap. It must lock for itself.
            name: The name of a new spawn.
        """
        given = {"timeout": timeout, "retries": retries, "env": env, "working_dir": working_dir, "quiet": quiet}
        given |= {"rank": rank, "concurrent": concurrent, "name": name}
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not ...}
        other = copy.copy(self)
        other._options = replace(self._options, **changes)
        chosen = other._options
        other._object_options = ObjectOptions(chosen.rank, chosen.concurrent, chosen.timeout)
        return other

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call a function on every rank, with the process group ready. Returns the results by rank."""
        return self._finish(function_request(function, args, kwargs, self._options))

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Run:
        """Like `run`, but returns at once."""
        return self._begin(function_request(function, args, kwargs, self._options))

    @overload
    def launch(self, command: Command, *, wait: Literal[True] = True) -> list[int]: ...
    @overload
    def launch(self, command: Command, *, wait: Literal[False]) -> Run: ...
    def launch(self, command: Command, *, wait: bool = True) -> list[int] | Run:
        """Run a command once for each rank, as torchrun would. Returns the exit codes by rank, or a `Run` at once.

        Soon after one has failed, the others are ended, and their codes are minus the signal's number.
        """
        request = command_request(command, self._options)
        return self._finish(request) if wait else self._begin(request)

    def spawn(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make one instance on each rank, with that rank's GPU as the current device.

        >>> agents = group.spawn(Agent)
        >>> agents.act(state), agents.act.each(states), agents[1].act(state)
        """
        return sharing.spawn(self._link, self._options.name, factory, args, kwargs, self._object_options)

    def logs(self) -> str:
        """What the ranks have printed lately, each line with its rank in front."""
        return "".join(f"{line}\n" for line in self._client.get(list[LogLine], f"{self._path}/logs"))

    def diagnose(self) -> Diagnosis:
        """Where every rank is at this moment, and which have not reached the collective that the others wait in."""
        return self._client.get(Diagnosis, f"{self._path}/diagnosis")

    def restart(self, ranks: Iterable[int] = ()) -> None:
        """Replace dead ranks, and the given ones, on the same GPUs. Tensors in host memory are kept."""
        self._shared.info = self._client.post(GroupInfo, f"{self._path}/restart", {"ranks": list(ranks)})

    def close(self) -> None:
        """Release the group, or take its request out of the queue. When this returns, the GPUs are free."""
        self._leases.drop(self.id)
        if not self._client.closed:
            with suppress(NotFoundError, CancelledError, CapacityError, RankError):  # It is gone already.
                self._client.request("DELETE", self._path)

    @property
    def _link(self) -> Link:
        if self._shared.link is None:
            access = self._client.get(Access, f"{self._path}/access")
            self._shared.link = Link.to(replace(access, relay=f"{self._client.url}{self._path}/relay"))
        return self._shared.link

    def _new_run(self) -> Run:
        self._link  # noqa: B018 - handles among the results must find this link, which knows the way to the relay
        return Run(self._client, self._path, quiet=self._options.quiet)

    def _begin(self, request: Frame) -> Run:
        run = self._new_run()
        run._start(request, wait=0)
        return run

    def _finish(self, request: Frame) -> list[Any]:
        run = self._new_run()
        try:
            run._start(request, wait=1)
            return run.result()
        except KeyboardInterrupt:
            with suppress(Error):
                run.cancel()
            raise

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
