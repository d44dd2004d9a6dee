"""A replay buffer and weights between a client, a group's ranks, and the ranks of another group."""

import pytest

import gpumuster as gm
from gpumuster.torchrl import replay_buffer
from gpumuster_core.rows.protocol import CountServed
from support.children import in_new_process
from support.replay import items, numbers_of, with_priorities
from support.weights import Policy, stamp_of, stamped

pytestmark = pytest.mark.slow  # Each rank imports TorchRL.


def test_ranks_make_one_buffer_between_them_and_it_outlives_a_rank(group):
    def add(first):
        me = gm.here()
        buffer = replay_buffer(me, "replay", 100, items(0), prioritized=True, alpha=1, eps=1e-30)
        numbers = range(first + 10 * me.rank, first + 10 * me.rank + 10)
        buffer.extend(with_priorities(items(numbers), [me.rank == 3] * 10))

    group.run(add, 0)
    buffer = replay_buffer(group, "replay", 100, items(0), prioritized=True, alpha=1, eps=1e-30)
    assert sorted(numbers_of(buffer[:])) == list(range(40))
    assert group.run(lambda: set(numbers_of(buffer.sample(500)))) == [set(range(30, 40))] * 4
    group.restart([0])
    group.options(ranks=[1]).run(add, 30)
    assert sorted(numbers_of(buffer[:])) == list(range(50))


class Agent:
    def __init__(self, weights):
        self.weights, self.model, self.version = weights, Policy(512), 0

    def refresh(self):
        self.version = self.weights.pull(self.model, self.version)
        return self.version, stamp_of(self.model)


def test_a_version_reaches_agents_of_another_group_on_another_node_in_one_transfer(empty_cluster):
    learners, agents_group = empty_cluster.group(gpus=[0]), empty_cluster.group(gpus=[4, 5])
    weights, link = learners.weights("policy"), learners._link
    agents = agents_group.spawn(Agent, weights)
    for number in (1, 2):
        refreshing, before = agents.refresh.future(), link.ask(link.nodes[0], CountServed()).nbytes
        learners.run(lambda stamp: gm.here().weights("policy").publish(stamped(Policy(512), stamp)), 10 * number)
        assert refreshing.result() == [(number, 10 * number)] * 2
        assert round((link.ask(link.nodes[0], CountServed()).nbytes - before) / 2**20, 1) == 1
    refreshing = agents.refresh.future()
    learners.close()
    with pytest.raises((gm.NotFoundError, gm.UnavailableError)):
        refreshing.result()
    assert gm.apply(agents, lambda agent: stamp_of(agent.model)) == [20, 20]


def test_a_client_that_has_only_the_relay_uses_both(group):
    buffer, weights = replay_buffer(group, "replay", 10, items(0), prioritized=True), group.weights("policy")

    def use():
        buffer.extend(items([1, 2]))
        version = weights.publish(stamped(Policy(1024), 5))
        model = Policy(1024)
        pulled = weights.pull(model)
        return weights._table.link.relayed, set(numbers_of(buffer.sample(64))), version, pulled, stamp_of(model)

    assert in_new_process(use, GPUMUSTER_RELAY="1") == (True, {1, 2}, 1, 1, 5)
