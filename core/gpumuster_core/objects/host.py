"""The rank's side of the call protocol: it holds objects, and takes each call to the thread that is to run it."""

import marshal
import pickle
from collections.abc import Callable, Sequence
from functools import partial

import torch

from gpumuster_core.errors import InvalidError, RankError
from gpumuster_core.link.pool import Link
from gpumuster_core.objects import printing, protocol
from gpumuster_core.objects.borrowing import SMALL_BYTES, Serve
from gpumuster_core.objects.hosted import Hosted, instance_missing
from gpumuster_core.objects.interrupts import Interrupts
from gpumuster_core.objects.lock import served_call
from gpumuster_core.objects.operations import Operations
from gpumuster_core.objects.protocol import Discard, InterruptCall, Message
from gpumuster_core.objects.served import Served
from gpumuster_core.objects.thread import ThreadEnded
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.system import streams
from gpumuster_core.wire.activity import BEGUN, ENDED, Activity
from gpumuster_core.wire.frames import Buffer, Frame
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Session

_NO_BODY = memoryview(b"")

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
        self.gpus = gpus
        self.activity = Activity()
        self._interrupts = Interrupts()
        self.operations = Operations(link, rank, unpacker, self.hosted, self._interrupts)

    def serve(self, session: Session, request: Frame, served: Served | None = None) -> None:
        """A call to a shared object, on its session's thread."""
        self.admit(served or Served.of(session, request), self._perform_and_await)
        self.lend(session, request, self._serve_borrowed)

    def admit(self, served: Served, work: Work) -> None:
        """Have `work` done inside the object and on the right thread, and send the reply."""
        hosted = self.hosted.get(served.generation)
        if hosted is None:
            self._create(served, work)
            return
        served.hosted, served.lock = hosted, hosted.lock
        session = served.session
        # A call to all ranks must happen on all of them, whether or not anybody is left to hear the result.
        has_left = bool if served.header.is_to_all else session.client_has_gone
        if served.lock is None or served.lock.enter_as_callback(served, has_left):
            session.last_object = 0  # An object's thread that waits for its callbacks cannot read them.
            with hosted.on_another_thread():
                self._reply_after(work, served)
            return
        try:
            hosted.thread.run(partial(self.on_own_thread, served, work), has_left)
        except ThreadEnded:
            raise instance_missing(self.rank) from None

    def on_own_thread(self, served: Served, work: Work) -> None:
        """For a call that is on the thread of its object, which is not a concurrent one."""
        hosted = served.hosted
        if self.gpus:
            hosted.streams.enter(hosted.streams.current_device())
        lock = served.lock = hosted.lock
        assert lock
        lock.enter(served)
        self._reply_after(work, served)

    def lend(self, session: Session, request: Frame, serve: Serve) -> None:
        """After two small calls in a row to one object, its thread reads the session for as long as more follow."""
        generation, hosted = request.key, self.hosted.get(request.key)
        is_small = len(request.body) + sum(map(len, request.buffers)) < SMALL_BYTES
        is_repeat, session.last_object = session.last_object == generation, generation if is_small else 0
        if is_repeat and is_small and hosted and hosted.lock and not (session.has_read_ahead or session.unsent):
            hosted.thread.borrow(session, generation, serve)

    def perform(self, served: Served) -> None:
        header = served.header
        try:
            if header.is_marshalled:
                message: Message = marshal.loads(served.body[header.end :])
            elif header.is_packed:
                message = self.unpacker.unpack(served.packed_message())
            else:
                message = pickle.loads(served.body[header.end :], buffers=served.buffers)
        except BaseException as error:  # A module may exit as it is imported.
            raise InvalidError(f"The arguments cannot be unpickled on rank {self.rank}: {error!r}") from None
        served.hosted.scope.synchronize()
        if header.creates and message[1] == ".spawn":  # Before the constructor can change its arguments.
            self.operations.keep_recipe(served.generation, served.packed_message())
        try:
            if served.call_id:
                served.reply = self._interrupts.run(served.call_id, self.operations.answer, served, message)
            else:
                served.reply = self.operations.answer(served, message)
        except BaseException as error:
            served.reply = protocol.raised(error, self.rank, self.name, as_json=header.as_json)
            served.has_raised = True

    def await_gpus(self, served: Served, unless: Callable[[], bool] | None = None) -> bool:
        """A method is over only when its kernels are. Returns False if one has failed, which becomes the reply."""
        try:
            if self.gpus:
                served.hosted.streams.synchronize(unless)
        except RuntimeError as error:
            served.reply = Frame.of_error(self.gpu_failure() or RankError(str(error), self.rank, self.name))
            return False
        return True

    def gpu_failure(self) -> RankError | None:
        error = streams.sticky_error(self.gpus)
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

    def _serve_borrowed(self, session: Session, generation: int, body: memoryview, buffers: Sequence[Buffer]) -> bool:
        hosted = self.hosted.get(generation)
        if hosted is None:
            return False
        served = Served(session, generation, body, buffers)
        served.hosted = hosted
        self.on_own_thread(served, self._perform_and_await if self.gpus else self.perform)
        return True

    def _perform_and_await(self, served: Served) -> None:
        self.perform(served)
        self.await_gpus(served)

    def _create(self, served: Served, work: Work) -> None:
        if not served.header.creates:
            raise instance_missing(self.rank)
        hosted = served.hosted = Hosted(streams.ObjectStreams(self.gpus))

        def create() -> None:
            hosted.streams.enter()
            hosted.scope.enter()
            self._reply_after(work, served)

        try:
            hosted.thread.run(create)
        finally:
            if self.hosted.get(served.generation) is not hosted:
                hosted.thread.close(hosted.let_go)

    def _reply_after(self, work: Work, served: Served) -> None:
        """A reply may be views of the object's own tensors, so the next call must wait until it is sent or copied."""
        outer, counts = served_call.set(served), self.activity.counts  # `with` would take longer.
        try:
            counts[BEGUN] += 1
            work(served)
            if served.listener:
                printing.stop(served)
            served.hosted.scope.publish()
            served.session.send_promptly(served.reply)
        except BaseException:
            printing.stop(served)
            raise
        finally:
            counts[ENDED] += 1
            served_call.reset(outer)
            if served.lock:
                served.lock.leave(served)
            # A task that the method has started still has the call in its context, and is no part of it any more.
            served.chain = served.buffers = ()
            served.body, served.reply = _NO_BODY, b""
