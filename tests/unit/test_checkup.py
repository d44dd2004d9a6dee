import json
from dataclasses import replace

import pytest

from gpumuster_core import codec
from gpumuster_core.diagnostics.checkup import Checkup, ClientFacts, NodeFacts, findings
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
    data_path="compiled",
)
B = replace(A, host="b", endpoint=Endpoint("10.0.0.2", 2, ""))
CLIENT = ClientFacts(VERSIONS, (), "compiled", "linux")
NOT_BUILT, SWITCHED_OFF = "Python (not built)", "Python (GPUMUSTER_COMPILED=0)"


def faults(node=B, client=CLIENT, trouble=()):
    found = [finding for finding in findings(Checkup((A, node), trouble), client) if finding.level != "ok"]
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
    client = replace(CLIENT, versions={"python": "3.11.7"}, unreachable=[B.endpoint])
    found = faults(client=client, trouble=("c did not answer.",))
    assert [fault.partition(":")[0] for fault in found] == ["nodes problem", "versions warning", "reachability warning"]


def data_path(node=B, **client):
    (found,) = [f for f in findings(Checkup((A, node)), replace(CLIENT, **client)) if f.check == "data path"]
    return found


def test_the_data_path_of_the_client_and_of_each_node_is_named():
    assert (data_path().level, data_path().detail) == ("ok", "This client: compiled. Nodes: compiled on a, b.")
    found = data_path(replace(B, data_path=NOT_BUILT))
    assert found.detail == "This client: compiled. Nodes: compiled on a; Python (not built) on b."


@pytest.mark.parametrize(
    ("node", "client"),
    [(NOT_BUILT, "compiled"), ("compiled", NOT_BUILT), (SWITCHED_OFF,) * 2, (NOT_BUILT, SWITCHED_OFF)],
)
def test_a_python_path_is_a_warning_with_the_remedy_for_its_cause(node, client):
    found = data_path(replace(B, data_path=node), data_path=client)
    assert found.level == "warning"
    assert ("C compiler" in found.remedy) == (NOT_BUILT in (node, client))
    assert ("unset it" in found.remedy) == (SWITCHED_OFF in (node, client))


def test_a_client_that_is_not_on_linux_is_not_warned_of_its_own_python_path():
    found = data_path(data_path=NOT_BUILT, platform="darwin")
    assert (found.level, found.detail) == ("ok", "This client: Python (not built). Nodes: compiled on a, b.")
    assert data_path(replace(B, data_path=NOT_BUILT), data_path=NOT_BUILT, platform="darwin").level == "warning"


def test_a_node_that_reports_no_data_path_has_the_python_one():
    report = json.loads(codec.encode(B))
    del report["data_path"]
    assert data_path(codec.decode(NodeFacts, report)).detail.endswith("Python (older gpumuster) on b.")


def test_a_slow_link_stands_out_and_a_nodes_own_memory_is_no_measure():
    links = [LinkSpeed("a", "a", 20), LinkSpeed("a", "b", 3), LinkSpeed("b", "a", 2), LinkSpeed("a", "c", 1)]
    assert [link.slow for link in mark_slow(links)] == [False, False, False, True]
