"""What a rank knows about itself, and what it can do."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gpumuster_core.coordination.rendezvous import Participant
from gpumuster_core.errors import StateError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Device, Rank
from gpumuster_core.objects.host import Host
from gpumuster_core.objects.sharing import ObjectOptions, Objects
from gpumuster_core.rows import stitch
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.device import DeviceStore, own_stores
from gpumuster_core.rows.tables import Plan, Tables
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.rows.together import make_together
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.weights.place import SetsOfWeights
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.environment import PREEMPTION_VARIABLE
from gpumuster_workers.node.roster import RegisterRank
from gpumuster_workers.node.server import FindScratchFolder

_current: "Here | None" = None


class Here(Tables, Objects, SetsOfWeights):
    """One rank's view of its group, from `gm.here()` or `gm.attach()`. It cannot be sent to another process.

    Attributes:
        rank: Its number in the group.
        world_size: The number of ranks.
        local_rank: Its number among the group's ranks on its node.
        local_world_size: The number of those.
        node: The id of its node.
        host: The name of its node.
        gpus: The cluster's ids of its GPUs.
        devices: The same GPUs as torch knows them in this process. A simulated GPU is the CPU.
        device: The first of `devices`, or the CPU for a rank without a GPU.
        state: A dict for your own use, which lasts as long as the rank. Its runs, cells and objects all see it.

    Example:
        >>> me = gm.here()
        >>> model = Model().to(me.device)
    """

    def __init__(self, link: Link, place: Rank, devices: list[torch.device]) -> None:
        self.rank = place.rank
        self.world_size = len(link.access.rank_nodes)
        self.local_rank = place.local_rank
        self.local_world_size = place.local_world_size
        self.node = place.node
        self.host = place.host
        self.gpus = list(place.gpus)
        self.devices = devices
        self.device = devices[0] if devices else torch.device("cpu")
        self.state: dict[Any, Any] = {}
        self._own_link = link
        self._participant = Participant(link, self.rank, "")

    @property
    def preempted(self) -> bool:
        """Whether the group has been preempted. It is released after `preempt_grace`, so save your work now.

        The ranks learn of it within moments of each other, but not in the same step. To stop together, all-reduce it.
        In a job that another launcher has started, it is always False.

        Example:
            >>> me.preempted
            False
        """
        file = os.environ.get(PREEMPTION_VARIABLE)
        return file is not None and Path(file).exists()

    @property
    def _link(self) -> Link:
        return self._own_link

    def _make_table(self, plan: Callable[[], Plan]) -> Table:
        return make_together(self._participant, plan)

    def _device_named(self, device: object) -> Device:
        return "cuda" if self._is_own_gpu(device) else super()._device_named(device)

    def _is_own_gpu(self, device: object) -> bool:
        return str(device) == str(self.device) != "cpu"

    def options(self, *, rank: int = 0, concurrent: bool = False, timeout: float | None = None) -> "Here":
        """Choose options for `share`, `object` and `objects`.

        Args:
            rank: The rank on which `share` makes an object.
            concurrent: Whether the methods of a new object may run at the same time.
            timeout: Seconds after which a call through the handle raises `DeadlineError`.

        Returns:
            A copy of this view that uses them.

        Example:
            >>> buffer = me.options(rank=1, timeout=30).share("buffer", ReplayBuffer)
        """
        chosen = copy.copy(self)
        chosen._object_options = ObjectOptions(rank, concurrent, timeout)
        return chosen

    def stitch(
        self, name: str, rows: Any, device: torch.device | str | None = None, *, replace: bool = False
    ) -> ShardedTensor:
        """Join every rank's rows into one tensor, in the order of the ranks. All ranks must call it.

        An error on one rank is raised on all.

        Args:
            name: The tensor's name, which all ranks must give alike.
            rows: This rank's rows, or a DTensor that is sharded by rows. They are copied.
            device: "cpu" or "cuda". By default the rows stay in GPU memory if they were there.
            replace: Take the place of a tensor with this name. That one stays whole until the new one is.

        Returns:
            The whole tensor.

        Raises:
            MismatchError: The ranks differ in name, dtype, device, or shape after dimension 0.
            NameTakenError: An object has this name, or a tensor and `replace` is false.
            CapacityError: The rows do not fit in memory.
            RankError: A rank has left without calling it.

        Example:
            >>> table = me.stitch("table", torch.rand(10, 5))
        """
        place = "cuda" if self._is_own_gpu(device) else device
        return ShardedTensor(stitch.stitch(self._participant, name, rows, place, replace=bool(replace)))

    def __copy__(self) -> "Here":
        other = object.__new__(Here)
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("gm.here() belongs to its process. Send the fields that you need, such as me.rank.")

    def __repr__(self) -> str:
        return (
            f"<rank {self.rank} of {self.world_size}, local rank {self.local_rank} of {self.local_world_size} "
            f"on node {self.node}, GPUs {self.gpus}, device {self.device}>"
        )


def here() -> Here:
    """The rank that this code runs on.

    Raises:
        StateError: This process is not a rank, and has not called `gm.attach()`.

    Example:
        >>> group.run(lambda: gm.here().rank)
        [0, 1]
    """
    if _current is None:
        raise StateError(
            "gm.here() works only inside a rank. Call it in a function that you pass to group.run(), "
            "or call gm.attach() in a job that another launcher started."
        )
    return _current


def settle(
    link: Link, place: Rank, devices: list[torch.device], endpoint: Endpoint, gpus: list[torch.device]
) -> tuple[Here, Host, DeviceStore]:
    """Make this process that rank, which listens at `endpoint`. Returns it, and what holds its objects and shards.

    Objects get streams of their own on `gpus`, which makes a CUDA context on each.
    """
    global _current
    assert link.home
    link.ask(link.home, RegisterRank(place.rank, endpoint))
    link.own_rank, Link.of_this_rank = place.rank, link
    unpacker = Unpacker(Path(link.ask(link.home, FindScratchFolder()), str(os.getpid())))
    me = _current = Here(link, place, devices)
    store = own_stores[link.access.group] = DeviceStore(
        me.rank, me.world_size, me.host, devices[0] if devices else None
    )
    return me, Host(link, me.rank, unpacker, gpus), store


def begin_series(me: Here, series: str) -> None:
    """Count the rounds of the rendezvous afresh, so that those left over from a run that failed are never joined."""
    me._participant = Participant(me._link, me.rank, series)
