"""The tree of exceptions, and their form as RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

Problem = dict[str, Any]
_URN = "urn:gpumuster:error:"


class Error(Exception):
    """Something went wrong in gpumuster."""

    status: ClassVar[int] = 500
    _by_name: ClassVar[dict[str, type["Error"]]] = {}

    def __init_subclass__(cls) -> None:
        Error._by_name.setdefault(cls.__name__, cls)

    def to_problem(self) -> Problem:
        """This error as a JSON object, from which `from_problem` makes it again."""
        kind = type(self)
        extras = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        title = (kind.__doc__ or kind.__name__).splitlines()[0]
        return {"type": _URN + kind.__name__, "title": title, "status": self.status, "detail": str(self), **extras}

    @staticmethod
    def from_problem(problem: Mapping[str, Any]) -> "Error":
        """The error that a JSON object describes."""
        kind = Error._by_name.get(str(problem.get("type")).removeprefix(_URN), Error)
        error = kind(problem.get("detail"))
        vars(error).update({name: problem[name] for name in vars(error) if name in problem})
        return error


class InvalidError(Error, ValueError):
    """The request is not valid."""

    status = 422


class MismatchError(InvalidError):
    """Shapes or dtypes do not agree."""


class FileError(InvalidError):
    """A file cannot be read or written."""


class VersionError(InvalidError):
    """The client and the cluster run different versions."""


class BadIndexError(Error, IndexError):
    """An index is out of range or is not an integer."""

    status = 422


class AuthError(Error):
    """The token is missing or wrong."""

    status = 401


class ForbiddenError(AuthError):
    """The request comes from, or is meant for, another site."""

    status = 403


class NotFoundError(Error, LookupError):
    """There is no such thing."""

    status = 404


class NameTakenError(Error):
    """The name is in use."""

    status = 409


class CapacityError(Error):
    """The cluster has no room for the request."""

    status = 409


class StateError(Error):
    """This cannot be done now, or here."""

    status = 409


class CancelledError(Error):
    """The work was cancelled."""

    status = 409


class DeadlineError(Error, TimeoutError):
    """The time ran out."""

    status = 408


class LimitError(Error):
    """A limit was passed."""

    status = 413


class UnavailableError(Error, ConnectionError):
    """A part of the cluster cannot be reached."""

    status = 503


class RankError(Error):
    """A rank raised or died.

    `rank` is the first that failed, and `ranks` lists all that failed in the same way.
    """

    status = 424

    def __init__(
        self, message: str, rank: int = 0, host: str = "", ranks: Sequence[int] = (), exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.ranks = list(ranks) or [rank]
        self.exit_code = exit_code
