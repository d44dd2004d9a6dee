"""Publishing and pulling weights, on real node servers."""

import copy
import io
import itertools
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from torch.testing._internal.two_tensor import TwoTensor

import gpumuster as gm
from gpumuster_core.link.pool import Link
from gpumuster_core.rows.protocol import CountServed
from gpumuster_core.weights import state_dicts
from support.tables import place_on_nodes
from support.values import DTYPES, bits, random_bits
from support.waiting import eventually
from support.weights import Policy, stamp_of, stamped

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("one_thread")]

WIDE = 512  # A `Policy` of this width has 1 MiB.


def state_bits(model):
    return {key: bits(value) for key, value in model.state_dict().items()}


def bytes_sent(place):
    return [place._link.ask(node, CountServed()).nbytes for node in place._link.nodes]


@pytest.mark.parametrize("width", [8, WIDE])
@pytest.mark.parametrize(("learner_node", "agent_node"), [(0, 0), (0, 1), (2, 1), (1, 0), (None, 2), (2, None)])
def test_a_pull_loads_the_published_values_in_place(place, learner_node, agent_node, width):
    learner, agent = Policy(width), Policy(width)
    learner.norm(torch.rand(4, 3))
    before = {key: (value.data_ptr(), value.stride()) for key, value in agent.state_dict().items()}
    assert place.seen_from(learner_node).weights("policy").publish(learner.state_dict()) == 1
    assert place.seen_from(agent_node).weights("policy").pull(agent) == 1
    assert state_bits(agent) == state_bits(learner)
    assert {key: (value.data_ptr(), value.stride()) for key, value in agent.state_dict().items()} == before
    assert agent.head.weight is agent.words.weight
    assert agent.head.weight.requires_grad


@pytest.mark.parametrize("node", [0, None])
def test_every_dtype_arrives_bit_for_bit_in_a_dictionary(place, node):
    state = {str(dtype): random_bits((3, 5), dtype) for dtype in DTYPES}
    state["conjugate"] = torch.rand(1 << 16, dtype=torch.complex64).conj()
    target = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in reversed(state.items())}
    weights = place.seen_from(node).weights("all")
    weights.publish(state)
    weights.pull(target)
    assert {key: bits(value) for key, value in target.items()} == {key: bits(value) for key, value in state.items()}


def test_a_version_is_a_copy_and_a_pull_gets_the_latest(place):
    weights, learner, agent = place.weights("policy"), Policy(), Policy()
    assert weights.version == 0
    assert [weights.publish(stamped(learner, number)) for number in (10, 20, 30)] == [1, 2, 3]
    stamped(learner, 40)
    assert (weights.pull(agent, newer_than=1), stamp_of(agent), weights.version) == (3, 30, 3)
    assert [weights.publish(stamped(learner, number)) for number in range(4, 9)] == [4, 5, 6, 7, 8]
    assert stamp_of(agent) == 30


def test_publishers_on_several_nodes_share_one_count(place):
    handles, model = [place.seen_from(node).weights("policy") for node in (0, 1, 2, None)], Policy()
    for number, weights in enumerate(handles * 2, 1):
        assert weights.publish(stamped(Policy(), number)) == number
        assert [(other.pull(model), stamp_of(model)) for other in handles] == [(number, number)] * 4


@pytest.mark.parametrize("timeout", [0, 0.3])
def test_after_the_timeout_the_model_is_as_it_was(place, timeout):
    weights, agent = place.weights("policy"), Policy()
    stamped(agent, 7)
    assert weights.pull(agent, timeout=timeout) == 0
    weights.publish(stamped(Policy(), 1))
    began = time.monotonic()
    assert [weights.pull(agent, newer_than=version, timeout=timeout) for version in (1, 5)] == [1, 5]
    assert time.monotonic() - began >= 2 * timeout
    assert stamp_of(agent) == 7


def test_a_pull_waits_for_a_version_above_the_one_that_it_names(place):
    weights, agent = place.weights("policy"), Policy()
    with ThreadPoolExecutor(1) as pool:
        pulling = pool.submit(place.seen_from(1).weights("policy").pull, agent, 2)
        for number in (1, 2):
            weights.publish(stamped(Policy(), number))
        with pytest.raises(TimeoutError):
            pulling.result(1.5)
        weights.publish(stamped(Policy(), 3))
        assert (pulling.result(), stamp_of(agent)) == (3, 3)


def test_asking_in_vain_is_one_gather_of_one_number(place):
    weights = place.seen_from(1).weights("policy")
    weights.publish(Policy().state_dict())
    first, *others = bytes_sent(place)
    weights.pull(Policy(), newer_than=1, timeout=0)
    assert bytes_sent(place) == [first + 8, *others]


def test_a_version_crosses_the_network_once_for_each_node_and_tied_weights_once_in_it(place):
    learner = place.seen_from(2).weights("policy")
    agents = [place.seen_from(node).weights("policy") for node in (0, 0, 1, 1, 1, 2)]
    for _ in range(3):
        before = sum(bytes_sent(place))
        version = learner.publish(Policy(WIDE).state_dict())
        with ThreadPoolExecutor(len(agents)) as pool:
            assert list(pool.map(lambda agent: agent.pull(Policy(WIDE)), agents)) == [version] * 6
        assert round((sum(bytes_sent(place)) - before) / 2**20, 1) == 2


def test_agents_of_another_group_share_one_copy_on_their_own_node(place, monkeypatch):
    weights = place.weights("policy")
    with place_on_nodes(1) as theirs:
        monkeypatch.setattr(Link, "of_this_rank", theirs._link)
        agents, model = [place.seen_from(None).weights("policy") for _ in range(3)], Policy(WIDE)
        weights.publish(stamped(Policy(WIDE), 5))
        before = sum(bytes_sent(place))
        assert [(agent.pull(model), stamp_of(model)) for agent in agents] == [(1, 5)] * 3
        assert round((sum(bytes_sent(place)) - before) / 2**20, 1) == 1
        assert theirs.segments() == [1]
        gm.drop(weights)
        eventually(lambda: theirs.segments() == [0])


def test_another_groups_node_frees_its_copy_when_the_node_servers_of_the_weights_have_ended(monkeypatch):
    with place_on_nodes(1) as theirs:
        monkeypatch.setattr(Link, "of_this_rank", theirs._link)
        with place_on_nodes(1) as place:
            place.weights("policy").publish(Policy().state_dict())
            place.seen_from(None).weights("policy").pull(Policy())
            assert theirs.segments() == [1]
            os.kill(place.pids[0], signal.SIGKILL)
        eventually(lambda: theirs.segments() == [0], 20)


def test_memory_does_not_grow_with_the_versions(place):
    learner, agent, model = place.weights("policy"), place.seen_from(1).weights("policy"), Policy(WIDE)
    for _ in range(100):
        learner.publish(model.state_dict())
        agent.pull(model)
    assert place.segments() == [1 + 2, 2, 0]  # The first node also has the version's number.
    assert len(agent._mapped) == len(learner._mapped) == 2


def test_weights_may_be_tied_in_one_version_and_not_in_the_next(place):
    weights, tied, apart, agent = place.weights("policy"), Policy(WIDE), Policy(WIDE), Policy(WIDE)
    for model in (apart, agent):
        model.head.weight = torch.nn.Parameter(torch.rand(WIDE, WIDE))
    for learner in (tied, apart, tied):
        weights.publish(learner.state_dict())
        weights.pull(agent)
        assert state_bits(agent) == state_bits(learner)


@pytest.mark.parametrize("form", [lambda model: model, Policy.state_dict, TensorDict.from_module])
def test_nested_dictionaries_and_modules_are_loaded_in_place(place, form):
    weights, learners, agents = place.weights("both"), (Policy(), Policy()), (Policy(), Policy())
    weights.publish({"actor": form(learners[0]), "critic": learners[1].state_dict(), "step": 7})
    weights.pull(target := {"actor": agents[0], "critic": form(agents[1]), "step": 0})
    assert (list(map(state_bits, agents)), target["step"]) == (list(map(state_bits, learners)), 7)
    with pytest.raises(gm.MismatchError, match=r"'critic\.head\.bias' is \(9,\)"):
        weights.publish(
            {"actor": Policy().state_dict(), "critic": {**Policy().state_dict(), "head.bias": torch.ones(9)}, "step": 8}
        )
    with pytest.raises(gm.InvalidError, match="'step' is a sequence"):
        weights.pull(target | {"step": [Policy()]})


def test_ctrl_c_during_the_copy_leaves_a_whole_version(place, monkeypatch):
    weights, agent, copies, copy = place.weights("policy"), Policy(), itertools.count(), state_dicts._copy
    weights.publish(stamped(Policy(), 1))
    stamped(agent, 7)

    def interrupted(*tensors):
        if next(copies) == 5:
            raise KeyboardInterrupt
        copy(*tensors)

    monkeypatch.setattr(state_dicts, "_copy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        weights.pull(agent)
    assert stamp_of(agent) == 1


class Counting(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("extra", [lambda n: {"steps": [n] * n}, lambda n: torch.tensor([n])], ids=["dict", "tensor"])
def test_a_modules_extra_state_is_loaded_and_is_its_own_afterwards(place, extra):
    weights, learner, agent = place.weights("policy"), Counting(extra(3)), Counting(extra(0))
    weights.publish(learner.state_dict())
    weights.pull(agent)
    for number in range(4, 9):
        weights.publish(Counting(extra(number)).state_dict())
    assert agent.extra == extra(3)
    assert torch.equal(agent.weight, learner.weight)


@pytest.mark.parametrize("width", [8, WIDE])
def test_a_backward_pass_notices_a_pull_since_its_forward_pass(place, width):
    weights, model = place.weights("policy"), Policy(width)
    weights.publish(model.state_dict())
    loss = model.head(torch.ones(1, width, requires_grad=True)).sum()
    weights.pull(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_that_was_made_in_inference_mode_can_be_pulled_into(place):
    weights = place.weights("policy")
    weights.publish(stamped(Policy(), 4))
    with torch.inference_mode():
        agent = Policy()
    assert (weights.pull(agent), stamp_of(agent)) == (1, 4)


MISFITS = {
    "lacks 'head.bias'": lambda state: state.pop("head.bias"),
    "has 'more' too": lambda state: state.update(more=torch.zeros(1)),
    r"'head.bias' is \(9,\) float32 in place of \(8,\) float32": lambda s: s.update({"head.bias": torch.zeros(9)}),
    r"'mask' is \(7,\) uint8 in place of \(7,\) bool": lambda state: state.update(mask=state["mask"].byte()),
    "'mask' is no tensor": lambda state: state.update(mask=3),
}


@pytest.mark.parametrize("said", MISFITS)
def test_a_state_dict_or_a_model_that_does_not_fit_is_refused_by_its_key(place, said):
    weights, agent = place.weights("policy"), Policy()
    weights.publish(stamped(Policy(), 1))
    MISFITS[said](misfit := stamped(agent, 2))
    for handle in (weights, place.seen_from(1).weights("policy")):
        with pytest.raises(gm.MismatchError, match=said):
            handle.publish(misfit)
        with pytest.raises(gm.MismatchError, match=said):
            handle.pull(misfit)
    assert stamp_of(agent) == 2
    assert (weights.pull(agent), stamp_of(agent)) == (1, 1)


def test_of_two_first_versions_that_differ_one_is_refused(place):
    weights, other = place.weights("policy"), place.seen_from(1).weights("policy")

    class Overtaken(torch.Tensor):
        def detach(self):  # This is while its bytes are sent, and so after the publisher's own check.
            other.publish({"b": torch.ones(1)})
            return super().detach()

    slow = {"a": torch.ones(1, dtype=torch.bfloat16).as_subclass(Overtaken)}
    with pytest.raises(gm.MismatchError, match="lacks 'b'"):
        place.seen_from(None).weights("policy").publish(slow)
    assert weights.pull({"b": torch.zeros(1)}) == 1


def test_the_prefix_of_a_wrapped_model_is_explained(place):
    weights = place.weights("policy")
    weights.publish(torch.nn.DataParallel(Policy()).state_dict())
    with pytest.raises(gm.MismatchError, match="put a prefix before each key"):
        weights.pull(Policy())


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (torch.nn.Linear(1, 1), "not a Linear"),
        ({}, "is empty"),
        ({"a.b": torch.zeros(1), "a": {"b": torch.zeros(1)}}, "Two values have the key 'a.b'"),
        ({"w": TwoTensor(torch.ones(1), torch.ones(1))}, "'w' is a TwoTensor, which wraps"),
        ({"w": torch.eye(2).to_sparse()}, "'w' is sparse"),
        ({"w": torch.zeros(2, device="meta")}, "'w' .* no values yet"),
        (torch.nn.LazyLinear(2).state_dict(), "'weight' .* no values yet"),
        ({"w": torch.zeros(2, dtype=torch.bits8)}, "'w' cannot be used"),
        ({"w": (n for n in ())}, "'w' is not a tensor, and cannot be pickled"),
    ],
)
def test_what_cannot_be_published_is_refused_and_fixes_nothing(place, state, said):
    weights = place.weights("policy")
    with pytest.raises(gm.InvalidError, match=said):
        weights.publish(state)
    assert weights.publish(Policy().state_dict()) == 1


@pytest.mark.parametrize(
    "arguments",
    [{"model": None}, {"newer_than": -1}, {"newer_than": None}, {"timeout": -1}, {"timeout": float("nan")}],
    ids=str,
)
def test_bad_arguments_of_a_pull_are_refused(place, arguments):
    with pytest.raises(gm.InvalidError, match=r"module|newer_than|timeout"):
        place.weights("policy").pull(**{"model": Policy(), **arguments})


def test_the_name_of_something_else_is_refused(place):
    place.zeros("counts", 1, torch.int64)
    with pytest.raises(gm.NameTakenError, match="belongs to a tensor"):
        place.weights("counts")
    with pytest.raises(gm.InvalidError, match="cannot name"):
        place.weights("../policy")


def test_processes_that_ask_at_once_get_the_same_weights(place):
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda node: place.seen_from(node % 3).weights("policy"), range(6)))
    assert [weights.publish({"w": torch.ones(1)}) for weights in found] == [1, 2, 3, 4, 5, 6]


def test_a_drop_ends_waiting_pulls_and_old_handles(place):
    weights = place.weights("policy")
    weights.publish(Policy().state_dict())
    with ThreadPoolExecutor(1) as pool:
        pulling = pool.submit(weights.pull, Policy(), 1)
        gm.drop(weights)
        assert isinstance(pulling.exception(), gm.NotFoundError)
    assert place.weights("policy").version == 0
    for use in (
        lambda: weights.version,
        lambda: weights.pull(Policy()),
        lambda: weights.publish(Policy().state_dict()),
    ):
        with pytest.raises(gm.NotFoundError, match="weights have been dropped"):
            use()


def test_a_handle_pickles_and_warns_in_a_checkpoint(place):
    weights, agent = place.weights("policy"), Policy()
    pickle.loads(pickle.dumps(weights)).publish(stamped(Policy(), 6))
    assert (copy.deepcopy(weights).pull(agent), stamp_of(agent)) == (1, 6)
    with pytest.warns(UserWarning, match="no values of the weights 'policy'"):
        torch.save(weights, io.BytesIO())


def test_room_for_two_versions_is_enough_while_they_grow():
    with place_on_nodes(1, variables={"GPUMUSTER_TENSOR_MEMORY": "2800KiB"}) as place:
        weights, state = place.weights("policy"), {"values": torch.ones(1 << 18), "notes": ""}
        for step in range(4):
            weights.publish(state | {"notes": "x" * 70_000 * step})
        assert (weights.pull(state), len(state["notes"])) == (4, 210_000)


def test_a_version_that_does_not_fit_in_memory_is_refused():
    with place_on_nodes(1, variables={"GPUMUSTER_TENSOR_MEMORY": "1500KiB"}) as place:
        weights, agent = place.weights("policy"), Policy(WIDE)
        weights.publish(stamped(Policy(WIDE), 1))
        with pytest.raises(gm.CapacityError, match="A version of the weights 'policy'"):
            weights.publish(stamped(Policy(WIDE), 2))
        assert (weights.pull(agent), stamp_of(agent)) == (1, 1)
