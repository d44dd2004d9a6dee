"""Who belongs to a group, and where each of them listens."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpumuster_core import handles, limits
from gpumuster_core.wire.messages import Request
from gpumuster_core.wire.server import Endpoint


@dataclass(frozen=True)
class NodeAccess:
    id: int
    host: str
    endpoint: Endpoint


@dataclass(frozen=True)
class Access:
    """All that it takes to reach a group's data. `rank_nodes` gives each rank's position in `nodes`.

    Without a `secret`, the group is known to be gone. A process that says nothing for `silence_timeout` seconds,
    when it should, counts as stopped.
    """

    group: str
    name: str
    secret: str = field(repr=False)
    nodes: tuple[NodeAccess, ...]
    rank_nodes: tuple[int, ...]
    relay: str | None = None
    silence_timeout: float = limits.SILENCE_SECONDS

    def to_fields(self) -> handles.Fields:
        """As part of a pickled handle."""
        return {
            "id": self.group,
            "name": self.name,
            "secret": self.secret,
            "nodes": [(n.id, n.host, n.endpoint.address, n.endpoint.port, n.endpoint.local) for n in self.nodes],
            "rank_nodes": self.rank_nodes,
            "relay": self.relay,
            "silence_timeout": self.silence_timeout,
        }

    @classmethod
    def from_fields(cls, fields: handles.Fields) -> "Access":
        nodes = tuple(NodeAccess(id, host, Endpoint(*endpoint)) for id, host, *endpoint in fields["nodes"])
        return cls(
            group=fields["id"],
            name=fields["name"],
            secret=fields["secret"],
            nodes=nodes,
            rank_nodes=fields["rank_nodes"],
            relay=fields["relay"],
            silence_timeout=fields["silence_timeout"],
        )


class Peer(NamedTuple):
    """A process that can be asked: a node server by its position in `Access.nodes`, or a rank.

    A rank is of kind `shards` when it is asked for rows. It then has a node's deadlines and not a method's.
    """

    kind: Literal["nodes", "ranks", "shards"]
    number: int

    def __str__(self) -> str:
        return f"{self.kind}/{self.number}"


@dataclass(frozen=True)
class FindRank(Request[Endpoint]):
    """Asks a node server where one of its ranks listens."""

    rank: int


@dataclass(frozen=True)
class ListStoppedRanks(Request[list[int]]):
    """Asks a node server which of its ranks a signal or a debugger has stopped. Any reply shows that it runs itself."""
