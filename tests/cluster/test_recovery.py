"""One process group never damages another, on gloo."""

import pytest
import torch.distributed as dist

from gpumuster_core.objects.protocol import Epoch
from gpumuster_core.objects.proxy import target_of
from gpumuster_workers.rank.spawn_ranks import AbortEpoch
from support.recovery import RecoveryTests, add_up_ranks, fail_spawn_drop_and_reduce, spawn_agents, sums


class TestRecovery(RecoveryTests):
    pass


def test_a_run_fails_and_then_a_spawn_is_made_and_dropped(group):
    fail_spawn_drop_and_reduce(group, 10)


def test_a_late_order_to_abort_an_earlier_process_group_leaves_the_present_one_alone(group):
    agents = spawn_agents(group)
    target, first_port = target_of(agents), agents[0].do(lambda self: store_port())
    with pytest.raises(ZeroDivisionError):
        agents.do(lambda self: add_up_ranks() if dist.get_rank() else 1 / 0)
    second_port = agents.do(lambda self: store_port())[0]
    assert second_port != first_port
    target.link.ask(target.link.ranks[1], AbortEpoch(target.entry.generation, Epoch(1, first_port)))
    assert agents.add_up() == sums(group)
    assert agents.do(lambda self: store_port()) == [second_port] * 4


def store_port():
    return dist.group.WORLD.get_group_store().underlying_store.port
