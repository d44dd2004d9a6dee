"""A rank: it runs jobs on its main thread, and answers its own socket from other threads meanwhile."""

import faulthandler
import inspect
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from types import CoroutineType, FrameType

import numpy as np
import psutil
import torch
import torch.distributed as dist

from gpumuster_core.diagnostics.diagnosis import StackDump
from gpumuster_core.errors import NotFoundError, StateError
from gpumuster_core.link.pool import NODE_VARIABLE, Exchange, Link
from gpumuster_core.objects import printing
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.collectives import FROM_ROOT, ONE_RESULT
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.arrays import raw
from gpumuster_core.serialization.json_values import to_json
from gpumuster_core.serialization.tensors import to_array, to_tensor
from gpumuster_core.system import network, processes, streams
from gpumuster_core.wire.activity import Activity
from gpumuster_core.wire.frames import Buffer, Frame, Kind
from gpumuster_core.wire.messages import answers
from gpumuster_core.wire.server import Handler, Server, Session
from gpumuster_workers import environment
from gpumuster_workers.jobs import (
    NCCL,
    QUIET_SECONDS,
    Assignment,
    Attempt,
    Code,
    CollectiveJob,
    DumpStack,
    Failure,
    FindLastingFault,
    GetLastAttempt,
    InterruptAttempt,
    Job,
    NotePreemption,
    Outcome,
    PauseAttempt,
    StoreAddress,
    forming_id,
    pack_outcome,
    unpack_outcome,
)
from gpumuster_workers.node import stacks
from gpumuster_workers.node.output import OutputGauge
from gpumuster_workers.node.roster import RANK_VARIABLE, OpenOutput, ShareActivity, peer_pid
from gpumuster_workers.node.server import FindScratchFolder, serving
from gpumuster_workers.rank import collectives, debugger, here
from gpumuster_workers.rank.absentees import AbsenteeWatch
from gpumuster_workers.rank.command import Command
from gpumuster_workers.rank.event_loop import EventLoop
from gpumuster_workers.rank.interruption import Interruption
from gpumuster_workers.rank.spawns import Spawns
from gpumuster_workers.rank.stops import Stops
from gpumuster_workers.torch_compat import stores
from gpumuster_workers.torch_compat.world import ABORT_SECONDS, World


class RankProcess:
    def __init__(self, assignment: Assignment) -> None:
        access, place = assignment.access, assignment.place
        node = access.nodes[access.rank_nodes[place.rank]].endpoint
        self._address = node.address
        self._backend = assignment.backend
        self._link = Link.to(access)
        self._interruption = Interruption()
        self._event_loop = EventLoop(self._interruption)
        self._stores: dict[bool, dist.TCPStore] = {}
        self._world = World.of_process()
        self._last_attempt = Attempt("")
        self._last_outcome = pack_outcome(Outcome())
        self._inherited = dict(os.environ)
        self._memory_fraction = assignment.memory_fraction
        self._preempted_since = -math.inf
        self._command = Command(self._inherited, self._memory_fraction)
        self._begun = self._begun_by_nccl = 0

        server = Server(node.address)
        os.environ.update(environment.rank_variables(assignment, network.interface_of(node.address), os.environ))
        os.environ.update({NODE_VARIABLE: node.local, RANK_VARIABLE: server.endpoint.local})
        processes.adopt_orphans()
        with suppress(PermissionError):  # It leads a session already.
            os.setpgid(0, 0)
        torch.set_num_threads(assignment.threads)
        devices = _claim_devices(assignment)
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._me, host, store = here.settle(self._link, place, devices, server.endpoint, self._gpus)
        self._output = self._send_output_to_node(place.rank, assignment.actor)
        self._unpacker = host.unpacker
        host.activity = self._share_activity(place.rank)
        assert self._link.home
        self._preemption_file = Path(self._link.ask(self._link.home, FindScratchFolder()), "preempted")
        os.environ[environment.PREEMPTION_VARIABLE] = str(self._preemption_file)
        spawns = self._spawns = Spawns(host, assignment.backend, self._me.device)
        self._stops = Stops(access.name, place.rank)
        debugger.install(self._stops)
        handlers: dict[int, Handler] = {
            # Both `host` and `spawns` can discard an object, and the last one counts.
            **serving(store, self, self._stops, host, spawns, activity=host.activity),
            Kind.CALL: spawns.serve,
            Kind.LEASE: spawns.release,
        }
        server.admit(access.group, access.secret, handlers)

    def open_store(self, *, for_command: bool) -> StoreAddress:
        """A new store, so that nothing is left in it from an earlier process group. Only rank 0 is asked."""
        self._stores[for_command], store_address = stores.open_store(self._address)
        return store_address

    def form(self, store_address: StoreAddress, timeout: float) -> None:
        self._last_attempt = Attempt(forming_id(store_address), submitted=self._last_attempt.submitted)
        self._last_outcome = pack_outcome(Outcome(intact=False))
        self._stops.free_all()
        self._end_world(timeout)
        world = self._world = World.of_process()
        self._begun = self._begun_by_nccl = 0
        os.environ.update(environment.store_variables(store_address))
        me = self._me
        self._interruption.guard(
            self._last_attempt.id,
            lambda: world.form(
                store_address, me.rank, me.world_size, self._backend, me.device, timeout, bind=len(me.devices) == 1
            ),
            world.abort,
        )
        self._last_outcome = pack_outcome(Outcome())

    def execute(self, attempt: Attempt, job: Job, payload: Buffer | None) -> bytes:
        """Do a job. Whatever it raises is reported as text, which the service can read without unpickling."""
        self._last_outcome = b""
        self._last_attempt, world = attempt, self._world
        self._begun, self._begun_by_nccl = world.collectives_begun(), world.nccl_collectives_begun()
        here.begin_series(self._me, attempt.id)
        command = self._command = Command(self._inherited, self._memory_fraction)
        self._warn_command()
        if isinstance(job, Code):
            work = partial(self._run, job, payload, command, as_json=attempt.as_json)
        else:
            work = partial(self._collect, job, payload)
        value, failure = [], None
        try:
            if attempt.is_on(self._me.rank):
                with self._watching_for_absentees(attempt):
                    value = self._interruption.guard(attempt.id, work, world.abort)
        except BaseException as error:
            failure = _failure(error)
        if command.exit_code:
            failure = Failure(f"ran a command that {processes.describe_exit(command.exit_code)}")
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        outcome = Outcome(failure, command.exit_code, world.is_intact, silent=not self._output.has_grown())
        self._last_outcome = pack_outcome(outcome, value)
        return self._last_outcome

    def outcome_of(self, attempt: str) -> bytes:
        """For a service that was started again while this rank was at work."""
        if attempt == self._last_attempt.id:
            return self._last_outcome
        return pack_outcome(Outcome(failure=Failure("never got the run, because the service crashed.")))

    def forget_value(self, attempt: str) -> None:
        """It has been fetched. So it takes no more memory here, and the next service does not keep it for anybody."""
        if attempt == self._last_attempt.id:
            self._last_attempt = replace(self._last_attempt, listed=False)
            self._last_outcome = pack_outcome(unpack_outcome(self._last_outcome)[0])

    @answers
    def last_attempt(self, session: Session, request: GetLastAttempt) -> Attempt:
        attempt = self._last_attempt
        return replace(attempt, timeout=None) if self._last_outcome else attempt

    @answers
    def pause(self, session: Session, request: PauseAttempt) -> float:
        if request.attempt != self._last_attempt.id:
            return QUIET_SECONDS
        self._interruption.pause(request.attempt, request.seconds)
        return min(self._world.quiet_seconds(), QUIET_SECONDS)

    @answers
    def interrupt(self, session: Session, request: InterruptAttempt) -> None:
        self._interruption.cancel(request.attempt)
        self._stops.free_all()

    @answers
    def note_preemption(self, session: Session, request: NotePreemption) -> None:
        with suppress(OSError):  # A full disk must not keep the signal back.
            self._preemption_file.touch()
        self._preempted_since = request.since
        self._warn_command()

    @answers
    def lasting_fault(self, session: Session, request: FindLastingFault) -> str | None:
        error = streams.sticky_error(self._gpus)
        if error:
            return f"can no longer use its GPU ({error})"
        return "is stuck in aborting NCCL" if self._world.is_stuck else None

    @answers
    def dump_stack(self, session: Session, request: DumpStack) -> StackDump:
        child = self._command.child
        if child:
            return stacks.from_outside(self._me.rank, psutil.Process(child.pid), is_command=True)
        queued = []
        with suppress(RuntimeError):  # The GPU has failed.
            if self._world.nccl_collectives_begun() > self._begun_by_nccl and streams.run_is_busy(self._gpus):
                queued.append("the run")
            queued += [f"spawn {name!r}" for name in self._spawns.waiting_on_gpu()]
        dump = stacks.from_inside(self._me.rank, self._world.collectives_begun() - self._begun, queued)
        dump = self._stops.added_to(dump)
        awaiting = self._event_loop.awaiting()
        return replace(dump, stack=f"{dump.stack}  and the function is awaiting:\n{awaiting}") if awaiting else dump

    def _warn_command(self) -> None:
        """One that was submitted after the preemption is there to save the work, and is left alone."""
        if self._last_attempt.submitted <= self._preempted_since:
            self._command.terminate()

    def _watching_for_absentees(self, attempt: Attempt) -> AbstractContextManager[None]:
        size = self._me.world_size
        if attempt.ranks is None or len(attempt.ranks) == size:
            return nullcontext()
        # An aborted NCCL collective raises nothing, so the function has to be interrupted too.
        return AbsenteeWatch(self._world, attempt.ranks, size, "run", partial(self._interruption.cancel, attempt.id))

    def _end_world(self, timeout: float) -> None:
        """NCCL's abort frees memory, which waits for every kernel. A spawn's may rightly be waiting for a peer."""
        self._world.abort_between_messages()
        deadline = time.monotonic() + timeout
        while self._world.is_aborting and self._spawns.waiting_on_gpu() and time.monotonic() < deadline:
            time.sleep(0.1)
        self._world.destroy()
        if self._world.is_stuck:
            raise StateError(f"NCCL did not finish aborting the last process group within {ABORT_SECONDS} s.")

    def _run(self, job: Code, payload: Buffer | None, command: Command, *, as_json: bool) -> list[Buffer]:
        call = None if payload is None else self._unpacker.unpack(Frame.from_bytes(payload), job.sent)
        with self._working_in(job):
            if job.command:
                assert job.store_address
                streams.release_cached_memory(self._gpus)
                command.run(job.command, environment.store_variables(job.store_address) | job.env)
                return []
            assert call
            function, args, kwargs = call
            with _variables(job.env):
                result = function(*args, **kwargs)
                if isinstance(result, CoroutineType):
                    result = self._event_loop.complete(result)
            self._await_gpus()
        frame = Frame.of_json(to_json(result)) if as_json else pickling.dump(result, "The function's result")
        return frame.pieces()

    def _await_gpus(self) -> None:
        """A job is over only when its kernels are. Those that NCCL has aborted just end, so it has to be asked."""
        # Waiting for side streams means waiting for all, and a spawn's collective may be waiting for this job to end.
        streams.await_run(self._gpus, side_streams=not self._spawns.waiting_on_gpu())
        error = self._world.nccl_error()
        if error:
            raise dist.DistBackendError(f"NCCL failed, so the result cannot be trusted: {error}.")

    @contextmanager
    def _working_in(self, job: Code) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(chdir(self._unpacker.folder(job.folder) if job.folder else "."))
            except OSError:
                if job.required:
                    raise NotFoundError(f"The working_dir {job.folder} is not a folder on {self._me.host}.") from None
                stack.enter_context(chdir("."))
            yield

    def _collect(self, job: CollectiveJob, payload: Buffer | None) -> list[Buffer]:
        plan, rank, tensor = job.plan, self._me.rank, None
        if payload is not None:
            tensor = to_tensor(np.require(plan.inputs[rank].view(payload), requirements=["W", "A"]))
        elif job.source and plan.inputs and (rank == plan.root or plan.collective not in FROM_ROOT):
            tensor = ShardedTensor(Table(self._link, job.source)).local
        device = self._me.device if self._backend == NCCL else torch.device("cpu")
        output = collectives.perform(plan, rank, tensor, device)
        self._await_gpus()
        if output is not None and job.into:
            to_tensor(Table(self._link, job.into).shard(rank)).copy_(output)
        elif output is not None and (rank == plan.root or plan.collective not in ONE_RESULT):
            return [raw(to_array(output))]
        return []

    def _share_activity(self, rank: int) -> Activity:
        assert self._link.home
        with Exchange(self._link) as exchange:
            connection = exchange.take(self._link.home)
            connection.send(ShareActivity(rank).to_frame())
            (descriptor,) = connection.receive_descriptors(1)
        try:
            return Activity.shared(descriptor)
        finally:
            os.close(descriptor)

    def _send_output_to_node(self, rank: int, actor: str) -> OutputGauge:
        assert self._link.home
        with Exchange(self._link) as exchange:
            connection = exchange.take(self._link.home)
            connection.send(OpenOutput(rank, f"{self._link.access.name} rank {rank}", actor).to_frame())
            *pipes, read_signal = connection.receive_descriptors(3)
            processes.tracing_by(peer_pid(connection.stream))()
        for target, pipe in enumerate(pipes, 1):
            os.dup2(pipe, target)
        printing.copy_to_callers(rank)
        faulthandler.enable(2, all_threads=False)
        return OutputGauge(pipes, read_signal)


def _claim_devices(assignment: Assignment) -> list[torch.device]:
    if assignment.simulated or not assignment.own:
        return [torch.device("cpu") for _ in assignment.own]
    if not torch.cuda.is_available():
        raise StateError(
            f"{assignment.place.host} has GPUs, but its torch {torch.__version__} cannot use CUDA. "
            "Install a CUDA build of torch that suits its driver."
        )
    torch.cuda.set_device(assignment.own[0])
    if assignment.memory_fraction:  # torch may have read its variables when it was imported.
        torch.cuda.set_per_process_memory_fraction(assignment.memory_fraction, assignment.own[0])
    return [torch.device("cuda", index) for index in assignment.own]


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _users_frames(frames: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Those below this module's last one and below the event loop, which are all that a user cares about."""
    ours = [position for position, (frame, _) in enumerate(frames) if frame.f_code.co_filename == __file__]
    below = frames[ours[-1] + 1 :] if ours else []
    if below and below[0][0].f_code is EventLoop.complete.__code__:
        return list(dropwhile(lambda entry: not entry[0].f_code.co_flags & inspect.CO_COROUTINE, below))
    return below


def _failure(error: BaseException) -> Failure:
    entry = error.__traceback__
    frames = list(traceback.walk_tb(entry))
    for _ in range(len(frames) - len(_users_frames(frames))):
        entry = entry and entry.tb_next
    summary = traceback.format_exception_only(error)
    headline = next((line for line in summary if not line.startswith(" ")), summary[0]).strip()
    return Failure(f"raised {headline:.2000}", "".join(traceback.format_exception(type(error), error, entry)).rstrip())
