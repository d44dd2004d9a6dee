"""Tests that one process group's end leaves the others alone. They run on gloo, and again in the GPU suite."""

import gc
import os
import signal
import socket
import struct
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.programs import pointing_at, script, start_python
from support.waiting import eventually


def add_up_ranks(process_group=None):
    """On the rank's own device, and so through NCCL if there is NCCL."""
    total = torch.tensor([gm.here().rank + 1], device=gm.here().device)
    dist.all_reduce(total, group=process_group)
    return total.item()


def sums(group):
    return [sum(range(group.world_size + 1))] * group.world_size


class Agent:
    def do(self, function, *args):
        return function(self, *args)

    def add_up(self):
        return add_up_ranks()

    def rank(self):
        return gm.here().rank


def spawn_agents(group):
    return group.options(timeout=60).spawn(Agent)


def fail_a_run(group):
    """Rank 0 raises while the others wait for it in a collective."""
    with pytest.raises(gm.RankError, match=r"Rank 0 on \S+ raised ZeroDivisionError"):
        group.options(timeout=60).run(lambda: add_up_ranks() if gm.here().rank else 1 / 0)


def fail_spawn_drop_and_reduce(group, times):
    pids = group.run(os.getpid)
    for step in range(times):
        fail_a_run(group)
        agents = spawn_agents(group)
        assert agents.add_up() == sums(group)
        gm.drop(agents)
        assert group.all_reduce([step] * group.world_size) == step * group.world_size
    assert group.run(os.getpid) == pids


class RecoveryTests:
    def test_a_command_can_be_launched_after_a_spawn_has_been_dropped(self, group):
        gm.drop(spawn_agents(group))
        assert group.options(timeout=20).launch(["true"]) == [0] * group.world_size

    def test_a_forked_child_can_collect_garbage_after_a_spawn_has_been_dropped(self, group):
        def fork():
            try:
                child = os.fork()
                if not child:
                    gc.collect()
                    os._exit(0)
                return os.waitpid(child, 0)[1]
            finally:
                gc.enable()

        agents = spawn_agents(group)
        agents.do(lambda self: gc.disable() or vars(self).update(itself=self, world=dist.group.WORLD))
        gm.drop(agents)
        assert group.options(timeout=20).run(fork) == [0] * group.world_size

    def test_dropped_spawns_leave_no_threads_or_sockets(self, group):
        def gloo_threads():
            names = subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm").split()
            return sum("gloo" in name for name in names)

        group.run(lambda: gc.collect())
        before = group.run(gloo_threads)
        agents = spawn_agents(group)
        assert all(now > then for now, then in zip(group.run(gloo_threads), before, strict=True))
        gm.drop(agents)
        eventually(lambda: group.run(gloo_threads) == before, 10)

    def test_a_spawn_that_has_lost_an_instance_says_so_at_once(self, group):
        agents = group.options(timeout=20).spawn(Agent)
        with pytest.raises(gm.RankError, match="Rank 1"):
            agents[1].do(lambda self: os._exit(1))
        assert agents[0].do(lambda self: time.sleep(1) or "rescued") == "rescued"
        group.restart()
        for method in (agents.rank, agents.add_up, agents.rank):
            with pytest.raises(gm.NotFoundError, match="no longer on rank 1"):
                method()
        assert agents[0].rank() == 0
        assert group.run(add_up_ranks) == sums(group)
        assert gm.respawn(agents) == [1]
        assert agents.add_up() == sums(group)

    def test_a_collective_in_a_slice_is_refused(self, group):
        agents = spawn_agents(group)
        assert agents.add_up() == sums(group)
        with pytest.raises(gm.MismatchError, match="needs rank 0, but this call is only on"):
            agents[1:].add_up()
        assert agents.add_up() == sums(group)

    @pytest.mark.parametrize("dying", [0, 1])
    def test_a_rank_that_dies_in_a_spawns_collective_is_named_and_frees_the_others(self, group, dying):
        agents = group.options(timeout=20).spawn(Agent)
        with pytest.raises(gm.RankError, match=f"Rank {dying}, which holds"):
            agents.do(lambda self: os._exit(1) if gm.here().rank == dying else add_up_ranks())
        assert agents[1 - dying].rank() == 1 - dying
        group.restart()
        assert group.run(add_up_ranks) == sums(group)

    @pytest.mark.parametrize("called", ["agents", "agents[1]"])
    def test_ctrl_c_stops_a_spawns_method(self, cluster, group, tmp_path, called):
        agents = group.options(name="agents", timeout=10).spawn(Agent)
        source = f"""
            import os, signal, time, gpumuster as gm

            def loop(self, caller):
                self.state = "looping"
                if gm.here().rank == 1:
                    os.kill(caller, signal.SIGINT)
                for _ in range(3000):
                    try:
                        time.sleep(0.01)
                    except Exception:
                        pass
                self.state = "finished"

            agents = gm.connect().find("{group.name}").object("agents")
            {called}.do(loop, os.getpid())
            """
        client = start_python(script(tmp_path, source), env=pointing_at(cluster), stderr=subprocess.DEVNULL)
        assert client.wait(60) == -signal.SIGINT
        assert agents[1].state == "looping"
        assert agents.add_up() == sums(group)

    def test_a_call_that_has_begun_finishes_after_a_time_out_or_a_drop(self, group):
        def slowly(self, log):
            log.append("begun")
            time.sleep(2)
            log.append("finished")
            return dist.get_rank()

        log, agents, size = group.share("log", list), spawn_agents(group), group.world_size
        with pytest.raises(gm.DeadlineError):
            agents.do.options(timeout=0.5)(slowly, log)
        eventually(lambda: log.count("finished") == size)
        future = agents.do.future(slowly, log)
        eventually(lambda: log.count("begun") == 2 * size)
        gm.drop(agents)
        assert future.result() == list(range(size))

    def test_a_broadcast_that_one_rank_has_missed_by_raising_is_not_taken_for_the_next(self, group):
        def broadcast(self, value, raising=None):
            if gm.here().rank == raising:
                raise ValueError
            values = torch.tensor([value], device=gm.here().device)
            work = dist.broadcast(values, 0, async_op=True)
            if raising is None:
                work.wait()
            return values.item()

        agents = group.options(timeout=20).spawn(Agent)
        with pytest.raises(ValueError):
            agents.do(broadcast, 1, 1)
        assert agents.do(broadcast, 2) == [2] * group.world_size

    def test_a_spawn_keeps_its_process_group_after_an_error_that_left_no_collective_unmatched(self, group):
        agents = spawn_agents(group)
        agents.do(lambda self: setattr(self, "world", dist.group.WORLD))
        with pytest.raises(ZeroDivisionError):
            agents.do(lambda self: add_up_ranks() / gm.here().rank)
        assert agents.do(lambda self: add_up_ranks(self.world)) == sums(group)

    def test_a_failed_run_leaves_the_users_own_sockets_alone(self, group):
        def connect(self):
            with socket.create_server(("127.0.0.1", 0)) as server:
                self.ends = socket.create_connection(server.getsockname()), server.accept()[0]
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # As gloo sets up its own.
                self.ends[0].setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 9, 0))
            self.ends[0].setblocking(False)

        agents = spawn_agents(group)
        agents.do(connect)
        fail_a_run(group)
        assert agents.do(lambda self: (self.ends[0].send(b"a"), self.ends[1].recv(1)))[1] == (1, b"a")

    def test_ranks_that_wait_to_initialize_a_group_again_are_freed_and_keep_their_processes(self, group):
        def initialize_again():
            dist.destroy_process_group()
            if gm.here().rank == 1:
                time.sleep(0.5)
                raise ValueError
            dist.init_process_group("gloo")

        pids = group.run(os.getpid)
        with pytest.raises(gm.RankError, match=r"Rank 1 on \S+ raised ValueError"):
            group.run(initialize_again)
        assert group.run(os.getpid) == pids

    def test_a_subgroup_is_aborted_with_its_own_default_group_and_no_other(self, group):
        agents = spawn_agents(group)
        agents.do(lambda self: add_up_ranks(vars(self).setdefault("subgroup", dist.new_group())))

        def fail_in_a_subgroup(*_):
            subgroup = dist.new_group()
            add_up_ranks(subgroup)
            return add_up_ranks(subgroup) if gm.here().rank else 1 / 0

        pids = group.run(os.getpid)
        with pytest.raises(gm.RankError, match="ZeroDivisionError"):
            group.run(fail_in_a_subgroup)
        assert agents.do(lambda self: add_up_ranks(self.subgroup)) == sums(group)
        with pytest.raises(ZeroDivisionError):
            agents.do(fail_in_a_subgroup)
        assert agents.add_up() == group.run(add_up_ranks) == sums(group)
        assert group.run(os.getpid) == pids

    @pytest.mark.parametrize("upset", [fail_a_run, lambda group: group.run(dist.destroy_process_group)])
    def test_a_spawns_group_is_still_found_by_name_after_the_ranks_own_has_been_formed_again(self, group, upset):
        def add_up_as_dtensor_does(self):
            from torch.distributed._functional_collectives import all_reduce

            own = torch.tensor([gm.here().rank + 1], device=gm.here().device)
            return all_reduce(own, "sum", dist.group.WORLD.group_name).wait().item()

        agents = spawn_agents(group)
        upset(group)
        group.barrier()
        assert agents.do(add_up_as_dtensor_does) == sums(group)

    def test_rows_and_collectives_do_not_follow_the_default_device(self, group):
        def use(default):
            me = gm.here()
            whole = torch.arange(12 * me.world_size).view(-1, 2)
            rows, box = whole.tensor_split(me.world_size)[me.rank], me.share("box", list, [torch.ones(0).bfloat16()])
            with torch.device(default):
                table = me.stitch("table", rows)
                table[6 * me.rank + 1, 1] = -1
                table[6 * me.rank + 2] = [5, 6]
                found = table[[0, 3], [0, 1]], table[1:3, 1], table.collective_gather([4]), box[0]
                return table.device, [(tensor.device.type, tensor.tolist()) for tensor in found]

        default = "meta" if group.info().simulated else "cuda"
        expected = [("cpu", [0, 7]), ("cpu", [-1, 6]), ("cpu", [[8, 9]]), ("cpu", [])]
        assert group.run(use, default)[0] == ("cpu", expected)
        group.run(torch.set_default_device, default)
        try:
            assert group.all_gather([torch.ones(0)] * group.world_size).tolist() == []
            fail_a_run(group)
            assert group.all_reduce([1] * group.world_size) == group.world_size
        finally:
            group.run(torch.set_default_device, None)
