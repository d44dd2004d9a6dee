"""Typed requests and replies, in JSON, for everything that is not on a fast path."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args, get_type_hints

from pydantic import ValidationError

from gpumuster_core import codec
from gpumuster_core.errors import InvalidError
from gpumuster_core.wire.activity import Activity
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.server import Handler, Session

Reply = TypeVar("Reply")
Method = TypeVar("Method", bound=Callable[..., Any])


class Request(Generic[Reply]):
    """The base of every request: a frozen dataclass, which is known on the wire by the name of its class.

    A request that `is_long` may take any time, because it waits for a disk or for a user's code. The fields that
    `raw_fields` names go beside the JSON, as bytes. A reply of the type `Frame` is passed on as it is.
    """

    is_long: ClassVar[bool] = False
    raw_fields: ClassVar[tuple[str, ...]] = ()
    _reply_type: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        (cls._reply_type,) = get_args(vars(cls)["__orig_bases__"][0])

    def to_frame(self) -> Frame:
        raw = self.raw_fields
        fields = {name: value for name, value in vars(self).items() if name not in raw} if raw else self
        return Frame.of_json({"request": type(self).__name__, "fields": fields}, [vars(self)[name] for name in raw])

    def read_reply(self, frame: Frame) -> Reply:
        """An error frame raises its error."""
        if self._reply_type is Frame and frame.kind != Kind.ERROR:
            return cast(Reply, frame)
        reply: Reply = codec.decode(self._reply_type, frame.json())
        return reply


@dataclass(frozen=True)
class Descriptors:
    """A reply that hands open files to a client on the same machine. The server closes its own afterwards."""

    numbers: list[int]


def answers(method: Method) -> Method:
    """Mark a method `(self, session, request)` as the handler of the type that `request` is annotated with."""
    vars(method)["request_type"] = get_type_hints(method)["request"]
    return method


def dispatcher(*owners: object, activity: Activity | None = None) -> Handler:
    """Passes each request to the method of these objects that `answers` it. Of two for one type, the later counts.

    Long requests count as `activity`. The others only look, or are the service's own.
    """
    routes = {
        member.request_type.__name__: (member.request_type, getattr(owner, name))
        for owner in owners
        for kind in type(owner).__mro__
        for name, member in vars(kind).items()
        if hasattr(member, "request_type")
    }

    def dispatch(session: Session, frame: Frame) -> Frame | None:
        match frame.json():
            case {"request": str(name), "fields": dict(fields)} if name in routes:
                request_type, method = routes[name]
            case _:
                raise InvalidError("This server knows no such request. Do client and cluster run the same version?")
        try:
            request = codec.decode(
                request_type, fields | dict(zip(request_type.raw_fields, frame.buffers, strict=False))
            )
        except ValidationError as error:
            raise InvalidError(str(error)) from None
        with activity if activity and request_type.is_long else nullcontext():
            reply = method(session, request)
        if not isinstance(reply, Descriptors):
            return reply if isinstance(reply, Frame) else Frame.of_json(reply)
        try:
            session.send_descriptors(reply.numbers)
        finally:
            for number in reply.numbers:
                os.close(number)
        return None

    return dispatch
