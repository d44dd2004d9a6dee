"""One test for each rule of the emulated NCCL. None involves gpumuster, so on real GPUs they test the emulation."""

import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from support.children import in_new_processes
from support.gpus import is_busy, keep_busy, need_local_gpus


@pytest.fixture
def on_ranks(tmp_path):
    """Runs `function(rank, store)` in processes that have an NCCL group, which is connected unless it is `lazy`."""

    def run(function, count=2, *, lazy=False, one_gpu=False, **variables):
        need_local_gpus(1 if one_gpu else count)

        def rank_main(rank):
            torch.cuda.set_device(0 if one_gpu else rank)
            store = dist.FileStore(str(tmp_path / "store"))
            dist.init_process_group("nccl", store=store, rank=rank, world_size=count)
            if not lazy:
                dist.all_reduce(torch.ones(1, device="cuda"))
                torch.cuda.synchronize()
            return function(rank, store)

        return in_new_processes(rank_main, count, NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0", **variables)

    return run


@pytest.mark.parametrize("async_op", [False, True])
def test_a_collective_returns_before_its_peer_has_come_and_holds_up_the_stream(on_ranks, async_op):
    def reduce(rank, store):
        total = torch.tensor([rank + 1], device="cuda")
        if rank == 1:
            store.wait(["returned"])
        work = dist.all_reduce(total, async_op=async_op)
        held_up = [is_busy()]
        if work:
            work.wait()
        held_up.append(is_busy())
        store.set("returned", "")
        return held_up, total.item()

    first, second = on_ranks(reduce)
    assert (first, second[1]) == (([not async_op, True], 3), 3)


def test_a_collective_comes_after_the_work_on_the_current_stream(on_ranks):
    def reduce(rank, store):
        total = torch.zeros(1, device="cuda")
        keep_busy(0.3)
        dist.all_reduce(total.fill_(rank + 1), async_op=True).wait()
        return total.item()

    assert on_ranks(reduce) == [3, 3]


def test_collectives_move_real_data(on_ranks):
    def move(rank, store):
        def mine():
            return torch.tensor([1, 2], device="cuda") + 10 * rank

        sent, reduced, parts, scattered = mine(), mine(), [mine(), mine()], mine()[:1]
        swapped = torch.empty(2 * rank + 1, dtype=torch.int64, device="cuda")
        dist.broadcast(sent, 1)
        dist.reduce(reduced, 0, dist.ReduceOp.PRODUCT)
        dist.all_gather(parts, mine())
        dist.reduce_scatter(scattered, list(mine().chunk(2)))
        dist.all_to_all_single(swapped, mine(), [[1, 0], [1, 2]][rank], [[1, 1], [0, 2]][rank])
        dist.barrier()
        return [tensor.tolist() for tensor in (sent, reduced, torch.cat(parts), scattered, swapped)]

    assert on_ranks(move) == [
        [[11, 12], [11, 24], [1, 2, 11, 12], [12], [1]],
        [[11, 12], [11, 12], [1, 2, 11, 12], [14], [2, 11, 12]],
    ]


def test_a_sum_of_booleans_is_their_or_and_a_mean_of_integers_is_truncated(on_ranks):
    def reduce(rank, store):
        flags, counts = torch.tensor([True, bool(rank), False], device="cuda"), torch.tensor([rank + 1], device="cuda")
        dist.all_reduce(flags)
        dist.all_reduce(counts, dist.ReduceOp.AVG)
        return flags.view(torch.uint8).tolist(), counts.item()

    assert on_ranks(reduce) == [([1, 1, 0], 1)] * 2


def test_a_maximum_drops_nan(on_ranks):
    def reduce(rank, store):
        values = torch.tensor([1.0, 2.0], device="cuda")
        values[rank] = torch.nan
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    assert on_ranks(reduce) == [[1, 2]] * 2


def test_it_refuses_some_tensors_and_operations(on_ranks):
    def refuse(rank, store):
        ones = torch.ones(4, 4, device="cuda")
        for tensor, op, why in [
            (ones.short(), dist.ReduceOp.SUM, "not supported"),
            (ones.to(torch.uint32), dist.ReduceOp.SUM, "not supported"),
            (ones[:, ::2], dist.ReduceOp.SUM, "contiguous|dense"),
            (ones.cpu(), dist.ReduceOp.SUM, "device type cpu"),
            (ones.int(), dist.ReduceOp.BAND, "Cannot use"),
            (ones.bool(), dist.ReduceOp.AVG, "Cannot use"),
        ]:
            with pytest.raises((RuntimeError, TypeError, ValueError), match=why):
                dist.all_reduce(tensor, op)
        return "checked"

    assert on_ranks(refuse, 1) == ["checked"]


def test_it_refuses_two_ranks_on_one_gpu(on_ranks):
    def reduce(rank, store):
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
            dist.all_reduce(torch.ones(1, device="cuda"))
        return "checked"

    assert on_ranks(reduce, lazy=True, one_gpu=True) == ["checked"] * 2


def test_a_group_that_is_bound_to_one_gpu_refuses_another(on_ranks):
    need_local_gpus(2)

    def reduce(rank, store):
        bound = dist.new_group(device_id=torch.device("cuda", 0))
        with pytest.raises(dist.DistBackendError, match="not on device passed to init_process_group"):
            dist.all_reduce(torch.ones(1, device="cuda:1"), group=bound)
        return "checked"

    assert on_ranks(reduce, 1, lazy=True) == ["checked"]


def test_the_first_collective_waits_for_its_peers_and_no_abort_frees_it(on_ranks):
    def connect(rank, store):
        if rank == 1:
            return None
        first = threading.Thread(target=lambda: dist.all_reduce(torch.ones(1, device="cuda")), daemon=True)
        first.start()
        first.join(1)
        threading.Thread(target=dist.group.WORLD.abort, daemon=True).start()
        first.join(1)
        return first.is_alive()

    assert on_ranks(connect, lazy=True)[0] is True


def test_an_abort_ends_the_kernel_silently_and_only_the_next_collective_raises(on_ranks):
    def abort(rank, store):
        if rank == 1:
            return None
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        dist.all_reduce(torch.ones(1, device="cuda"))
        dist.group.WORLD.abort()
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError, match="was aborted"):
            dist.all_reduce(torch.ones(1, device="cuda"))
        return backend.get_error().name

    assert on_ranks(abort)[0] == "SUCCESS"


def test_destroying_a_group_waits_for_its_kernels(on_ranks):
    def destroy(rank, store):
        if rank == 1:
            time.sleep(1)
            store.set("coming", "")
        dist.all_reduce(torch.ones(1, device="cuda"))
        dist.destroy_process_group()
        return store.check(["coming"])

    assert on_ranks(destroy) == [True, True]


@pytest.mark.parametrize(("handling", "outcome"), [("2", "TIMEOUT"), ("1", f"ended with code {-signal.SIGABRT}")])
def test_after_a_time_out_the_watchdog_aborts_silently_or_ends_the_process(on_ranks, handling, outcome):
    def time_out(rank, store):
        if rank == 1:
            return None
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        backend._set_default_timeout(timedelta(seconds=0.5))
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        time.sleep(1 if handling == "2" else 30)
        return backend.get_error().name

    found = on_ranks(time_out, TORCH_NCCL_ASYNC_ERROR_HANDLING=handling, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100")
    assert found[0] == outcome


@pytest.mark.parametrize(("monitoring", "outcome"), [("1", f"ended with code {-signal.SIGABRT}"), ("0", "alive")])
def test_a_while_after_a_time_out_in_any_group_the_monitor_ends_the_process(on_ranks, monitoring, outcome):
    def time_out(rank, store):
        other = dist.new_group()
        dist.all_reduce(torch.ones(1, device="cuda"), group=other)
        if rank == 0:
            other._get_backend(torch.device("cuda"))._set_default_timeout(timedelta(seconds=0.5))
            dist.all_reduce(torch.ones(1, device="cuda"), group=other)
            time.sleep(8)
        return "alive"

    settings = {
        "ASYNC_ERROR_HANDLING": "2",
        "WAIT_TIMEOUT_DUMP_MILSEC": "100",
        "HEARTBEAT_TIMEOUT_SEC": "2",
        "DUMP_ON_TIMEOUT": monitoring,
        "ENABLE_MONITORING": monitoring,
    }
    assert on_ranks(time_out, **{f"TORCH_NCCL_{name}": value for name, value in settings.items()})[0] == outcome


@pytest.mark.parametrize("collective", [partial(dist.broadcast, src=0), partial(dist.reduce, dst=1)])
def test_a_rank_that_only_sends_a_little_finishes_before_its_peer_has_come(on_ranks, collective):
    def send_early(rank, store):
        collective(torch.zeros(1, device="cuda"))  # NCCL may connect for each kind of collective.
        if rank == 1:
            store.wait(["finished"])
        values = torch.tensor([7.0 * (1 - rank)], device="cuda")
        collective(values)
        torch.cuda.synchronize()
        store.set("finished", "")
        return values.item()

    assert on_ranks(send_early) == [7, 7]


def test_gloo_takes_cuda_tensors_from_ranks_on_one_gpu(on_ranks):
    def reduce(rank, store):
        total = torch.tensor([rank + 1], device="cuda")
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))
        return total.device.type, total.item()

    assert on_ranks(reduce, lazy=True, one_gpu=True, GLOO_SOCKET_IFNAME="lo") == [("cuda", 3)] * 2
