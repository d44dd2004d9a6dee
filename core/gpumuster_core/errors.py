"""The tree of exceptions, and their form as RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

Problem = dict[str, Any]
_URN = "urn:gpumuster:error:"


class Error(Exception):
    """Something went wrong in gpumuster.

    All of gpumuster's exceptions descend from this one. The first line of each one's docstring is the `title` of its
    problem details, so clients of the REST API see it.

    Attributes:
        status: The HTTP status with which the service reports this kind of error.

    Example:
        >>> try:
        ...     cluster.find("absent")
        ... except gm.Error as error:
        ...     error.status
        404
    """

    status: ClassVar[int] = 500
    _by_name: ClassVar[dict[str, type["Error"]]] = {}

    def __init_subclass__(cls) -> None:
        Error._by_name.setdefault(cls.__name__, cls)

    def to_problem(self) -> Problem:
        """This error as problem details, from which `from_problem` makes it again.

        Returns:
            A JSON object with "type", "title", "status", "detail", and the error's own public attributes.

        Example:
            >>> LimitError("Too large.").to_problem()["type"]
            'urn:gpumuster:error:LimitError'
        """
        kind = type(self)
        extras = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        title = (kind.__doc__ or kind.__name__).splitlines()[0]
        return {"type": _URN + kind.__name__, "title": title, "status": self.status, "detail": str(self), **extras}

    @staticmethod
    def from_problem(problem: Mapping[str, Any]) -> "Error":
        """Make the error that problem details describe.

        Args:
            problem: A JSON object from `to_problem`, from a REST reply, or from the `error` of a group or a run.

        Returns:
            The error, which is not raised. An unknown "type" gives a plain `Error`.

        Example:
            >>> Error.from_problem({"type": "urn:gpumuster:error:LimitError", "detail": "Too large."})
            LimitError('Too large.')
        """
        kind = Error._by_name.get(str(problem.get("type")).removeprefix(_URN), Error)
        error = kind(problem.get("detail"))
        vars(error).update({name: problem[name] for name in vars(error) if name in problem})
        return error


class InvalidError(Error, ValueError):
    """The request is not valid.

    An argument is out of range or of the wrong type, or contradicts another. Trying again will not help.

    Example:
        >>> cluster.group(gpus=0)
        Traceback (most recent call last):
        gpumuster_core.errors.InvalidError: ...
    """

    status = 422


class MismatchError(InvalidError):
    """Shapes or dtypes do not agree.

    The inputs of a collective, the parts of a stitch or the values of a write do not fit together.

    Example:
        >>> group.all_reduce([torch.ones(2), torch.ones(3)])
        Traceback (most recent call last):
        gpumuster_core.errors.MismatchError: ...
    """


class FileError(InvalidError):
    """A file cannot be read or written.

    For example, it is cut short, is in an unknown format, or its permissions forbid the access.

    Example:
        >>> group.load("words", sys.executable)
        Traceback (most recent call last):
        gpumuster_core.errors.FileError: ...
    """


class VersionError(InvalidError):
    """The client and the cluster run different versions.

    For example, a function cannot be sent from Python 3.12 to ranks that run Python 3.11.
    """


class BadIndexError(Error, IndexError):
    """An index is out of range or is not an integer.

    It comes from reading or writing the rows of a sharded tensor.

    Example:
        >>> group.zeros("ten", 10)[10]
        Traceback (most recent call last):
        gpumuster_core.errors.BadIndexError: ...
    """

    status = 422


class AuthError(Error):
    """The token is missing or wrong.

    It is also raised if the server's certificate is not trusted.

    Example:
        >>> gm.connect(cluster.url, token="wrong")
        Traceback (most recent call last):
        gpumuster_core.errors.AuthError: ...
    """

    status = 401


class ForbiddenError(AuthError):
    """The request is not allowed.

    It is about another user's group, is for the administrator alone, or asks for too high a priority. Or it is from or
    for another site: its `Origin` is not the server itself, or its `Host` is missing from `allowed_hosts`.
    """

    status = 403


class NotFoundError(Error, LookupError):
    """There is no such thing.

    A group, GPU, run, tensor, object or file does not exist, or has been released or dropped.

    Example:
        >>> cluster.find("absent")
        Traceback (most recent call last):
        gpumuster_core.errors.NotFoundError: ...
    """

    status = 404


class NameTakenError(Error):
    """The name is in use.

    Groups have one set of names. Within a group, tensors, objects and spawns share another.

    Example:
        >>> cluster.group(gpus=1, name=group.name)
        Traceback (most recent call last):
        gpumuster_core.errors.NameTakenError: ...
    """

    status = 409


class CapacityError(Error):
    """The cluster has no room for the request.

    The GPUs or CPUs do not exist or did not come free in time, a quota is used up, or a node lacks the memory
    for a tensor.

    Example:
        >>> cluster.group(gpus=12)
        Traceback (most recent call last):
        gpumuster_core.errors.CapacityError: ...
    """

    status = 409


class StateError(Error):
    """This cannot be done now, or here.

    For example, a group is used while it is still in the queue, or `gm.here()` is called outside a rank.

    Example:
        >>> gm.here()
        Traceback (most recent call last):
        gpumuster_core.errors.StateError: ...
    """

    status = 409


class CancelledError(Error):
    """The work was cancelled.

    Somebody cancelled a run or a queued request, or restarted or released the group during a run.
    """

    status = 409


class DeadlineError(Error, TimeoutError):
    """The time ran out.

    The limit is a `timeout` that the caller gave, or a setting of the server that the message names.

    Example:
        >>> group.options(timeout=0.5).run(lambda: [time.sleep(0.1) for _ in range(600)])
        Traceback (most recent call last):
        gpumuster_core.errors.DeadlineError: ...
    """

    status = 408


class LimitError(Error):
    """A limit was passed.

    A request or a result is too large, or a queue is full. docs/settings.md lists the limits.

    Example:
        >>> group.zeros("wide", (1, 1 << 30))
        Traceback (most recent call last):
        gpumuster_core.errors.LimitError: ...
    """

    status = 413


class UnavailableError(Error, ConnectionError):
    """A part of the cluster cannot be reached.

    The service, a node or a rank does not answer. Trying again later may help.
    """

    status = 503


class RankError(Error):
    """A rank raised or died.

    When several ranks fail, it describes the earliest failure, because the later ones are usually its consequences.

    Attributes:
        rank: The rank that failed first.
        host: The host name of its node.
        ranks: All ranks that failed in the same way.
        exit_code: The exit code of its command or process, if one is known.

    Example:
        >>> try:
        ...     group.run(lambda: 1 / (gm.here().rank - 1))
        ... except gm.RankError as error:
        ...     error.rank
        1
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
