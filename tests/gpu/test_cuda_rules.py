"""One test for each rule of the emulated CUDA. None involves gpumuster, so on a real GPU they test the emulation."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest
import torch

from emulation.machine import is_emulated
from support.children import in_new_process
from support.gpus import contexts, fail_a_kernel, is_busy, keep_busy, need_local_gpus


@pytest.fixture
def ones():
    """On an idle GPU that has loaded the kernels of these tests, since loading one may wait for all streams."""
    warm = torch.ones(3, device="cuda")
    (warm * 2).add_(1).fill_(0).nonzero()
    keep_busy(0)
    torch.cuda.synchronize()
    yield warm
    torch.cuda.synchronize()


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def uuids():
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())]


def test_a_tensor_on_a_gpu_is_an_ordinary_tensor(ones):
    view = ones.unsqueeze_(0)[:, 1:]
    assert (type(view), view.is_cuda, view.shape, view.data_ptr() - ones.data_ptr()) == (torch.Tensor, True, (1, 2), 4)
    assert torch.eye(2, device="cuda")[[1, 0]].tolist() == [[0, 1], [1, 0]]


def test_launches_return_at_once_and_run_in_order(ones):
    keep_busy(1)
    doubled = ones.add_(1) * 2
    assert is_busy()
    assert doubled.tolist() == [4, 4, 4]
    assert not is_busy()


def test_a_size_that_depends_on_values_waits(ones):
    keep_busy(0.5)
    assert ones.fill_(0).nonzero().shape == (0, 1)


def test_another_stream_goes_ahead_and_sees_the_old_values(ones):
    side = torch.cuda.Stream()
    keep_busy(1)
    ones.add_(1)
    with torch.cuda.stream(side):
        assert ones.tolist() == [1, 1, 1]
    assert is_busy()


def test_a_stream_that_waits_for_an_event_sees_the_new_values(ones):
    side = torch.cuda.Stream()
    keep_busy(1)
    ones.add_(1)
    event = torch.cuda.current_stream().record_event()
    side.wait_event(event)
    assert not event.query()
    with torch.cuda.stream(side):
        assert ones.tolist() == [2, 2, 2]
    assert event.query()


@pytest.mark.parametrize("wait", [torch.cuda.synchronize, torch.accelerator.synchronize])
def test_synchronizing_the_device_waits_for_every_stream(ones, wait):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        keep_busy(0.5)
    wait()
    assert side.query()


def test_streams_of_one_priority_come_round_after_32():
    streams = [torch.cuda.Stream(priority=-1) for _ in range(33)]
    assert (len(set(streams)), streams[32]) == (32, streams[0])
    assert not {torch.cuda.Stream(priority=0), torch.cuda.Stream(priority=-2)} & set(streams)


@pytest.mark.parametrize(("pinned", "arrives"), [(True, 7), (False, 5)])
def test_a_non_blocking_copy_reads_only_pinned_memory_later(ones, pinned, arrives):
    source = torch.full((3,), 5.0, pin_memory=pinned)
    keep_busy(0.5)
    ones.copy_(source, non_blocking=True)
    source.fill_(7)
    assert (source.is_pinned(), ones.tolist()) == (pinned, [arrives] * 3)


def test_a_copy_between_gpus_waits_for_the_source_stream(ones):
    need_local_gpus(2)
    keep_busy(0.5)
    assert ones.add_(1).to("cuda:1").tolist() == [2, 2, 2]


def test_tensors_on_different_devices_do_not_mix(ones):
    assert (ones * torch.tensor(2)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones.index_select(0, torch.tensor([1]))
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()
    need_local_gpus(2)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3, device="cuda:1")


@pytest.mark.parametrize(("fetch", "holds_it"), [(lambda x: x.numpy(force=True), True), (torch.Tensor.cpu, False)])
def test_numpy_holds_the_gil_while_it_waits_and_cpu_does_not(ones, fetch, holds_it):
    keep_busy(1)
    waiting = threading.Thread(target=fetch, args=(ones,))
    waiting.start()
    time.sleep(0.2)
    assert is_busy() != holds_it
    waiting.join()


def test_each_gpu_has_its_own_random_numbers():
    torch.manual_seed(3)
    on_gpu, on_cpu = torch.rand(3, device="cuda").tolist(), torch.rand(3).tolist()
    torch.manual_seed(3)
    assert (torch.rand(3).tolist(), torch.rand(3, device="cuda").tolist()) == (on_cpu, on_gpu)


@pytest.mark.parametrize("multithreading", [True, False])
def test_backward_runs_on_a_thread_of_autograd_unless_that_is_turned_off(ones, multithreading):
    threads = []
    ones.requires_grad_().register_hook(lambda _: threads.append(threading.get_ident()))
    with torch.autograd.set_multithreading_enabled(multithreading):
        (ones * 2).sum().backward()
    assert (threads != [threading.get_ident()], ones.grad.tolist()) == (multithreading, [2, 2, 2])


def test_a_new_thread_starts_on_gpu_0_and_its_default_stream():
    need_local_gpus(2)
    with torch.cuda.device(1), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.ones(1, device="cuda").device.index == 1
        assert on_new_thread(torch.cuda.current_stream) == torch.cuda.default_stream(0)


def test_setting_a_device_makes_a_context_and_so_does_leaving_a_stream_but_not_leaving_a_device():
    need_local_gpus(2)

    def leave(scope):
        with scope():
            pass

    def observe():
        torch.cuda.set_device(1)
        found, stream = [contexts()], torch.cuda.Stream()
        for scope in (lambda: torch.cuda.device(1), lambda: torch.cuda.stream(stream)):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(leave, scope).result()
            found.append(contexts())
        return found

    assert in_new_process(observe) == [[1], [1], [0, 1]]


def test_freed_memory_stays_reserved_and_giving_it_back_waits_for_the_device(ones):
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() >= 64 << 20 > torch.cuda.memory_allocated()
    keep_busy(0.5)
    torch.cuda.empty_cache()
    assert not is_busy()
    assert torch.cuda.memory_reserved() < 64 << 20


def test_running_out_of_memory_does_no_lasting_harm(ones):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 44, device="cuda")
    assert (ones * 2).tolist() == [2, 2, 2]


def test_a_memory_fraction_limits_what_torch_allocates(ones):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(total // 9, dtype=torch.uint8, device="cuda")
        assert len(torch.empty(total // 20, dtype=torch.uint8, device="cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_failed_kernel_raises_later_and_then_for_ever():
    def fail():
        fail_a_kernel()
        for later in (torch.cuda.synchronize, torch.cuda.Stream().query, lambda: torch.ones(1, device="cuda")):
            with pytest.raises(torch.AcceleratorError, match="device-side assert triggered"):
                later()
        return "checked"

    assert in_new_process(fail) == "checked"


def test_a_forked_child_cannot_use_cuda():
    def fork():
        torch.ones(1, device="cuda")
        child = os.fork()
        if not child:
            try:
                torch.ones(1, device="cuda")
            except RuntimeError as error:
                os._exit(3 if "forked subprocess" in str(error) else 1)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert in_new_process(fork) == 3


def test_cuda_visible_devices_is_read_at_first_use_and_ends_at_a_bad_entry():
    first, last = uuids()[0], uuids()[-1]

    def look():
        os.environ["CUDA_VISIBLE_DEVICES"] = f"{last[:12]},GPU-none,{first}"
        torch.cuda.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.cuda.device_count(), f"GPU-{torch.cuda.get_device_properties(0).uuid}"

    assert in_new_process(look) == (1, last)


def test_nvml_sees_the_gpus_that_cuda_visible_devices_hides():
    def look():
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return torch.cuda.is_available(), set(map(pynvml.nvmlDeviceGetUUID, handles))

    available, listed = in_new_process(look, CUDA_VISIBLE_DEVICES="")
    assert not available
    assert listed >= set(uuids())


@pytest.mark.skipif(not is_emulated(), reason="is about the emulation alone")
@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.cuda.Event(enable_timing=True),
        torch.cuda.CUDAGraph,
        lambda: torch.Generator("cuda"),
        lambda: torch.ones(2, 2, device="cuda").to_sparse().sum(),
        lambda: torch.cuda.can_device_access_peer(0, 0),
    ],
)
def test_what_is_not_emulated_raises(use):
    with pytest.raises((RuntimeError, AttributeError)):
        use()
