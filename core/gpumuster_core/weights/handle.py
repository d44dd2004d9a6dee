"""The handle to a set of weights that users hold."""

import math
import numbers
import sys
import time
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from gpumuster_core import handles
from gpumuster_core.coordination.names import TensorEntry
from gpumuster_core.errors import Error, InvalidError, NotFoundError
from gpumuster_core.link.connection import LOOKS
from gpumuster_core.link.membership import Access
from gpumuster_core.link.pool import Link
from gpumuster_core.rows.checkpoints import warn_if_saving
from gpumuster_core.rows.client.table import Table
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.weights import loans, versions
from gpumuster_core.weights.state_dicts import Model, Packed, Target
from gpumuster_core.weights.versions import VERSION_NUMBER, AwaitVersion, ListSpecs, Specs

_FIRST = np.zeros(1, np.int64)
_WAIT_SECONDS = 1.0  # A method that waits on a rank can be interrupted only between two such waits.


class Weights:
    """The versions of a model's weights. A learner publishes them, and each agent pulls the latest when it is ready.

    Get one from `group.weights` or `gm.here().weights`. The handle can be pickled, also to the ranks of another group.

    Attributes:
        name: Its name in the group.

    Raises:
        NotFoundError: The weights have been dropped, or their group released.
        UnavailableError: A node that is needed is gone, or has been silent for too long.

    Example:
        >>> weights = group.weights("policy")
        >>> weights.publish(learner.state_dict())
        1
        >>> weights.pull(agent)
        1
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.name = table.entry.name
        self._address = loans.Address(table.link.access, self.name, table.entry.generation)
        self._specs: Specs | None = None
        self._mapped: dict[int, Array] = {}

    @property
    def version(self) -> int:
        """The number of the latest version, which is 0 before the first."""
        try:
            return int(self._table.gather(_FIRST)[0])
        except NotFoundError:
            self._await(newer_than=0, seconds=0)  # Its error speaks of weights, and not of a tensor.
            raise

    def publish(self, state_dict: Mapping[str, Any]) -> int:
        """Make a copy of these values the latest version. It never waits for an agent.

        Args:
            state_dict: Tensors by name, on any devices. The first version fixes their keys, shapes and dtypes.
                Dictionaries may be nested. Any other value, such as a module's extra state, is pickled.

        Returns:
            The number of the version: 1, 2, 3 and so on. A `pull` that begins afterwards gets it, or a later one.

        Raises:
            InvalidError: This is no `state_dict`, or one of its values cannot be sent.
            MismatchError: Its keys, shapes or dtypes are not those of the first version.
            CapacityError: The node has no room for it.

        Example:
            >>> version = weights.publish(model.state_dict())
        """
        packed, link = Packed(state_dict), self._table.link
        is_checked = self._check(packed.specs, "The state_dict")
        node = link.home or link.nodes[0]
        specs = None if is_checked else packed.specs
        request = loans.PublishVersion(self._address, node.number, packed.nbytes, specs, maps=bool(link.home))
        with loans.borrowing(link, node, request) as borrowed:
            if request.maps:
                packed.write_to(borrowed.map(self._mapped))
            else:
                for piece in packed.pieces():
                    borrowed.send(piece)
            return borrowed.give_back()

    def pull(self, model: Model, newer_than: int = 0, timeout: float | None = None) -> int:
        """Wait for a version above `newer_than`, and load the latest into the model, in place.

        Args:
            model: A module, or a dictionary of tensors and modules, on any devices. No other thread may be using it.
            newer_than: The version that the model has, which is what the last `pull` returned.
            timeout: For how many seconds to wait for such a version. 0 only asks, and None waits for ever.

        Returns:
            The version that the model has now. After the timeout that is `newer_than`, and the model is as it was.

        Raises:
            InvalidError: An argument is not valid.
            MismatchError: The model's keys, shapes or dtypes are not those of the weights. It is as it was.
            CapacityError: This node has no room for a copy.

        Example:
            >>> version = weights.pull(model)
            >>> version = weights.pull(model, newer_than=version, timeout=0)
        """
        if not isinstance(model, torch.nn.Module | MutableMapping):
            raise InvalidError(f"pull loads into a module or a dictionary of tensors, not a {type(model).__name__}.")
        if not isinstance(newer_than, int | np.integer) or newer_than < 0:
            raise InvalidError(f"newer_than must be a version, or 0 for none, but is {newer_than!r:.80}.")
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
            raise InvalidError(f"timeout must be None, or 0 or more seconds, but is {timeout!r:.80}.")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        latest = self.version
        while latest <= newer_than:
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return int(newer_than)
            latest = self._await(int(newer_than), seconds)
        target = Target(model)
        self._check(target.specs, "The model")
        return self._load(target, latest)

    def _load(self, target: Target, at_least: int) -> int:
        """Through this machine's node server if there is one, which may be known only by this rank's own group."""
        link = self._table.link
        if not link.home:
            link = Link.of_this_rank or link
        request = loans.PullVersion(self._address, at_least, maps=bool(link.home))
        loaded: int | None = None
        try:
            with loans.borrowing(link, link.home or link.nodes[0], request) as borrowed:
                if request.maps:
                    target.load(borrowed.map(self._mapped))
                else:  # A transfer that breaks off must leave the model alone.
                    target.load(borrowed.receive(np.empty(borrowed.loan.nbytes, np.uint8)))
                loaded = borrowed.loan.version
                borrowed.give_back()
        except Error:
            if loaded is None:  # Once the model is whole, it does not matter what has become of the node.
                raise
        return loaded

    def _await(self, newer_than: int, seconds: float) -> int:
        link = self._table.link
        seconds = min(seconds, _WAIT_SECONDS, link.access.silence_timeout / LOOKS)
        return link.ask(link.nodes[0], AwaitVersion(self._address.generation, newer_than, seconds)).version

    def _check(self, specs: Specs, subject: str) -> bool:
        """False if there is no version to compare with."""
        link = self._table.link
        self._specs = self._specs or link.ask(link.nodes[0], ListSpecs(self._address.generation))
        if self._specs:
            versions.require_fitting(specs, subject, self._specs, self.name)
        return bool(self._specs)

    def __reduce__(self) -> tuple[Any, ...]:
        remedy = "Put the model's state_dict in the checkpoint."
        warn_if_saving(f"values of the weights {self.name!r}", remedy, sys._getframe().f_back)
        entry = self._table.entry
        group = self._table.link.access.to_fields()
        fields = {"group": group, "name": entry.name, "generation": entry.generation, "shard_rows": entry.shard_rows}
        return handles.reduce("weights", fields)

    def __repr__(self) -> str:
        return f"<Weights {self.name!r} of group {self._table.link.access.name!r}>"


def weights_from_fields(fields: handles.Fields) -> Weights:
    entry = TensorEntry(fields["name"], fields["generation"], VERSION_NUMBER, fields["shard_rows"])
    return Weights(Table(Link.to(Access.from_fields(fields["group"])), entry))
