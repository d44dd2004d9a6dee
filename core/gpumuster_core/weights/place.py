"""Finding or making a group's weights, from a client or from one of its ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from gpumuster_core.coordination.names import Claim, Role
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.weights.versions import VERSION_NUMBER, OpenWeights

if TYPE_CHECKING:
    from gpumuster_core.weights.handle import Weights

_ROLE: Role = "set of weights"


class SetsOfWeights(ABC):
    @property
    @abstractmethod
    def _link(self) -> Link:
        """The connections to the group's nodes and ranks."""

    def weights(self, name: str) -> Weights:
        """Get the weights with this name, or make them, with no version yet. Any one process may call this.

        Args:
            name: Their name in the group. It is listed among the tensors, with the latest version as its value.

        Raises:
            InvalidError: The name is not allowed.
            NameTakenError: Something else has this name.

        Example:
            >>> weights = group.weights("policy")
            >>> weights.publish(model.state_dict())
            1
        """
        from gpumuster_core.weights.handle import Weights

        link = self._link

        def make(claim: Claim) -> Table:
            table = create.allocate(link, claim, VERSION_NUMBER, "cpu", create.on_first_node(link, 1), role=_ROLE)
            claim.ask_all([link.nodes[0]], OpenWeights(table.entry))
            return table

        return Weights(Table(link, create.get_or_create(link, name, _ROLE, make)))
