"""The methods of `Cluster` for sharing it: users, the maintenance of nodes, and the history."""

import math
from types import EllipsisType
from typing import Any, Literal
from urllib.parse import quote

from gpumuster._arguments import plain
from gpumuster_core import codec, text
from gpumuster_core.errors import InvalidError
from gpumuster_core.models import Node
from gpumuster_core.team import HistoryEntry, User
from gpumuster_core.wire.rest import Client


class Team:
    _client: Client

    def whoami(self) -> User:
        """The user whose token this connection has, with their quota and what they hold.

        Example:
            >>> cluster.whoami().max_gpus is None
            True
        """
        return self._client.get(User, "/v1/me")

    def add_user(self, name: str, max_gpus: float | None = None, max_priority: int = 0) -> str:
        """Add a user. Only the administrator may.

        Args:
            name: 1 to 128 letters, digits, `_`, `.` and `-`.
            max_gpus: The most GPUs that their groups may hold at once. By default there is no limit.
            max_priority: The highest priority that they may ask for.

        Returns:
            Their token. The server keeps only its hash, so it cannot be read again.

        Raises:
            InvalidError: The name is not valid, or a limit is negative.
            NameTakenError: There is such a user already.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> with gm.connect(cluster.url, cluster.add_user("ada", max_gpus=4)) as hers:
            ...     hers.whoami().max_gpus
            4.0
            >>> cluster.remove_user("ada")
        """
        body = {"name": name, **_limits(max_gpus=max_gpus, max_priority=max_priority)}
        return self._client.post(dict[str, str], "/v1/users", body)["token"]

    def users(self) -> list[User]:
        """The named users, by name. Only the administrator may list them.

        Example:
            >>> cluster.users()
            []
        """
        return self._client.get(list[User], "/v1/users")

    def update_user(
        self, name: str, *, max_gpus: float | EllipsisType | None = ..., max_priority: int | EllipsisType = ...
    ) -> User:
        """Change a user's limits. Groups that hold GPUs keep them, even beyond a lower quota.

        Args:
            name: The user.
            max_gpus: Their new quota, or None for none.
            max_priority: The highest priority that they may ask for from now on.

        Raises:
            NotFoundError: There is no such user.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> cluster.update_user("ada", max_gpus=8)  # doctest: +SKIP
        """
        body = _limits(max_gpus=max_gpus, max_priority=max_priority)
        return codec.decode(User, self._client.request("PATCH", _user_path(name), body).json())

    def replace_token(self, name: str) -> str:
        """End a user's token at once, and return a new one.

        Their jobs and detached groups stay. A group whose lease is renewed with the old token ends after its `ttl`.

        Args:
            name: The user.

        Raises:
            NotFoundError: There is no such user.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> token = cluster.replace_token("ada")  # doctest: +SKIP
        """
        return self._client.post(dict[str, str], f"{_user_path(name)}/token", harmless=True)["token"]

    def remove_user(self, name: str) -> None:
        """End a user's token at once, and release their groups. When this returns, those GPUs are free.

        Args:
            name: The user.

        Raises:
            NotFoundError: There is no such user.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> cluster.remove_user("ada")  # doctest: +SKIP
        """
        self._client.request("DELETE", _user_path(name))

    def drain(self, node: int | str | Node, reason: str | None = None) -> None:
        """Give a node no new groups. Those that it has stay until they end. The drain outlasts a restart of the node.

        Args:
            node: Its number or its host name.
            reason: Shown with the node, and to those who wait for it.

        Raises:
            NotFoundError: There is no such node.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> cluster.drain(1, "a new fan")
            >>> cluster.topology().nodes[1].drained
            True
            >>> cluster.resume(1)
        """
        self._client.request("POST", f"{_node_path(node)}/drain", {"reason": reason}, harmless=True)

    def resume(self, node: int | str | Node) -> None:
        """End a node's drain.

        Args:
            node: Its number or its host name.

        Raises:
            NotFoundError: There is no such node.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> cluster.resume(1)
        """
        self._client.request("POST", f"{_node_path(node)}/resume", harmless=True)

    def forget(self, node: int | str | Node) -> None:
        """Stop showing a lost node. It stays in `topology().nodes` as `forgotten`, so that no number changes.

        Args:
            node: Its number or its host name.

        Raises:
            NotFoundError: There is no such node.
            StateError: It has not been lost, or a group is still on it.
            ForbiddenError: This is not the administrator's token.

        Example:
            >>> cluster.forget("node-b")  # doctest: +SKIP
        """
        self._client.request("POST", f"{_node_path(node)}/forget", harmless=True)

    def history(
        self,
        limit: int = 100,
        *,
        kind: Literal["group", "run"] | None = None,
        owner: str | None = None,
        group: str | None = None,
        before: float | None = None,
    ) -> list[HistoryEntry]:
        """Everybody's groups and runs that have ended, newest first.

        Args:
            limit: The most entries, up to 1,000.
            kind: Only groups, or only runs.
            owner: Only this user's.
            group: Only the groups with this name or id, and their runs.
            before: Only those that ended earlier. To go on from a full list, pass the `ended` of its last entry.

        Raises:
            InvalidError: An argument is out of range.

        Example:
            >>> gpu_hours = sum(entry.gpu_hours for entry in cluster.history(kind="group", owner="admin"))
        """
        filters = {
            "kind": kind,
            "owner": owner and text.check_name(owner, "user"),
            "group": group and text.check_name(group, "group"),
            "before": before,
        }
        given = {name: value for name, value in filters.items() if value is not None}
        return self._client.get(list[HistoryEntry], "/v1/history", limit=limit, **given)


def _limits(**given: Any) -> dict[str, Any]:
    """Those that are given, in JSON's types."""
    limits = {name: plain(value) for name, value in given.items() if value is not ...}
    return limits | ({"max_gpus": None} if limits.get("max_gpus") == math.inf else {})


def _user_path(name: str) -> str:
    return f"/v1/users/{text.check_name(name, 'user')}"


def _node_path(node: int | str | Node) -> str:
    given = str(node.id if isinstance(node, Node) else node)
    if not given.strip(".") or "/" in given or not given.isprintable():
        raise InvalidError(f"{node!r:.200} is neither the number nor the host name of a node.")
    return f"/v1/nodes/{quote(given)}"
