"""The named users and their tokens. A token is shown once, and only its hash is kept."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from gpumuster_core import limits, text
from gpumuster_core.errors import InvalidError, LimitError, NameTakenError, NotFoundError
from gpumuster_core.models import ADMIN
from gpumuster_core.team import User
from gpumuster_service.team.stored import StoredList

USER_TOKEN_PREFIX = "gmu-"


@dataclass(frozen=True)
class _Account:
    name: str
    token_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    max_gpus: Annotated[float | None, Field(ge=0, allow_inf_nan=False)]
    max_priority: Annotated[int, Field(ge=0)]


class Users:
    def __init__(self, folder: Path) -> None:
        self._file = StoredList(folder, "users", _Account, _check_accounts)
        self._index()

    def __contains__(self, name: str) -> bool:
        return name in self._accounts

    @property
    def all(self) -> Mapping[str, User]:
        return {name: User(name, a.max_gpus, a.max_priority) for name, a in sorted(self._accounts.items())}

    def name_for(self, token: bytes) -> str | None:
        return self._names.get(_hashed(token))

    def add(self, name: str, max_gpus: float | None, max_priority: int) -> str:
        """Returns the token."""
        if text.check_name(name, "user").lower() == ADMIN or name in self._accounts:
            raise NameTakenError(f"There is already a user named {name!r}. Choose another name.")
        if len(self._accounts) >= limits.USERS:
            raise LimitError(f"There are {limits.USERS:,} users, which is the limit. Remove some.")
        token = _new_token()
        self._put(_Account(name, _hashed(token.encode()), max_gpus, max_priority))
        return token

    def update(self, name: str, **allowances: Any) -> None:
        self._put(replace(self._find(name), **allowances))

    def replace_token(self, name: str) -> str:
        token = _new_token()
        self._put(replace(self._find(name), token_sha256=_hashed(token.encode())))
        return token

    def remove(self, name: str) -> None:
        removed = self._find(name)
        self._file.replace(account for account in self._file.items if account is not removed)
        self._index()

    async def settle(self) -> None:
        await self._file.settle()

    def _find(self, name: str) -> _Account:
        if name == ADMIN:
            raise InvalidError("The administrator has no limits and cannot be removed. Its token is the server's own.")
        if name not in self._accounts:
            raise NotFoundError(f"There is no user {name!r:.200}. The users are: {text.some(map(repr, self.all))}.")
        return self._accounts[name]

    def _put(self, account: _Account) -> None:
        self._file.replace((self._accounts | {account.name: account}).values())
        self._index()

    def _index(self) -> None:
        self._accounts = {account.name: account for account in self._file.items}
        self._names = {account.token_sha256: account.name for account in self._file.items}


def _check_accounts(accounts: list[_Account]) -> None:
    """For a file that somebody has edited. With a name or a token in it twice, a removed user's token would go on."""
    names: set[str] = set()
    holders: dict[str, str] = {}
    for account in accounts:
        name = text.check_name(account.name, "user")
        if name.lower() == ADMIN:
            raise ValueError(f"{name!r} is the administrator's name")
        if name in names:
            raise ValueError(f"two users are named {name!r}")
        if account.token_sha256 in holders:
            raise ValueError(f"{holders[account.token_sha256]!r} and {name!r} have the same token")
        names.add(name)
        holders[account.token_sha256] = name


def _new_token() -> str:
    return USER_TOKEN_PREFIX + secrets.token_hex(24)


def _hashed(token: bytes) -> str:
    """A token has 192 random bits, so unlike a password it needs neither a salt nor a slow hash."""
    return hashlib.sha256(token).hexdigest()
