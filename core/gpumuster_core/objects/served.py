"""A call as its rank sees it, from its arrival until its reply has been sent."""

from collections.abc import Sequence

from gpumuster_core.objects.hosted import Hosted
from gpumuster_core.objects.lock import Call
from gpumuster_core.objects.protocol import CALL_START, fixed_header
from gpumuster_core.wire.frames import Buffer, Frame, Kind
from gpumuster_core.wire.server import Session


class Served(Call):
    """It is made from the key, the body and the buffers of a CALL frame.

    Attributes:
        call_id: The one that its caller has chosen, or 0. Only a call that has one can be interrupted.
        hosted: Its object, once the host has admitted it.
        reply: A frame or the bytes of one, once its method has returned.
    """

    __slots__ = ("body", "buffers", "call_id", "generation", "has_raised", "header", "hosted", "reply", "session")
    hosted: Hosted
    reply: Frame | bytes

    def __init__(self, session: Session, generation: int, body: memoryview, buffers: Sequence[Buffer]) -> None:
        self.call_id, fixed = CALL_START.unpack_from(body)
        header = fixed_header(fixed, generation)
        if header.counts:
            header = header.with_numbers(body)
        Call.__init__(self, None, header.causes, session if header.wants_output else None)
        self.session = session
        self.generation = generation
        self.header = header
        self.body = body
        self.buffers = buffers
        self.has_raised = False

    @classmethod
    def of(cls, session: Session, call: Frame) -> "Served":
        return cls(session, call.key, memoryview(call.body), call.buffers)

    def packed_message(self) -> Frame:
        return Frame(Kind.CALL, self.body[self.header.end :], self.buffers, self.generation)
