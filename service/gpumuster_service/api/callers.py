"""Tells from a token who is asking."""

import hmac
from dataclasses import dataclass

from gpumuster_core.errors import ForbiddenError
from gpumuster_core.models import ADMIN
from gpumuster_service.groups.cluster import Cluster
from gpumuster_service.groups.group import Group


@dataclass(frozen=True)
class Caller:
    name: str

    @property
    def is_admin(self) -> bool:
        return self.name == ADMIN

    def speaks_for(self, owner: str) -> bool:
        return self.is_admin or self.name == owner

    def require_owner(self, group: Group) -> None:
        if not self.speaks_for(group.owner):
            raise ForbiddenError(
                f"Group {group.name!r} belongs to {group.owner!r}, and this is the token of {self.name!r}. "
                "Only its owner and the administrator may use it."
            )

    def require_admin(self) -> None:
        if not self.is_admin:
            raise ForbiddenError(f"This is the token of {self.name!r}, and only the administrator may do that.")


class Callers:
    """`token` is the server's own."""

    def __init__(self, token: str, cluster: Cluster) -> None:
        self._token = token.encode()
        self._cluster = cluster

    def identify(self, token: bytes) -> Caller | None:
        if self._token and hmac.compare_digest(token, self._token):
            return Caller(ADMIN)
        name = self._cluster.users.name_for(token) or self._owner_of_group(token)
        return Caller(name) if name else None

    async def await_end_of(self, token: bytes) -> None:
        await self._cluster.revocations.until(lambda: self.identify(token) is None)

    def _owner_of_group(self, token: bytes) -> str | None:
        group = self._cluster.groups.get(token.partition(b".")[0].decode("latin-1"))
        own = group.ranks.token if group and group.ranks else None
        is_valid = group and own and hmac.compare_digest(token, own.encode()) and group.owner in self._cluster.users
        return group.owner if group and is_valid else None
