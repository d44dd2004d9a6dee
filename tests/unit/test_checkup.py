from dataclasses import replace

import pytest

from gpumuster_core.diagnostics.checkup import Checkup, NodeFacts, findings
from gpumuster_core.wire.server import Endpoint
from gpumuster_workers.rank.speed import LinkSpeed, mark_slow

VERSIONS = {"python": "3.12.4", "torch": "2.13.0"}
A = NodeFacts(
    "a",
    Endpoint("10.0.0.1", 1, ""),
    VERSIONS,
    "eth0",
    {},
    (),
    8,
    "580.1",
    13,
    13,
    64 << 30,
    32 << 30,
    8 << 30,
    None,
    None,
)
B = replace(A, host="b", endpoint=Endpoint("10.0.0.2", 2, ""))


def faults(node=B, client=VERSIONS, hidden=(), trouble=()):
    found = [finding for finding in findings(Checkup((A, node), trouble), client, hidden) if finding.level != "ok"]
    assert all(finding.remedy for finding in found)
    return [f"{finding.check} {finding.level}: {finding.detail}" for finding in found]


def test_a_healthy_cluster_has_no_faults_even_with_fitting_presets():
    assert faults(replace(B, presets={"NCCL_SOCKET_IFNAME": "^docker,lo", "GLOO_SOCKET_IFNAME": "eth0"})) == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"versions": {**VERSIONS, "torch": "2.11.0"}},
            "versions problem: The nodes differ in torch: 2.13.0 on a; 2.11.0 on b",
        ),
        ({"unreachable": (A.endpoint,)}, "reachability problem: b cannot reach a (10.0.0.1:1)"),
        ({"endpoint": Endpoint("127.0.0.1", 2, "")}, "interfaces problem: b has joined on loopback"),
        ({"presets": {"NCCL_SOCKET_IFNAME": "=docker0"}}, "interfaces warning: NCCL_SOCKET_IFNAME is '=docker0' on b"),
        ({"real_gpus": 0, "fault": "NVML does not start."}, "driver problem: b is faulty. NVML does not start."),
        ({"torch_cuda": None}, "driver problem: b has GPUs, but a CPU build"),
        ({"driver_cuda": 12}, "driver problem: torch on b needs CUDA 13"),
        ({"shared_memory": 64 << 20}, "memory warning: /dev/shm on b has 64 MiB"),
        ({"locked_memory": 8 << 20}, "memory warning: Locked memory on b"),
        ({"available": 1 << 30}, "memory warning: b has 1 GiB left"),
        ({"open_files": 1024}, "memory warning: b allows 1024"),
    ],
)
def test_each_fault_is_found_alone(change, said):
    (fault,) = faults(replace(B, **change))
    assert fault.startswith(said)


def test_the_client_and_silent_nodes_are_judged_too():
    found = faults(client={"python": "3.11.7"}, hidden=[B.endpoint], trouble=("c did not answer.",))
    assert [fault.partition(":")[0] for fault in found] == ["nodes problem", "versions warning", "reachability warning"]


def test_a_slow_link_stands_out_and_a_nodes_own_memory_is_no_measure():
    links = [LinkSpeed("a", "a", 20), LinkSpeed("a", "b", 3), LinkSpeed("b", "a", 2), LinkSpeed("a", "c", 1)]
    assert [link.slow for link in mark_slow(links)] == [False, False, False, True]
