"""Shared objects and spawns whose tensors are on GPUs, beside runs that keep those GPUs busy."""

import time

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.gpus import is_busy, keep_busy
from support.recovery import Agent, spawn_agents, sums
from support.waiting import eventually


class Buffer:
    def __init__(self):
        self.items = torch.arange(8, device="cuda")
        self.sample()  # Loading a kernel may wait for every stream.

    def sample(self):
        return self.items[2:4] * 2


def test_an_object_answers_a_rank_that_its_owner_waits_for_in_a_collective(group):
    buffer = group.options(timeout=20).share("buffer", Buffer)
    notes = group.share("notes", set)

    def sample_and_meet():
        if gm.here().rank == 1:
            eventually(lambda: "coming" in notes)
            time.sleep(0.5)
        total = buffer.sample().cuda()
        notes.add("coming")
        dist.all_reduce(total)
        return total.tolist()

    assert group.options(timeout=60).run(sample_and_meet) == [[8, 12]] * 2


def test_objects_answer_while_the_run_and_another_object_hold_up_their_streams(nccl_group):
    buffer, other = nccl_group.share("buffer", Buffer), spawn_agents(nccl_group)[0]
    for _ in range(40):  # More than torch has streams of one priority.
        gm.drop(nccl_group.share("passing", list))
    notes = nccl_group.share("notes", set)

    def hold_up(*who):
        keep_busy(4)
        notes.add(len(who))
        eventually(lambda: "sampled" in notes)
        return is_busy()

    run, call = nccl_group.submit(hold_up), other.do.future(hold_up)
    eventually(lambda: len(notes) == 2)
    assert buffer.sample().tolist() == [4, 6]
    notes.add("sampled")
    assert (run.result()[0], call.result()) == (True, True)


@pytest.mark.parametrize("use", ["index", "values", "argument"])
def test_a_rank_that_waits_for_its_gpu_inside_gpumuster_still_serves(nccl_group, use):
    table, probe = nccl_group.zeros("table", (4, 1), torch.int64), spawn_agents(nccl_group)[0]
    notes = nccl_group.share("notes", list)

    def wait_inside():
        zero = torch.zeros(1, dtype=torch.int64, device="cuda")
        keep_busy()
        print("waiting")
        uses = {"index": lambda: table[zero], "values": lambda: table.index_add_([0], zero)}
        uses.get(use, lambda: notes.append(zero))()

    run = nccl_group.options(quiet=True).submit(wait_inside)
    eventually(lambda: "[rank 0] waiting" in run.logs())
    assert not probe.do(lambda self: torch.cuda.default_stream().query())
    run.result()


def test_a_method_is_over_only_when_its_kernels_are(nccl_group):
    agents = spawn_agents(nccl_group)
    agents.do(lambda self: keep_busy(1))
    assert agents.do(lambda self: is_busy()) == [False] * nccl_group.world_size


def test_a_run_waits_for_its_side_streams_also_while_an_object_is_busy(nccl_group):
    def compute():
        result = torch.zeros(1, device="cuda")
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy(0.5)
            return result.fill_(7)

    notes = nccl_group.share("notes", set)
    call = nccl_group.share("agent", Agent).do.future(lambda self: keep_busy(2) or notes.add("busy"))
    eventually(lambda: "busy" in notes)
    assert nccl_group.run(compute)[0].item() == 7
    call.result()


def test_no_stream_that_torch_or_fsdp_takes_is_an_objects(nccl_group):
    def take_streams():
        return {torch.cuda.Stream(priority=priority).cuda_stream for priority in (0, -1, -3) for _ in range(32)}

    own = spawn_agents(nccl_group)[0].do(lambda self: torch.cuda.current_stream().cuda_stream)
    assert own not in nccl_group.run(take_streams)[0]


def test_hooks_in_backward_see_the_spawns_process_group(group):
    def learn(self):
        seen, weight = [], torch.ones(1, device="cuda", requires_grad=True)
        weight.register_hook(lambda _: seen.append(dist.group.WORLD))
        (weight * 2).sum().backward()
        return seen == [dist.group.WORLD]

    assert spawn_agents(group).do(learn) == [True, True]


def test_agents_train_under_ddp(group):
    def step(self):
        if not hasattr(self, "model"):
            self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device="cuda"))
        self.model.zero_grad()
        self.model(torch.tensor([gm.here().rank + 1.0], device="cuda")).backward()
        return self.model.module.weight.grad.item()

    agents = spawn_agents(group)
    assert [agents.do(step) for _ in range(3)] == [[1.5, 1.5]] * 3


def reduce_when_told(notes, owner):
    """Rank 0 queues its half of the collective at once, and rank 1 when it is told to."""
    total = torch.tensor([gm.here().rank + 1], device="cuda")
    if gm.here().rank == 1:
        eventually(lambda: "go" in notes)
    dist.all_reduce(total)
    notes.add(owner)
    return total.item()


def test_a_concurrent_instance_answers_a_rank_that_its_collective_waits_for(nccl_pair):
    agents, notes = nccl_pair.options(concurrent=True, timeout=20).spawn(Agent), nccl_pair.share("notes", set)
    call = agents.do.future(lambda self: reduce_when_told(notes, "spawn"))
    eventually(lambda: "spawn" in notes)
    assert agents[0].rank() == 0
    notes.add("go")
    assert call.result() == sums(nccl_pair)


def test_a_callback_is_answered_while_the_collective_of_its_caller_waits(nccl_pair):
    agents, helper = spawn_agents(nccl_pair), nccl_pair.options(timeout=20).share("helper", Agent)
    notes = nccl_pair.share("notes", set)

    def reduce_and_be_called_back(self):
        total = torch.tensor([gm.here().rank + 1], device="cuda")
        if gm.here().rank == 1:
            eventually(lambda: "answered" in notes)
        dist.all_reduce(total)
        if gm.here().rank == 0:
            helper.do(lambda _: agents[0].rank())
            notes.add("answered")
        return total.item()

    assert agents.do(reduce_and_be_called_back) == sums(nccl_pair)


def test_a_run_begins_and_ends_while_a_spawn_waits_in_a_collective(nccl_pair):
    agents, notes = spawn_agents(nccl_pair), nccl_pair.share("notes", set)
    nccl_pair.all_reduce([1, 2])
    call = agents.do.future(lambda self: reduce_when_told(notes, "spawn"))
    eventually(lambda: "spawn" in notes)
    assert nccl_pair.options(timeout=10).all_reduce([1, 2]) == 3
    assert nccl_pair.options(timeout=10).run(lambda: torch.ones(1, device="cuda").item()) == [1, 1]
    notes.add("go")
    assert call.result() == sums(nccl_pair)


def test_diagnose_names_a_run_and_a_spawn_whose_collectives_are_on_one_gpu_at_once(nccl_pair):
    agents, notes = nccl_pair.options(name="agents").spawn(Agent), nccl_pair.share("notes", set)
    assert "NCCL" not in nccl_pair.diagnose().report
    call = agents.do.future(lambda self: reduce_when_told(notes, "spawn"))
    run = nccl_pair.submit(reduce_when_told, notes, "run")
    eventually(lambda: len(notes) == 2)
    report = nccl_pair.diagnose().report
    notes.add("go")
    assert "Rank 0 has NCCL collectives of the run and spawn 'agents' on the GPU at once." in report
    assert call.result() == run.result() == [3, 3]


def test_a_launched_command_does_not_start_beside_its_ranks_cached_memory(nccl_group):
    nccl_group.run(lambda: torch.empty(256 << 20, dtype=torch.uint8, device="cuda").numel())
    before = nccl_group.run(torch.cuda.memory_reserved)[0]
    nccl_group.launch(["true"])
    assert nccl_group.run(torch.cuda.memory_reserved)[0] <= before - (256 << 20)
