"""Runs functions in fresh processes, for tests that change a process for good."""

import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from functools import wraps

import cloudpickle


def in_new_process(function, **variables):
    return in_new_processes(wraps(function)(lambda _: function()), 1, **variables)[0]


def in_new_processes(function, count, **variables):
    """What `function(number)` returns in each of some processes that have imported torch and not yet used CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    module = sys.modules[function.__module__]  # pytest imports tests under names that a child cannot find.
    cloudpickle.register_pickle_by_value(module)
    pickled = cloudpickle.dumps(function)
    cloudpickle.unregister_pickle_by_value(module)
    children = []
    try:
        for number in range(count):
            results, sender = context.Pipe(duplex=False)
            child = context.Process(target=_report, args=(pickled, number, variables, sender))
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
