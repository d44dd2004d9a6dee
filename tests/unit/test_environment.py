import pytest

from gpumuster_core.link.membership import Access, NodeAccess
from gpumuster_core.models import Rank
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.environment import for_command, memory_cap, rank_variables, store_variables
from gpumuster_workers.jobs import GLOO, Assignment, StoreAddress

# One rank on the cluster's node 5, and three on its node 8.
NODES = tuple(NodeAccess(node, f"host-{node}", Endpoint("127.0.0.1", 1, "unused")) for node in (5, 8))
ACCESS = Access("g-17", "training", "secret", NODES, (0, 1, 1, 1))
PLACES = [Rank(0, 0, 1, 5, "host-5", (3,)), *(Rank(1 + i, i, 3, 8, "host-8", (9 + i,)) for i in range(3))]


def variables(rank, inherited=None):
    visible = ("GPU-b", "GPU-c", "GPU-d") if rank else ("GPU-a",)
    assignment = Assignment(ACCESS, PLACES[rank], visible, (PLACES[rank].local_rank,), False, GLOO, 6)
    return rank_variables(assignment, "wlan0", inherited or {})


@pytest.mark.parametrize(
    ("name", "by_rank"),
    [
        ("RANK", "0123"),
        ("ROLE_RANK", "0123"),
        ("WORLD_SIZE", "4444"),
        ("ROLE_WORLD_SIZE", "4444"),
        ("LOCAL_RANK", "0012"),
        ("LOCAL_WORLD_SIZE", "1333"),
        ("GROUP_RANK", "0111"),
        ("NODE_RANK", "0111"),
        ("GROUP_WORLD_SIZE", "2222"),
        ("OMP_NUM_THREADS", "6666"),
        ("TORCHELASTIC_RUN_ID", ["g-17"] * 4),
        ("TORCHELASTIC_USE_AGENT_STORE", ["True"] * 4),
        ("CUDA_VISIBLE_DEVICES", ["GPU-a"] + ["GPU-b,GPU-c,GPU-d"] * 3),
    ],
)
def test_one_and_three_ranks_get_the_variables_of_torchrun_whatever_was_inherited(name, by_rank):
    assert [variables(rank, {name: "99"})[name] for rank in range(4)] == list(by_rank)


def test_gloo_and_nccl_are_told_exactly_the_interface_of_the_node():
    found = variables(0, {"GLOO_SOCKET_IFNAME": ""})
    assert (found["GLOO_SOCKET_IFNAME"], found["NCCL_SOCKET_IFNAME"]) == ("wlan0", "=wlan0")


@pytest.mark.parametrize("name", ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
def test_the_interface_that_the_user_chose_is_kept(name):
    assert variables(2, {name: "ib1"}) == variables(2) | {name: "ib1"}


def test_an_nccl_error_aborts_the_communicator_and_spares_the_rank():
    assert variables(0)["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"


def test_gloo_connects_when_a_group_is_made_whatever_the_node_says():
    assert variables(0, {"TORCH_GLOO_LAZY_INIT": "1"})["TORCH_GLOO_LAZY_INIT"] == "0"


def test_a_command_ends_after_an_nccl_error_as_under_torchrun_and_keeps_the_users_settings():
    inherited = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9000", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    found = for_command(inherited | variables(0, inherited), inherited)
    of_nccl = {name: value for name, value in found.items() if name.startswith("TORCH_NCCL")}
    assert of_nccl == inherited | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


def test_the_meeting_is_the_master():
    assert store_variables(StoreAddress("192.0.2.4", 4711)) == {"MASTER_ADDR": "192.0.2.4", "MASTER_PORT": "4711"}


@pytest.mark.parametrize(
    ("given", "name", "before"),
    [
        ({}, "PYTORCH_ALLOC_CONF", ""),
        ({"PYTORCH_ALLOC_CONF": "a:1,per_process_memory_fraction:0.250000000"}, "PYTORCH_ALLOC_CONF", "a:1,"),
        ({"PYTORCH_ALLOC_CONF": "a:1", "PYTORCH_CUDA_ALLOC_CONF": "b:2"}, "PYTORCH_CUDA_ALLOC_CONF", "b:2,"),
    ],
)
def test_the_memory_cap_joins_the_options_that_torch_will_read(given, name, before):
    assert memory_cap(0.25, given) == {name: f"{before}per_process_memory_fraction:0.250000000"}
    assert memory_cap(None, given) == {}
