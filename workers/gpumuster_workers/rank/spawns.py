"""Serves calls to spawns. Each spawn has a process group of its own, which is formed anew after a failure."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from gpumuster_core import text
from gpumuster_core.errors import Error, LimitError, MismatchError, NotFoundError, RankError, StateError
from gpumuster_core.objects.changes import GetSpawnState, RestartSequencer, SpawnState
from gpumuster_core.objects.host import Host
from gpumuster_core.objects.hosted import instance_missing
from gpumuster_core.objects.protocol import Discard, Epoch, Grant
from gpumuster_core.objects.recipes import Recipes
from gpumuster_core.objects.sequencer import LeaseLog, LeaseUse, Sequencer
from gpumuster_core.objects.served import Served
from gpumuster_core.system import threads
from gpumuster_core.system.streams import ObjectStreams
from gpumuster_core.wire.frames import Buffer, Frame
from gpumuster_core.wire.messages import Request, answers
from gpumuster_core.wire.server import Session
from gpumuster_workers.jobs import NCCL, StoreAddress
from gpumuster_workers.node.server import FindScratchFolder
from gpumuster_workers.rank.absentees import AbsenteeWatch
from gpumuster_workers.rank.spawn_ranks import (
    ANSWER_SECONDS,
    AbortEpoch,
    CountCollectives,
    EndEpoch,
    NoteMissing,
    NoteRaised,
    ReportLeaseUse,
    SpawnRanks,
)
from gpumuster_workers.rank.spawn_world import SpawnWorld, watch_peers
from gpumuster_workers.torch_compat import registry
from gpumuster_workers.torch_compat.world import World

_FORM_SECONDS = 60


class Spawns:
    def __init__(self, host: Host, backend: str, device: torch.device) -> None:
        self._host = host
        self._backend = backend
        self._is_nccl = backend == NCCL
        self._device = device
        access = host.link.access
        self._size = len(access.rank_nodes)
        self._address = access.nodes[access.rank_nodes[0]].endpoint.address
        self._sequencers: dict[int, Sequencer] = {}
        self._worlds: dict[int, SpawnWorld] = {}
        self._lease_logs: defaultdict[int, LeaseLog] = defaultdict(LeaseLog)
        self._lock = threading.Lock()
        assert host.link.home
        scratch = Path(host.link.ask(host.link.home, FindScratchFolder()))
        is_first_on_node = access.rank_nodes.index(access.rank_nodes[host.rank]) == host.rank
        self._recipes = host.operations.recipes = Recipes(scratch / "recipes", writes=is_first_on_node)

    def serve(self, session: Session, request: Frame) -> None:
        """Any call, on its session's thread. A spawn's methods see its own process group as the default one."""
        served, generation = Served.of(session, request), request.key
        header = served.header
        if not (header.is_to_all or generation in self._worlds):
            self._host.serve(session, request, served)
        elif header.is_to_all and not header.lease:  # Only rank 0 is called so, by a caller that asks for one.
            grant = self._grant_lease(session, generation, creating=header.creates)
            served.header = replace(header, lease=grant.lease, epoch=grant.epoch)
            self._serve_with_all(served)
        else:
            (self._serve_with_all if header.is_to_all else self._serve_alone)(served)
            self._host.lend(session, request, self._serve_borrowed)

    def release(self, session: Session, request: Frame) -> None:
        sequencer = self._sequencers.get(request.key)
        if sequencer:
            sequencer.release(session)

    def waiting_on_gpu(self) -> list[str]:
        """The names of the spawns whose NCCL collectives may not have finished."""
        names = []
        for generation, current in list(self._worlds.items()):
            begun = current.world.nccl_collectives_begun()
            hosted = self._host.hosted.get(generation)
            has_queued = any(start.collectives_begun < begun for start in list(current.calls.values()))
            if hosted and hosted.entry and has_queued and hosted.streams.are_busy():
                names.append(hosted.entry.name)
        return names

    @answers
    def note_raised(self, session: Session, request: NoteRaised) -> None:
        sequencer = self._sequencers.get(request.generation)
        if sequencer:
            sequencer.note_raised(request.epoch)

    @answers
    def end_epoch(self, session: Session, request: EndEpoch) -> None:
        sequencer = self._sequencers.get(request.generation)
        if sequencer:
            sequencer.end_epoch(request.epoch)

    @answers
    def note_missing(self, session: Session, request: NoteMissing) -> None:
        sequencer = self._sequencers.get(request.generation)
        if sequencer:
            sequencer.close(instance_missing(request.rank), abort=True)

    @answers
    def abort_epoch(self, session: Session, request: AbortEpoch) -> None:
        with suppress(StateError), self._using(session, request.generation, request.epoch) as current:
            current.world.abort()

    @answers
    def count_collectives(self, session: Session, request: CountCollectives) -> dict[str, int]:
        with self._using(session, request.generation, request.epoch) as current:
            begun = current.world.collectives_begun_by_backend()
            return {backend: count - current.begun_before.get(backend, 0) for backend, count in begun.items()}

    @answers
    def report_lease_use(self, session: Session, request: ReportLeaseUse) -> LeaseUse:
        if request.generation not in self._lease_logs:
            raise instance_missing(self._host.rank)
        return self._lease_logs[request.generation].report(request.lease, revoke=request.revoke)

    @answers
    def spawn_state(self, session: Session, request: GetSpawnState) -> SpawnState:
        generation = request.generation
        sequencer, current = self._sequencers.get(generation), self._worlds.get(generation)
        epoch, lease = sequencer.highest if sequencer else (0, 0)
        return SpawnState(
            generation in self._host.hosted,
            max(epoch, current.epoch.number if current else 0),
            max(lease, self._lease_logs.get(generation, LeaseLog()).highest_lease),
        )

    @answers
    def restart_sequencer(self, session: Session, request: RestartSequencer) -> None:
        earlier = self._sequencers.get(request.generation)
        if earlier:
            earlier.close(StateError("The spawn was being made again. Make the call again."), abort=False)
        self._start_sequencer(request.generation, request.epoch, request.lease)

    @answers
    def discard(self, session: Session, request: Discard) -> None:
        generation = request.generation
        self._host.free(generation)
        self._recipes.remove(generation)
        self._lease_logs.pop(generation, None)
        sequencer = self._sequencers.pop(generation, None)
        if sequencer:
            sequencer.close(instance_missing(self._host.rank), abort=False)
        with self._lock:
            current = self._worlds.pop(generation, None)
        if current:
            current.dropped = True
            current.retire()

    def _start_sequencer(self, generation: int, epoch: int = 0, lease: int = 0) -> None:
        link = self._host.link
        ranks = SpawnRanks(link, generation, self._address)
        self._sequencers[generation] = Sequencer(ranks, link.access.silence_timeout, epoch, lease)

    def _grant_lease(self, session: Session, generation: int, *, creating: bool) -> Grant:
        if generation not in self._sequencers:
            if not creating:
                raise instance_missing(self._host.rank)
            self._start_sequencer(generation)
        grant = self._sequencers[generation].acquire(session)
        session.send(grant.to_frame())
        return grant

    def _serve_borrowed(self, session: Session, generation: int, body: memoryview, buffers: Sequence[Buffer]) -> bool:
        """On the instance's thread, which must not wait for the lease or for a new process group."""
        served, current = Served(session, generation, body, buffers), self._worlds.get(generation)
        hosted, header, lease_log = self._host.hosted.get(generation), served.header, None
        if hosted is None or current is None:
            return False
        if header.is_to_all:
            if header.epoch != current.epoch or not current.formed:  # A call that asks for the lease has no epoch.
                return False
            lease_log = self._lease_logs[generation]
            lease_log.begin(header.lease, served.call_id)
        served.hosted = hosted
        current.note_call(session)
        try:
            if current.retired:
                if lease_log:
                    lease_log.running.discard(served.call_id)
                return False
            if lease_log:
                current.begun_before = current.world.collectives_begun_by_backend()
            self._host.on_own_thread(served, partial(self._perform, current, lease_log))
        except BaseException as error:
            if lease_log:
                self._give_up(served, lease_log, error)
            raise
        finally:
            current.leave(session)
        return True

    def _serve_alone(self, served: Served) -> None:
        with self._using(served.session, served.generation, None) as current:
            self._host.admit(served, partial(self._perform, current, None))

    def _serve_with_all(self, served: Served) -> None:
        generation, header = served.generation, served.header
        if not header.creates and generation not in self._host.hosted:
            self._tell_sequencer(NoteMissing(generation, self._host.rank))
            raise instance_missing(self._host.rank)
        lease_log = self._lease_logs[generation]
        lease_log.begin(header.lease, served.call_id)
        try:
            with self._using(served.session, generation, header.epoch) as current:
                if not current.formed:
                    self._form(generation, current)
                current.begun_before = current.world.collectives_begun_by_backend()
                self._host.admit(served, partial(self._perform, current, lease_log))
        except BaseException as error:
            self._give_up(served, lease_log, error)
            raise

    def _give_up(self, served: Served, lease_log: LeaseLog, error: BaseException) -> None:
        """A call to all ranks has failed outside its method."""
        lease_log.running.discard(served.call_id)
        if isinstance(error, NotFoundError):
            self._tell_sequencer(NoteMissing(served.generation, self._host.rank))
        elif isinstance(error, Error):
            self._tell_sequencer(NoteRaised(served.generation, served.header.epoch))

    def _perform(self, current: SpawnWorld, lease_log: LeaseLog | None, served: Served) -> None:
        """NCCL's collectives return once they are queued. So the reply waits for the GPU, and then for NCCL's word.

        Only a call to all ranks has a `lease_log`.
        """
        world, gpus_work = current.world, True
        if self._is_nccl:
            if not world.aborted and world.has_lost_a_peer():
                world.abort_and_wait()  # An abort in the middle of the call would make its result worthless.
            current.note_call(served.session)
        outer = registry.switch_to(world)
        try:
            if served.header.present:
                self._perform_without_the_others(served, current)
            elif current.watch and lease_log:  # A slice's method has called all ranks, and none is absent from that.
                with current.watch.transferring(self._host.rank):
                    self._host.perform(served)
            else:
                self._host.perform(served)
            if served.has_raised and lease_log:
                self._tell_sequencer(NoteRaised(served.generation, current.epoch))
            if self._host.gpus:
                # Another call's collective may be waiting for a rank which is waiting for this reply.
                unless = partial(current.another_call_has_collectives, served.session)
                gpus_work = self._host.await_gpus(served, unless if self._is_nccl and not lease_log else None)
        finally:
            registry.switch_back(outer)
        if world.nccl_backends or world.aborted or served.has_raised or not gpus_work:
            self._look_for_failure(served, current, gpus_work=gpus_work)
        if lease_log:
            lease_log.running.discard(served.call_id)  # Sending the reply is waiting for the caller, and not work.

    def _look_for_failure(self, served: Served, current: SpawnWorld, *, gpus_work: bool) -> None:
        world = current.world
        error = world.nccl_error()
        if error and gpus_work and not served.has_raised:
            self._fail_if_cut_short(served, current, error)
        has_failed = error or world.aborted or not gpus_work
        if not current.reported and (has_failed or (served.has_raised and world.has_lost_a_peer())):
            current.reported = True
            self._tell_sequencer(EndEpoch(served.generation, current.epoch))

    def _perform_without_the_others(self, served: Served, current: SpawnWorld) -> None:
        """For a slice, or for the instances that are made again. Collectives of a concurrent spawn may be another's."""
        header, rank = served.header, self._host.rank
        is_new = header.creates
        if rank not in header.present or not (is_new or served.lock):
            self._host.perform(served)
            return
        outer, current.watch = current.watch, AbsenteeWatch(current.world, header.present, self._size, "call")
        try:
            with current.watch:
                self._host.perform(served)
        except MismatchError as mismatch:
            refusal = mismatch
            if is_new:
                self._host.free(served.generation)
                refusal = MismatchError(
                    f"The constructor uses a collective, but only {text.numbered('rank', header.present)} had to be "
                    "made again. Drop the spawn and make a new one."
                )
            served.reply, served.has_raised = Frame.of_error(refusal), True
        finally:
            current.watch = outer

    def _fail_if_cut_short(self, served: Served, current: SpawnWorld, error: str) -> None:
        """NCCL does not count sends and receives. So unless the failure is old or a drop, no result is trusted.

        After an old failure, new collectives raise by themselves, and other work is fine.
        """
        start = current.calls[served.session]
        began_collectives = current.world.nccl_collectives_begun() > start.collectives_begun
        if began_collectives or not (start.had_failed or current.dropped):
            rank, host = self._host.rank, self._host.name
            detail = f"Rank {rank} on {host} lost a peer under NCCL, so its result cannot be trusted: {error}."
            served.reply = Frame.of_error(RankError(f"{detail} Make the call again.", rank, host))

    @contextmanager
    def _using(self, session: Session, generation: int, epoch: Epoch | None) -> Iterator[SpawnWorld]:
        """The spawn's world in this epoch, or without one in its latest. It is not destroyed meanwhile."""
        with self._lock:
            earlier = current = self._worlds.get(generation)
            if epoch and (current is None or epoch.number > current.epoch.number):
                current = self._worlds[generation] = SpawnWorld(epoch, World.apart(generation << 32 | epoch.number))
            if current is None:
                raise instance_missing(self._host.rank)
            if epoch and epoch != current.epoch:
                raise StateError(f"Rank {self._host.rank} lost a peer: this call came after a later one had begun.")
            current.note_call(session)
        try:
            if earlier and earlier is not current:
                earlier.retire()
            yield current
        finally:
            current.leave(session)

    def _form(self, generation: int, current: SpawnWorld) -> None:
        rank, store_address = self._host.rank, StoreAddress(self._address, current.epoch.port)
        try:
            if current.world.aborted:
                raise ConnectionError("another rank has failed")
            # A stream for this alone, since a run's collective may be holding up the default one.
            streams = ObjectStreams([self._device] if self._is_nccl else [])
            streams.enter()
            current.world.form(store_address, rank, self._size, self._backend, self._device, _FORM_SECONDS, bind=False)
        except Exception as error:
            self._tell_sequencer(EndEpoch(generation, current.epoch))
            failure = StateError(f"Rank {rank} lost a peer while forming the process group: {error}")
            raise self._host.gpu_failure() or failure from None
        current.formed = True
        if self._is_nccl:
            with suppress(LimitError):  # The sequencer still aborts the group for any rank but its own.
                threads.start("spawn", watch_peers, current)

    def _tell_sequencer(self, request: Request[None]) -> None:
        with suppress(Error):
            self._host.link.ask(self._host.link.ranks[0], request, ANSWER_SECONDS)
