"""The rank's side of the call protocol: it holds objects, and takes each call to the thread that is to run it."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident

import torch

from gpumuster_core.errors import InvalidError, RankError
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import printing, protocol
from gpumuster_core.objects.borrowing import SMALL_BYTES, Serve
from gpumuster_core.objects.hosted import Hosted, instance_missing
from gpumuster_core.objects.interrupts import Interrupts
from gpumuster_core.objects.lock import Call, served_call
from gpumuster_core.objects.operations import Operations
from gpumuster_core.objects.protocol import (
    AS_JSON,
    CREATE,
    PACKED,
    TO_ALL,
    WITH_OUTPUT,
    CallHeader,
    Discard,
    InterruptCall,
    Message,
)
from gpumuster_core.objects.thread import ThreadEnded
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.system import streams
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Session

_NOTHING = Frame(Kind.PICKLE)


class Served(Call):
    """A call that is being served. It has a `reply` once its method has returned."""

    __slots__ = ("has_raised", "header", "hosted", "reply", "request", "session")
    reply: Frame

    def __init__(self, session: Session, request: Frame, header: CallHeader, hosted: Hosted) -> None:
        Call.__init__(self, hosted.lock, header.causes, session if header.flags & WITH_OUTPUT else None)
        self.session = session
        self.request = request
        self.header = header
        self.hosted = hosted
        self.has_raised = False


Work = Callable[[Served], None]
"""Performs a call that is inside its object, and waits for its kernels."""


class Host:
    """Each object gets a stream of its own on each of `gpus`."""

    def __init__(self, link: Link, rank: int, unpacker: Unpacker, gpus: Sequence[torch.device]) -> None:
        self.link = link
        self.rank = rank
        self.name = link.access.nodes[link.access.rank_nodes[rank]].host
        self.unpacker = unpacker
        self.hosted: dict[int, Hosted] = {}
        self._gpus = gpus
        self._interrupts = Interrupts()
        self.operations = Operations(link, rank, unpacker, self.hosted, self._interrupts)

    def serve(self, session: Session, request: Frame) -> None:
        """A call to a shared object, on its session's thread."""
        self._serve_here(session, request)
        self.lend(session, request, self._serve_here)

    def admit(self, session: Session, request: Frame, header: CallHeader, work: Work) -> None:
        """Have `work` done inside the object and on the right thread, and send the reply."""
        hosted = self.hosted.get(request.key)
        if hosted is None:
            self._create(session, request, header, work)
            return
        served = Served(session, request, header, hosted)
        if get_ident() == hosted.thread.ident:
            self._on_own_thread(served, work)
            return
        # A call to all ranks must happen on all of them, whether or not anybody is left to hear the result.
        has_left = bool if header.flags & TO_ALL else session.client_has_gone
        if served.lock is None or served.lock.enter_as_callback(served, has_left):
            session.last_object = 0  # An object's thread that waits for its callbacks cannot read them.
            with hosted.on_another_thread():
                self._reply_after(work, served)
            return
        try:
            hosted.thread.run(partial(self._on_own_thread, served, work), has_left)
        except ThreadEnded:
            raise instance_missing(self.rank) from None

    def lend(self, session: Session, request: Frame, serve: Serve) -> None:
        """After two small calls in a row to one object, its thread reads the session for as long as more follow."""
        generation, hosted = request.key, self.hosted.get(request.key)
        is_small = len(request.body) + sum(map(len, request.buffers)) < SMALL_BYTES
        is_repeat, session.last_object = session.last_object == generation, generation if is_small else 0
        if is_repeat and is_small and hosted and hosted.lock and not (session.has_read_ahead or session.unsent):
            hosted.thread.borrow(session, generation, serve)

    def perform(self, served: Served) -> None:
        header, session, hosted = served.header, served.session, served.hosted
        message = self._read(served.request, header)
        hosted.scope.synchronize()
        if header.flags & CREATE and message[1] == ".spawn":  # Before the constructor can change its arguments.
            request = served.request
            self.operations.keep_recipe(request.key, request._replace(body=memoryview(request.body)[header.end :]))
        try:
            if header.call_id:
                served.reply = self._interrupts.run(
                    header.call_id, self.operations.answer, session, hosted, header, message
                )
            else:
                served.reply = self.operations.answer(session, hosted, header, message)
        except BaseException as error:
            served.reply = protocol.raised(error, self.rank, self.name, as_json=bool(header.flags & AS_JSON))
            served.has_raised = True

    def await_gpus(self, served: Served, unless: Callable[[], bool] | None = None) -> bool:
        """A method is over only when its kernels are. Returns False if one has failed, which becomes the reply."""
        try:
            if self._gpus:
                served.hosted.streams.synchronize(unless)
        except RuntimeError as error:
            served.reply = Frame.of_error(self.gpu_failure() or RankError(str(error), self.rank, self.name))
            return False
        return True

    def gpu_failure(self) -> RankError | None:
        error = streams.sticky_error(self._gpus)
        return RankError(streams.describe_sticky_error(self.rank, error), self.rank, self.name) if error else None

    def free(self, generation: int) -> None:
        hosted = self.hosted.pop(generation, None)
        if hosted:
            pickling.stand_ins.pop(id(hosted.instance), None)
            hosted.thread.close(hosted.let_go if hosted.lock else bool)

    @answers
    def discard(self, session: Session, request: Discard) -> None:
        self.free(request.generation)

    @answers
    def interrupt_call(self, session: Session, request: InterruptCall) -> None:
        self._interrupts.interrupt(request.call_id)

    def _serve_here(self, session: Session, request: Frame) -> bool:
        self.admit(session, request, CallHeader.of(request), self._perform_and_await)
        return True

    def _perform_and_await(self, served: Served) -> None:
        self.perform(served)
        self.await_gpus(served)

    def _create(self, session: Session, request: Frame, header: CallHeader, work: Work) -> None:
        if not header.flags & CREATE:
            raise instance_missing(self.rank)
        hosted = Hosted(streams.ObjectStreams(self._gpus))
        served = Served(session, request, header, hosted)

        def create() -> None:
            hosted.streams.enter()
            hosted.scope.enter()
            self._reply_after(work, served)

        try:
            hosted.thread.run(create)
        finally:
            if self.hosted.get(request.key) is not hosted:
                hosted.thread.close(hosted.let_go)

    def _on_own_thread(self, served: Served, work: Work) -> None:
        if self._gpus:
            own_streams = served.hosted.streams
            own_streams.enter(own_streams.current_device())
        if served.lock:
            served.lock.enter(served)
        self._reply_after(work, served)

    def _reply_after(self, work: Work, served: Served) -> None:
        """A reply may be views of the object's own tensors, so the next call must wait until it is sent or copied."""
        outer = served_call.set(served)
        try:
            work(served)
            if served.listener:
                printing.stop(served)
            served.hosted.scope.publish()
            served.session.send_promptly(served.reply)
        except BaseException:
            printing.stop(served)
            raise
        finally:
            served_call.reset(outer)
            if served.lock:
                served.lock.leave(served)
            # A task that the method has started still has the call in its context, and is no part of it any more.
            served.chain, served.request, served.reply = (), _NOTHING, _NOTHING

    def _read(self, request: Frame, header: CallHeader) -> Message:
        body = memoryview(request.body)[header.end :]
        try:
            if header.flags & PACKED:
                return self.unpacker.unpack(request._replace(body=body))  # type: ignore[no-any-return]
            return pickle.loads(body, buffers=request.buffers)  # type: ignore[no-any-return]
        except BaseException as error:  # A module may exit as it is imported.
            raise InvalidError(f"The arguments cannot be unpickled on rank {self.rank}: {error!r}") from None
