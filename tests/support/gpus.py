"""For tests that run alike on real and emulated GPUs."""

import multiprocessing
import os
import traceback
from contextlib import suppress

import cloudpickle
import pytest
import torch

_CYCLES_PER_SECOND = 1.5e9  # Roughly. No test depends on how long a GPU really takes.


def keep_busy(seconds=3):
    """Queue a kernel that holds up the current stream, as a collective does whose peer has not come."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def is_busy():
    return not torch.cuda.current_stream().query()


def contexts():
    """The GPUs on which this process has a CUDA context."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def fail_a_kernel():
    """Queue a kernel that ends in a device-side assert."""
    torch.zeros(4, device="cuda")[torch.tensor([7], device="cuda")]


def need_local_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs on this machine")


def in_new_process(function, **variables):
    return in_new_processes(lambda _: function(), 1, **variables)[0]


def in_new_processes(function, count, **variables):
    """What `function(number)` returns in each of some processes that have imported torch and not yet used CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    children = []
    try:
        for number in range(count):
            results, sender = context.Pipe(duplex=False)
            child = context.Process(target=_report, args=(cloudpickle.dumps(function), number, variables, sender))
            child.start()
            sender.close()
            children.append((child, results))
        return [_result_of(child, results) for child, results in children]
    finally:
        for child, _ in children:
            child.kill()
            child.join()


def _report(pickled, number, variables, sender):
    os.environ.update(variables)
    try:
        sender.send((True, cloudpickle.loads(pickled)(number)))
    except BaseException:
        sender.send((False, traceback.format_exc()))
    with suppress(EOFError):  # Its peers may still need it, so it waits to be killed.
        multiprocessing.parent_process().join()


def _result_of(child, results):
    assert results.poll(90), "The process hangs."
    try:
        succeeded, value = results.recv()
    except EOFError:
        child.join()
        return f"ended with code {child.exitcode}"
    assert succeeded, value
    return value
