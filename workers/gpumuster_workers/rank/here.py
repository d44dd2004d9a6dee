"""What a rank knows about itself, and what it can do."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from gpumuster_core.coordination import names
from gpumuster_core.coordination.rendezvous import Participant
from gpumuster_core.errors import StateError
from gpumuster_core.link.pool import Link
from gpumuster_core.models import Rank
from gpumuster_core.objects.host import Host
from gpumuster_core.objects.sharing import ObjectOptions, Objects
from gpumuster_core.rows import stitch
from gpumuster_core.rows.device import DeviceStore, own_stores
from gpumuster_core.rows.reader import Table
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.node.roster import RegisterRank
from gpumuster_workers.node.server import FindScratchFolder

_current: "Here | None" = None


class Here(Objects):
    """One rank's view of its group, from `gm.here()` or `gm.attach()`.

    `gpus` holds the cluster's ids of its GPUs, and `devices` the same GPUs as torch knows them in this process.
    `device` is the first of those. Simulated GPUs, and ranks without a GPU, have the CPU as their device.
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
        self._own_link = link
        self._participant = Participant(link, self.rank, "")

    @property
    def _link(self) -> Link:
        return self._own_link

    def options(self, *, rank: int = 0, concurrent: bool = False, timeout: float | None = None) -> "Objects":
        """`share` and `object` with options. See `Group.options`."""
        chosen = copy.copy(self)
        chosen._object_options = ObjectOptions(rank, concurrent, timeout)
        return chosen

    def stitch(self, name: str, rows: Any, device: torch.device | str | None = None) -> ShardedTensor:
        """Join every rank's rows, or its part of a DTensor, into one tensor. All ranks must call it.

        The rows are copied. They stay in GPU memory if they were there, unless `device` is "cpu" or "cuda".
        """
        own = str(device) == str(self.device) != "cpu"
        return ShardedTensor(stitch.stitch(self._participant, name, rows, "cuda" if own else device))

    def tensor(self, name: str) -> ShardedTensor:
        """The group's tensor with this name."""
        return ShardedTensor(Table(self._link, names.look_up(self._link, names.TensorEntry, name)))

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
    """The rank that this code runs on."""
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
    link.own_rank = place.rank
    unpacker = Unpacker(Path(link.ask(link.home, FindScratchFolder()), str(os.getpid())))
    me = _current = Here(link, place, devices)
    store = own_stores[link.access.group] = DeviceStore(
        me.rank, me.world_size, me.host, devices[0] if devices else None
    )
    return me, Host(link, me.rank, unpacker, gpus), store


def begin_series(me: Here, series: str) -> None:
    """Count the rounds of the rendezvous afresh, so that those left over from a run that failed are never joined."""
    me._participant = Participant(me._link, me.rank, series)
