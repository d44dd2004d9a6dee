"""A cluster on this machine's GPUs, or under `make test-emulated` on two machines with four emulated GPUs each."""

from contextlib import ExitStack

import pytest
import torch

import gpumuster as gm
from emulation import machine
from support.servers import Serve


@pytest.fixture(autouse=True, scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip('needs an NVIDIA GPU and a CUDA build of torch, or "make test-emulated"')


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.OK and not reporter.stats.get("passed") and not session.config.option.collectonly:
        reporter.write_line("\nNo GPU test has run.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("EMULATED_FAULTS", str(folder))
        server = stack.enter_context(Serve(folder))
        for number in range(1, machine.cluster_shape()[0]) if machine.is_emulated() else ():
            stack.enter_context(server.join(folder / f"join-{number}.log", env=machine.environment(number)))
        yield stack.enter_context(server.connect())


@pytest.fixture
def cluster(shared_cluster):
    """Groups that are `kept` stay for the next test, since ranks start slowly. Others are released."""
    yield shared_cluster
    for group in shared_cluster.groups():
        if group.name.startswith("kept") and group.info().state == "ready":
            for handle in (group.tensors() | group.objects()).values():
                gm.drop(handle)
        else:
            group.close()


@pytest.fixture
def empty_cluster(cluster):
    for group in cluster.groups():
        group.close()
    return cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that fails may leave ranks stuck, which would fail the next one too."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception):
        for group in item.funcargs["cluster"].groups() if "cluster" in item.funcargs else ():
            group.close()
        raise


def kept_group(cluster, name, **terms):
    name = f"kept-{name}"
    for group in cluster.groups():
        if group.name == name:
            return group
        group.close()
    return cluster.group(name=name, detach=True, **terms)


@pytest.fixture
def gpu_count(cluster):
    return len(cluster.topology().gpus)


@pytest.fixture
def nccl_group(cluster, gpu_count):
    """Two ranks under NCCL, on two nodes if there are two. With a single GPU, one rank."""
    return kept_group(cluster, "nccl", gpus=min(2, gpu_count), strategy="spread")


@pytest.fixture
def nccl_pair(gpu_count, request):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    return request.getfixturevalue("nccl_group")


@pytest.fixture
def halves(cluster):
    """Two ranks that share one GPU, and so use gloo."""
    return kept_group(cluster, "halves", gpus=1, gpus_per_rank=0.5)


@pytest.fixture
def group(gpu_count, request):
    """Two ranks on GPUs, whatever the machine has."""
    return request.getfixturevalue("nccl_group" if gpu_count > 1 else "halves")
