"""`gpumuster serve --ray-address`, on a Ray cluster whose real autoscaler adds nodes and takes idle ones away."""

import json
import subprocess

import httpx
import torch

from support.programs import script, start_python
from support.servers import Serve, plain_ray
from support.waiting import eventually

WORKER = {"CPU": 2, "GPU": 1, "TPU": 0, "object_store_memory": 100 << 20}
CLUSTER = {
    "max_workers": 2,
    "idle_timeout_minutes": 2 / 60,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 8}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": WORKER, "labels": {"gpumuster/simulated": "true"}, "node_config": {}, "max_workers": 2},
    },
}

OPERATOR = """
    import json, sys, ray
    from ray.autoscaler.sdk import request_resources

    ray.init(log_to_driver=False, _node_ip_address="127.0.0.1")

    def keep(nodes):
        request_resources(bundles=[{"GPU": 1}] * nodes)

    def node_servers():
        return sum(actor["name"].startswith("node ") for actor in ray.util.list_named_actors(all_namespaces=True))

    for line in sys.stdin:
        print(json.dumps(eval(line), default=str), flush=True)
    """


def test_an_idle_node_holds_nothing_of_ours_and_is_scaled_away_but_one_with_rows_is_not(tmp_path):
    with (
        plain_ray(tmp_path, gpus=0, autoscaling=CLUSTER) as env,
        start_python(script(tmp_path, OPERATOR), env=env, stdin=subprocess.PIPE) as operator,
    ):

        def do(command):
            print(command, file=operator.stdin, flush=True)
            return json.loads(operator.stdout.readline())

        def workers():
            return [node.alive for node in cluster.topology().nodes if node.gpus]

        def doctor_on_nodes():
            return [finding.detail for finding in cluster.doctor() if finding.check == "nodes"]

        do("keep(2)")
        options = ["--ray-address", env["RAY_ADDRESS"], "--keep-warm", 1, "--silence-timeout", 3]
        with Serve(tmp_path, *options, env=env) as server, server.connect() as cluster:
            eventually(lambda: workers() == [True, True] and do("node_servers()") == 1)
            assert [gpu.free for gpu in cluster.topology().gpus] == [1, 1]

            with cluster.group(gpus=[0]) as group:
                table = group.put("table", torch.arange(4))
                assert do("node_servers()") == 2
                assert doctor_on_nodes() == ["3 nodes answered."]
                do("keep(0)")
                eventually(lambda: workers() == [True, False])
                assert (table[:].tolist(), group.all_reduce([7])) == ([0, 1, 2, 3], 7)
            eventually(lambda: workers() == [False, False])
            assert doctor_on_nodes() == ["1 node answered."]
            metrics = httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.token}"}).text
            assert 'failures_total{cause="node_lost"} 0' in metrics
            assert 'failures_total{cause="node_silent"} 0' in metrics


def test_with_autoscale_a_waiting_request_gets_nodes_which_stay_until_its_group_ends(tmp_path):
    def workers():
        return sum(node.alive for node in cluster.topology().nodes if node.gpus)

    with plain_ray(tmp_path, gpus=0, autoscaling=CLUSTER) as env:
        options = ["--ray-address", env["RAY_ADDRESS"], "--autoscale"]
        with Serve(tmp_path, *options, env=env) as server, server.connect() as cluster:
            with cluster.request(gpus=3, wait=600) as beyond_the_autoscaler:  # It must not stand in the others' way.
                assert "autoscaler" in beyond_the_autoscaler.info().waiting_for
                first = cluster.group(gpus=1, wait=120)
                assert workers() == 1
            table = first.put("table", torch.arange(4))
            with cluster.group(gpus=1, wait=120) as second:  # It would fit today's nodes, but they are taken.
                assert second.ranks[0].node != first.ranks[0].node
            eventually(lambda: workers() == 1)
            assert table[:].tolist() == [0, 1, 2, 3]
            both = cluster.request(gpus=2, wait=120)
            first.close()
            assert both.wait().all_reduce([1, 2]) == 3
            both.close()
            eventually(lambda: "0 GPUs on 1 node" in str(cluster.topology()))
            assert "Traceback" not in server.output
