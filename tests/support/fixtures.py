"""Fixtures for tests on real node servers without Ray, in whichever suite."""

import pytest
import torch

from support.tables import place_on_nodes
from support.waiting import eventually


@pytest.fixture(scope="module")
def three_nodes():
    with place_on_nodes(3) as place:
        yield place


@pytest.fixture
def place(three_nodes):
    """Makes tables on three node servers. Whatever a test has failed to make must have left no memory behind."""
    yield three_nodes
    three_nodes.clear()
    eventually(lambda: three_nodes.segments() == [0, 0, 0])


@pytest.fixture
def one_thread():
    """As on a rank. It also lets a test fork, which OpenMP's threads do not survive."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
