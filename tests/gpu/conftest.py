"""A cluster on this machine's real GPUs."""

import pytest
import torch

import gpumuster as gm


@pytest.fixture(scope="session")
def cluster():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    with gm.local() as cluster:
        yield cluster


@pytest.fixture
def group(cluster):
    with cluster.group(gpus="all") as group:
        yield group


@pytest.fixture
def two_gpus(cluster):
    if len(cluster.topology().gpus) < 2:
        pytest.skip("needs two GPUs")
