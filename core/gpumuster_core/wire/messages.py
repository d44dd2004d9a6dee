"""Requests by name, in JSON, for everything that is not on a fast path."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError, validate_call

from gpumuster_core.errors import InvalidError
from gpumuster_core.wire.frames import Frame
from gpumuster_core.wire.server import Handler, Session

F = TypeVar("F", bound=Callable[..., Any])


def operation(method: F) -> F:
    """Offer a method to clients. It takes the session, then arguments that are converted by their annotations."""
    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(method)
    vars(checked)["is_operation"] = True
    return checked


def operations_of(*owners: object) -> Handler:
    """The handler that serves the operations of these objects. One that returns `...` has replied by itself."""
    offered = {
        name: getattr(owner, name)
        for owner in owners
        for kind in type(owner).__mro__
        for name, member in vars(kind).items()
        if getattr(member, "is_operation", False)
    }

    def handle(session: Session, frame: Frame) -> Frame | None:
        match frame.json():
            case {"op": str(name), "args": dict(args)} if name in offered:
                try:
                    result = offered[name](session, **args)
                except ValidationError as error:
                    raise InvalidError(str(error)) from None
                return None if result is ... else Frame.of_json(result)
        raise InvalidError("This server has no such operation. Do the client and the cluster run the same version?")

    return handle


def request(op: str, /, **args: object) -> Frame:
    return Frame.of_json({"op": op, "args": args})
